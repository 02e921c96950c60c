"""What a shift needs from a physics engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchstress.rl.config.spec import Resolved


@dataclass(frozen=True)
class Parameter:
    """Some numbers of a simulator. `read` and `write` take the simulator, so that a copy of it has its own."""

    name: str
    entities: frozenset[tuple[str, int]]
    """Two parameters that share one of these hold the same numbers."""
    read: Callable[[Any], np.ndarray]
    write: Callable[[Any, np.ndarray], None]
    floor: float = -np.inf
    """The lowest value that makes physical sense."""
    before_reset: bool = False
    """The task's own reset reads it."""


class Simulator:
    """The engine of an unwrapped environment."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def parameter(self, spec: Resolved, others: list[Resolved]) -> Parameter:
        """The parameter that `spec` edits, or the reason that it cannot. `others` are all shifts of the task."""
        raise NotImplementedError

    def settle(self) -> None:
        """Recompute what follows from the numbers that were written."""

    def observation(self) -> Any:
        """The task's observation of the present state, or None where it cannot be asked for."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around every reset and step of the task."""
        yield
