"""The shards of a sweep, put together as its result."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstress.core.findings import Finding, distinct
from torchstress.runtime.shards import Merged
from torchstress.runtime.study import Study
from torchstress.studies.sweep.breaking import add_breaking_radii
from torchstress.studies.sweep.cells import UNATTACKED, Column
from torchstress.studies.sweep.metrics import over_cells, over_classes
from torchstress.studies.sweep.plan import SweepPlan
from torchstress.studies.sweep.resampling import resampled_cells
from torchstress.studies.sweep.result import SweepResult
from torchstress.tasks.classification import Classification
from torchstress.tasks.doubts import accuracy_findings
from torchstress.tasks.resampling import resampled_metrics, verdict_metric
from torchstress.transforms.catalog import physical_units

_EXAMPLES_PER_TRANSFORM = 2
_FROM_VERDICTS = ("accuracy", "balanced_accuracy", "worst_class_accuracy")


def assemble(plan: SweepPlan, study: Study, merged: Sequence[Merged]) -> SweepResult:
    """The finished result, from what the plan's jobs gave."""
    names = [name for name in merged[0].arrays if name not in ("label", "example_images")]
    flat = {name: torch.cat([job.arrays[name] for job in merged], 1).transpose(0, 1) for name in names}
    after = {name: values for name, values in flat.items() if not name.startswith(UNATTACKED)}
    before = {name: flat.get(UNATTACKED + name, values) for name, values in after.items()}
    layout, y, attack, task = _layout(plan), merged[0].arrays["label"], plan.attack, plan.task
    arrays = {name: values[layout] for name, values in after.items()}
    arrays |= {"unattacked_correct": before["correct"][layout], "label": y, "clean_correct": before["correct"][0]}
    axes: dict[str, Sequence[Any]] = {"transform": list(plan.transforms), "intensity": plan.levels}
    if type(task) is not Classification:  # whose metrics can be worked out whenever they are asked for
        metrics = alone = torch.stack([over_cells(task, name, after, y) for name in task.metrics])
        if attack is not None:
            alone = torch.stack([over_cells(task, name, before, y) for name in task.metrics])
        arrays |= {"metrics": metrics[:, layout], "unattacked_metrics": alone[:, layout]}
        arrays["clean_metrics"], axes["metric"] = alone[:, 0], task.metrics
        if classes := over_classes(task, after, y):
            unattacked = classes if attack is None else over_classes(task, before, y)
            stacked = [torch.stack(list(figures.values())) for figures in (classes, unattacked)]
            width = max(values.shape[-1] for values in stacked)
            ours, theirs = (F.pad(values, (0, width - values.shape[-1]), value=torch.nan) for values in stacked)
            arrays |= {"per_class": ours[:, layout], "unattacked_per_class": theirs[:, layout]}
            arrays["clean_per_class"], axes["class_figure"] = theirs[:, 0], list(classes)
    else:
        arrays |= {f"clean_{name}": values[0] for name, values in before.items()}
        arrays |= {UNATTACKED + name: values[layout] for name, values in before.items() if attack is not None}
    if resampled_metrics(task):
        draws = plain = torch.stack([resampled_cells(task, name, after, y) for name in resampled_metrics(task)])
        if attack is not None:
            plain = torch.stack([resampled_cells(task, name, before, y) for name in resampled_metrics(task)])
        arrays |= {"resampled": draws[:, layout], "unattacked_resampled": plain[0, layout]}
        arrays["clean_resampled"] = plain[:, 0]
    examples, images, texts = _examples(plan, merged, layout, arrays["clean_correct"])
    if images:
        arrays["example_images"] = torch.stack(images)
    metadata = {
        "model_name": study.name,
        "attack": attack.name if attack else "none",
        "norm": attack.norm if attack else "Linf",
        "eps": plan.eps,
        "is_estimate": attack is not None and attack.is_estimate,
        "examples": examples,
        "physical_units": physical_units(plan.transforms, plan.levels),
        **plan.data.metadata(),
        **plan.corruptions,
    }
    if any(map(any, texts)):
        metadata["example_texts"] = texts
    if "metric" in axes:
        metadata |= {"resampled": list(resampled_metrics(task)), "verdict_metric": verdict_metric(task)}
        metadata |= {"task": task.name, "statistics": list(after), "errors": list(task.errors)}
    if attack is not None and attack.early_stop and task.stops_early and any(plan.eps):
        figures = dict.fromkeys([*(name for name in ("confidence", "loss") if name in after), *task.metrics])
        metadata["depends_on_early_stop"] = [name for name in figures if name not in _FROM_VERDICTS]
    transforms = {label: " ".join(repr(transform).split()) for label, transform in plan.transforms.items()}
    provenance = study.provenance(transforms=transforms, **plan.setup.provenance())
    measured = (finding for part in zip(merged, plan.groups, strict=True) for finding in _findings(plan, *part))
    findings = distinct([*plan.data.findings(y), *measured])
    findings += tuple(accuracy_findings(task, {name: values[0] for name, values in before.items()}, y))
    result = SweepResult(arrays, axes=axes, metadata=metadata, provenance=provenance, findings=findings)
    add_breaking_radii(result, plan.setup, study)
    return study.finish(result)


def _findings(plan: SweepPlan, job: Merged, columns: Sequence[Column]) -> Sequence[Finding]:
    if plan.attack is None:
        return job.findings
    searches = (search for header in job.headers for search in header["searches"])
    rows = len(plan.samples) * sum(bool(column.eps > 0) for column in columns)
    return plan.attack.pooled_findings(job.findings, searches, rows)


def _layout(plan: SweepPlan) -> Tensor:
    """For each `[transform, level]`, its place among the columns of all jobs."""
    steps = {level: place for place, level in enumerate(sorted(level for level in plan.levels if level > 0))}
    return torch.tensor(
        [
            [1 + row * len(steps) + steps[level] if level > 0 else 0 for level in plan.levels]
            for row in range(len(plan.transforms))
        ]
    )


def _examples(
    plan: SweepPlan, merged: Sequence[Merged], layout: Tensor, clean_correct: Tensor
) -> tuple[list[list[int]], list[Tensor], list[list[str]]]:
    """`[transform, level, sample]` and the pair of images and of texts of a few failures, of different samples."""
    by_transform: dict[int, list[tuple[list[int], tuple[Tensor, list[str]]]]] = {}
    offset = 0
    for job, columns in zip(merged, plan.groups, strict=True):
        found = [example for header in job.headers for example in header["examples"]]
        texts = [pair for header in job.headers for pair in header.get("example_texts", ())]
        for index, (column, sample) in enumerate(found):
            places, sample = (layout == offset + column).nonzero().tolist(), plan.samples.places[sample]
            if places and clean_correct[sample]:
                pair = job.arrays["example_images"][index], texts[index] if texts else []
                by_transform.setdefault(places[0][0], []).append(([*places[0], sample], pair))
        offset += len(columns)
    chosen: list[tuple[list[int], tuple[Tensor, list[str]]]] = []
    for candidates in by_transform.values():
        shown = {place[2] for place, _ in chosen}
        chosen += sorted(candidates, key=lambda item: item[0][2] in shown)[:_EXAMPLES_PER_TRANSFORM]
    return [place for place, _ in chosen], [pair[0] for _, pair in chosen], [pair[1] for _, pair in chosen]
