from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression
from torch import nn

import torchstress as ts
from torchstress.attacks import PGD, Fast

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")


def linear_case(n=100, classes=5, features=20):
    generator = torch.Generator().manual_seed(0)
    model = nn.Linear(features, classes, bias=False).requires_grad_(False).double()
    model.weight.copy_(torch.randn(classes, features, generator=generator))
    x = torch.rand(n, features, generator=generator).double()
    model.weight -= model.weight.mean(1, keepdim=True)
    return model, x, model(x).argmax(1)


def radius_to_beat(model, row, winner, losers):
    """The least Linf change within [0, 1] after which `winner` is above all `losers`, by linear programming."""
    width, gaps = len(row), (model.weight[losers] - model.weight[winner]).numpy()
    eye, one = np.eye(width), np.ones((width, 1))
    rules = np.block([[gaps, np.zeros((len(gaps), 1))], [eye, -one], [-eye, -one]])
    limits = np.concatenate([-gaps @ row.numpy(), np.zeros(2 * width)])
    found = linprog([0] * width + [1], rules, limits, bounds=[*((-v, 1 - v) for v in row.tolist()), (0, None)])
    return found.fun if found.success else np.inf


@pytest.mark.parametrize(
    ("attack", "missed"), [(Fast(0.11), 1), (PGD(0.11, steps=100, step_size=0.05), 6)], ids=["fast", "pgd"]
)
def test_targets_are_reached_where_a_linear_program_reaches_them(attack, missed):
    # The peak of the cross-entropy is not quite where the target leads by most, so PGD misses some close calls.
    model, x, y = linear_case()
    target = (y + 2) % 5
    needed = [radius_to_beat(model, row, t, [c for c in range(5) if c != t]) for row, t in zip(x, target, strict=True)]
    exact, out = torch.tensor(needed) <= 0.11, attack(model, x, y, target=target)
    assert 20 < exact.sum() < 80
    assert not (out.targeted_success & ~exact).any()
    assert (exact & ~out.targeted_success).sum() <= missed
    prediction = model(out.x_adv).argmax(1)
    assert torch.equal(out.targeted_success, prediction == target)
    assert torch.equal(out.robust, prediction == y)
    assert out.targeted_success_rate < out.success_rate


@pytest.mark.parametrize("name", ["hopskipjump", "boundary", "zoo"])
def test_query_attacks_reach_a_target(name):
    model, x, y = linear_case(24, features=6)
    target = (y + 2) % 5
    out = ts.attacks.build(name, 0.45, max_queries=1500)(model, x, y, target=target)
    reachable = Fast(0.35)(model, x, y, target=target).targeted_success
    assert torch.equal(out.targeted_success, model(out.x_adv).argmax(1) == target)
    assert (out.targeted_success & reachable).sum() >= 0.8 * reachable.sum() > 4


def test_rules_pick_a_wrong_class_whatever_the_batch():
    model, x, y = linear_case()
    assert torch.equal(PGD(0.1)(model, x, y, target="least_likely").target, model(x).argmin(1))
    drawn = PGD(0.1)(model, x, y, target="random", reject=4).target
    assert ((drawn != y) & (drawn != 4)).all()
    assert drawn.unique().tolist() == [0, 1, 2, 3]
    assert torch.equal(PGD(0.1)(model, x[7:20], y[7:20], target="random", reject=4).target, drawn[7:20])


def test_reaching_the_reject_class_is_no_success():
    model, x, y = linear_case()
    x, y = x[y != 4], y[y != 4]
    needed = [
        min(radius_to_beat(model, row, other, [int(label), 4]) for other in range(4) if other != label)
        for row, label in zip(x, y, strict=True)
    ]
    exact, out = torch.tensor(needed) > 0.04, Fast(0.04)(model, x, y, reject=4)
    assert Fast(0.04)(model, x, y).robust.sum() < exact.sum() < len(x)
    assert not (exact & ~out.robust).any()
    assert (out.robust & ~exact).sum() <= 1


def test_a_table_takes_its_target_by_label():
    _, x, y = linear_case(60, 3, 4)
    names = np.array(["ham", "spam", "phish"])[y.numpy()]
    fitted, rows = LogisticRegression(C=100).fit(x.numpy(), names), names != "ham"
    out = ts.attacks.build("zoo", 0.9)(fitted, x.numpy()[rows], names[rows], target="ham")
    assert out.targeted_success.any()
    assert (fitted.predict(out.x_adv.numpy())[out.targeted_success] == "ham").all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fast", {"target": 0}, "target is the label"),
        ("fast", {"target": [1, 2]}, "shape"),
        ("fast", {"target": 5}, "5 classes"),
        ("pgd", {"target": "least-likely"}, "Did you mean 'least_likely'"),
        ("pgd", {"reject": 5}, "5 outputs"),
        ("autoattack-apgd-ce", {"target": "random"}, "takes no target"),
    ],
)
def test_bad_goals(name, options, message):
    with pytest.raises(ts.InputError, match=message):
        ts.attacks.build(name)(*linear_case(), **options)


def test_a_result_is_saved_and_reported(tmp_path):
    out = Fast(0.15)(*linear_case(20), target="random")
    loaded = ts.load(out.save(tmp_path / "attack.safetensors"))
    (row,) = loaded.rows()
    assert torch.equal(loaded.x_adv, out.x_adv)
    assert (row["robust_accuracy"], row["targeted_success_rate"]) == (out.robust_accuracy, out.targeted_success_rate)
    assert (row["attack"], row["eps"]) == ("fast", 0.15)
    assert "Targeted success rate" in out.report(tmp_path / "attack.html").read_text()


def test_the_stored_format_opens_and_serves_as_a_baseline():
    stored = ts.load(Path(__file__).parents[1] / "formats" / "v1" / "attacks.attack.safetensors")
    assert (stored.robust.tolist(), stored.rows()[0]["targeted_success_rate"]) == ([False, True], 0.5)
    x = torch.nn.functional.one_hot(stored.label, stored.logits.shape[1]).float()
    new = ts.attacks.Fast(0.1)(lambda rows: 2 * rows - 1.5, x, stored.label, target=stored.target)
    with pytest.warns(ts.TorchstressWarning, match="unverified-samples"):
        comparison = ts.compare({"old": stored, "new": new})
    assert comparison.arrays["correct"][:, 1].tolist() == [[False, True], [True, True]]


def test_the_report_of_an_attack_on_a_constant_model_opens_with_that():
    x, y = torch.rand(20, 4, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 2
    with pytest.warns(ts.TorchstressWarning):
        out = ts.attacks.PGD(0.1, steps=4)(lambda rows: rows[:, :2] + torch.tensor([9, 0]), x, y)
    assert out.robust_accuracy == 0.5
    assert "say nothing of how robust" in out.verdict()[0]
