"""Bilinear resizing to a size for each row, with corners not aligned.

`interpolate` takes one size for all rows, and on CUDA its gradient is summed in no fixed order. Here both directions
are short weighted sums of whole lines, which repeat exactly.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGE = 128 * 128


def bilinear(x: Tensor, heights: Tensor, widths: Tensor, frame: tuple[int, ...]) -> Tensor:
    """`x` `[B, C, h, w]` at `heights` and `widths` `[B]`, in the top left corners of zeros `[B, C, *frame]`."""
    batch, channels, height, width = x.shape
    if x.device.type == "cpu" and frame[1] < 2 * width and height * width >= _LARGE:
        # Turning a source this large round costs more than all of interpolate, and a CPU may read the sizes.
        sizes = zip(x.split(1), heights.clamp_min(1).tolist(), widths.clamp_min(1).tolist(), strict=True)
        rows = [_framed(F.interpolate(row, (h, w), mode="bilinear"), frame) for row, h, w in sizes]
        return rows[0] if batch == 1 else torch.cat(rows)
    columns = _Lines.apply(x.reshape(batch, 1, -1, width).mT, widths, frame[1])
    return _Lines.apply(columns.mT.reshape(batch, channels, height, -1), heights, frame[0])


def _framed(x: Tensor, frame: tuple[int, ...]) -> Tensor:
    return x if x.shape[2:] == frame else F.pad(x, (0, frame[1] - x.shape[3], 0, frame[0] - x.shape[2]))


class _Lines(torch.autograd.Function):
    """Resizes the third of four axes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, own: Tensor, padded: int) -> Tensor:
        ctx.own, ctx.source = own, x.shape[2]
        place = _places(ctx.source, own, padded)
        lines = place.long()[..., None] + torch.arange(2, device=x.device)
        inside = torch.arange(padded, device=x.device) < own[:, None]
        return _weighted_sums(x, lines, (1 - (place[..., None] - lines).abs()) * inside[..., None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        own, source, padded = ctx.own, ctx.source, gradient.shape[2]
        place, sources = _places(source, own, padded), torch.arange(source, device=own.device).repeat(len(own), 1)
        # A source line reaches the lines within one of its own steps, which lie side by side.
        first = torch.searchsorted(place, sources.to(place.dtype) - 1, right=True)
        lines = first[..., None] + torch.arange(2 * padded // source + 2, device=own.device)
        reached = place.gather(1, lines.clamp_max(padded - 1).flatten(1)).view(lines.shape)
        weights = (1 - (reached - sources[..., None]).abs()).clamp_min(0) * (lines < own[:, None, None])
        return _weighted_sums(gradient, lines, weights), None, None


def _places(source: int, own: Tensor, padded: int) -> Tensor:
    """`[B, padded]`: where each line lies among the source's."""
    centres = torch.arange(padded, device=own.device) + 0.5
    return (centres * (source / own.clamp_min(1))[:, None] - 0.5).clamp(0, source - 1)


def _weighted_sums(x: Tensor, lines: Tensor, weights: Tensor) -> Tensor:
    """`[B, C, m, length]` from `x` `[B, C, n, length]`, with `lines` and `weights` `[B, m, terms]`."""
    batch, channels, count, length = x.shape
    starts = count * torch.arange(batch * channels, device=x.device).view(batch, channels, 1, 1)
    index = (starts + lines.clamp_max(count - 1)[:, None]).flatten(0, 2)
    weights = weights.to(x.dtype)[:, None].expand(-1, channels, -1, -1).flatten(0, 2)
    sums = F.embedding_bag(index, x.contiguous().view(-1, length), mode="sum", per_sample_weights=weights)
    return sums.view(batch, channels, -1, length)
