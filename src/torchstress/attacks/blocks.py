"""How much of a device a search may hold, and smaller blocks with the same verdicts when memory runs out."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from torchstress.runtime.device import memory
from torchstress.runtime.engine import Engine

Part = TypeVar("Part")
Vote = tuple[Hashable, int]
"""A question, and the group that it is about."""

_HOST_BYTES = 2**32
_POOL_SHARE = 0.25


def search_bytes(engine: Engine) -> int:
    """All that a search may hold beside the model's passes. Shard sizes follow from it, so no run moves it."""
    if (capacity := memory.capacity(engine.device)) is None:
        return _HOST_BYTES
    weights = sum(memory.weight_bytes(network) for network in engine.networks)
    # To four binary digits, since cards of one kind report slightly different totals.
    coarse = max(0, capacity.bit_length() - 4)
    return max(0, (capacity >> coarse << coarse) - weights) // 3


def pool_bytes(engine: Engine) -> int:
    """The part of `search_bytes` for a pool of several searches per sample. It shrinks when memory runs out."""
    return int(search_bytes(engine) * _POOL_SHARE * engine.search_share)


def block_rows(engine: Engine, row_elements: int, copies: int) -> int:
    """How many samples fit the rest of `search_bytes`, if the search holds `copies` of each."""
    row_bytes = row_elements * copies * (8 if engine.dtype == torch.float64 else 4)
    return max(1, int(search_bytes(engine) * (1 - _POOL_SHARE)) // row_bytes)


@dataclass
class _Block:
    rows: slice
    heard: set[Vote]
    """The votes of the other blocks, when this one ran."""
    votes: set[Vote] = field(default_factory=set)
    undecided: set[Vote] = field(default_factory=set)
    """Where none of its own rows voted, so that it went by the others."""


_RUNNING: ContextVar[_Block | None] = ContextVar("block", default=None)


def any_in_group(mask: Tensor, group: Tensor | None, question: Hashable) -> Tensor:
    """Bool `[B]`: whether `mask` holds for any row of the same `group`, in this block or in another.

    `question` names the decision, so that blocks can share it.
    """
    numbers, index = (torch.zeros_like(mask, dtype=torch.long) if group is None else group).unique(return_inverse=True)
    found = torch.zeros_like(numbers).index_add_(0, index, mask.long()) > 0
    if (block := _RUNNING.get()) is None:
        return found[index]
    own = {(question, number): said for number, said in torch.stack([numbers, found.long()], 1).tolist()}
    for vote, said in own.items():
        (block.votes if said else block.undecided).add(vote)
    return (found | found.new_tensor([vote in block.heard for vote in own]))[index]


@contextmanager
def _running(block: _Block | None, attempt: memory.Attempt) -> Iterator[slice]:
    token = _RUNNING.set(block)
    try:
        with attempt as rows:
            yield rows
    finally:
        _RUNNING.reset(token)


def in_blocks(engine: Engine, n_rows: int, compute: Callable[[slice], Part], size: int, unit: int = 1) -> list[Part]:
    """`compute` on each of `blocks_of`, in the order of the rows."""
    parts = {}
    for block in blocks_of(engine, n_rows, size, unit):
        with block as rows:
            parts[rows.start] = compute(rows)
    return [parts[start] for start in sorted(parts)]


def blocks_of(engine: Engine, n_rows: int, size: int, unit: int = 1) -> Iterator[AbstractContextManager[slice]]:
    """A context for each block of `size` rows. If memory runs out inside it, those rows come again in smaller blocks.

    Groups are `unit` rows long, and are cut only where one does not fit. A block of such a group comes again if a
    later one changes an answer of `any_in_group`. So keep a block's result by its first row, and nothing else of it.
    """
    done: dict[int, _Block] = {}

    def votes(beside: _Block | None = None) -> set[Vote]:
        return {vote for block in done.values() if block is not beside for vote in block.votes}

    def is_stale(block: _Block) -> bool:
        return bool(block.undecided) and block.undecided & block.heard != block.undecided & votes(beside=block)

    todo = [slice(0, n_rows)]
    # Each round settles one more question. Only a random model would go on for longer.
    for settled in itertools.count():
        for span in todo:
            done.pop(start := span.start, None)
            while start < span.stop:
                end = min(span.stop, start + max(1, round(size * engine.search_share)))
                rows = slice(start, end if end == span.stop or end - end % unit <= start else end - end % unit)
                block, limits = _Block(rows, votes()), dict(engine.chunk_limits)
                is_cut = rows.start % unit or (rows.stop % unit and rows.stop < n_rows)
                attempt = memory.Attempt(rows, engine.device)
                yield _running(block if is_cut else None, attempt) if is_cut or _RUNNING.get() else attempt
                if attempt.has_fitted():
                    done[start], start = block, rows.stop
                    continue
                engine.search_share = (rows.stop - start) // 2 / size
                engine.notes["search_blocks"] = "halved, as memory ran out"
                # The model's chunks were halved for want of what this block held.
                engine.chunk_limits.clear()
                engine.chunk_limits.update(limits)
        todo = [block.rows for block in done.values() if is_stale(block)]
        if not todo or settled >= len({vote for block in done.values() for vote in block.undecided}):
            return
