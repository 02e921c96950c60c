"""A search's step, replayed as a CUDA graph where that agrees with running it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from torchstress.attacks.search.step import State
from torchstress.runtime.engine import Engine, Passes
from torchstress.runtime.meter import before_call

Compute = Callable[[], tuple[State, State]]
Commit = Callable[[State, State], None]
Made = TypeVar("Made")


class StepGraphs:
    """One pair of graphs for each batch size: the pure step, and the writing of its changes.

    The first failure ends all capturing, and `engine.notes["search_step"]` says how the steps ran.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._replays: dict[int, tuple[Callable[[], None], Callable[[], None], Passes]] = {}
        self._failure = ""
        self._memory: Any = None
        self._stream: Any = None

    def step(self, size: int, compute: Compute, commit: Commit) -> None:
        if not self._failure and size not in self._replays:
            try:
                self._prepare(size, compute, commit)
            except Exception as error:  # a fault of the model's own comes again in the eager step
                self._failure = str(error).partition("\n")[0] or type(error).__name__
                self._replays.clear()
            self.engine.notes["search_step"] = f"eager ({self._failure})" if self._failure else "CUDA graph"
        if self._failure:
            commit(*compute())
            return
        replay_compute, replay_commit, passes = self._replays[size]
        before_call(self.engine.passes)
        replay_compute()
        replay_commit()
        self.engine.passes.forward += passes.forward
        self.engine.passes.backward += passes.backward

    def _prepare(self, size: int, compute: Compute, commit: Commit) -> None:
        passes, before = self.engine.passes, replace(self.engine.passes)
        _, expected = compute()
        cost = Passes(passes.forward - before.forward, passes.backward - before.backward)
        self._warm_up(compute)
        (state, changes), replay_compute = self._capture(compute)
        replay_compute()
        for name, values in expected.items():
            if not torch.allclose(changes[name].double(), values.double(), rtol=1e-4, atol=1e-6, equal_nan=True):
                raise RuntimeError("a replayed step differs from an eager one")
        self._replays[size] = replay_compute, self._capture(lambda: commit(state, changes))[1], cost

    def _warm_up(self, work: Callable[[], object]) -> None:
        """On a side stream, as capturing needs. A wait for the device shows here, before it can spoil a capture."""
        if self.engine.device.type != "cuda":
            raise RuntimeError(f"the device is {self.engine.device.type}")
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream), _waits_refused():
                work()
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def _capture(self, work: Callable[[], Made]) -> tuple[Made, Callable[[], None]]:
        """What `work` returns, and the function that fills it in. Capturing runs no kernel."""
        graph = torch.cuda.CUDAGraph()
        # The graphs share their memory: each step's changes are written out before another step runs.
        # Freed memory is reused only on the stream that took it.
        if self._memory is None:
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # "thread_local", as the thread that reads ahead may pin memory meanwhile.
        with torch.cuda.graph(graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local"):
            made = work()
        return made, graph.replay


@contextmanager
def _waits_refused() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
