"""Whether two outputs differ by more than the device rounds them."""

import torch
from torch import Tensor

from torchstress.core.provenance import numerics
from torchstress.runtime.engine import Engine

TOLERANCE = 1e-4
_TF32 = 2**-11  # half its last bit: it rounds only the factors of a product, and sums in float32
_MOST_COMPARED, _RUN = 2**18, 64


def resolution(engine: Engine, outputs: Tensor) -> float:
    """The relative rounding step of the model. Outputs give away half precision that is used inside it."""
    for dtype in (torch.bfloat16, torch.float16):
        if dtype == engine.dtype or torch.equal(outputs.to(dtype).to(outputs), outputs):
            return torch.finfo(dtype).eps
    flags = numerics(engine.device)
    uses_tf32 = outputs.dtype != torch.float64 and (flags["tf32_matmul"] or flags["tf32_convolution"])
    return _TF32 if uses_tf32 else torch.finfo(torch.float32).eps


def condensed(outputs: Tensor) -> Tensor:
    """Large maps `[B, ...]` as the extremes of their neighbourhoods, which move no further than the maps do."""
    if outputs.ndim <= 2 or outputs.shape[1:].numel() <= _MOST_COMPARED:
        return outputs
    flat = outputs.flatten(1)
    runs = -(-2 * flat.shape[1] // _MOST_COMPARED)
    end = flat.shape[1] - flat.shape[1] % (runs * _RUN)
    near = flat[:, :end].unflatten(1, (-1, runs, _RUN))
    return torch.cat([near.amin(2).flatten(1), near.amax(2).flatten(1), flat[:, end:]], 1)[:, None]


def relative_change(reference: Tensor, other: Tensor) -> float:
    """The largest change from `reference` to `other`, which may have more leading axes, as a fraction of its range."""
    reference = reference.float().nan_to_num(0.0, 0.0)
    # A class that is masked with -1e9 would dwarf everything else.
    most = reference.max()
    kept = reference >= -100 * most.abs().clamp_min(1)
    change = (other.float() - reference).nan_to_num_(0.0, 0.0, 0.0).mul_(kept).abs_().max()
    least = reference.where(kept, most).min()
    return float(change / (most - least).clamp_min(0.1 * most.abs().maximum(least.abs())).clamp_min(1e-30))


def differ(engine: Engine, reference: Tensor, other: Tensor) -> bool:
    """For outputs on one and the same batch."""
    change = relative_change(reference, other)
    # Some accelerator kernels sum in no fixed order. That moves the last bits, and so what later layers round to.
    return change > TOLERANCE and (engine.device.type == "cpu" or change > 4 * resolution(engine, reference))
