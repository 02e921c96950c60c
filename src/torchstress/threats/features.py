"""A threat model in which each feature has its own unit, range and rules."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchstress.core.errors import InputError
from torchstress.core.rows import along, choose
from torchstress.threats.threat import STEP_SLACK, Threat

MISSING = -(2.0**126)
"""Stands for a missing value in encoded rows, so that they stay finite and their differences 0."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureThreat(Threat):
    """Every tensor has the shape of one row. A change of `unit` in a feature has size 1."""

    unit: Tensor
    low: Tensor
    high: Tensor
    may_rise: Tensor
    may_fall: Tensor
    whole: Tensor
    rounds: bool = True
    """If false, `project` lets whole features lie between their allowed values, as small gradient steps need."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def relaxed(self) -> "FeatureThreat":
        return replace(self, rounds=False)

    def units(self, x: Tensor) -> Tensor:
        return self.unit.to(x)

    def movable(self, x: Tensor) -> Tensor:
        return (self.may_rise | self.may_fall).to(x.device)

    def integers(self, x: Tensor) -> Tensor:
        return self.whole.to(x.device)

    def box(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # A transform may have taken a value out of its bounds: it then may stay there, or come nearer.
        present = x != MISSING  # a missing value is at no distance from any number, so it stays missing
        low = torch.where(self.may_fall.to(x.device) & present, self.low.to(x).minimum(x), x)
        high = torch.where(self.may_rise.to(x.device) & present, self.high.to(x).maximum(x), x)
        return low, high

    def check_rows(self, x: Tensor, eps: Tensor) -> None:
        if bool((self.integers(x) & (x != x.round())).any()):
            raise InputError(
                "A feature that the constraints keep whole holds a fraction before the attack. "
                "Round it in the transform, or take it off the integer and binary features."
            )

    def size(self, delta: Tensor) -> Tensor:
        return super().size(delta / self.units(delta))

    def clip(self, candidate: Tensor) -> Tensor:
        return candidate.clamp(self.low.to(candidate), self.high.to(candidate))

    def project(self, x: Tensor, candidate: Tensor, eps: Tensor) -> Tensor:
        whole = self.integers(x)
        reach = along(self.ball.reach(eps), x) * self.units(x)
        reach = torch.where(whole, (reach + STEP_SLACK).floor(), reach)
        # A sum with a large value can round outwards.
        low, high = x - reach, x + reach
        low, high = low.where(x - low <= reach, low.nextafter(x)), high.where(high - x <= reach, high.nextafter(x))
        candidate = candidate.clamp(*self.box(x))
        if self.rounds:
            candidate = torch.where(whole, candidate.round(), candidate)
        if not self.ball.is_box:
            size, unit = self.size(candidate - x), self.units(x)
            wanted = (candidate - x) / unit
            kept = self.ball.project(torch.zeros_like(x), wanted, eps, None)
            delta = torch.where(kept == wanted, candidate - x, kept * unit)
            delta = torch.where(whole, delta.trunc(), delta) if self.rounds else delta
            candidate = choose(size > eps * (1 + 4 * torch.finfo(x.dtype).eps), x + delta, candidate).clamp(
                *self.box(x)
            )
        return candidate.clamp(low, high)

    def contains(self, x: Tensor, candidate: Tensor, eps: Tensor) -> Tensor:
        low, high = self.box(x)
        obeys = (low <= candidate) & (candidate <= high)
        if self.rounds:
            obeys &= ~self.integers(x) | (candidate == candidate.round())
        return obeys.flatten(1).all(1) & (self.size(candidate - x) <= eps * (1 + 1e-6))

    def direction(self, gradient: Tensor) -> Tensor:
        unit = self.units(gradient)
        return self.ball.direction(gradient * unit * self.movable(gradient)) * unit

    def stride(self, gradient: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        return self.direction(gradient), length

    def random_point(self, x: Tensor, eps: Tensor, key: Tensor) -> Tensor:
        delta = self.ball.random_point(torch.zeros_like(x), eps, key, None)
        return self.project(x, x + delta * self.units(x), eps)
