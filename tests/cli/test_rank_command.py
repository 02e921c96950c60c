import json

import numpy as np
import pytest

import torchstress as ts
from tests.support import boards
from torchstress.cli import main

MODEL = f"{boards.__file__}:fragile"


@pytest.fixture
def data(tmp_path, monkeypatch):
    x, y = boards.labelled(boards.fragile(), 8, side=32)
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    with boards.small_boards(x, y):
        yield x, y


def test_rank_publish_and_verify(data, tmp_path, capsys):
    assert main(["rank", MODEL, "--data", "data.npz", "--bundle", "b.safetensors", "--submission", "s.json"]) == 0
    printed = capsys.readouterr()
    assert f"Rank:            {ts.Leaderboard().position_of(0)} against" in printed.out
    assert "wrote b.safetensors" in printed.err
    assert json.loads((tmp_path / "s.json").read_text())["clean_acc"] == "87.50"
    assert main(["rank", "b.safetensors", "--name", "Mine", "--latex", "t.tex", "--markdown", "t.md"]) == 0
    assert r"\textbf{Mine}" in (tmp_path / "t.tex").read_text()
    assert "**Mine**" in (tmp_path / "t.md").read_text()
    assert main(["rank", "b.safetensors", "--fail-under", "10%"]) == 1
    assert main(["rank", "b.safetensors", "--threat", "L2"]) == 2
    assert main(["verify", "b.safetensors", MODEL, "--data", "data.npz"]) == 0
    assert main(["verify", "b.safetensors", "--data", "data.npz", "--model", MODEL, "--normalize", "cifar10"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_trial_succeeds_without_a_rank(data, capsys):
    assert main(["rank", MODEL, "--data", "data.npz", "--n-examples", "2"]) == 0
    assert "n_samples=2, expected 8" in capsys.readouterr().out
    assert main(["rank", MODEL, "--data", "data.npz", "--n-examples", "2", "--latex", "t.tex"]) == 2


def test_a_run_on_other_data_is_saved_and_refused(data, tmp_path, capsys):
    np.savez("other.npz", x=data[0].flip(0).numpy(), y=data[1].flip(0).numpy())
    assert main(["rank", MODEL, "--data", "other.npz", "--out", "r.safetensors", "--markdown", "t.md"]) == 2
    assert "official order" in capsys.readouterr().err
    assert ts.load("r.safetensors").clean_accuracy == 0.875
    assert not (tmp_path / "t.md").exists()


def test_a_bundle_that_cannot_be_written_does_not_cost_the_result(data, monkeypatch, capsys):
    write = ts.core.records.write

    def no_room_for_the_bundle(path, record):
        if path.name == "b.safetensors":
            raise ts.StoreError("No space left.")
        return write(path, record)

    monkeypatch.setattr(ts.core.records, "write", no_room_for_the_bundle)
    assert main(["rank", MODEL, "--data", "data.npz", "--bundle", "b.safetensors", "--out", "r"]) == 2
    assert "87.50%" in capsys.readouterr().out
    assert ts.load("r").clean_accuracy == 0.875
