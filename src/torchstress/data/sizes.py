"""Images that differ in size. They are read in groups of one size, and none is resized or padded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchstress.core.checks import as_tensor
from torchstress.core.errors import InputError
from torchstress.runtime.loaders import inner_dataset
from torchstress.runtime.samples import Samples
from torchstress.tasks.base import Task
from torchstress.tasks.registry import CLASSIFICATION

_PROBED = 16


class Listed(Samples):
    """Samples of any shapes, in memory. They are read in groups of one shape, the largest group first."""

    def __init__(self, rows: list[Tensor], y: Any, **options: Any) -> None:
        super().__init__(torch.arange(len(rows)), y, **options)
        self.group([tuple(row.shape) for row in rows])
        self._rows, self.device = [rows[place] for place in self.places], rows[0].device

    def _batches(self, spans: Sequence[range], **_: bool) -> Iterator[tuple[Tensor, Tensor | None]]:
        return ((torch.stack(self._rows[span.start : span.stop]), None) for span in spans)


def any_size_samples(
    x: Any, y: Any = None, *, labelled: bool = True, task: Task = CLASSIFICATION, **options: Any
) -> Samples:
    """`Samples`, for which images may differ in size, and a sample's target may be a dict.

    A data set can state each image's (height, width) as `sizes`, and its dicts as `targets`. Otherwise it is read
    once for them, if a few of its samples show the need.
    """
    x, y = _as_items(x, y)
    if isinstance(x, list | tuple) and len({getattr(row, "shape", None) for row in x}) > 1:
        return Listed([as_tensor(row, "a sample") for row in x], y, labelled=labelled, task=task, **options)
    samples = Samples(x, y, labelled=labelled, task=task, **options)
    if (order := samples.order) is None:
        return samples
    dataset, places = inner_dataset(x, order)
    sizes, wanted = _stated(dataset, "sizes", places), labelled and y is None
    if sizes is None and type(dataset).__module__.startswith("torchstress.loading."):
        return samples  # those bring their images to one size
    seen = samples.survey(range(0, len(order), -(-len(order) // _PROBED)) if sizes is None else [0])
    targets = None
    if has_dicts := wanted and isinstance(seen[0][1], Mapping):
        targets = _stated(dataset, "targets", places) if sizes is not None else None
    if (has_dicts and targets is None) or (sizes is None and len({shape for shape, _ in seen}) > 1):
        seen = seen if len(seen) == len(order) else samples.survey(range(len(order)))
        sizes, targets = [shape for shape, _ in seen], [target for _, target in seen] if has_dicts else None
    if targets is not None:
        samples.set_targets(targets)
    if sizes is not None and len(seen[0][0]) == 3:
        samples.group([tuple(size[-2:]) for size in sizes])
    return samples


def _stated(dataset: Any, name: str, places: Sequence[int] | None) -> list[Any] | None:
    values = getattr(dataset, name, None)
    if not isinstance(values, list) or len(values) != len(dataset):
        return None
    fits = isinstance(values[0], Mapping) if name == "targets" else np.shape(values[0]) == (2,)
    return [values[place] for place in places or ()] if fits else None


def _as_items(x: Any, y: Any) -> tuple[Any, Any]:
    """A list of unequal images as a data set. Targets that are as unequal, such as masks, go with their images."""
    if not isinstance(x, list | tuple) or not x:
        return x, y
    if not isinstance(x[0], Image.Image):
        are_images = all(isinstance(image, Tensor | np.ndarray) and image.ndim == 3 for image in x)
        if not are_images or len({tuple(image.shape) for image in x}) == 1:
            return x, y
    if not isinstance(y, list | tuple) or len({tuple(getattr(target, "shape", ())) for target in y}) == 1:
        return (x if isinstance(x[0], Image.Image) else [(image,) for image in x]), y
    if len(y) != len(x):
        raise InputError(f"There are {len(y)} targets for {len(x)} images. Give exactly one each.")
    return list(zip(x, y, strict=True)), None
