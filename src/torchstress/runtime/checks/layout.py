"""Whether a model may be given its images channels-last, in which a CPU convolves faster."""

import torch
from torch import nn

from torchstress.core.errors import ResourceError
from torchstress.runtime.checks.repeatability import Observation, compared
from torchstress.runtime.checks.rounding import differ
from torchstress.runtime.device import memory
from torchstress.runtime.engine import Engine
from torchstress.tasks.base import Task


def quickest_layout(engine: Engine, task: Task, seen: Observation) -> torch.memory_format:
    """Channels-last for a large convolutional network on a CPU, if that gives the outputs that were `seen`."""
    model, x = engine.model, seen.x[seen.probe]
    is_steady = len(seen.repeats) == 2 and not seen.keeps_state
    if not (
        engine.device.type == "cpu" and x.ndim == 4 and x.shape[1] > 1 and is_steady and isinstance(model, nn.Module)
    ):
        return torch.contiguous_format
    if not (memory.is_large(model.parameters()) and any(isinstance(module, nn.Conv2d) for module in model.modules())):
        return torch.contiguous_format
    try:
        outputs = compared(engine, task, x.contiguous(memory_format=torch.channels_last))
    except ResourceError:
        raise
    except Exception:  # a model that flattens with .view takes no other layout
        return torch.contiguous_format
    is_same = outputs.isfinite().equal(seen.repeats[0].isfinite()) and not differ(engine, seen.repeats[0], outputs)
    return torch.channels_last if is_same else torch.contiguous_format
