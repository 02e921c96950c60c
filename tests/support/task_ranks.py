"""An attacked sweep of each task, for torchrun: `-m tests.support.task_ranks FOLDER`."""

import os
import sys

import torchstress as ts
from tests.support.detection import Rectangles, scenes
from tests.support.tasks import CASES


def sweeps():
    options = {"attack": ts.attacks.PGD(0.02, steps=2), "shard_size": 2}
    for task, case in {**CASES, "detection": lambda: (Rectangles(), *scenes())}.items():
        yield task, ts.sweep(*case(), ["fog", "rotation"], [0, 1], task=task, **options)


if __name__ == "__main__":
    for task, result in sweeps():
        result.save(f"{sys.argv[1]}/{task}-{os.environ['RANK']}.safetensors")
