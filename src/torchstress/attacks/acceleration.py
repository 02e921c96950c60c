"""The model as a search sees it: optionally in half precision, channels-last or compiled."""

from typing import Any

import torch
from torch import Tensor

from torchstress.core.errors import InputError
from torchstress.core.rows import working_dtype
from torchstress.runtime.engine import Engine, is_out_of_memory

PRECISIONS = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_LOSS_SCALE = 256.0
"""Keeps float16 gradients from underflowing. A sample whose gradient overflows is searched again in full precision."""


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale, None


def accelerated(engine: Engine, *, precision: str | None, channels_last: bool, compiled: bool) -> Engine:
    """An engine for the same model and pass count. The model itself is neither cast nor converted."""
    if not (precision or channels_last or compiled):
        return engine
    # Dynamic shapes, so that all batch sizes share one compilation with gradients and one without.
    model = engine.bind(torch.compile(engine.model, dynamic=True) if compiled else engine.model)

    def forward(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last) if channels_last and x.ndim == 4 else x
        try:
            with torch.autocast(x.device.type, PRECISIONS.get(precision or ""), enabled=precision is not None):
                if precision != "float16":
                    return model(x)
                outputs = model(_ScaledGradient.apply(x, 1 / _LOSS_SCALE))
                return _ScaledGradient.apply(outputs.to(working_dtype(outputs)), _LOSS_SCALE)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The model fails with precision={precision!r}, channels_last={channels_last}, compile={compiled}: "
                f"{error}\nLeave these options out; for channels_last, use .reshape in the model in place of .view."
            ) from error

    return engine.with_model(forward, (precision, channels_last, compiled))
