"""A grid whose cells are sequences of transforms. Cells that begin alike share that work."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchstress.core import keys
from torchstress.runtime.engine import Engine
from torchstress.runtime.grid import Grid
from torchstress.transforms.base import Transform
from torchstress.transforms.sound.staged import Keyed

# Transforms make many passes over their rows, and on a CPU run fastest on as few as stay in its cache.
_CPU_BLOCK_ELEMENTS = 2**18


class Step(NamedTuple):
    transform: int
    """A place in the list of transforms."""
    level: float
    tags: tuple[int, ...] = ()
    """What is folded into the key."""

    @property
    def stream(self) -> tuple[int, tuple[int, ...]]:
        """Steps of one stream differ only in level, and draw the same randomness."""
        return self.transform, self.tags


Condition = tuple[Step, ...]
"""The empty condition is the clean input."""


def block_rows(engine: Engine, row_elements: int) -> int:
    """How many samples one `ChainGrid` should hold."""
    rows = engine.chunk_rows(row_elements)
    return min(rows, max(1, _CPU_BLOCK_ELEMENTS // row_elements)) if engine.device.type == "cpu" else rows


class ChainGrid(Grid):
    """Give the conditions in sorted order: only the steps of the latest one are remembered.

    `room` says how many rows one call of a transform may take, which shrinks when memory runs out.
    """

    def __init__(
        self,
        x: Tensor,
        key: Tensor,
        transforms: Sequence[Transform],
        conditions: Sequence[Condition],
        room: Callable[[], int] = lambda: 0,
    ) -> None:
        super().__init__(x, key, [(None, 0.0)] * len(conditions))
        self.transforms, self.conditions, self.room = transforms, conditions, room
        self._keyed: dict[tuple[int, tuple[int, ...]], Keyed] = {}
        self._path: list[tuple[Step, Callable[[float], Tensor], Tensor]] = []

    def build(self, rows: slice) -> Tensor:
        n, pieces = len(self.x), []
        for cell in range(rows.start // n, -(-rows.stop // n)):
            span = slice(max(rows.start - cell * n, 0), min(rows.stop - cell * n, n))
            condition = self.conditions[cell]
            if rows.stop - rows.start >= n or self._remembered(condition) == len(condition):
                pieces.append(self._rows_under(condition)[span])
            else:  # memory ran out, and chunks are now smaller than a cell
                self._path.clear()
                self._keyed.clear()
                pieces.append(ChainGrid(self.x[span], self.key[span], self.transforms, [])._rows_under(condition))
        return torch.cat(pieces)

    def _remembered(self, condition: Condition) -> int:
        same = [step == done for step, (done, _, _) in zip(condition, self._path, strict=False)]
        return [*same, False].index(False)

    def _rows_under(self, condition: Condition) -> Tensor:
        depth = self._remembered(condition)
        x = self._path[depth - 1][2] if depth else self.x
        for place, step in enumerate(condition[depth:], depth):
            only_level_differs = place < len(self._path) and self._path[place][0].stream == step.stream
            at_level = self._path[place][1] if only_level_differs else None
            del self._path[place:]
            at_level = at_level or (self._analyse(step, x) if place else self._first_step(step))
            x = at_level(step.level)
            self._path.append((step, at_level, x))
        return x

    def _analyse(self, step: Step, x: Tensor) -> Callable[[float], Tensor]:
        if step.stream not in self._keyed:
            self._keyed[step.stream] = Keyed(self.transforms[step.transform], keys.fold(self.key, *step.tags))
        return self._keyed[step.stream](x)

    def _first_step(self, step: Step) -> Callable[[float], Tensor]:
        """Few samples go through a transform at all its levels in one call."""
        firsts = (condition[0] for condition in self.conditions if condition)
        levels = sorted({first.level for first in firsts if first.stream == step.stream})
        if not 0 < len(levels) * len(self.x) <= self.room():
            return self._analyse(step, self.x)
        cells = [(self.transforms[step.transform], level) for level in levels]
        grid = Grid(self.x, keys.fold(self.key, *step.tags), cells)
        return dict(zip(levels, grid.build(slice(0, len(grid))).split(len(self.x)), strict=True)).__getitem__
