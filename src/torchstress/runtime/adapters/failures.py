"""Why a call of the model failed, in words that say what to change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchstress.core.checks import takes
from torchstress.core.errors import InputError, TorchstressError
from torchstress.runtime.device.memory import is_out_of_memory

_GRADIENT_MENDS = {
    "Inference tensors cannot be saved": "Its weights were made under inference_mode: build or load it outside.",
    "cudnn RNN backward": "Its recurrent layers are hidden, and need care in eval mode: make them submodules.",
    "backward through the graph a second time": "It keeps state between calls: reset that at the start of forward().",
    "use_reentrant=True": "It uses reentrant activation checkpointing: call checkpoint with use_reentrant=False.",
}


def explain_gradient(error: Exception) -> None:
    if mend := next((mend for sign, mend in _GRADIENT_MENDS.items() if sign in str(error)), None):
        raise InputError(f"The model's gradient in its input cannot be taken. {mend}") from error


def explain_call(error: Exception, model: Any, x: Tensor, worked: int) -> None:
    """Raise the cause of `error`, where that can be told. `worked` is a batch size that the model has taken, or 0."""
    explain_gradient(error)
    if is_out_of_memory(error) or isinstance(error, TorchstressError):
        return
    if refusal := _batch_size_error(model, x, worked, error) if worked else _first_call_error(model, x, error):
        raise refusal from error


def _first_call_error(model: Any, x: Tensor, error: Exception) -> InputError:
    said = f"{type(error).__name__}: {error}"
    if isinstance(error, TypeError) and not takes(model, 1):
        return InputError(
            f"The model cannot be called with the inputs alone ({said}). Bind what is the same for all samples, as in "
            "lambda x: model(x, extra). What differs between samples must be computed from x, since batches are "
            "split and reordered."
        )
    return InputError(
        f"The model fails on inputs of shape {list(x.shape)}: {said}\n"
        f"Check that size, channel count, layout, dtype and device (here {x.device}) are those that it was built for, "
        "and that it takes a batch of any size."
    )


def _batch_size_error(model: Callable[[Tensor], Any], x: Tensor, worked: int, error: Exception) -> InputError | None:
    """If the model fails on `x` only for its number of rows."""

    def fails(count: int) -> bool:
        try:
            with torch.no_grad():
                model(x.detach()[torch.arange(count, device=x.device) % len(x)])
        except Exception:
            return True
        return False

    if len(x) == worked or fails(worked) or not fails(len(x)):
        return None
    return InputError(
        f"The model takes a batch of {worked} but fails on one of {len(x)} ({type(error).__name__}: {error}).\n"
        "Batches shrink and are reordered during a run, so their size must be free. Look for normalisation by batch "
        "statistics, state that is kept between calls, a captured tensor with one entry per sample, or an export "
        "without dynamic_shapes."
    )
