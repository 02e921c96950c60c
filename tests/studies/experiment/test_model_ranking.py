import copy

import pytest
import torch
from scipy.stats import permutation_test
from torch import nn

import torchstress as ts
from torchstress.core import stats
from torchstress.leaderboard.head_to_head import HeadToHead

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")
X = torch.linspace(0.2, 0.8, 60).view(-1, 1, 1, 1).expand(-1, 1, 4, 4).clone()
Y = (X.mean((1, 2, 3)) > 0.5).long()


def threshold(at):
    """Class 1 above the brightness `at`."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    model[1].weight.data, model[1].bias.data = torch.tensor([[0.0] * 16, [1.0] * 16]), torch.tensor([0, -16 * at])
    return model


def run(models, images=X, attack="none", **options):
    return ts.CompositionalExperiment(
        models, images, Y, ["brightness"], attack, [0, 0.25, 0.5], verbose=False, **options
    ).run()


def orders(results):
    """The models as an experiment, a head-to-head and a comparison rank them."""
    duel = HeadToHead(metadata={"model_name": next(iter(results.sweeps)), "rivals_from": "here"}, parts=results.parts)
    comparison = ts.compare(results, baseline="best")
    assert comparison.baseline == comparison.best == next(iter(comparison.ranks))
    return [results.ranking()["model"].tolist(), [row["model"] for row in duel.standings], list(comparison.ranks)]


def test_every_ranking_leaves_the_clean_condition_out():
    y = torch.arange(200) % 2
    x = torch.stack([y.float(), torch.arange(200) / 200, torch.zeros(200)], 1)  # label, place, whether perturbed

    def right_on(clean, perturbed):
        def forward(rows):
            is_right = rows[:, 1] < torch.where(rows[:, 2] > 0, perturbed, clean)
            return 5.0 * nn.functional.one_hot(torch.where(is_right, rows[:, 0], 1 - rows[:, 0]).long(), 2)

        return forward

    flag = {"flag": lambda rows, intensity: rows + torch.tensor([0.0, 0.0, 1.0]) * intensity}
    results = ts.sweep({"sharp": right_on(1.0, 0.6), "steady": right_on(0.75, 0.7)}, x, y, flag, [0, 1])
    assert orders(results) == [["steady", "sharp"]] * 3
    assert results.ranking()["score"].tolist() == [0.7, 0.6]


def test_the_permutation_test_agrees_with_scipy_and_mcnemar():
    differences = torch.tensor([3, -1, 2, 0, 2, 1, -2, 4, 1, 0, 3])
    expected = permutation_test([differences.numpy()], lambda d, axis: d.sum(axis), permutation_type="samples")
    assert stats.sign_flip_p_value(differences) == pytest.approx(expected.pvalue)
    for n in (1, 40, 60_000):  # the last takes the normal approximation
        first, second = torch.rand(2, n, generator=torch.Generator().manual_seed(n)) < 0.5
        exact = stats.paired_test(first, second).p_value
        assert stats.sign_flip_p_value(second.long() - first.long()) == pytest.approx(exact, rel=1e-3)


def test_it_opens_with_the_ranking_and_its_paired_test():
    results = run({"plain": threshold(0.5), "shifted": threshold(0.58)})
    ranking = results.ranking()
    assert (ranking["model"].tolist(), ranking["rank"].tolist()) == (["shifted", "plain"], [1, 2])
    means = [float(results.sweeps[name].accuracy[0, 1:].mean()) for name in ranking["model"]]
    assert ranking["score"].tolist() == pytest.approx(means)
    assert ranking["difference"][1] == pytest.approx(means[1] - means[0])
    assert ranking["difference_low"][1] < ranking["difference"][1] < ranking["difference_high"][1] < 0
    assert results.verdict()[0].startswith("shifted ranks first in mean accuracy over 2 conditions")
    assert "On clean input plain is ahead" in results.verdict()[0]
    assert results.sections()[0].title == "Ranking"
    assert results.per_class().groupby("model").size().to_dict() == {"plain": 6, "shifted": 6}
    assert len(results.per_sample("brightness", 0.5)) == 120


def test_a_small_lead_or_a_tie_names_no_winner():
    assert run({"a": threshold(0.5), "b": threshold(0.51)}).verdict()[0].startswith("No clear winner. b leads")
    tied = run({"a": threshold(0.5), "b": copy.deepcopy(threshold(0.5))})
    assert tied.ranking()["rank"].tolist() == [1, 1]
    assert "tie" in tied.verdict()[0]


def test_a_model_that_is_not_accurate_gets_no_rank():
    results = run({"constant": threshold(-5.0), "sound": threshold(0.5)}, attack="pgd", eps=1.0)
    assert results.sweeps["constant"].accuracy[0, 2] > results.sweeps["sound"].accuracy[0, 2]
    assert orders(results) == [["sound", "constant"]] * 3
    assert results.ranking()["rank"].isna().tolist() == [False, True]
    assert "Not ranked, for not being accurate on clean input: constant." in results.verdict()


def test_where_the_attack_flattens_all_the_transforms_decide():
    results = run({"plain": threshold(0.5), "shifted": threshold(0.58)}, attack="pgd", eps_fn=lambda s: 0.4 * (s > 0))
    assert results.ranking()["score"].tolist() == results.ranking()["unattacked"].tolist()
    assert results.ranking().set_index("model")["breaking_eps"]["plain"] == pytest.approx(0.15, abs=0.01)
    assert orders(results) == [["shifted", "plain"]] * 3
    assert "None of the models withstands the attack." in results.verdict()[0]
    assert results.sections()[1].title == "Accuracy under the transforms alone"


def test_an_error_is_ranked_from_the_lowest_and_tested_by_bootstrap():
    models = {"far": lambda x: x.mean((1, 2, 3))[:, None] + 0.1, "near": lambda x: x.mean((1, 2, 3))[:, None]}
    results = ts.CompositionalExperiment(
        models, X, X.mean((1, 2, 3))[:, None], ["noise"], "none", [1], verbose=False, task="regression"
    ).run()
    ranking = results.ranking()
    assert ranking["model"].tolist() == ["near", "far"]
    assert 0 < ranking["difference_low"][1] < ranking["difference"][1] < ranking["difference_high"][1] < 0.1
    assert "That is more than noise" in results.verdict()[0]
    assert "paired bootstrap" in str(results)


def test_other_samples_are_not_ranked():
    results = run({"a": threshold(0.5), "b": threshold(0.5)}, {"a": X, "b": X + 0.001})
    assert results.verdict()[0].startswith("The models are not ranked. a and b were not measured on the same samples")
    with pytest.raises(ts.InputError, match="same samples"):
        results.ranking()
