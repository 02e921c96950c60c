"""What an attacker may do to a row."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchstress.core import checks
from torchstress.core.errors import InputError
from torchstress.core.rows import piecewise, scaled
from torchstress.threats.norms import NORMS, Norm, as_norm, clip

__all__ = ["Threat"]

_JUMP = 16.0
"""In widths of the box: a pixel that is worth changing is best changed all the way."""
STEP_SLACK = 1e-9
"""Added before rounding down to whole steps: 0.29 of a range of 100 is 29 steps, not 28.999999999999996."""


@dataclass(frozen=True)
class Threat:
    """A threat model: a norm ball intersected with the bounds of valid inputs.

    Args:
        norm: A name or a `Norm`. Afterwards the attribute holds the name.
        bounds: The range `(low, high)` of valid values, or None.
        ball: The `Norm`. It is set from `norm`.
    """

    norm: Any = "Linf"
    bounds: tuple[float, float] | None = (0.0, 1.0)
    ball: Norm = field(default=NORMS["Linf"], kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.norm != self.ball.name:  # a copy brings its ball along, which may be the user's own
            object.__setattr__(self, "ball", as_norm(self.norm))
        object.__setattr__(self, "norm", self.ball.name)
        if self.bounds is not None:
            low, high = self.bounds
            if not low < high:
                raise InputError(f"bounds is {self.bounds}. Give (low, high) with low < high, or None.")
            object.__setattr__(self, "bounds", (float(low), float(high)))

    @property
    def is_relative(self) -> bool:
        """Whether eps is a multiple of `ball.unit(x)`. A search then gets `absolute`, and radii in its units."""
        return self.ball.absolute is not self.ball

    @property
    def absolute(self) -> "Threat":
        """The same threat model with eps in input units, where the norm is relative to each sample."""
        return replace(self, norm=self.ball.absolute) if self.is_relative else self

    def check_eps(self, eps: Tensor) -> None:
        """Refuse radii that are negative, not finite or wider than the bounds. This waits for the device.

        Args:
            eps: Radii `[B]`.
        """
        radii = sorted((checks.as_number(radius, "eps") for radius in set(eps.flatten().tolist())), reverse=True)
        self.ball.check_eps(radii[0], self.bounds)
        if uneven := next((radius for radius in radii if radius % 1 and self.ball.round_eps(radius) != radius), None):
            raise InputError(f"eps is {uneven:g}, but {self.norm} counts what may change. Give a whole number.")

    def check_rows(self, x: Tensor) -> None:
        """Refuse samples from which no allowed point can be reached.

        Args:
            x: Clean samples `[B, ...]`.
        """

    def box(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the limits that hold whatever eps is.

        Args:
            x: Clean samples `[B, ...]`.

        Returns:
            The lowest and the highest value `[B, ...]` of each entry.
        """
        low, high = self.bounds or (-torch.inf, torch.inf)
        return x.new_full((), low).expand_as(x), x.new_full((), high).expand_as(x)

    def units(self, x: Tensor) -> Tensor:
        """Give the change in each feature that has size 1.

        Args:
            x: Clean samples `[B, ...]`.

        Returns:
            A tensor that broadcasts against `x`.
        """
        return x.new_ones(())

    def movable(self, x: Tensor) -> Tensor:
        """Say which features may change at all.

        Args:
            x: Clean samples `[B, ...]`.

        Returns:
            A mask in the shape of one sample.
        """
        return x.new_ones(x.shape[1:], dtype=torch.bool)

    def integers(self, x: Tensor) -> Tensor:
        """Say which features take only whole values.

        Args:
            x: Clean samples `[B, ...]`.

        Returns:
            A mask that broadcasts against `x`.
        """
        return x.new_zeros((), dtype=torch.bool)

    def size(self, delta: Tensor) -> Tensor:
        """Measure perturbations.

        Args:
            delta: Perturbations `[B, ...]`.

        Returns:
            The norm `[B]` of each.
        """
        return self.ball.size(delta)

    def clip(self, candidate: Tensor) -> Tensor:
        """Clip to the bounds.

        Args:
            candidate: Perturbed samples `[B, ...]`.

        Returns:
            The clipped samples.
        """
        return clip(candidate, self.bounds)

    def project(self, x: Tensor, candidate: Tensor, eps: Tensor) -> Tensor:
        """Move each candidate into the threat model.

        Args:
            x: Clean samples `[B, ...]`.
            candidate: Perturbed samples `[B, ...]`.
            eps: Radii `[B]`.

        Returns:
            Allowed points `[B, ...]`. One that was allowed already is unchanged.
        """
        if self.ball.is_sparse:  # sorting holds up to 20 times the rows
            return piecewise(lambda x, point, eps: self.ball.project(x, point, eps, self.bounds), x, candidate, eps)
        return self.ball.project(x, candidate, eps, self.bounds)

    def contains(self, x: Tensor, candidate: Tensor, eps: Tensor) -> Tensor:
        """Test whether each candidate is allowed, up to float32 rounding.

        Args:
            x: Clean samples `[B, ...]`.
            candidate: Perturbed samples `[B, ...]`.
            eps: Radii `[B]`.

        Returns:
            Bool `[B]`.
        """
        inside = self.size(candidate - x) <= eps * (1 + 1e-5) + 1e-6
        return inside & (self.clip(candidate) == candidate).flatten(1).all(1)

    def direction(self, gradient: Tensor) -> Tensor:
        """Find the steepest step of size 1.

        Args:
            gradient: The gradient `[B, ...]` of the loss in the input.

        Returns:
            The steps `[B, ...]`.
        """
        return self.ball.direction(gradient)

    def stride(self, gradient: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Give a step that is to be projected.

        In a sparse norm the steepest step moves a single value, and a search would need hundreds of them.

        Args:
            gradient: The gradient `[B, ...]` of the loss in the input.
            length: The step's nominal length `[B]`.

        Returns:
            A direction `[B, ...]`, and the factor `[B]` for it.
        """
        if not self.ball.is_sparse:
            return self.direction(gradient), length
        width = math.inf if self.bounds is None else self.bounds[1] - self.bounds[0]
        direction = scaled(gradient)
        if self.ball.counts:
            return direction, torch.full_like(length, _JUMP * (width if math.isfinite(width) else 1.0))
        return direction, length.clamp_max(width)

    def random_point(self, x: Tensor, eps: Tensor, key: Tensor) -> Tensor:
        """Draw from the ball (uniformly, in Linf, L2 and L1), then clip.

        Args:
            x: Clean samples `[B, ...]`.
            eps: Radii `[B]`.
            key: Integer keys `[B]`, which decide the draw.

        Returns:
            Allowed points `[B, ...]`.
        """
        return piecewise(lambda x, eps, key: self.ball.random_point(x, eps, key, self.bounds), x, eps, key)
