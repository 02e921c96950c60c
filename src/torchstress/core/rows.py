"""Small helpers for tensors whose first axis is the row. None of them synchronises with the host."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstress.core.errors import InputError

_MOST_PIECES = 16
# Elements of the smallest piece: one that stays in a CPU's cache, and one that is worth a kernel's launch.
_HOST_PIECE, _DEVICE_PIECE = 2**16, 2**20


def working_dtype(x: Tensor) -> torch.dtype:
    """Perturbations are computed in float32, or in float64 where the input has it."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def as_working(x: Tensor, device: torch.device | None = None) -> Tensor:
    """Checked samples in their `working_dtype`. Token ids stay integers."""
    return x.to(device or x.device, x.dtype if x.dtype in (torch.int32, torch.int64) else working_dtype(x))


def per_row(value: float | Tensor, x: Tensor, name: str) -> Tensor:
    """A number, or one value per row, as `[B]` on the device of `x`."""
    if not isinstance(value, Tensor):
        if not hasattr(value, "__len__"):
            return torch.full((len(x),), float(value), dtype=working_dtype(x), device=x.device)
        value = torch.as_tensor(value)
    if value.numel() not in (1, len(x)):
        raise InputError(
            f"{name} has shape {list(value.shape)} for {len(x)} samples. Give one number, or one per sample."
        )
    value = value.to(x.device, working_dtype(x))
    return value if value.shape == x.shape[:1] else value.reshape(-1).expand(len(x))


def along(value: Tensor, x: Tensor) -> Tensor:
    """`[B]` shaped to broadcast against `x`."""
    return value.reshape(-1, *(1,) * (x.ndim - 1))


def choose(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` with one decision per row."""
    return torch.where(along(mask, if_true), if_true, if_false)


def piecewise(compute: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """`compute(x, *others)` for a function of each row alone, in pieces whose temporaries are small beside `x`."""
    count = min(_MOST_PIECES, x.shape[0], x.numel() // (_HOST_PIECE if x.is_cpu else _DEVICE_PIECE))
    if count < 2:
        return compute(x, *others)
    whole, size = None, -(-len(x) // count)
    for start in range(0, len(x), size):
        piece = compute(*(values[start : start + size] for values in (x, *others)))
        if whole is None:
            is_alike = piece.shape[1:] == x.shape[1:]  # then in the layout of `x`
            whole = torch.empty_like(x, dtype=piece.dtype) if is_alike else piece.new_empty(len(x), *piece.shape[1:])
        whole[start : start + size] = piece
    assert whole is not None
    return whole


def scaled(values: Tensor) -> Tensor:
    """Each row over its largest magnitude. A row of zeros stays as it is."""
    return values / along(values.flatten(1).abs().amax(1).clamp_min(1e-30), values)


def by_shape(shapes: Sequence[Any]) -> list[list[int]]:
    """The places of each shape. The commonest comes first, and of equally common ones the first to occur."""
    groups: dict[Any, list[int]] = {}
    for place, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(place)
    return sorted(groups.values(), key=len, reverse=True)


def scattered(count: int, total: int) -> list[int]:
    """`count` places in `range(total)`. Any stretch of them is spread over it, and `total` of them hold each once."""
    stride = next(step for step in itertools.count(max(1, round(0.618 * total))) if math.gcd(step, total) == 1)
    return [(place + 1) * stride % total for place in range(count)]
