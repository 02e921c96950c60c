"""On a linear model, where a sample is robust if its margin exceeds eps times the dual norm of the weights."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import Subset

import torchstress as ts
from tests.support.models import classified
from torchstress.threats import L1, L2, Linf

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")

WEIGHT = torch.tensor([2.0, -1.0, 0.5, 0.5])
MODEL = nn.Linear(4, 2, bias=False)
MODEL.weight.data = torch.stack([torch.zeros(4), WEIGHT])
X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
Y = MODEL(X).argmax(1) ^ (torch.arange(24) < 2)
MARGIN = (X @ WEIGHT) * (2 * Y - 1)


def test_each_threat_and_their_union_have_the_exact_accuracy(tmp_path):
    threats = [Linf(0.1), L2(0.5), L1(1.0)]
    stream = Subset(list(zip(X, Y, strict=True)), range(24))
    result = ts.evaluate(MODEL, stream, attack=ts.attacks.Fast(bounds=None), threats=threats, shard_size=13)
    exact = torch.stack([MARGIN > 0.1 * 4, 0.5 * WEIGHT.norm() < MARGIN, MARGIN > 2])
    assert len(exact.sum(1).unique()) == 3
    for found in (result, ts.load(result.save(tmp_path))):
        assert torch.equal(found.robust, exact)
        assert found.accuracy.tolist() == pytest.approx(exact.float().mean(1).tolist())
        assert found.union_accuracy == pytest.approx(float(exact.all(0).float().mean()))
    classes = result.per_class().query("threat == 'L2 0.5'")
    assert classes["robust_accuracy"].tolist() == pytest.approx([exact[1, c == Y].numpy().mean() for c in (0, 1)])


@pytest.mark.parametrize("aim", [{"target": "random"}, {"target": "given", "reject": 9}])
def test_shards_give_the_verdicts_of_the_direct_call(aim):
    model, x, y = classified(12)
    aim = aim | ({"target": (y + 1) % 9} if aim["target"] == "given" else {})
    attack = ts.attacks.PGD(torch.linspace(0, 0.06, 12), steps=4)
    direct, (part,) = (
        attack(model, x, y, **aim),
        ts.evaluate(model, x, y, attack=attack, shard_size=5, **aim).parts.values(),
    )
    assert 0 < direct.targeted_success.sum() < 12
    for name in ("robust", "target", "targeted_success"):
        assert torch.equal(part.arrays[name], direct.arrays[name])
    assert part.provenance["data_fingerprint"] == direct.provenance["data_fingerprint"]


def test_a_table_keeps_each_threats_constraints():
    rows, y = pd.DataFrame({"a": [1.0, 4.0, 6.0, 9.0], "b": 0.0}), ["ham", "ham", "spam", "spam"]
    rising = ts.attacks.Constraints(increase_only=["a"])
    threats = [Linf(2), L2(2, constraints=rising)]
    result = ts.evaluate(DecisionTreeClassifier().fit(rows, y), rows, y, attack="exact", threats=threats)
    assert result.robust.tolist() == [[True, False, False, True], [True, False, True, True]]
    assert result.per_class()["class_name"].tolist() == ["ham", "spam"] * 2


def test_another_task_gets_its_metrics():
    def measure(scale):
        def model(rows):
            return scale * rows @ WEIGHT[:, None]

        return ts.evaluate(model, X, model(X), attack=ts.attacks.PGD(0.1, bounds=None, steps=8), task="regression")

    small, large = measure(1), measure(2)
    assert [float(result.metrics["mae"]) for result in (small, large)] == pytest.approx([0.4, 0.8], rel=1e-4)
    assert "0.8" in large.to_markdown()


def test_attack_results_compare_and_combine():
    attack = ts.attacks.PGD(Linf(0.3, bounds=None))
    out, studied = attack(MODEL, X, Y), ts.evaluate(MODEL, X, Y, attack=attack)
    exact = MARGIN > 1.2
    assert torch.equal(out.robust, exact)
    assert out.interval[0] < out.robust_accuracy < out.interval[1]
    assert out.per_class()["count"].tolist() == Y.bincount().tolist()
    comparison = ts.compare({"a": out, "b": studied})
    assert not comparison.findings
    assert torch.equal(comparison.arrays["correct"][:, 1], exact.expand(2, -1))
    assert f"{exact.float().mean():.1%}".replace("%", r"\%") in ts.Result(parts={"a": out}).to_latex()
    with pytest.raises(ts.InputError, match="same samples"):
        ts.compare({"a": out, "b": attack(MODEL, 2 * X, Y)})
    with pytest.raises(ts.InputError, match="target"):
        ts.compare({"a": out, "b": attack(MODEL, X, Y, target="least_likely")})


def test_the_stored_example_keeps_its_figures():
    stored = ts.load(Path(__file__).parents[1] / "formats" / "v1" / "studies.evaluate.safetensors")
    assert torch.equal(stored.robust, torch.stack([MARGIN > 0.1 * 4, 0.5 * WEIGHT.norm() < MARGIN]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threats": [Linf(0.1)], "eps": 0.1}, "its own norm and eps"),
        ({"threats": ["Linf"]}, "Give threat models"),
        ({"threats": []}, "at least one"),
        ({"threats": [Linf(0.1), Linf(0.1)]}, "each once"),
        ({"threats": [Linf(0.1), L2(0.1, bounds=None)]}, "same bounds"),
        ({"threats": [L1(1)], "attack": "boundary"}, "does not support"),
        ({"attack": "none"}, "needs an attack"),
        ({"eps": 8}, "8/255"),
    ],
)
def test_what_cannot_give_a_number_is_refused(options, message):
    with pytest.raises(ts.InputError, match=message):
        ts.evaluate(MODEL, X.sigmoid(), Y, **options)
