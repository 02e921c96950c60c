"""The search for the observation, within given limits, that moves a policy the most."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchstress.attacks.search.ascent import ascend
from torchstress.core import keys
from torchstress.core.rows import choose
from torchstress.rl.policy import Policy
from torchstress.threats.threat import Threat

# In radii. The first step can cross the ball to any corner; the last ones settle on a maximum inside it.
_FIRST_STEP, _LAST_STEP = 2.0, 0.25
_SHORT_STEPS = 0.25


@dataclass(frozen=True)
class _Box(Threat):
    """Limits of its own for every component of every row. A step of size 1 is the component's radius."""

    low: Tensor = field(kw_only=True)
    high: Tensor = field(kw_only=True)
    radius: Tensor = field(kw_only=True)

    def project(self, x: Tensor, candidate: Tensor, eps: Tensor) -> Tensor:
        return candidate.clamp(self.low, self.high)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * self.radius


class Found(NamedTuple):
    point: Tensor
    displacement: Tensor
    blind: Tensor
    """No start met a usable gradient, so the point is only the best of the random starts."""


def search(policy: Policy, x: Tensor, low: Tensor, high: Tensor, key: Tensor, *, steps: int, restarts: int) -> Found:
    """One ascent for all rows and restarts, with no wait for the device.

    Displacement has no gradient at `x`, and has a local maximum on either side of it. So the starts are random, in
    opposite pairs. Every other pair starts at corners and jumps between them, which is best where the actor is
    nearly linear; the rest start inside and take short steps, which is best where it bends.
    """
    n, shape = len(x), x.shape[1:]
    draw = keys.uniform(key, ((restarts + 1) // 2, *shape))
    share = torch.stack([draw, 1 - draw], 2).flatten(1, 2)[:, :restarts].flatten(0, 1).to(x.dtype)
    inside = (torch.arange(restarts, device=x.device) % 4 >= 2).repeat(n)
    reference, x, low, high = (
        rows[:, None].expand(n, restarts, *rows.shape[1:]).flatten(0, 1) for rows in (policy.outputs(x), x, low, high)
    )
    ascent = ascend(
        policy.engine,
        x,
        torch.lerp(low, high, choose(inside, share, share.round())),
        lambda outputs, rows: (policy.displacement(reference[rows], outputs), None),
        threat=_Box(bounds=None, low=low, high=high, radius=torch.maximum(high - x, x - low)),
        eps=torch.where(inside, _SHORT_STEPS, 1.0).to(x.dtype),
        step_sizes=[_FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (step / max(steps - 1, 1)) for step in range(steps)],
    )
    displacement, winner = ascent.value.view(n, restarts).max(1)
    point = ascent.best.index_select(0, torch.arange(n, device=x.device) * restarts + winner)
    return Found(point, displacement, (ascent.flat | ascent.non_finite).view(n, restarts).all(1))
