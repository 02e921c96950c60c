"""Time and cost of a run, from a short timing of the actual model on the actual device."""

import time
from dataclasses import dataclass

import torch

from torchstress.core.checks import as_number
from torchstress.core.errors import ConfirmationRequired
from torchstress.core.text import duration

_A100_PER_HOUR = 2.78


@dataclass(frozen=True)
class Estimate:
    """The expected time and dollars of a run. `spent` has gone into the checks, the timing and stored shards."""

    seconds: float
    cost: float
    device: str
    spent: float = 0.0

    def __str__(self) -> str:
        price = f", ${self.cost:.2f}" if self.cost else ""
        spent = f" The checks took {duration(self.spent)} of that." if self.spent > max(self.seconds / 10, 5) else ""
        return f"Estimated from a short timing on {self.device}: {duration(self.seconds)}{price}.{spent}"


@dataclass(frozen=True)
class Budget:
    """Limits on a run's estimated time and cost. Above either, the run needs `confirm=True`.

    Args:
        hours: The limit on time.
        dollars: The limit on cost.
        price_per_hour: In dollars per device. By default $2.78 (a cloud A100) on CUDA, and 0 elsewhere.
    """

    hours: float = 1.0
    dollars: float = 5.0
    price_per_hour: float | None = None

    def __post_init__(self) -> None:
        as_number(self.hours, "hours")
        as_number(self.dollars, "dollars")
        as_number(self.price_per_hour or 0, "price_per_hour")

    def price(self, device: torch.device) -> float:
        """Dollars per hour on `device`."""
        if self.price_per_hour is not None:
            return self.price_per_hour
        return _A100_PER_HOUR if device.type == "cuda" else 0.0

    def approve(self, estimate: Estimate, *, confirm: bool) -> None:
        """Raise `ConfirmationRequired` if `estimate` is above the budget, unless `confirm` allows it."""
        if not confirm and (estimate.seconds > 3600 * self.hours or estimate.cost > self.dollars):
            raise ConfirmationRequired(
                f"{estimate} That is above the limit of {self.hours:g} h or ${self.dollars:g}. Pass confirm=True "
                "(--confirm) to run it, or use fewer samples or a cheaper attack."
            )


def now() -> float:
    return time.perf_counter()
