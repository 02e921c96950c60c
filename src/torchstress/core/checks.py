"""Input checks. They read values, so call them once per shard or call, never per step."""

import inspect
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstress.core.errors import InputError

_CHANNELS = (1, 3, 4)
_RANGE_SLACK = 1e-6


def as_tensor(values: Any, what: str) -> Tensor:
    """A tensor from a tensor, an array, a table or a list of equal rows."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        array = np.asarray(values)
        native = array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, native, ["C_CONTIGUOUS", "WRITEABLE"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot read {what} of type {type(values).__name__} as numbers of one shape ({error}). "
            "Pass a tensor or a NumPy array."
        ) from error


def extremes(values: Tensor) -> list[float]:
    """The lowest and the highest value; NaN if there is one."""
    ends = torch.aminmax(values)
    return [end.item() for end in ends] if values.is_cpu else torch.stack(ends).tolist()  # one wait for a device


def as_rows(x: Any, bounds: tuple[float, float] | None = None) -> Tensor:
    """Finite floating-point rows `[B, ...]`, inside `bounds` where given.

    With bounds (0, 1), uint8 is scaled to that range and 4-D input is checked as images.
    """
    x = as_tensor(x, "inputs")
    if x.ndim < 2 or x.numel() == 0:
        raise InputError(f"Inputs have shape {list(x.shape)}. Give a non-empty batch [N, ...].")
    unit, dtype = bounds == (0.0, 1.0), x.dtype
    if unit and x.ndim == 4:
        _check_channels_first(x)
    if not x.is_floating_point():
        if unit and x.dtype == torch.uint8:
            # A tensor divisor: CUDA multiplies by a scalar's reciprocal, which is one ULP off the CPU.
            return x.float().div_(torch.full((), 255.0, device=x.device))
        x = x.float()
    low, high = extremes(x)
    if not (math.isfinite(low) and math.isfinite(high)):
        row = int((~x.isfinite()).flatten(1).any(1).nonzero()[0])
        raise InputError(f"Inputs hold NaN or infinity (first in sample {row}). Fix or remove those samples.")
    if bounds is not None and (low < bounds[0] - _RANGE_SLACK or high > bounds[1] + _RANGE_SLACK):
        raise InputError(
            f"Inputs range from {low:.4g} to {high:.4g}, outside [{bounds[0]:g}, {bounds[1]:g}]. "
            + _range_mend(low, high, dtype, images=unit and x.ndim == 4)
        )
    return x


def as_images(x: Any) -> Tensor:
    """Images `[B, C, H, W]` in [0, 1]; uint8 is converted."""
    x = as_tensor(x, "images")
    if x.ndim != 4:
        raise InputError(
            f"Images have shape {list(x.shape)}; expected [N, C, H, W]. "
            "For grey images use x[:, None]; for a single image, x[None]."
        )
    return as_rows(x, (0.0, 1.0))


def as_samples(x: Tensor) -> Tensor:
    """Rows that nothing says more about: images if they have four axes."""
    if x.ndim != 4 and x.dtype == torch.uint8:
        raise InputError(
            f"uint8 inputs of shape {list(x.shape)} may be pixels or counts. Pass x / 255 for pixels, else x.float()."
        )
    return as_images(x) if x.ndim == 4 else as_rows(x)


def _check_channels_first(x: Tensor) -> None:
    if x.shape[1] not in _CHANNELS and x.shape[-1] in _CHANNELS:
        raise InputError(
            f"Images have shape {list(x.shape)}, which looks like channels-last (NHWC). Pass x.permute(0, 3, 1, 2)."
        )


def _range_mend(low: float, high: float, dtype: torch.dtype, *, images: bool) -> str:
    if not images:
        fix = "Scale them, or build the attack with their range: attacks.build(name, bounds=(low, high) or None)."
        return fix if dtype.is_floating_point else f"{fix} Integers such as token ids cannot be attacked."
    if low >= 0 and (high > 300 or dtype in (torch.uint16, torch.int16)):
        return "They look deeper than 8 bits: divide by the full scale, such as 4095 for 12 bits or 65535 for 16."
    if low < 0 and high - low > 32:
        return "Map the range that they can take to [0, 1], and undo that at the start of the model."
    if low >= 0 and high > 8:
        return "They look like 0-255 values: divide by 255, or pass them as uint8."
    if low > -0.5 and high < 1.5:
        return "If resizing caused the overshoot, pass x.clamp(0, 1)."
    return (
        "They look normalised. Pass normalized_with=(mean, std); or pass raw images in [0, 1] and put the "
        "normalisation inside the model, with torchstress.Normalized(model, mean, std)."
    )


def as_labels(y: Any, n_rows: int) -> Tensor:
    """Class indices `[n_rows]` as int64."""
    y = as_tensor(y, "labels")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim != 1:
        raise InputError(f"Labels have shape {list(y.shape)}; expected one class index per sample. {_label_mend(y)}")
    if len(y) != n_rows:
        raise InputError(f"There are {len(y)} labels for {n_rows} samples. Give exactly one label each.")
    if y.is_floating_point() and not bool((y.isfinite() & (y == y.round())).all()):
        raise InputError('Labels are not whole numbers. Give class indices, or pass task="regression".')
    y = y.long()
    if n_rows and int(y.min()) < 0:
        raise InputError(f"Labels include {int(y.min())}. Remove unlabelled samples; classes start at 0.")
    return y


def _label_mend(y: Tensor) -> str:
    """argmax is advised only where it loses nothing."""
    if y.ndim == 0 or y.numel() == 0:
        return "Give a list or a tensor of them."
    if y.numel() == len(y):
        return "Pass y.flatten()."
    if y.ndim > 2:
        return 'For masks pass task="segmentation".'
    if are_probabilities(y):
        return "For one-hot labels pass y.argmax(1)."
    if bool(((y == 0) | (y == 1)).all()):
        return 'These samples mark several classes, or none: pass task="multilabel".'
    return 'For real-valued targets pass task="regression"; of several columns of classes, pass one.'


def check_logit_shape(logits: Tensor) -> None:
    if logits.ndim == 2 and logits.shape[1] >= 2:
        return
    if logits.shape[1:].numel() == 1:
        mend = (
            "For a single binary logit z, return torch.cat([torch.zeros_like(z), z], dim=1), but for a probability p "
            "from a sigmoid, torch.cat([1 - p, p], dim=1)."
        )
    else:
        mend = "Return .flatten(1)." if logits.shape[2:].numel() == 1 else 'For masks pass task="segmentation".'
    raise InputError(
        f"The model returned shape {list(logits.shape)}; expected logits [N, classes] with at least 2 classes. {mend}"
    )


def check_label_range(y: Tensor, n_classes: int) -> None:
    if int(y.max()) >= n_classes:
        raise InputError(
            f"Labels go up to {int(y.max())}, but the model has {n_classes} classes (0 to {n_classes - 1}). "
            "Check that model and data belong together, and that labels start at 0."
        )


def check_finite_output(finite: Tensor, where: str) -> None:
    """Refuse unless every entry of the mask `finite` is true."""
    if not bool(finite.all()):
        raise InputError(
            f"The model returned NaN or infinite outputs for {int((~finite).sum())} of {finite.numel()} samples "
            f"{where}, so they have no prediction. Check its weights, and any log, root or division in it; "
            "in float16, try float32."
        )


def usable_logits(logits: Tensor) -> Tensor:
    """Rows `[B]` that have a prediction. Classes masked with -inf are fine."""
    return logits.amax(1).abs() < torch.inf


def check_logits(logits: Tensor, y: Tensor, where: str) -> None:
    check_logit_shape(logits)
    check_finite_output(usable_logits(logits), where)
    check_label_range(y, logits.shape[1])


def are_probabilities(outputs: Tensor) -> bool:
    outputs = outputs.float()
    return bool((outputs.min() >= 0) & ((outputs.sum(1) - 1).abs().max() < 1e-2))


def takes(function: Any, n_arguments: int) -> bool:
    """Whether `function` can be called with that many arguments, as far as its signature tells."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        signature.bind(*[None] * n_arguments)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least {minimum}.")
    return int(value)


def as_number(value: Any, name: str, low: float = 0.0, high: float = math.inf) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high):
        wanted = f"from {low:g} to {high:g}" if math.isfinite(high) else f"of at least {low:g}"
        raise InputError(f"{name} is {value!r}. Give a finite number {wanted}.")
    return number


def as_levels(values: Iterable[float], name: str = "intensities") -> list[float]:
    """Distinct numbers in [0, 1], in the order given."""
    given: Any = [values] if isinstance(values, numbers.Real) else values
    # Seven digits is what float32 holds: torch.linspace's 0.20000000298 is the user's 0.2.
    levels = [float(f"{as_number(value, f'A value in {name}', 0, 1):.7g}") for value in given]
    if not levels or len(set(levels)) != len(levels):
        raise InputError(f"{name} is {levels}. Give at least one value, and each only once.")
    return levels
