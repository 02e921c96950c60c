"""Runs `torchstress sweep` as a command that is killed part-way, started again, and compared with a whole run."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import torchstress as ts
from torchstress import cli


def stored_shards(folder):
    return {path.relative_to(folder): path.stat().st_mtime_ns for path in Path(folder).glob("*/*.safetensors")}


def killed_and_resumed(words, folder, environment=None):
    """The sweep, and how many shards were stored at the kill and at the end. Raises if the resume is not exact."""

    def arguments(name):
        places = "--checkpoint-dir", folder / name / "shards", "--out", folder / name / "result"
        return ["sweep", *map(str, [*words, *places]), "--confirm"]

    command, shards = [sys.executable, "-m", "torchstress", *arguments("resumed")], folder / "resumed" / "shards"
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not stored_shards(shards):
            time.sleep(0.005)
        process.kill()
    before = stored_shards(shards)
    assert process.returncode == -signal.SIGKILL, f"it ended by itself, with status {process.returncode}"
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    assert cli.main(arguments("whole")) == 0, "the uninterrupted run failed"

    after = stored_shards(shards)
    assert len(before) < len(after), "it was killed after its last shard"
    assert before.items() <= after.items(), "a stored shard was written again"
    assert after.keys() == stored_shards(folder / "whole" / "shards").keys(), "the stored shards were set aside"
    (resumed,), (whole,) = (ts.load(folder / name / "result").sweeps.values() for name in ("resumed", "whole"))
    torch.testing.assert_close(resumed.arrays, whole.arrays, rtol=0, atol=0, equal_nan=True)
    return resumed, len(before), len(after)
