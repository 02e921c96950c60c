import csv
import json
import runpy
from datetime import date

import pytest

import torchstress as ts
from torchstress.leaderboard.board import snapshot
from torchstress.leaderboard.protocols import PROTOCOLS
from torchstress.leaderboard.result import mean_corruption_error

SHARED_RECORDS_DATE = "2025-02-05"


@pytest.fixture
def records(shared_data, monkeypatch, pytestconfig):
    """With the boards as they were on that date, however often the shipped snapshot has been refreshed since."""
    folder = shared_data / "robustbench_model_info"
    if ts.Leaderboard().date != SHARED_RECORDS_DATE:
        build = runpy.run_path(str(pytestconfig.rootpath / "scripts/refresh_leaderboard.py"))["build"]
        for name, part in build(folder, date.fromisoformat(SHARED_RECORDS_DATE)).items():
            monkeypatch.setitem(snapshot(), name, part)
    return folder


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_position_agrees_with_robustbench(records, name):
    def figure(path):
        record = json.loads(path.read_text())
        return float(record["corruptions_acc"] if "corr" in name else record.get("external", record["autoattack_acc"]))

    figures = {path.stem: figure(path) for path in (records / name).glob("*.json")}
    ordered, board = sorted(figures.values(), reverse=True), ts.Leaderboard(*name.split("/"))
    assert [figures[entry.name] for entry in board] == ordered
    for entry in board:
        assert entry.position == board.position_of(figures[entry.name] / 100) == ordered.index(figures[entry.name]) + 1


def test_known_places(records):
    board = ts.Leaderboard("CIFAR-10", "linf")
    assert [len(ts.Leaderboard(*name.split("/"))) for name in PROTOCOLS] == [99, 21, 23, 38, 13, 30, 12]
    assert (board[0].name, board[0].accuracy) == ("Bartoldson2024Adversarial_WRN-94-16", 0.7371)
    assert (board.position_of(0.6789), board.position_of(0.55)) == (9, 60)
    assert sum("eps 0.031" in entry.notes for entry in board) == 6
    assert sum("unreliable" in entry.notes for entry in board) == 2


def test_self_reported_figures_place_nobody(records):
    reported = {p.stem: float(json.loads(p.read_text())["reported"]) for p in (records / "cifar10/Linf").glob("*.json")}
    boasters = [entry for entry in ts.Leaderboard() if entry.accuracy < 0.02 and reported[entry.name] > 50]
    assert boasters
    assert all(entry.position > 90 for entry in boasters)


def test_mce_reproduces_the_published_figures(records):
    names, _, *rows = csv.reader((records / "imagenet/corruptions/unaggregated_results.csv").read_text().splitlines())
    published = {entry.name: entry.mce for entry in ts.Leaderboard("imagenet", "corruptions")}
    rows = [row for row in rows if row[0] in published]
    assert len(rows) >= 8
    for row in rows:
        means = {name: sum(float(v) for n, v in zip(names, row, strict=True) if n == name) / 5 for name in names[1:]}
        assert mean_corruption_error(means) == pytest.approx(published[row[0]], abs=6e-5)


@pytest.mark.parametrize("accuracy", [7.0, 55, -0.1, float("nan"), "high", None])
def test_only_shares_are_looked_up(accuracy):
    with pytest.raises(ts.InputError, match="fraction from 0 to 1"):
        ts.Leaderboard().position_of(accuracy)


def test_an_unknown_board_lists_the_seven():
    with pytest.raises(ts.InputError, match=r"cifar10/Linf.*imagenet/corruptions"):
        ts.Leaderboard("imagenet", "L2")
