"""The progress bar. Its unit is the estimated time, and it moves with each batch read and each model call."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

from tqdm import tqdm

from torchstress.runtime.distributed import launched_rank
from torchstress.runtime.meter import Meter, metered
from torchstress.runtime.pace import JobPace, Pace

_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
_ALL_BUT_DONE = 0.99


class Progress:
    """Shows nothing before `start`, and only on rank 0. It reaches 100% when its `with` block ends well."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._per_second, self._lock = 0.0, threading.Lock()  # the next shard is read in a thread
        self._pace = Pace(())
        self._finished: dict[int, tuple[float, float]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.n = bar.total if error is None else bar.n
            bar.close()

    def start(self, label: str, seconds: float, done: float) -> None:
        """`seconds` of work are left, and the fraction `done` was found stored."""
        if launched_rank() == 0:
            self._per_second = (1 - done) / seconds if seconds else 0.0
            self._bar = tqdm(total=1.0, initial=done, desc=label, bar_format=_LAYOUT, smoothing=0, miniters=0)

    def follow(self, label: str, pace: Pace) -> None:
        """Turn to a run."""
        self._pace, self._finished = pace, {}
        if self._bar is not None:
            self._bar.set_description_str(label, refresh=False)

    def advance(self, seconds: float) -> None:
        if (bar := self._bar) is not None:
            with self._lock:
                bar.update(max(0.0, min(seconds * self._per_second, _ALL_BUT_DONE - bar.n)))

    def read(self, n_samples: int) -> None:
        self.advance(self._pace.reading * n_samples)

    @contextmanager
    def computing(self, job: int, span: range) -> Iterator[None]:
        """Around one job on one shard. The work of its finished shards corrects what is expected of this one."""
        if self._bar is None:
            yield
            return
        pace, (taken, expected) = self._pace.jobs[job], self._finished.get(job, (0.0, 0.0))
        seconds = pace.seconds(span)
        with self._following(pace, seconds, taken / expected if taken and expected else 1.0) as meter:
            yield
        self._finished[job] = taken + pace.worth(meter), expected + seconds

    def afterwards(self) -> AbstractContextManager[object]:
        """Around the work that follows the last shard."""
        pace = max(self._pace.jobs, key=lambda job: job.afterwards, default=JobPace())
        return self._following(pace, self._pace.afterwards)

    @contextmanager
    def _following(self, pace: JobPace, seconds: float, correction: float = 1.0) -> Iterator[Meter]:
        shown = 0.0

        def on_call(meter: Meter) -> None:
            nonlocal shown
            ratio = pace.worth(meter) / (seconds * correction) if seconds else 0.0
            share = ratio if ratio < 0.8 else 1 - 0.04 / (ratio - 0.6)  # it slows down, in case more is needed
            self.advance(seconds * (share - shown))
            shown = share

        with metered(on_call) as meter:
            yield meter
        self.advance(seconds * (1 - shown))
