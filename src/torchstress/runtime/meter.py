"""Follows the model calls of a piece of work from the host, without waiting for the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from torchstress.core.turns import TURN


@dataclass
class Passes:
    """Rows sent through the model. A gradient is one pass of each kind."""

    forward: int = 0
    backward: int = 0

    @property
    def total(self) -> int:
        return self.forward + self.backward


class Meter:
    """The calls and passes of all engines since `metered` began. `on_call` runs before each call."""

    def __init__(self, on_call: Callable[["Meter"], object]) -> None:
        self.calls, self._on_call = 0, on_call
        self._counts: dict[int, tuple[Passes, Passes]] = {}

    @property
    def forward(self) -> int:
        return sum(now.forward - before.forward for now, before in self._counts.values())

    @property
    def passes(self) -> int:
        return sum(now.total - before.total for now, before in self._counts.values())

    def note(self, passes: Passes) -> None:
        if id(passes) not in self._counts:
            self._counts[id(passes)] = passes, replace(passes)
        self._on_call(self)
        self.calls += 1

    def take_back(self) -> None:
        """Set the engines' counts to what they were."""
        for now, before in self._counts.values():
            now.forward, now.backward = before.forward, before.backward


_METER: ContextVar[Meter | None] = ContextVar("meter", default=None)


@contextmanager
def metered(on_call: Callable[[Meter], object]) -> Iterator[Meter]:
    token = _METER.set(meter := Meter(on_call))
    try:
        yield meter
    finally:
        _METER.reset(token)


def before_call(passes: Passes) -> None:
    """For whatever runs a model and counts that in `passes`."""
    TURN.signs_of_life += 1
    if (meter := _METER.get()) is not None:
        meter.note(passes)
