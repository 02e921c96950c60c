"""Losses from resampling and compression."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstress.core.checks import as_count, as_number
from torchstress.core.rows import along
from torchstress.transforms.base import ImageTransform, Known
from torchstress.transforms.pixel_range import clamp_image

# The example quantisation tables of the JPEG standard (ITU-T T.81, annex K): quality 50.
_LUMA = """16 11 10 16 24 40 51 61   12 12 14 19 26 58 60 55     14 13 16 24 40 57 69 56
           14 17 22 29 51 87 80 62   18 22 37 56 68 109 103 77   24 35 55 64 81 104 113 92
           49 64 78 87 103 121 120 101   72 92 95 98 112 100 103 99"""
_CHROMA_CORNER = [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]


class Pixelate(ImageTransform):
    """Block averaging. Between whole block sizes, the two results are blended.

    Args:
        block_max: The side of a block in pixels at intensity 1. It is 1 at intensity 0.
    """

    takes_known_levels = True

    def __init__(self, block_max: int = 6) -> None:
        super().__init__()
        self.block_max = as_count(block_max, "block_max", 2)

    def physical(self, intensity: float) -> tuple[float, str]:
        return 1 + intensity * (self.block_max - 1), "block (pixels)"

    def perturb(self, x: Tensor, level: Tensor, key: Tensor, known: Known = None) -> Tensor:
        """As `Transform.perturb` of `x`, `level` and `key`, with work only for the levels that are `known` to occur."""
        size = 1 + level * (self.block_max - 1)
        lower = size.detach().floor().clamp_max(self.block_max - 1)
        blocks, out = list(range(2, self.block_max + 1)), x
        if known:  # a block that no row is near has no weight
            near = [block for block in blocks if any(abs(self.physical(value)[0] - block) < 1 for value in known)]
            blocks = near or blocks[:1]
        for block in blocks:
            weight = (lower == block) * (lower + 1 - size) + (lower + 1 == block) * (size - lower)
            coarse = F.avg_pool2d(x, (min(block, x.shape[2]), min(block, x.shape[3])), ceil_mode=True)
            blocky = coarse.repeat_interleave(block, 2).repeat_interleave(block, 3)
            out = out + along(weight, x) * (blocky[..., : x.shape[2], : x.shape[3]] - x)
        return clamp_image(out, x)


class JPEG(ImageTransform):
    """JPEG-like loss: the 8x8 DCT blocks of YCbCr, softly rounded.

    There is no chroma subsampling, which would not vanish at 0.

    Args:
        quality_min: The JPEG quality, from 1 to 100, at intensity 1. The quantisation steps grow with the intensity.
    """

    name = "jpeg"
    tables: Tensor

    def __init__(self, quality_min: float = 10.0) -> None:
        super().__init__()
        self.quality_min = as_number(quality_min, "quality_min", 1, 100)
        self.register_buffer("tables", quantisation_tables(), persistent=False)

    def perturb(self, x: Tensor, level: Tensor, key: Tensor) -> Tensor:
        height, width = x.shape[2:]
        colour = x.shape[1] == 3
        planes = F.pad(_to_ycbcr(x) if colour else x - 128 / 255, (0, -width % 8, 0, -height % 8), mode="replicate")
        blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
        basis = dct_basis(x)
        scale = 50 / self.quality_min if self.quality_min < 50 else 2 - self.quality_min / 50
        table = (self.tables.to(x.device)[: 3 if colour else 1] * scale).clamp_max(255).to(x.dtype) / 255
        step = along(level, blocks) * table[:, None, None]
        steps = basis @ blocks @ basis.T / (step + 1e-6)
        rest = steps - steps.detach().round()
        # Rounding removes `rest`; the power puts it back near +-1/2, so that there is no jump.
        change = basis.T @ (step * (0.5 * (2 * rest) ** 9 - rest)) @ basis
        change = change.transpose(3, 4).reshape(planes.shape)[..., :height, :width]
        return clamp_image(x + (_change_to_rgb(change) if colour else change), x)


def quantisation_tables() -> Tensor:
    """The steps `[3, 8, 8]` of Y, Cb and Cr at quality 50."""
    luma = torch.tensor([int(step) for step in _LUMA.split()]).view(8, 8)
    chroma = F.pad(torch.tensor(_CHROMA_CORNER), (0, 4, 0, 4), value=99)
    return torch.stack([luma, chroma, chroma])


def dct_basis(like: Tensor) -> Tensor:
    index = torch.arange(8, dtype=like.dtype, device=like.device)
    basis = ((2 * index + 1) * index[:, None] * (math.pi / 16)).cos() / 2
    return torch.where(index[:, None] == 0, basis / math.sqrt(2), basis)


def _to_ycbcr(x: Tensor) -> Tensor:
    red, green, blue = x.unbind(1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return torch.stack([luma - 128 / 255, (blue - luma) / 1.772, (red - luma) / 1.402], 1)


def _change_to_rgb(change: Tensor) -> Tensor:
    luma, blue, red = change.unbind(1)
    return torch.stack([luma + 1.402 * red, luma - 0.344136 * blue - 0.714136 * red, luma + 1.772 * blue], 1)
