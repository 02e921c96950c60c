"""A task's metrics in a result. They are stored as numbers, so that it opens without the task's class."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchstress.core.errors import TorchstressWarning
from torchstress.core.text import percent
from torchstress.tasks.base import Task

EARLY_STOP_NOTE = (
    "The attack leaves a sample at its first success, so under attack {} read milder than the worst case. For "
    "those, attack with PGD(early_stop=False)."
)
NOT_AIMED_NOTE = (
    "The attack only aims to change the first prediction, and may stop there, so {} under attack is not a worst case."
)
_LABELS = {
    "top5": "top-5 accuracy",
    "balanced_accuracy": "balanced accuracy",
    "worst_class_accuracy": "worst-class accuracy",
    "pixel_accuracy": "pixel accuracy",
    "cosine_drift": "cosine drift",
    "recall_at_1": "recall@1",
    "miou": "mIoU",
    "iou": "IoU",
    "map": "mAP",
    "macro_f1": "macro-F1",
    **{name: name.upper() for name in ("ece", "f1", "mae", "rmse", "ap", "ap50", "ap75", "ar1", "ar10", "ar100")},
    **{f"{kind}_{size}": kind.upper() + size[0] for kind in ("ap", "ar") for size in ("small", "medium", "large")},
}


def metric_label(name: str, *, opens_sentence: bool = False) -> str:
    """A metric as papers write it. A user's own keeps its name."""
    label = _LABELS.get(name, name)
    is_word = label.islower() and (name in _LABELS or name in ("accuracy", "agreement"))
    return label.capitalize() if opens_sentence and is_word else label


def over_cells(task: Task, name: str, statistics: Mapping[str, Tensor], y: Tensor) -> Tensor:
    """The metric `[cells]`, from statistics `[cells, N, ...]`."""
    cells = zip(*statistics.values(), strict=True)
    values = [task.metric(name, dict(zip(statistics, cell, strict=True)), y) for cell in cells]
    return torch.tensor(values, dtype=torch.float64)


def over_classes(task: Task, statistics: Mapping[str, Tensor], y: Tensor) -> dict[str, Tensor]:
    """The task's figures per class `[cells, classes]`, with "count" last."""
    cells = zip(*statistics.values(), strict=True)
    found = [task.per_class(dict(zip(statistics, cell, strict=True)), y) for cell in cells]
    return {
        name: pad_sequence([cell[name].cpu().double() for cell in found], batch_first=True, padding_value=torch.nan)
        for name in sorted(found[0], key="count".__eq__)
    }


def metric_text(value: float, *, is_fraction: bool) -> str:
    return percent(value) if is_fraction else f"{value:.4g}"


def flag_early_stop(metadata: Mapping[str, Any], name: str) -> None:
    if name in metadata.get("depends_on_early_stop", ()):
        warnings.warn(EARLY_STOP_NOTE.format(f"figures such as {name}"), TorchstressWarning, stacklevel=3)
