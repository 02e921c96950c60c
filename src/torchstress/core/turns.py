"""Threads take turns to run.

A run changes what all threads share: its model's mode and device, the global generators, cuDNN's flags and the
warning filters.
"""

import os
import threading
from collections.abc import Callable
from functools import partial

from torchstress.core.errors import TorchstressError

_PATIENCE = 120.0  # seconds without a sign of life from the thread that has the turn


class _Thread(threading.local):
    depth = 0


class _Turn:
    """A context that waits for the other threads' runs. It may be nested."""

    def __init__(self) -> None:
        self.signs_of_life = 0
        self._lock, self._thread = threading.Lock(), _Thread()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_anew)

    def _start_anew(self) -> None:
        self._lock = threading.Lock()  # the thread that held it may not exist in a forked process
        if self.is_ours:
            self._lock.acquire()

    @property
    def is_ours(self) -> bool:
        return self._thread.depth > 0

    def __enter__(self) -> None:
        seen = self.signs_of_life
        while not (self._thread.depth or self._lock.acquire(timeout=_PATIENCE)):
            if seen == self.signs_of_life:
                raise TorchstressError(
                    f"A run in another thread has not called its model for {_PATIENCE:g} s, and may be waiting for "
                    "this one. Runs take turns, since they share the global random state. Start them one after "
                    "another, or in separate processes."
                )
            seen = self.signs_of_life
        self._thread.depth += 1
        self.signs_of_life += 1

    def __exit__(self, *_: object) -> None:
        self._thread.depth -= 1
        if not self._thread.depth:
            self._lock.release()

    def shared(self) -> Callable[[], None]:
        """The `initializer` for a pool whose threads work for this one, and so must not wait for it."""
        return partial(setattr, self._thread, "depth", self._thread.depth)


TURN = _Turn()
