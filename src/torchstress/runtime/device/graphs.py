"""A model's forward and backward passes as CUDA graphs, for batches so small that launching is most of their cost."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchstress.core.outputs import Forward
from torchstress.runtime.device.memory import is_out_of_memory

Made = TypeVar("Made")

NOTE = "search_step"
_EAGER_CALLS = 2
"""A capture costs several passes, so it waits until a batch size has come back."""
# Relative to the norm. Atomic additions round differently each time, and a random model differs by far more.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 2e-2


class Graphs:
    """The graphs of an open engine. They hold nothing of a search, so they serve every attack and every shard.

    The first failure ends all capturing, and `notes["search_step"]` says how the passes ran.
    """

    def __init__(self, notes: dict[str, str]) -> None:
        self._notes, self._failure = notes, ""
        self._captured: dict[Hashable, _Captured] = {}
        self._calls: Counter[Hashable] = Counter()
        self._pool: _Pool | None = None

    def call(self, name: Hashable, forward: Forward, x: Tensor) -> Tensor:
        """`forward(x)`. Functions of one `name` must do the same. A backward pass must come before the next call."""
        key = name, x.shape, x.stride(), x.dtype, x.requires_grad
        self._calls[key] += 1
        if not self._failure and key not in self._captured and self._calls[key] > _EAGER_CALLS:
            self._capture(key, forward, x)
        return _Replay.apply(x, self._captured[key]) if key in self._captured else forward(x)

    def clear(self) -> None:
        """Graphs read the weights where they were, so they must go before the model moves."""
        self._captured.clear()
        self._calls.clear()
        self._pool = None

    def _capture(self, key: Hashable, forward: Forward, x: Tensor) -> None:
        try:
            if x.device.type != "cuda":
                raise RuntimeError(f"the device is {x.device.type}")
            with torch.cuda.device(x.device), torch.random.fork_rng([x.device]):
                self._pool = self._pool or _Pool()
                self._captured[key] = _Captured(self._pool, forward, x)
        except Exception as error:  # a fault of the model's own comes again in the eager pass
            reason = str(error).partition("\n")[0] or type(error).__name__
            self._failure = "memory ran out" if is_out_of_memory(error) else reason
            self.clear()
        self._notes[NOTE] = f"eager ({self._failure})" if self._failure else "CUDA graph"


class _Pool:
    """The memory that all graphs share: what one leaves there is copied out before another runs."""

    def __init__(self) -> None:
        # Freed memory is reused only on the stream that took it.
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def rehearse(self, work: Callable[[], Made]) -> Made:
        """On the side stream, as capturing needs. A wait for the device shows here, before it can spoil a capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream), _waits_refused():
                return work()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, work: Callable[[], Tensor]) -> tuple[Tensor, Any]:
        """What `work` returns, and the graph that fills it in. Capturing runs no kernel."""
        graph = torch.cuda.CUDAGraph()
        # "thread_local", as the thread that reads ahead may pin memory meanwhile.
        capturing = torch.cuda.graph(graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local")
        # After a spoilt capture torch stays on the side stream, and so would the caller's later work.
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            made = work()
        return made, graph


class _Captured:
    """The passes at one batch size. It raises unless they can be captured, and agree with eager ones."""

    def __init__(self, pool: _Pool, forward: Forward, x: Tensor) -> None:
        self.input = x.detach().clone()

        def output_at(point: Tensor) -> Tensor:
            return forward(point.clone())  # some models write to their input

        def eager(x: Tensor) -> tuple[Tensor, ...]:
            output = output_at(point := x.detach().requires_grad_(takes_gradient))
            # Of unequal weights, since the outputs of a softmax have a constant sum.
            weights = torch.arange(output.numel(), device=x.device).view(output.shape).to(output.dtype).cos()
            return output.detach(), weights, *(torch.autograd.grad(output, point, weights) if takes_gradient else ())

        takes_gradient = x.requires_grad
        pool.rehearse(lambda: eager(self.input))
        # Checked on the rows in another order, so that a capture which has kept a value of theirs is found.
        other = self.input.flip(0)
        output, self.weights, *gradient = eager(other)
        point = self.input.detach().requires_grad_(takes_gradient)
        made, self._forward = pool.capture(lambda: output_at(point))
        self.output = made.detach()
        if takes_gradient:
            self.gradient, self._backward = pool.capture(lambda: torch.autograd.grad(made, point, self.weights)[0])
        _check(self.forward(other), output, _OUTPUT_TOLERANCE)
        if takes_gradient:
            _check(self.backward(self.weights), gradient[0], _GRADIENT_TOLERANCE)

    def forward(self, x: Tensor) -> Tensor:
        self.input.copy_(x)
        self._forward.replay()
        return self.output.clone()

    def backward(self, weights: Tensor) -> Tensor:
        self.weights.copy_(weights)
        self._backward.replay()
        return self.gradient.clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, captured: _Captured) -> Tensor:
        ctx.captured = captured
        return captured.forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        return ctx.captured.backward(weights), None


def _check(replayed: Tensor, eager: Tensor, tolerance: float) -> None:
    replayed, eager = (values.double().nan_to_num(0.0, 0.0, 0.0) for values in (replayed, eager))
    if bool((replayed - eager).norm() > tolerance * eager.norm()):
        raise RuntimeError("a replayed pass differs from an eager one")


@contextmanager
def _waits_refused() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
