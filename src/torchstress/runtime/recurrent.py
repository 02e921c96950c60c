"""cuDNN's recurrent layers have no backward pass in eval mode. torch's own do, so a gradient uses those."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_LAYERS = ("RNN", "GRU", "LSTM")
_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


class _RecurrentWithoutCudnn(TorchFunctionMode):
    """Unlike hooks, this writes nothing on the model, and also sees a layer that is called as `layer.forward`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _KERNELS:
            return func(*args, **(kwargs or {}))
        with _without_cudnn():
            return func(*args, **(kwargs or {}))


def gradient_context(modules: Iterable[nn.Module]) -> Callable[[], AbstractContextManager[object]]:
    """What a forward pass through `modules` runs in, if a backward pass is to follow."""
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule) and getattr(module, "original_name", "") in _LAYERS:
            return _without_cudnn  # TorchScript's calls cannot be told apart
        if isinstance(module, nn.RNNBase):
            context = _RecurrentWithoutCudnn
    return context
