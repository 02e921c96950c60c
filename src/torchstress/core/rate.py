"""A fraction of samples with its interval, as every result reports it."""

from typing import NamedTuple

from torch import Tensor

from torchstress.core import stats
from torchstress.core.text import percent_with_interval


class Rate(NamedTuple):
    """A fraction, and the ends of Wilson's 95% interval for it."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, mask: Tensor) -> "Rate":
        """The fraction of a bool `[N]` that is true; NaN if it is empty."""
        value = stats.share(mask)
        return cls(*map(float, (value, *stats.wilson_bounds(value, value.new_tensor(mask.shape[-1])))))

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    def columns(self, name: str) -> dict[str, float]:
        """For a result's `rows`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def text(self, digits: int = 1) -> str:
        return percent_with_interval(*self, digits=digits)
