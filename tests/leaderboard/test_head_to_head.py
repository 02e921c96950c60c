import sys

import pytest
import torch

import torchstress as ts
from tests.support import boards
from torchstress.leaderboard.head_to_head import head_to_head
from torchstress.leaderboard.ranking import rank_result
from torchstress.leaderboard.verification import verify
from torchstress.loading import robustbench_zoo as zoo

GRID = {"env_strategies": ["noise"], "severities": [0, 1], "verbose": False}


@pytest.fixture
def contest(monkeypatch):
    """The user's model, its twin and a stranger, in place of the two best of the zoo."""
    model = boards.fragile()
    stand_ins = iter([boards.linear(seed=5, side=32), boards.fragile()])
    monkeypatch.setattr(sys.modules[head_to_head.__module__], "load_zoo_model", lambda name, **_: next(stand_ins))
    return head_to_head(model, *boards.labelled(model, 32, side=32), k=2, name="mine", attack="none", **GRID)


def test_the_top_of_the_board_is_ranked_with_a_paired_test(contest):
    first, second = [entry.name for entry in ts.Leaderboard() if entry.name in zoo.zoo_names("cifar10", "Linf")][:2]
    mine, twin, stranger = contest.standings
    assert [(row["position"], row["model"]) for row in contest.standings] == [(1, "mine"), (1, second), (3, first)]
    assert mine["accuracy"] == pytest.approx(float(contest.sweeps["mine"].accuracy[0, 1]))
    assert (twin["gain"], twin["worse"], stranger["worse"]) == (0, 0, 2)
    assert stranger["gain_high"] < 0
    assert f"cannot be told from that of {second}." in contest.verdict()[0]


def test_every_form_says_whose_data_it_is_and_none_is_ranked(contest, tmp_path):
    contest = ts.load(contest.save(tmp_path))
    cell = contest.get_result("mine", "noise", 1)
    for text in (
        str(contest),
        contest.to_markdown(),
        contest.to_latex(),
        contest.report(tmp_path / "r.html").read_text(),
    ):
        assert "data_source: user" in text.replace("\\", "")
    assert set(contest.to_dataframe()["data_source"]) == {"user"}
    assert contest.to_csv(tmp_path / "r.csv").read_text().count(",user") == 6
    assert "data_source" in str(cell)
    for refused in (contest, cell, contest.sweeps["mine"]):
        with pytest.raises(ts.ProtocolError, match="data_source: user"):
            rank_result(refused, "cifar10", "Linf")
    with pytest.raises(ts.ProtocolError, match="data_source: user"):
        contest.compare_to_leaderboard("mine", "cifar10", "Linf")
    with pytest.raises(ts.InputError, match="no evidence"):
        verify(contest, boards.fragile())


def test_a_real_zoo_model_from_a_local_file_meets_the_boards_attack(tmp_path):
    torch.manual_seed(0)
    torch.save(
        zoo._build(zoo._find("Rade2021Helper_R18_ddpm", "cifar10", "L2")).state_dict(), path := tmp_path / "w.pt"
    )
    model = boards.fragile()
    data, weights = boards.labelled(model, 2, side=32), {"Rade2021Helper_R18_ddpm": path}
    result = head_to_head(model, *data, threat="L2", weights=weights, attack="fgsm", **GRID)
    cell = result.get_result("Rade2021Helper_R18_ddpm", "noise", 1)
    assert (cell.attack, cell.norm, cell.eps) == ("fgsm", "L2", 0.5)


@pytest.mark.parametrize(
    ("name", "latex", "cell"),
    [
        (
            "<script>x</script>",
            r"\textless{}script\textgreater{}x\textless{}/script\textgreater{}",
            "<script>x</script>",
        ),
        ("=1+1", "=1+1", "'=1+1"),
    ],
)
def test_a_models_name_stays_text(monkeypatch, tmp_path, name, latex, cell):
    model = boards.fragile()
    monkeypatch.setattr(sys.modules[head_to_head.__module__], "load_zoo_model", lambda name, **_: boards.fragile())
    result = head_to_head(model, *boards.labelled(model, 4, side=32), k=1, name=name, attack="none", **GRID)
    assert latex in result.to_latex()
    assert f"\n{cell}," in result.to_csv(tmp_path / "r.csv").read_text().replace('"', "")
    assert "<script" not in result.report(tmp_path / "r.html").read_text()


def test_another_norm_does_not_take_the_boards_radius(monkeypatch):
    model = boards.fragile()
    monkeypatch.setattr(sys.modules[head_to_head.__module__], "load_zoo_model", lambda name, **_: boards.fragile())
    data = boards.labelled(model, 4, side=32)
    cell = head_to_head(model, *data, k=1, name="mine", attack="fgsm", norm="L2", **GRID).get_result("mine", "noise", 1)
    assert (cell.norm, cell.eps) == ("L2", 0.5)


def test_images_of_another_size_are_refused_before_any_download(monkeypatch):
    monkeypatch.setattr(sys.modules[head_to_head.__module__], "load_zoo_model", None)
    with pytest.raises(ts.InputError, match=r"take \[3, 32, 32\]"):
        head_to_head(boards.linear(), *boards.labelled(boards.linear()))
