import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_check import packing, run
from torchstress.core.errors import require

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its parts")


def test_the_whole_script_runs_from_a_packed_folder(shared_data, tmp_path):
    folder = tmp_path / "packed"
    assert run.main(["--pack", str(folder)]) == 0
    environment = os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "TORCHSTRESS_SHARED": "absent"}
    command = [run.ROOT / "scripts/gpu-check", "--rehearse", "--from", "packed", "--out", "table.md"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout == (tmp_path / "table.md").read_text()
    assert {line.split()[1] for line in done.stdout.splitlines()[4:]} == set(run.SECONDS)
    assert run.NOT_RUN not in done.stdout
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < packing.LIMIT == 40e6


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_check_that_fails_crashes_or_hangs_hides_no_other(monkeypatch, capsys):
    def after(trouble):
        return lambda tiny: [("before", lambda: ("1", run.OK)), ("trouble", trouble), ("after", lambda: ("2", run.OK))]

    parts = SimpleNamespace(
        job=after(lambda: 1 / 0),
        sweeps=after(lambda: os.kill(os.getpid(), signal.SIGKILL)),
        attacks=lambda tiny: time.sleep(600),
        corruptions=after(lambda: ("3", run.MISSED)),
    )
    monkeypatch.setitem(sys.modules, "benchmarks.gpu_check.parts", parts)
    monkeypatch.setitem(run.SECONDS, "attacks", 1)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert run.main(["--rehearse", *vars(parts)]) == 1
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row for row in rows if row[-1] == run.FAILED] == [
        ["job", "trouble", "ZeroDivisionError: division by zero", run.FAILED],
        ["sweeps", "the rest", "exit -9", run.FAILED],
        ["attacks", "the rest", "stopped after 1 s", run.FAILED],
    ]
    assert [row[0] for row in rows if row[-1] == run.OK] == ["job", "job", "sweeps", "corruptions", "corruptions"]
    assert run.main(["--rehearse", "corruptions"]) == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_row_is_written_before_the_next_check_ends(monkeypatch, tmp_path):
    def wait_for_the_first_row():
        while "first" not in (tmp_path / "table.md").read_text():
            time.sleep(0.01)
        return "seen", run.OK

    parts = SimpleNamespace(job=lambda tiny: [("first", lambda: ("1", run.OK)), ("second", wait_for_the_first_row)])
    monkeypatch.setitem(sys.modules, "benchmarks.gpu_check.parts", parts)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert run.main(["--rehearse", "job", "--out", str(tmp_path / "table.md")]) == 0


@pytest.mark.parametrize(
    ("cpu", "card", "verdict"),
    [
        ([1, 0.25], [1, 0.3], run.OK),
        ([1, 0.25], [1, 0.5], run.FAILED),
        ([1, 0.25], [1, torch.nan], run.FAILED),
        ([1.0, 1.0], [1.0, 1.0], run.FAILED),
    ],
)
def test_a_study_must_give_the_figures_of_the_cpu(cpu, card, verdict):
    from benchmarks.gpu_check.parts import agreement

    def study(device):
        return torch.tensor(cpu if device.type == "cpu" else card)

    assert agreement(study, torch.device("cuda"))[1] == verdict
    assert agreement(lambda _: require("absent", "detection"), torch.device("cuda")) == (
        "This needs absent",
        run.NOT_RUN,
    )


def test_the_parts_fit_a_short_loan_of_a_card():
    assert max(run.SECONDS.values()) < 8 * 60
