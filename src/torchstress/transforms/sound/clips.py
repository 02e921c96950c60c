"""Clips in the forms that people have them. Those of different lengths are run apart, and never padded."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from torchstress.core.checks import as_tensor
from torchstress.core.errors import InputError
from torchstress.transforms.waveform import MOST_CHANNELS, as_waveform


def is_list_of_clips(x: Any) -> bool:
    def is_clip(item: Any) -> bool:
        is_array = isinstance(item, Tensor | np.ndarray)
        return is_array and (item.ndim == 1 or (item.ndim == 2 and len(item) <= MOST_CHANNELS))

    return isinstance(x, list | tuple) and bool(x) and all(map(is_clip, x))


def are_unequal_clips(x: Any) -> bool:
    return is_list_of_clips(x) and len({clip.shape[-1] for clip in x}) > 1


def as_clips(signals: Any, lengths: Any = None) -> list[Tensor]:
    """Float32 clips `[T]` or `[C, T]` from a list, a batch `[N, T]` or `[N, C, T]`, or one clip `[T]`.

    `lengths` gives each clip's own length in a padded batch; the padding is dropped unread.
    """
    if isinstance(signals, str | bytes | Mapping) or not (isinstance(signals, Iterable) or hasattr(signals, "__len__")):
        raise InputError(f"The signals are a {type(signals).__name__}. Give a list of clips; load_audio reads files.")
    if isinstance(signals, DataLoader):
        raise InputError("The signals are a DataLoader, whose batches may be padded. Give a list of its clips.")
    if isinstance(signals, Tensor | np.ndarray) and signals.dtype != object:
        if signals.ndim == 2 and signals.shape[1] <= MOST_CHANNELS < len(signals):
            raise InputError(
                f"The signals have shape {list(signals.shape)}, which looks like one clip as [T, channels]. "
                "Pass [signal.T], or a batch [clips, T]."
            )
        signals = [signals] if signals.ndim < 2 and signals.reshape(-1).shape[0] else signals
    clips = [_as_samples(clip, index) for index, clip in enumerate(signals)]
    if not clips:
        raise InputError("There are no clips, so there is nothing to measure. Give at least one.")
    if lengths is not None:
        ends = as_tensor(lengths, "lengths")
        if ends.shape != (len(clips),) or ends.is_floating_point():
            raise InputError(f"lengths must hold one whole number of samples for each of the {len(clips)} clips.")
        for index, end in enumerate(ends.tolist()):
            if clips[index].ndim == 0 or not 0 < end <= clips[index].shape[-1]:
                raise InputError(f"Clip {index} has shape {list(clips[index].shape)}, so its length cannot be {end}.")
            clips[index] = clips[index][..., :end]
    return [as_waveform(clip, f"Clip {index}").float() for index, clip in enumerate(clips)]


def _as_samples(clip: Any, index: int) -> Tensor:
    if isinstance(clip, tuple) and clip and hasattr(clip[0], "__len__"):
        raise InputError(f"Clip {index} is a tuple. Give the samples alone, and pass labels and sr separately.")
    return as_tensor(clip, f"clip {index}")
