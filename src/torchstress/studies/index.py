"""The robustness index with its interval."""

import math
from typing import NamedTuple

from torch import Tensor

from torchstress.core import stats


class Index(NamedTuple):
    """0.5 mean + 0.3 P75 + 0.2 P95 of omega, lower being more robust, and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "n/a"
        return f"{self.value:.4g}" + ("" if math.isnan(self.low) else f" ({self.low:.4g} to {self.high:.4g})")


def index_value(omega: Tensor) -> float:
    """NaN, never a perfect 0, where there is nothing to measure."""
    return float(stats.robustness_index(omega.flatten())) if omega.numel() else math.nan


def index_with_interval(omega: Tensor) -> Index:
    """`omega` is `[..., N]`. Whole samples are resampled, since one sample's conditions are not independent."""
    if omega.numel() == 0 or omega.shape[-1] < 2:
        return Index(index_value(omega), math.nan, math.nan)
    return Index(index_value(omega), *stats.bootstrap_interval(omega, stats.robustness_index))
