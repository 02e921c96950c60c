"""How a shift's intensity changes within an episode."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from torchstress.core.errors import InputError, unknown
from torchstress.rl.config.fields import Positive, Schema, Size, Text, mapping

_RAMP = {"type": (Text, ...), "start": (Size, 0.0), "end": (Size, 1.0)}
_TYPES = {
    "constant": Schema(type=(Text, "constant"), start=(Size, 1.0)),
    "linear": Schema(**_RAMP, t0=(Size, 0.0), t1=(Size, ...)),
    "step": Schema(**_RAMP, t1=(Size, ...)),
    "sine": Schema(**_RAMP, period=(Positive, ...)),
}


@dataclass(frozen=True)
class Schedule:
    """A multiplier as a function of the steps since the last reset.

    >>> Schedule.parse({"type": "linear", "t0": 1, "t1": 3})(np.arange(5)).tolist()
    [0.0, 0.0, 0.5, 1.0, 1.0]
    """

    type: str = "constant"
    start: float = 1.0
    end: float = 1.0
    t0: float = 0.0
    t1: float = 0.0
    period: float = 0.0

    @classmethod
    def parse(cls, given: Any) -> Self:
        given = mapping({"type": given} if isinstance(given, str) else given, "a schedule")
        if (kind := str(given.get("type", "constant"))) not in _TYPES:
            raise unknown("schedule type", kind, _TYPES)
        schedule = cls(**_TYPES[kind].read(given, f"a {kind} schedule"))
        if kind == "linear" and schedule.t1 <= schedule.t0:
            raise InputError(f"The schedule runs from step {schedule.t0:g} to {schedule.t1:g}. Give t1 above t0.")
        return schedule

    @property
    def extremes(self) -> tuple[float, ...]:
        return (self.start,) if self.type == "constant" else (self.start, self.end)

    def __call__(self, step: np.ndarray) -> np.ndarray:
        if self.type == "linear":
            progress = ((step - self.t0) / (self.t1 - self.t0)).clip(0, 1)
        elif self.type == "step":
            progress = (step >= self.t1).astype(float)
        elif self.type == "sine":
            progress = (1 + np.sin(2 * np.pi * step / self.period)) / 2
        else:
            progress = np.zeros(len(step))
        return (1 - progress) * self.start + progress * self.end
