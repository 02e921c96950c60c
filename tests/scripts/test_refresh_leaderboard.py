import hashlib
import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest

from torchstress.leaderboard.board import snapshot
from torchstress.leaderboard.protocols import CORRUPTIONS, PROTOCOLS

main = runpy.run_path(str(Path(__file__).parents[2] / "scripts/refresh_leaderboard.py"))["main"]
RECORD = {"clean_acc": "90", "reported": "89", "autoattack_acc": "50.5", "corruptions_acc": "70", "eps": "8/255"}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "upstream/model_info"
    for board in PROTOCOLS:
        (folder / board).mkdir(parents=True)
        (folder / board / "A.json").write_text(json.dumps(RECORD | {"external": "20"}))
        (folder / board / "B.json").write_text(json.dumps(RECORD | {"reported": "51"}))
    lines = [["", *(name for name in CORRUPTIONS for _ in range(5))], ["", *"12345" * 15], ["AlexNet", *["0.25"] * 75]]
    (folder / "imagenet/corruptions/unaggregated_results.csv").write_text("\n".join(map(",".join, lines)))
    return folder


def test_the_shipped_snapshot_is_what_the_script_builds(shared_data, tmp_path):
    out = tmp_path / "snapshot.json"
    assert main([str(shared_data / "robustbench_model_info"), "--date", "2025-02-05", "--out", str(out)]) == 0
    built = json.loads(out.read_text())
    # The snapshot of that date, which outlives a refresh as its hash.
    assert hashlib.sha256(json.dumps(built, sort_keys=True).encode()).hexdigest().startswith("154bde6cb7e34570")
    assert snapshot() == built or snapshot()["date"] > built["date"]
    assert (snapshot().keys(), snapshot()["boards"].keys()) == (built.keys(), built["boards"].keys())


def test_from_upstream_the_date_is_that_of_the_last_change_to_the_records(folder, tmp_path):
    def commit(day):
        git = ["git", "-C", folder.parent, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", day, "--no-gpg-sign"]):
            environment = os.environ | {"GIT_COMMITTER_DATE": f"{day}T12:00:00"}
            subprocess.run([*git, *command], check=True, capture_output=True, env=environment)

    commit("2024-03-04")
    (folder.parent / "README.md").write_text("later")
    commit("2025-06-07")
    assert main(["--upstream", str(folder.parent), "--out", str(tmp_path / "out.json")]) == 0
    built = json.loads((tmp_path / "out.json").read_text())
    assert built["date"] == "2024-03-04"
    assert [(entry["id"], entry["robust"]) for entry in built["boards"]["cifar10/Linf"]] == [("B", 50.5), ("A", 20)]
    assert built["alexnet_errors"]["fog"] == 0.75


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({k: v for k, v in RECORD.items() if k != "autoattack_acc"}), "'autoattack_acc' is missing"),
        (json.dumps(RECORD | {"best_acc": "3"}), "unknown fields ['best_acc']"),
        (json.dumps(RECORD | {"external": None}), "not a percentage"),
        (json.dumps(RECORD | {"autoattack_acc": "nan"}), "not a percentage"),
        (json.dumps(RECORD | {"unreliable": "no"}), "not true or false"),
        ("<html>", "B.json does not follow"),
    ],
)
def test_an_unknown_schema_is_refused_and_changes_nothing(folder, tmp_path, capsys, content, message):
    (folder / "cifar100/Linf/B.json").write_text(content)
    (out := tmp_path / "out.json").write_text("before")
    assert main([str(folder), "--date", "2025-01-01", "--out", str(out)]) == 2
    assert message in capsys.readouterr().err
    assert out.read_text() == "before"


def test_a_plain_folder_needs_its_date(folder, tmp_path, capsys):
    assert main([str(folder), "--out", str(tmp_path / "out.json")]) == 2
    assert "--date" in capsys.readouterr().err
