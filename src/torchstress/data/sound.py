"""Sound: a batch, a list or a data set of clips, of any lengths."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from torchstress.core.errors import InputError
from torchstress.data.base import Data
from torchstress.data.sizes import Listed
from torchstress.runtime.checks.rows import spaced
from torchstress.runtime.samples import Samples
from torchstress.threats.norms import SNR
from torchstress.threats.threat import Threat
from torchstress.transforms.base import Transform
from torchstress.transforms.catalog import takes_images
from torchstress.transforms.sound.clips import are_unequal_clips, as_clips, is_list_of_clips
from torchstress.transforms.waveform import as_sample_rate, as_waveform, check_rates


class Sound(Data):
    """8/255 means nothing for sound, so an attack without any budget gets a signal-to-noise ratio."""

    kind = "sound"
    default_norm = SNR()

    def __init__(
        self, x: Any, y: Any, *, sample_rate: int | None, transforms: Collection[Transform], **given: Any
    ) -> None:
        super().__init__(x, y, **given)
        self.sample_rate = None if sample_rate is None else as_sample_rate(sample_rate, "sample_rate")
        if wrong := [transform.name for transform in transforms if takes_images(transform)]:
            raise InputError(
                f"The samples are sound, but {wrong[0]} is a transform of images. Pass sample_rate=, and leave the "
                "transforms out or name those of sound, such as 'additive_noise'."
            )
        check_rates(transforms)

    def _threat(self, threat: Threat) -> Threat:
        """Sound has no bounds unless they are stated: a gain may pass 1."""
        return super()._threat(threat if threat.bounds_stated else replace(threat, bounds=None))

    def _read(self, y: Any, *, labelled: bool = True) -> Samples:
        x, y = _listed(self._x, y)
        options: dict[str, Any] = {"prepare": self._checked, "task": self.task, "labelled": labelled}
        return Listed(as_clips(x), y, **options) if is_list_of_clips(x) else Samples(x, y, **options)

    def _checked(self, x: Tensor) -> Tensor:
        """Integer PCM is scaled to [-1, 1]."""
        if x.ndim not in (2, 3):
            raise InputError(f"The samples have shape {list(x.shape)}. Give sound as [N, T] or [N, channels, T].")
        return super()._checked(x if x.is_floating_point() else torch.stack([as_waveform(clip) for clip in x]))

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | ({"sample_rate": self.sample_rate} if self.sample_rate else {})


def _listed(x: Any, y: Any) -> tuple[Any, Any]:
    """A data set of unequal clips as a list of them, and their labels. Anything else stays as it is."""
    is_indexed = isinstance(x, Dataset) and not isinstance(x, IterableDataset | TensorDataset)
    if not (is_indexed or (isinstance(x, list | tuple) and x and isinstance(x[0], tuple))):
        return x, y

    def parts(index: int) -> Sequence[Any]:
        return item if isinstance(item := x[index], tuple | list) else (item,)

    if not are_unequal_clips([parts(index)[0] for index in spaced(len(x), 32)]):
        return x, y
    clips, *rest = zip(*map(parts, range(len(x))), strict=True)
    return list(clips), torch.stack([torch.as_tensor(label) for label in rest[0]]) if y is None and rest else y
