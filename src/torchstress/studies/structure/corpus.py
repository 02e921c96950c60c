"""The samples of a probe. Samples of different shapes are run apart, so nothing is ever padded."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstress.core import checks
from torchstress.core.errors import InputError
from torchstress.core.records import tensor_bytes
from torchstress.runtime.samples import Samples, Shard
from torchstress.runtime.shards import rows_that_fit
from torchstress.transforms.base import Transform
from torchstress.transforms.catalog import takes_images
from torchstress.transforms.waveform import as_waveform, takes_sound

_SHARD_ROWS, _SHARD_ELEMENTS = 256, 2**24


class Corpus:
    """A tensor, array, Dataset or DataLoader, or a list of arrays whose shapes may differ."""

    def __init__(self, x: Any, y: Any, transforms: Sequence[Transform]) -> None:
        self._images = any(map(takes_images, transforms))
        self._sound = any(map(takes_sound, transforms))
        self._rows: list[Tensor] | None = None
        if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor | np.ndarray):
            self._rows = [self._prepare_one(row, index) for index, row in enumerate(x)]
            # The shard loop knows data by its digest, so it is given one digest per row.
            self.samples = Samples(torch.stack([_digest(row) for row in self._rows]), labelled=False)
            row_elements = max(row.numel() for row in self._rows)
        else:
            self.samples = Samples(x, prepare=self._prepare, labelled=False)
            row_elements = self.samples.head(1).x.numel()
            if y is None and not isinstance(x, Tensor | np.ndarray) and _yields_labels(x):
                self.samples = Samples(x, prepare=self._prepare)
        self.shard_size = rows_that_fit(_SHARD_ROWS, row_elements, _SHARD_ELEMENTS)
        self.labels = None if y is None else _as_labels(y, len(self.samples))

    def __len__(self) -> int:
        return len(self.samples)

    def _prepare_one(self, row: Any, index: int) -> Tensor:
        if self._sound:
            return as_waveform(row, f"Clip {index}")
        return self._prepare(checks.as_tensor(row, f"sample {index}")[None])[0]

    def _prepare(self, x: Tensor) -> Tensor:
        if self._sound and not x.is_floating_point():
            return torch.stack([as_waveform(row) for row in x])
        return checks.as_images(x) if self._images else checks.as_rows(x)

    def groups(self, shard: Shard) -> Iterator[tuple[list[int], Tensor]]:
        """The shard's samples of each shape: their places in it, and their rows."""
        if self._rows is None:
            yield list(range(len(shard.span))), shard.x
            return
        rows = self._rows[shard.span.start : shard.span.stop]
        places: dict[tuple[Any, ...], list[int]] = {}
        for place, row in enumerate(rows):
            places.setdefault((row.shape, row.dtype, row.device), []).append(place)
        yield from ((group, torch.stack([rows[place] for place in group])) for group in places.values())

    def shard_labels(self, shard: Shard) -> list[int | str] | None:
        if self.labels is not None:
            return self.labels[shard.span.start : shard.span.stop]
        return None if shard.y is None else shard.y.tolist()


def _digest(row: Tensor) -> Tensor:
    sha = hashlib.sha256(f"{row.dtype}{list(row.shape)}".encode())
    sha.update(tensor_bytes(row))
    return torch.frombuffer(bytearray(sha.digest()), dtype=torch.uint8)


def _yields_labels(x: Any) -> bool:
    try:
        return Samples(x).head(1).y is not None
    except InputError:
        return False


def _as_labels(y: Any, n_rows: int) -> list[int | str]:
    """Class indices or names."""
    values = y.tolist() if hasattr(y, "tolist") else y
    if not isinstance(values, list | tuple | range):
        raise InputError(f"The labels are a {type(y).__name__}. Give a list with one class index or name per sample.")
    if not any(isinstance(value, str) for value in values):
        return checks.as_labels(y, n_rows).tolist()
    if len(values) != n_rows or not all(isinstance(value, str) for value in values):
        names = sum(isinstance(value, str) for value in values)
        raise InputError(f"There are {len(values)} labels ({names} names) for {n_rows} samples. Give one name each.")
    return [str(value) for value in values]
