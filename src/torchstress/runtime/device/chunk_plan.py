"""Chunk sizes that can be stored and used again, since a kernel's rounding depends on the size of its batch."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

Made = TypeVar("Made")
# Few, so that they fit again when less memory is free.
_MOST_ROWS = 32


@dataclass
class ChunkPlan:
    rows: dict[tuple[int, bool], int] = field(default_factory=dict)
    """Rows per chunk, by the input elements of a row and by whether there is a backward pass."""
    cuts: int = 0
    """How often memory ran out."""

    def follow(self, compute: Callable[[], Made]) -> Made:
        """`compute()` with every engine keeping to the plan, which is completed with what they would choose."""
        token = _PLAN.set(self)
        try:
            while True:
                cuts, made = self.cuts, compute()
                if cuts == self.cuts:  # else the chunks before the cut had another size
                    return made
        finally:
            _PLAN.reset(token)


# Not an engine's own, since a study may have one for each of its models.
_PLAN: ContextVar[ChunkPlan | None] = ContextVar("chunk plan", default=None)


def planned(row_elements: int, grad: bool, rows: int) -> int:
    """The rows per chunk of an engine that would choose `rows`."""
    plan = _PLAN.get()
    return rows if plan is None else plan.rows.setdefault((row_elements, grad), min(rows, _MOST_ROWS))


def cut(row_elements: int, grad: bool, rows: int) -> None:
    """Memory ran out, and a chunk may hold only `rows`."""
    if (plan := _PLAN.get()) is not None:
        plan.rows[row_elements, grad] = rows
        plan.cuts += 1
