"""Sound as the samples of a sweep, a curve or a monitor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from torchstress.attacks.base import Attack
from torchstress.attacks.registry import as_attack
from torchstress.core.errors import InputError
from torchstress.runtime.checks.rows import spaced
from torchstress.runtime.samples import Samples
from torchstress.tasks.base import Task
from torchstress.threats.norms import SNR, Norm
from torchstress.transforms.base import Transform
from torchstress.transforms.catalog import takes_images
from torchstress.transforms.sound.clips import are_unequal_clips, as_clips, is_list_of_clips
from torchstress.transforms.waveform import as_sample_rate, as_waveform, sound_parts


def checked_rate(sample_rate: Any) -> int | None:
    return None if sample_rate is None else as_sample_rate(sample_rate, "sample_rate")


def is_sound(x: Any, sample_rate: int | None, transforms: Iterable[Transform] = ()) -> bool:
    """Whether the samples are sound. Refuses transforms that do not suit them."""
    transforms = list(transforms)
    parts = sound_parts(transforms)
    found = sample_rate is not None or bool(parts) or are_unequal_clips(x)
    if found and (wrong := [transform.name for transform in transforms if takes_images(transform)]):
        raise InputError(
            f"The samples are sound, but {wrong[0]} is a transform of images. Pass sample_rate=, and leave the "
            "transforms out or name those of sound, such as 'additive_noise'."
        )
    return found


def sound_attack(attack: str | Attack | None, *, norm: str | Norm | None, seed: int, has_eps: bool) -> Attack | None:
    """As `as_attack`. 8/255 means nothing for sound, so a name without any budget gets a signal-to-noise ratio."""
    chosen = as_attack(
        attack, norm=SNR() if isinstance(attack, str) and norm is None and not has_eps else norm, seed=seed
    )
    return chosen and chosen.for_sound()


class Clips(Samples):
    """Clips of any lengths. They are read in groups of one shape, the largest group first."""

    def __init__(self, clips: list[Tensor], y: Any, **options: Any) -> None:
        super().__init__(torch.arange(len(clips)), y, **options)
        self.group([tuple(clip.shape) for clip in clips])
        self._clips, self.device = [clips[place] for place in self.places], clips[0].device

    def _batches(self, spans: Sequence[range], **_: bool) -> Iterator[tuple[Tensor, Tensor | None]]:
        return ((torch.stack(self._clips[span.start : span.stop]), None) for span in spans)


def listed(x: Any, y: Any) -> tuple[Any, Any]:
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


def sound_samples(x: Any, y: Any, *, prepare: Callable[[Tensor], Tensor], task: Task, labelled: bool = True) -> Samples:
    """Integer PCM is scaled to [-1, 1] before `prepare` sees it."""
    x, y = listed(x, y)
    if is_list_of_clips(x):
        return Clips(as_clips(x), y, prepare=prepare, task=task, labelled=labelled)

    def scaled(rows: Tensor) -> Tensor:
        if rows.ndim not in (2, 3):
            raise InputError(f"The samples have shape {list(rows.shape)}. Give sound as [N, T] or [N, channels, T].")
        return prepare(rows if rows.is_floating_point() else torch.stack([as_waveform(row) for row in rows]))

    return Samples(x, y, prepare=scaled, task=task, labelled=labelled)
