import importlib.util

import numpy as np
import pytest
import torch

import torchstress as ts
from tests.support import models
from torchstress.cli import main
from torchstress.core import keys
from torchstress.transforms import get_corruptions

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("imagecorruptions"), reason="needs the frost photographs")

MODEL, X, Y = models.classified(8)
# Table 1 of Hendrycks and Dietterich: ResNet-50's corruption errors, whose mean is its mCE of 76.7.
RESNET_50 = [80, 82, 83, 75, 89, 78, 80, 78, 75, 66, 57, 71, 85, 77, 77]
ALEXNET = [88.6, 89.4, 92.3, 82.0, 82.6, 78.6, 79.8, 86.7, 82.7, 81.9, 56.5, 85.3, 64.6, 71.8, 60.7]


@pytest.fixture(scope="module")
def result():
    return ts.sweep(MODEL, X, Y, "cifar-c")


def test_the_figures_are_those_of_a_plain_loop(result):
    key = keys.content_key(X)
    with torch.no_grad():
        accuracy = {
            transform.corruption: np.mean([(MODEL(transform(X, k / 5, key=key)).argmax(1) == Y) for k in range(1, 6)])
            for transform in get_corruptions("cifar").values()
        }
    summary, mean = result.corruption_summary(), np.mean(list(accuracy.values()))
    assert summary.by_corruption == pytest.approx(accuracy)
    assert 0.1 < mean < 0.95
    assert (summary.mean, summary.relative, summary.mce) == pytest.approx((mean, mean, 1 - mean))
    assert summary.interval[0] < mean < summary.interval[1]
    assert summary.relative_mce is None


def test_the_table_for_a_paper_opens_with_each_corruption_and_the_means(result):
    summary, first = result.corruption_summary(), result.to_markdown().replace("\\_", "_").split("| transform")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in first.splitlines() if line.startswith("|")]
    figures = {"clean": 1, **summary.by_corruption, "mPC": summary.mean, "rPC": summary.relative, "mCE": summary.mce}
    assert dict(rows[2:]) == {name: f"{value:.1%}" for name, value in figures.items()}


def test_mce_is_the_papers_for_resnet_50(result):
    summary = result.corruption_summary()
    errors = np.multiply(RESNET_50, ALEXNET) / 1e4
    published = type(summary)(
        "imagenet", "accuracy", 0.761, dict(zip(summary.by_corruption, 1 - errors, strict=True)), None, [224, 224], True
    )
    assert published.mce == pytest.approx(0.767, abs=0.003)
    assert published.relative_mce == pytest.approx(1.05, abs=0.01)
    assert published.relative == pytest.approx((1 - errors.mean()) / 0.761)


def test_it_is_marked_and_never_ranked_even_after_saving(result, tmp_path):
    loaded = ts.load(result.save(tmp_path / "result"))
    assert loaded.corruption_summary() == result.corruption_summary()
    assert "made on the fly" in loaded.verdict()[-1]
    assert "made for images of 32 pixels, and these are 12 x 12" in " ".join(str(loaded).split())
    with pytest.raises(ts.ProtocolError, match="made on the fly"):
        ts.CompositionalResults(parts={"model": loaded}).compare_to_leaderboard("model", "cifar10", "corruptions")


def test_another_task_gives_mpc_and_rpc_of_its_own_metric():
    class Brightness(ts.tasks.Task):
        name, metrics = "brightness", ("score",)

        def loss(self, outputs, y):
            return outputs[:, 0]

        def correct(self, outputs, y):
            return outputs[:, 0] > 0.5

        def metric(self, name, statistics, y):
            return float(statistics["loss"].mean())

    swept = ts.sweep(lambda x: x.mean((2, 3)), X, Y, "cifar-c", [1, 0.8, 0.6, 0.5, 0.4, 0.2], task=Brightness())
    summary, mean = swept.corruption_summary("cifar"), float(swept.metric("score")[:, [0, 1, 2, 4, 5]].mean())
    assert (summary.mean, summary.relative) == pytest.approx((mean, mean / float(X[:, 0].mean())), rel=1e-5)
    assert summary.mce is None
    assert "rPC" in swept.verdict()[-1]


@pytest.mark.parametrize(("transforms", "intensities"), [(["cifar-c/fog"], None), ("cifar-c", [0, 1])])
def test_a_part_of_the_grid_gives_no_summary(transforms, intensities):
    with pytest.raises(ts.InputError, match="all 15"):
        ts.sweep(MODEL, X, Y, transforms, intensities).corruption_summary()


def test_one_flag_runs_it_with_no_attack(result, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    command = ["sweep", f"{models.__file__}:small_cnn", "--data", f"{tmp_path}/data.npz", "--corruptions", "cifar"]
    assert main([*command, "--out", f"{tmp_path}/result"]) == 0
    (swept,) = ts.load(tmp_path / "result").sweeps.values()
    assert swept.metadata["attack"] == "none"
    assert torch.equal(swept.correct, result.correct)
    assert f"mCE {result.corruption_summary().mce:.1%}" in " ".join(capsys.readouterr().out.split())
    for extra, message in [(["--severities", "1"], "sets the transforms"), (["--eps", "1/255"], "Add --attack")]:
        assert main([*command, *extra]) == 2
        assert message in capsys.readouterr().err
