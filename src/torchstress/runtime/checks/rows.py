"""The few samples on which a model is checked."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchstress.core.errors import InputError
from torchstress.runtime.engine import Chunk, Engine
from torchstress.runtime.samples import Samples

MANY_ROWS = 48
_MOST_ELEMENTS = 2**25

Draw = Callable[[int], tuple[Tensor, Tensor]]
"""Gives at most so many samples and their targets. A check asks for more only once it has a suspicion."""


class Clean(NamedTuple):
    """Samples and their targets, with the model's outputs, condensed if they are large maps, and its verdicts."""

    x: Tensor
    y: Tensor
    outputs: Tensor
    correct: Tensor


def spaced(total: int, count: int) -> list[int]:
    """At most `count` evenly spaced indices: the first rows of a sorted data set are all of one class."""
    count = min(count, total)
    return [index * total // count for index in range(count)]


def measured(engine: Engine, x: Tensor, measure: Callable[[Tensor, slice], Chunk]) -> Chunk:
    """`measure(outputs, rows)` for all of `x`. Only one chunk's outputs exist at a time."""
    engine.measure(x)
    return engine.map(len(x), lambda rows: measure(engine(x[rows]), rows), x.shape[1:].numel())


def larger(draw: Draw, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Ever more samples than `x`, for as long as there are more and they fit."""
    for count in (MANY_ROWS, 4 * MANY_ROWS):
        count = min(count, _MOST_ELEMENTS // x[0].numel())
        if count > len(x):
            more, y = draw(count)
            if len(more) > len(x):
                yield (x := more), y
            if len(more) < count:
                return


def from_tensors(x: Tensor, y: Tensor) -> Draw:
    return lambda count: (x[spaced(len(x), count)], y[spaced(len(x), count)])


def from_samples(samples: Samples, *, throughout: bool = False) -> Draw:
    """A stream gives its first samples, unless it is to be read `throughout`."""
    first = samples.is_stream and not throughout

    def draw(count: int) -> tuple[Tensor, Tensor]:
        indices = range(min(count, len(samples))) if first else spaced(samples.n_alike, count)
        shards = list(samples.read([range(index, index + 1) for index in indices]))
        if len({shard.x.shape for shard in shards}) > 1:
            raise InputError(
                "The samples differ in shape. Make the data set yield tensors of one size "
                "(for images: torchstress.loading.load_data(dataset, Preprocess(resize, crop)) does that)."
            )
        targets = [shard.y for shard in shards if shard.y is not None]
        return torch.cat([shard.x for shard in shards]), torch.cat(targets)

    return draw
