"""A task and a norm from outside the package go through everything."""

import pytest
import torch
from torch import nn

import torchstress as ts
from tests.support.models import Calls, images
from torchstress.attacks import PGD


class Maps(ts.tasks.Task):
    """A value for each pixel. The RMSE is not a mean over samples."""

    name = "maps"
    metrics = ("rmse", "accuracy")
    errors = ("rmse",)
    stops_early = False

    def loss(self, outputs, y):
        return (outputs - y).flatten(1).square().mean(1)

    def correct(self, outputs, y):
        return self.loss(outputs, y) < 0.02

    def statistics(self, outputs, y):
        return {**super().statistics(outputs, y), "by_row": (outputs - y).square().mean(2)}

    def kept_targets(self, y):
        return y[:, :0]

    def metric(self, name, statistics, y):
        return float(statistics["by_row"].mean().sqrt()) if name == "rmse" else super().metric(name, statistics, y)


class ChannelLinf(ts.attacks.Norm):
    """Red may change by eps, green by half of that, and blue by a quarter."""

    name = "channel-Linf"
    default_eps = 0.1

    def scale(self, x):
        return x.new_tensor([1, 0.5, 0.25])[:, None, None]

    def size(self, delta):
        return (delta / self.scale(delta)).flatten(1).abs().amax(1)

    def direction(self, gradient):
        return gradient.sign() * self.scale(gradient)

    def project(self, x, candidate, eps, bounds):
        radius = eps.view(-1, 1, 1, 1) * self.scale(x)
        return candidate.clamp(x - radius, x + radius).clamp(*bounds)


class Grey(nn.Module):
    def forward(self, x):
        return x.mean(1)


MODEL, X = Grey(), 0.3 + 0.4 * images(12, height=6, width=6)
Y = MODEL(X) - 0.1
OWN = {"task": Maps(), "norm": ChannelLinf()}


def worst_rmse(eps):
    return 0.1 + eps * 1.75 / 3


def sweep(x=X, y=Y, **options):
    return ts.sweep(MODEL, x, y, ["none", "noise"], [0, 0.5, 1], **{"attack": "pgd", "eps": 0.12, **OWN, **options})


def test_pgd_reaches_the_closed_form():
    out = PGD(0.12, norm=ChannelLinf())(MODEL, X, Y, task=Maps())
    assert (out.logits - Y).flatten().tolist() == pytest.approx([worst_rmse(0.12)] * Y.numel(), abs=1e-5)
    assert out.clean_correct.all()
    assert not out.robust.any()


def test_a_sweep_does_in_any_shards_and_from_a_data_set():
    result = sweep()
    assert result.metric("rmse")[0].tolist() == pytest.approx([worst_rmse(eps) for eps in (0, 0.06, 0.12)], abs=1e-5)
    assert result.metric("accuracy")[0].tolist() == result.accuracy[0].tolist() == [1, 1, 0]
    assert result.statistics["by_row"].shape == (2, 3, 12, 6)
    assert result.labels.numel() == 0
    streamed = sweep(list(zip(X, Y, strict=True)), None, shard_size=5, batch_size=7)
    torch.testing.assert_close(streamed.arrays, result.arrays)
    assert streamed.provenance["data_fingerprint"] == result.provenance["data_fingerprint"]
    plain = sweep(attack=None, eps=None)
    torch.testing.assert_close(plain.arrays["metrics"], result.arrays["unattacked_metrics"])
    with pytest.raises(ts.InputError, match="rmse, accuracy"):
        result.metric("mae")


def test_it_resumes_but_not_for_other_targets(tmp_path):
    first = sweep(checkpoint_dir=tmp_path)
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}
    with Calls(MODEL) as calls:
        torch.testing.assert_close(sweep(checkpoint_dir=tmp_path).arrays, first.arrays)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")} == stored
    assert sum(calls.sizes) < 20 * len(X)  # less than one attacked cell
    other = Y.clone()
    other[-1, -1, -1] += 1
    assert sweep(X, other, checkpoint_dir=tmp_path).metric("rmse")[0, 0] > first.metric("rmse")[0, 0] + 1e-3


def test_the_result_opens_and_reports_without_the_class(tmp_path, monkeypatch):
    result = sweep()
    path = result.save(tmp_path)
    monkeypatch.delattr(Maps, "metric")
    loaded = ts.load(path)
    assert torch.equal(loaded.metric("rmse"), result.metric("rmse"))
    assert loaded.verdict()[0].startswith("The RMSE of model is 0.1 on 12 clean samples. Its worst is 0.1")
    for text in (str(loaded), loaded.report(tmp_path / "report.html").read_text()):
        assert "RMSE of model" in text
        assert "channel-Linf" in text
    assert loaded.to_dataframe()["rmse"].tolist() == pytest.approx(result.metric("rmse").flatten().tolist())


def test_the_monitor_gives_the_sweeps_figures():
    figures = ts.RobustnessMonitor(X, Y, ["noise"], 1, attack="pgd", eps=0.12, prefix="", **OWN)(MODEL)
    noise = float(sweep(attack=None, eps=None).metric("rmse")[1, 2])
    expected = {"clean": 0.1, "noise": noise, "pgd": worst_rmse(0.12), "worst_case": worst_rmse(0.12)}
    assert figures == pytest.approx(expected, abs=1e-5)


def test_the_curve_finds_the_exact_radius():
    radius = (0.02**0.5 - 0.1) * 3 / 1.75
    curve = ts.robustness_curve(MODEL, X, Y, attack="pgd", eps=0.2, **OWN)
    assert curve.radius.tolist() == pytest.approx([radius] * 12, rel=0.03)


def test_the_worst_case_experiments_and_compare(tmp_path):
    worst = ts.worst_case(MODEL, X, Y, ["blur"], limits=0.01, eps=0.12, **OWN)
    assert (worst.clean_accuracy, worst.accuracy, len(worst.to_dataframe())) == (1, 0, 12)
    assert "channel-Linf" in worst.report(tmp_path / "worst.html").read_text()
    settings = {"attack": "pgd", "eps": 0.12, "severities": [0, 1], "verbose": False, **OWN}
    results = ts.CompositionalExperiment({"a": MODEL, "b": lambda x: MODEL(x) + 0.1}, X, Y, ["none"], **settings).run()
    assert float(results.sweeps["a"].auc[0]) == pytest.approx(worst_rmse(0.06), abs=1e-5)
    assert "RMSE by intensity" in results.report(tmp_path / "both.html").read_text()
    assert ts.compare(results).worse
    classified = ts.sweep(lambda x: x.mean((2, 3)), X, [0] * 12, ["none"], [0, 1])
    with pytest.raises(ts.InputError, match="different tasks"):
        ts.compare(results.sweeps["a"], classified)
