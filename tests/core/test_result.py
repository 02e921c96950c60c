import csv
import errno
import importlib
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import torchstress as ts
from tests.support.models import classified
from torchstress.core import records
from torchstress.core.result import _KINDS
from torchstress.studies.sweep.result import SweepResult

STORED = Path(__file__).parents[1] / "formats"


@pytest.fixture(scope="module")
def result():
    return ts.sweep(*classified(8), ["blur"], [0, 1], name="=1+1")


@pytest.mark.parametrize("name", ["folder", "file.safetensors", "deep/down/file.json"])
def test_saving_loses_nothing(result, tmp_path, name):
    result.save(tmp_path / name)
    loaded = ts.load(tmp_path / name)
    assert type(loaded) is SweepResult
    assert (loaded.axes, loaded.metadata, loaded.provenance) == (result.axes, result.metadata, result.provenance)
    torch.testing.assert_close(loaded.arrays, result.arrays, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"<html>", "another kind"),
        (lambda data: safetensors.torch.save({"weight": torch.ones(1)}), "another kind"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"blur", b"blue"), "checksum"),
        (lambda data: data.replace(b'"torchstress":"1"', b'"torchstress":"9"'), "Upgrade"),
    ],
)
def test_a_damaged_file_is_refused(result, tmp_path, damage, message):
    path = result.save(tmp_path / "result.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ts.StoreError, match=message):
        ts.load(path)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = records.write_atomic(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ts.StoreError, match="No space left"):
        records.write_atomic(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(result, tmp_path):
    with result.to_csv(tmp_path / "table.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["model"] for row in rows] == ["'=1+1"] * 2
    assert [float(row["accuracy"]) for row in rows] == result.accuracy[0].tolist()


@pytest.mark.parametrize("path", sorted(STORED.glob("v*/*.*.safetensors")), ids=lambda path: path.stem)
def test_stored_examples_open_whole(path, tmp_path):
    stored = ts.load(path)
    assert stored.kind == path.stem
    assert str(stored)
    first, again = records.read(path).arrays, records.read(stored.save(tmp_path)).arrays
    assert records.digest({name: again[name] for name in first}) == records.digest(first)
    assert all(name.endswith("metrics") for name in again.keys() - first.keys())  # which old sweeps lack


def test_a_stored_experiment_keeps_its_values():
    results = ts.CompositionalResults.load(STORED / "v1" / "vision.compositional.safetensors")
    assert results.get_result("cnn", "blur", 0).accuracy == 1
    assert results.get_result("cnn", "blur", 1).predictions.tolist() == [5, 7, 1, 5, 7, 1]


def test_every_kind_has_a_stored_example():
    for study in ("audio", "params", "rl", "security"):
        importlib.import_module(f"torchstress.{study}")
    ours = {kind for kind, cls in _KINDS.items() if cls.__module__.startswith("torchstress.")}
    assert ours <= {path.stem for path in STORED.glob("v*/*.safetensors")}
