"""Work that releases the GIL, such as decoding and hashing, on this process's share of the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import joblib
from torch.utils.data import get_worker_info

from torchstress.core.turns import TURN

Item = TypeVar("Item")


def local_processes() -> int:
    """How many processes `torchrun` started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@cache
def _machine_cores() -> int:
    return int(joblib.cpu_count())  # unlike os.cpu_count, it minds the affinity and a container's quota


def usable_cores() -> int:
    workers = worker.num_workers if (worker := get_worker_info()) else 1
    return -(-_machine_cores() // (local_processes() * workers))


def in_threads(work: Callable[[int], Item], positions: Sequence[int]) -> list[Item]:
    if (threads := min(usable_cores(), len(positions))) <= 1:
        return list(map(work, positions))
    with ThreadPoolExecutor(threads, initializer=TURN.shared()) as pool:
        return list(pool.map(work, positions))
