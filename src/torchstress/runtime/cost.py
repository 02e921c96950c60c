"""Time and cost of a run, from a short timing of the actual model on the actual device."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchstress.core.checks import as_number
from torchstress.core.errors import ConfirmationRequired
from torchstress.core.text import duration
from torchstress.runtime.placement import synchronize

_A100_PER_HOUR = 2.78


@dataclass(frozen=True)
class Estimate:
    """The expected time and cost of a run.

    Args:
        seconds: The time.
        cost: In dollars.
        device: The name of the device that was timed.
        spent: The part of `seconds` that has gone into the model checks, the timing and taking up stored shards.
    """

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
        """Look up the price of a device.

        Args:
            device: Where the run takes place.

        Returns:
            Dollars per hour.
        """
        if self.price_per_hour is not None:
            return self.price_per_hour
        return _A100_PER_HOUR if device.type == "cuda" else 0.0

    def approve(self, estimate: Estimate, *, confirm: bool) -> None:
        """Raise `ConfirmationRequired` if a run is above the budget.

        Args:
            estimate: The run's time and cost.
            confirm: Allow it in any case.
        """
        if not confirm and (estimate.seconds > 3600 * self.hours or estimate.cost > self.dollars):
            raise ConfirmationRequired(
                f"{estimate} That is above the limit of {self.hours:g} h or ${self.dollars:g}. Pass confirm=True "
                "(--confirm) to run it, or use fewer samples or a cheaper attack."
            )


def now() -> float:
    return time.perf_counter()


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Wall-clock time of `work`, the device's queue included."""
    synchronize(device)
    start = now()
    work()
    synchronize(device)
    return now() - start
