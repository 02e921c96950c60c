"""The first level at which something happens, for many rows at once."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchstress.core.checks import as_number
from torchstress.core.errors import InputError

_MOST_HALVINGS = 64


def first_crossing(
    crossed: Callable[[Tensor, Tensor], Tensor],
    grid: Tensor,
    tolerance: float,
    *,
    scanned: Tensor | None = None,
) -> Tensor:
    """Scan ascending levels `grid` `[N, K]`, then bisect each sample's first crossing to a width of `tolerance`.

    It gives the lowest level `[N]` that was seen to cross, and infinity where none did.
    `crossed` takes levels `[M]` and the sample `[M]` of each, and returns bool `[M]`. It is called once per halving,
    and for the scan unless its answers are `scanned` already. A crossing that ends before the next level is missed.

    >>> onset = torch.tensor([0.3, 2.0])
    >>> grid = torch.linspace(0, 1, 5).expand(2, -1)
    >>> first_crossing(lambda levels, rows: levels >= onset[rows], grid, 0.02)
    tensor([0.3125,    inf])
    """
    if as_number(tolerance, "tolerance") == 0:
        raise InputError("tolerance is 0, which no search reaches. Give a positive number.")
    if grid.ndim != 2 or grid.shape[1] == 0 or not bool(grid.isfinite().all() & (grid.diff(dim=1) >= 0).all()):
        raise InputError(f"The grid has shape {list(grid.shape)}. Give finite levels [N, levels] that ascend.")
    n_rows, n_levels = grid.shape
    if scanned is None:
        every_row = torch.arange(n_rows, device=grid.device).repeat_interleave(n_levels)
        scanned = crossed(grid.reshape(-1), every_row).reshape(grid.shape)
    scanned = scanned.to(grid.device)

    first = (scanned.cumsum(1) == 0).sum(1, keepdim=True)  # n_levels where nothing crosses
    edges = torch.cat([torch.full_like(grid[:, :1], math.nan), grid, torch.full_like(grid[:, :1], math.inf)], dim=1)
    below, level = edges.gather(1, first)[:, 0], edges.gather(1, first + 1)[:, 0]

    rows = (level.isfinite() & (level - below > tolerance)).nonzero()[:, 0]
    if len(rows):
        low, high = below[rows], level[rows]
        for _ in range(min(_MOST_HALVINGS, math.ceil(math.log2(float((high - low).max()) / tolerance)))):
            middle = (low + high) / 2
            hit = crossed(middle, rows).to(grid.device)
            wide = high - low > tolerance  # a row's answer must not depend on the other rows' brackets
            low, high = torch.where(wide & ~hit, middle, low), torch.where(wide & hit, middle, high)
        level[rows] = high
    return level
