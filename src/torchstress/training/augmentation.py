"""Fresh noise on every training step. Left alone, transforms and attacks give a row the same noise each time."""

import random
from typing import Any

import torch
from torch import Tensor, nn

from torchstress.core import keys
from torchstress.core.checks import as_count, as_number
from torchstress.runtime.adapters.normalization import Statistics, as_normalization
from torchstress.transforms.catalog import named_transforms
from torchstress.transforms.waveform import check_rates


def _as_step(step: int | None) -> int:
    return int(torch.randint(2**62, (), device="cpu")) if step is None else as_count(step, "step", 0)


def step_key(x: Tensor, step: int | None = None, *, seed: int = 0) -> Tensor:
    """Make keys for the `key=` of a transform or an attack, new for each step and each sample.

    The samples' content enters too, so ranks that share a seed do not share their noise.

    Args:
        x: The batch `[B, ...]`.
        step: The training step. With it no generator is read, so a resumed run repeats. Without it, one number is drawn
            from torch's global generator.
        seed: Another seed gives other keys.

    Returns:
        Integer keys `[B]`.

    Examples:
        >>> x = torch.rand(4, 3, 8, 8)
        >>> torch.equal(step_key(x, 7), step_key(x, 7)), torch.equal(step_key(x, 7), step_key(x, 8))
        (True, False)
    """
    return keys.fold(keys.content_key(x, seed), "step", _as_step(step), torch.arange(len(x), device=x.device))


class Augment(nn.Module):
    """Gives each sample of a batch one of `transforms`, at an intensity drawn uniformly up to `max_intensity`.

    Like a transform, it ignores train/eval mode and is differentiable. It refuses normalised images without
    `normalized_with`; on an accelerator only each transform's first batch is read for that, and no later step waits.
    Call it as `augment(x, step)`, with `step` as in `step_key`.

    Args:
        transforms: A list or dict of transforms or their names. The default is blur, noise, brightness and lowlight.
        max_intensity: The largest intensity, from 0 to 1.
        p: The probability that a sample is perturbed.
        seed: Picks another sequence of draws.
        normalized_with: `(mean, std)`, if the batch arrives normalised. It is perturbed as pixels.

    Examples:
        >>> Augment(["blur", "noise"], max_intensity=0.5)(torch.rand(4, 3, 8, 8), step=0).shape
        torch.Size([4, 3, 8, 8])
    """

    def __init__(
        self,
        transforms: Any = None,
        *,
        max_intensity: float = 1.0,
        p: float = 1.0,
        seed: int = 0,
        normalized_with: Statistics | None = None,
    ) -> None:
        super().__init__()
        self.transforms = nn.ModuleList(named_transforms(transforms).values())
        check_rates(self.transforms)
        self.max_intensity = as_number(max_intensity, "max_intensity", 0, 1)
        self.p = as_number(p, "p", 0, 1)
        self.seed = as_count(seed, "seed", 0)
        self.normalization = as_normalization(normalized_with)

    def forward(self, x: Tensor, step: int | None = None) -> Tensor:
        """Perturb a training batch.

        Args:
            x: The batch `[B, ...]`. Images are in [0, 1], unless `normalized_with` was given.
            step: The training step. With it no generator is read, so a resumed run repeats. Without it, one number is
                drawn from torch's global generator.

        Returns:
            The perturbed batch, in the same shape and units.
        """
        if self.normalization is None:
            return self._perturbed(x, step)
        pixels = self.normalization.undo(x)
        # As a change, so that rows which are left alone keep their values to the last bit.
        return x + self.normalization.scaled(self._perturbed(pixels, step) - pixels).to(x.dtype)

    def _perturbed(self, x: Tensor, step: int | None) -> Tensor:
        transforms: list[Any] = list(self.transforms)
        for transform in transforms:
            transform.check_input(x)
        step = _as_step(step)
        key = step_key(x, step, seed=self.seed)
        place, level, chance = keys.uniform(keys.fold(key, "augment"), (3,)).unbind(1)
        level = level * self.max_intensity * (chance < self.p)
        # Shuffled rows are dealt out in equal parts, whose sizes are known on the host. The first parts get the
        # rows left over, so the transforms are shuffled too.
        order = place.argsort()
        random.Random(f"{self.seed}/{step}").shuffle(transforms)
        parts = [
            transform(x[rows], level[rows], key=key[rows])
            for transform, rows in zip(transforms, order.tensor_split(len(transforms)), strict=True)
            if len(rows)
        ]
        return torch.cat(parts)[order.argsort()] if parts else x

    def extra_repr(self) -> str:
        return f"max_intensity={self.max_intensity}, p={self.p}, seed={self.seed}"
