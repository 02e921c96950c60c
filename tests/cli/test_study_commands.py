"""evaluate, curve, worst-case and transfer, on models whose answers are known in closed form."""

import shlex

import numpy as np
import pytest
import torch
from PIL import Image

import torchstress as ts
from torchstress.cli import main

GREYS = [0.45, 0.55, 0.65, 0.75]
MODELS = """
import torch

def brighter_than(level, weights):
    layer = torch.nn.Linear(192, 2)
    layer.weight.data = torch.stack([10 * weights / weights.sum(), torch.zeros(192)])
    layer.bias.data = torch.tensor([0, 10 * level])
    return torch.nn.Sequential(torch.nn.Flatten(), layer)

def whole():
    return brighter_than(0.4, torch.ones(192))

def red():
    return brighter_than(0.4, (torch.arange(192) < 64).float())
"""

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command on four grey images. Each model is right while the mean of what it sees is above 0.4."""
    monkeypatch.chdir(tmp_path)
    np.savez("grey.npz", x=np.ones((4, 3, 8, 8), "float32") * np.float32(GREYS)[:, None, None, None], y=[0] * 4)
    (tmp_path / "net.py").write_text(MODELS)

    def run(line):
        command, *words = shlex.split(line)
        return main([command, "--data", "grey.npz", "--quiet", "--out", "result", *words])

    return run


def test_evaluate_gives_the_accuracy_under_each_threat(run, capsys):
    assert run("evaluate net.py:whole --threats Linf:0.1 L2:2.5 --fail-under 50%") == 0  # 2.5 / 192 ** 0.5 is 0.18
    result = ts.load("result")
    assert (result.accuracy.tolist(), result.union_accuracy) == ([0.75, 0.5], 0.5)
    assert "union" in capsys.readouterr().out
    assert run("evaluate net.py:whole --eps 0.3 --attack pgd --target 1 --fail-under 50%") == 1
    assert ts.load("result").rows()[0]["targeted_success_rate"] == 0.75


def test_the_curve_finds_each_distance_to_the_boundary(run):
    assert run("curve net.py:whole --eps 0.1 0.2,0.3 --cuda-graph --fail-under 25%") == 0
    curve = ts.load("result")
    assert curve.accuracy.tolist() == [1, 0.75, 0.5, 0.25]
    assert curve.radius[:3].tolist() == pytest.approx([0.05, 0.15, 0.25], abs=0.005)
    assert curve.provenance["data"] == "grey.npz"
    assert run("curve net.py:whole --eps 0.32 --attack pgd --steps 10 --fail-under 30%") == 1
    assert ts.load("result").eps == pytest.approx([0.04 * step for step in range(9)])


def test_the_worst_case_keeps_within_the_limits(run):
    x = torch.from_numpy(np.load("grey.npz")["x"])
    darkest = ts.transforms.get_all_perturbations()["lowlight"](x, 0.3).mean((1, 2, 3))
    expected = (darkest > 0.4).tolist()
    assert set(expected) == {False, True}
    assert run("worst-case net.py:whole --transforms lowlight,blur --limits lowlight=0.1:0.3 blur=0.2") == 0
    result = ts.load("result")
    assert (result.correct.tolist(), result.metadata["limits"]) == (expected, [[0.1, 0.3], [0, 0.2]])
    assert run("worst-case net.py:whole --transforms blur --limits 0.1 --eps 0.2 --fail-under 60%") == 1
    assert ts.load("result").correct.tolist() == [False, False, True, True]


def test_an_example_transfers_as_far_as_the_victim_sees_it(run):
    assert run("transfer net.py:whole net.py:red --eps 0.2 --steps 10") == 0
    assert ts.load("result").accuracy.tolist() == [[0.5, 0.5], [0.75, 0.5]]
    assert run("transfer net.py:whole net.py:red --eps 0.2 --attack fgsm --sources net.py:red") == 0
    assert ts.load("result").accuracy.tolist() == [[0.75, 0.5]]


def test_transfer_reads_a_folder_once_for_models_alike(run, tmp_path):
    for folder, grey in (("0", 0.55), ("1", 0.1)):
        (tmp_path / "images" / folder).mkdir(parents=True)
        Image.new("RGB", (8, 8), (round(255 * grey),) * 3).save(tmp_path / "images" / folder / "a.png")
    assert run("transfer net.py:whole net.py:red --eps 0.2 --attack fgsm --data images") == 0
    assert ts.load("result").accuracy.tolist() == [[0.5, 0.5], [1, 0.5]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate net.py:whole --threats Linf:0.1 --eps 0.1", "its own norm and eps"),
        ("evaluate net.py:whole --threats Linf:much", "not a number"),
        ("curve net.py:whole --model net.py:red", "one model"),
        ("curve net.py:whole --eps 0,1", "decimal mark"),
        ("worst-case net.py:whole --limits 0,5", "Write it like 0.5"),
        ("worst-case net.py:whole --limits 0.5 blur=0.2", "Write it like 0.5"),
        ("worst-case net.py:whole --limits blurr=0.2", "Did you mean 'blur'"),
        ("transfer net.py:whole", "two models"),
        ("transfer net.py:whole net.py:red --attack fast", "boundary"),
        ("transfer net.py:whole net.py:red --sources red", "Unknown source 'red'"),
    ],
)
def test_what_cannot_give_a_number_is_refused(run, capsys, line, message):
    assert run(line) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "agreement"),
    [
        ("curve net.py:whole --eps 0.1 0.2", [1, 0.75, 0.5]),
        ("worst-case net.py:whole --transforms blur --limits 0.1 --eps 0.2", 0.5),
    ],
)
def test_without_labels_the_figure_is_agreement(run, line, agreement):
    np.savez("bare.npz", x=np.load("grey.npz")["x"])
    assert run(f"{line} --data bare.npz --unlabelled") == 0
    assert torch.as_tensor(ts.load("result").accuracy).tolist() == agreement


def test_a_diagnosis_needs_no_labels(run):
    np.savez("bare.npz", x=np.load("grey.npz")["x"])
    assert main(["diagnose", "net.py:whole", "--data", "bare.npz", "--unlabelled", "--out", "result"]) == 0
    assert ts.load("result").checks["zero-gradients"] == "passed"
