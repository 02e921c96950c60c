"""Which batch sizes a search uses, and how often it waits for the device.

It all follows from counts, never from timing or from earlier searches, so that a shard repeats exactly.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch

LONGEST_BURST = 16
LARGEST_BATCH = 4096
_SIZES = (1, 2, 3, 4, 6, 8, 12, *(size << power for power in range(8) for size in (16, 20, 24, 28)))
"""Few, as cuDNN plans and CUDA graphs are made for each, and close enough that a batch is mostly real work."""
_LOOK = 0.3
"""What it costs to wait for the device and refill the pool, in calls of the model."""
_MOST_IDLE = 0.1
"""The expected fraction of a burst's slots that may fall idle, however cheap a row is."""
_AHEAD_PAYS = (0.7, 0.87)
"""Fractions of useful slots below which searches look half as far ahead, and above which twice as far."""


@dataclass(frozen=True)
class Batching:
    """With `fixed`, batches are padded to a few sizes from `smallest` up, and the host looks only between bursts.

    Otherwise each batch holds just the searches that are running, which is best on a CPU, where a look costs nothing
    and a call little.
    """

    fixed: bool
    smallest: int = 1


class Counts(NamedTuple):
    """Of a pool: the searches that are running, the most steps that one has left, and the steps that all have left."""

    running: int
    most_left: int
    all_left: int

    def joined(self, other: "Counts") -> "Counts":
        return Counts(
            self.running + other.running, max(self.most_left, other.most_left), self.all_left + other.all_left
        )


class Burst(NamedTuple):
    """`steps` calls, in each of which `searches` entries of the pool get `ahead` slots."""

    searches: int
    steps: int
    ahead: int = 1


class Planner:
    """Chooses a pool's bursts from the work that is left and from how quickly its searches have been ending.

    `call_rows` is the number of rows that take the device as long as one call of the model takes the host.
    """

    def __init__(self, batching: Batching, call_rows: int) -> None:
        self.batching, self.call_rows = batching, call_rows
        # Most searches end in a step or two, until the pool shows otherwise.
        self._ended, self._stepped = 1.0, 2.0
        self._ahead = self._trusted = 1
        self._last: tuple[Counts, Burst] | None = None

    def sizes(self, chunk_rows: int) -> list[int]:
        """The fixed batch sizes, in ascending order."""
        largest = min(chunk_rows, LARGEST_BATCH)
        return [*(size for size in _SIZES if self.batching.smallest <= size < largest), largest]

    def size(self, running: int, chunk_rows: int) -> int:
        """The rows of a batch for so many searches."""
        running = min(running, chunk_rows, LARGEST_BATCH)
        return next(size for size in self.sizes(chunk_rows) if size >= running) if self.batching.fixed else running

    def free_rows(self, chunk_rows: int) -> int:
        """A batch of up to so many rows costs about the same however many of them have work."""
        return min(2 * self.call_rows, chunk_rows) if self.batching.fixed else 0

    def plan(self, counts: Counts, chunk_rows: int, *, looks_ahead: bool = False) -> Burst:
        running, size = counts.running, self.size(counts.running, chunk_rows)
        if not self.batching.fixed:
            return Burst(size, LONGEST_BURST)
        room = self.free_rows(chunk_rows) // size if looks_ahead else 1
        self._ahead = min(self._ahead, 1 << max(room.bit_length() - 1, 0))
        ending = self._ended / self._stepped * min(size, running) * self._ahead
        # Searches that wait take over the slots of those that end. After that, a burst of n steps leaves about
        # ending * n^2 / 2 slots idle, which is weighed against the look that it saves.
        idle_pays = min(math.sqrt(2 * _LOOK * self.call_rows / ending), 2 * _MOST_IDLE * size * self._ahead / ending)
        steps = round(max(running - size, 0) / ending + idle_pays)
        needed = max(-(-counts.most_left // self._ahead), -(-counts.all_left // (size * self._ahead)))
        burst = Burst(size, max(1, min(steps, needed, self._trusted, LONGEST_BURST)), self._ahead)
        self._last = counts, burst
        return burst

    def learn(self, counts: Counts) -> None:
        """Take in the pool's counts after a burst, before anything is added to it."""
        if self._last is None:
            return
        (before, burst), self._last = self._last, None
        self._trusted = 2 * burst.steps
        stepped = burst.steps * min(burst.searches, (before.running + counts.running + 1) / 2)
        useful = (before.all_left - counts.all_left) / (stepped * burst.ahead)
        # Half an end is assumed, so that a quiet burst does not pass for a promise.
        self._ended = (self._ended + 0.5) / 2 + before.running - counts.running
        self._stepped = self._stepped / 2 + stepped * burst.ahead
        if useful < _AHEAD_PAYS[0]:
            self._ahead = max(1, burst.ahead // 2)
        elif useful > _AHEAD_PAYS[1]:
            self._ahead = 2 * burst.ahead


_CHOSEN: ContextVar[Batching | None] = ContextVar("batching", default=None)


def batching_for(device: torch.device) -> Batching:
    return _CHOSEN.get() or Batching(fixed=device.type != "cpu")


@contextmanager
def use_batching(batching: Batching) -> Iterator[None]:
    """Searches inside use `batching`, whatever their device. `Batching(fixed=True)` is a GPU's schedule."""
    token = _CHOSEN.set(batching)
    try:
        yield
    finally:
        _CHOSEN.reset(token)
