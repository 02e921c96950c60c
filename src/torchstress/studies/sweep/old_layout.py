"""Classification sweeps were once stored without their metrics. They get them when they are opened."""

import torch

from torchstress.core.metric_names import measure_name
from torchstress.core.result import Result
from torchstress.studies.sweep.metrics import over_cells
from torchstress.tasks.registry import CLASSIFICATION

_STATISTICS = ("correct", "prediction", "confidence", "loss", "label_rank")


def add_metrics(sweep: Result) -> None:
    """A metric that needs what the file did not keep is left out; before the attack and on clean input, it is NaN."""
    arrays, metadata = sweep.arrays, sweep.metadata
    statistics = [name for name in _STATISTICS if name in arrays]
    names = [name for name in CLASSIFICATION.metrics if name != "top5" or "label_rank" in arrays]
    names = names if measure_name(metadata) == "accuracy" else ["accuracy"]
    for prefix in ("", "unattacked_", "clean_"):
        source = "" if prefix == "unattacked_" and metadata["attack"] == "none" else prefix
        kept = {name: arrays[source + name] for name in statistics if source + name in arrays}
        cells = {name: values.reshape(-1, values.shape[-1]) for name, values in kept.items()}
        figures = torch.full((len(names), len(cells["correct"])), torch.nan, dtype=torch.float64)
        for row, name in enumerate(names):
            if len(kept) == len(statistics) or name.endswith("accuracy"):
                figures[row] = over_cells(CLASSIFICATION, name, cells, arrays["label"])
        arrays[prefix + "metrics"] = figures.view(len(names), *kept["correct"].shape[:-1])
    sweep.axes["metric"] = names
    metadata |= {"statistics": statistics, "errors": list(CLASSIFICATION.errors)}
