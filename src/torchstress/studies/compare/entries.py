"""Results as per-sample verdicts under named conditions, and the checks that they may be paired."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchstress.core.errors import InputError
from torchstress.core.findings import Finding
from torchstress.core.result import Result
from torchstress.core.text import eps_text
from torchstress.runtime.device.transfer import PIXELS
from torchstress.studies.sweep.evaluation import EvaluationResult, measure_name
from torchstress.studies.sweep.result import SweepResult

Measured = SweepResult | EvaluationResult
CLEAN = "clean"
# These change which draw an attack makes and what it costs, not how strong it is. A release may tune a schedule.
_INCIDENTAL = ("seed", "batch_size", "cuda_graph", "schedule")


@dataclass(frozen=True)
class Cell:
    """`correct` `[N]`, taken from `source`. `meaning` must match too, and is empty for clean input."""

    correct: Tensor
    source: Measured
    meaning: dict[str, Any]
    figures: dict[str, tuple[float, Tensor]] = field(default_factory=dict)
    """Each metric that was resampled: its value and its draws."""


@dataclass(frozen=True)
class ModelCells:
    name: str
    cells: dict[str, Cell]

    @property
    def sources(self) -> list[Measured]:
        return list({id(cell.source): cell.source for cell in self.cells.values()}.values())


def models_in(result: Result) -> dict[str, dict[str, Cell]]:
    """The cells of each model in `result`, by the model's name and the condition."""
    if isinstance(result, SweepResult):
        clean = dict(zip(result.metrics, result.arrays.get("clean_metrics", ()), strict=False))
        figures = _figures(result, clean, "clean_resampled")
        cells = {CLEAN: Cell(result.arrays["clean_correct"], result, {}, figures)}
        for cell in result.cells():
            cells |= _cell(cell, result)
        for part in result.parts.values():  # assert_robust's attack on the clean input
            cells |= {name: cell for name, cell in models_in(part)[result.model_name].items() if name not in cells}
        return {result.model_name: cells}
    if isinstance(result, EvaluationResult):
        before = {}
        if _is_untransformed(result) and len(result.arrays.get("unattacked_correct", ())) == result.n_samples:
            before = {CLEAN: Cell(result.arrays["unattacked_correct"], result, {})}
        before = {} if "resampled" in result.arrays else before
        return {result.model_name: before | _cell(result, result)}
    models: dict[str, dict[str, Cell]] = {}
    for part in result.parts.values():
        for name, cells in models_in(part).items():
            models.setdefault(name, {}).update(cells)
    return models


def _figures(result: Measured, values: dict[str, Any], draws: str) -> dict[str, tuple[float, Tensor]]:
    names = result.metadata.get("resampled", ())
    return {name: (float(values[name]), result.arrays[draws][place]) for place, name in enumerate(names)}


def _is_untransformed(result: EvaluationResult) -> bool:
    return result.scenario == "none" or result.severity == 0


def _cell(result: EvaluationResult, source: Measured) -> dict[str, Cell]:
    words, meaning = [], {}
    if not _is_untransformed(result):
        words.append(f"{result.scenario} {result.severity:.7g}")
        transforms = result.provenance.get("transforms")
        meaning["transform"] = transforms.get(result.scenario) if isinstance(transforms, dict) else None
    if result.attack != "none" and result.eps > 0:
        words.append(f"{result.attack} {result.norm} {eps_text(result.eps, result.norm)}")
        settings = result.provenance.get("attack")
        settings = settings if isinstance(settings, dict) else {}
        meaning |= {f"attack's {name}": value for name, value in settings.items() if name not in _INCIDENTAL}
        meaning["eps"] = f"{result.eps:.6g}"
    correct = result.correct_mask
    if correct.ndim > 1:  # a corruption board: [corruption, severity, N]
        names = (" ".join(map(str, labels)) for labels in itertools.product(*result.axes.values()))
        rows = zip(names, correct.flatten(0, -2), strict=True)
        return {name: Cell(row, source, {"corruption": name}) for name, row in rows}
    return {" + ".join(words) or CLEAN: Cell(correct, source, meaning, _figures(result, result.metrics, "resampled"))}


def shared_conditions(entries: Sequence[ModelCells]) -> tuple[list[str], list[Finding]]:
    """The conditions that every entry was measured under, once it is sure that they can be paired."""
    first = entries[0]
    sources = [source for entry in entries for source in entry.sources]
    for said in (
        [s.metadata.get("task", "classification") for s in sources],
        [s.provenance.get("task") for s in sources],
    ):
        if len(tasks := sorted(set(filter(None, said)))) > 1:
            raise InputError(f"The results are of different tasks: {', '.join(tasks)}. Run them with the same one.")
    shared = [name for name in first.cells if all(name in entry.cells for entry in entries)]
    left_out = list(dict.fromkeys(name for entry in entries for name in entry.cells if name not in shared))
    if left_out and not any(first.cells[name].meaning for name in shared):
        has = "; ".join(
            f"{entry.name} has {_few([c for c in entry.cells if entry.cells[c].meaning])}" for entry in entries[:4]
        )
        raise InputError(
            f"The results share no perturbed condition: {has}. Run them with the same transforms, intensities, "
            "attack and eps."
        )
    unproven = False
    for name in shared:
        for entry in entries:
            _check_meaning(name, first, entry)
            unproven |= not _check_samples(name, first, entry)
    if len({len(first.cells[name].correct) for name in shared}) > 1:
        raise InputError(f"The conditions of {first.name} have different sample counts. Compare them one by one.")
    findings = []
    if left_out:
        evidence = f"{len(left_out)} conditions are not in every result, and are left out: {_few(left_out)}."
        findings.append(Finding("unshared-conditions", evidence, "Run all with one grid to compare those too."))
    if unproven:
        evidence = "No fingerprints of the data can be compared, so only the labels show that the samples are the same."
        findings.append(Finding("unverified-samples", evidence, "Make sure of it, or measure with torchstress.sweep."))
    return shared, findings


def _few(names: Sequence[str]) -> str:
    return (", ".join(names[:3]) or "none") + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _check_meaning(condition: str, first: ModelCells, second: ModelCells) -> None:
    ours, theirs = first.cells[condition].meaning, second.cells[condition].meaning
    for what, value in ours.items():
        if theirs.get(what, value) != value:
            raise InputError(
                f"{condition!r} is not the same test in both: the {what} is {value} for {first.name} and "
                f"{theirs[what]} for {second.name}. Run them with the same settings."
            )


def _check_samples(condition: str, first: ModelCells, second: ModelCells) -> bool:
    """Refuse different samples. False where they look the same but there is no proof."""
    ours, theirs = first.cells[condition].source, second.cells[condition].source
    opening = f"{first.name} and {second.name} were not measured on the same samples"
    mend = (
        "A paired test needs the same samples in the same order. Preprocessing may differ only where they were read "
        "from files by torchstress.loading.load_data."
    )
    if measure_name(ours.metadata) != measure_name(theirs.metadata):
        raise InputError(f"{opening}: one has labels, and the other measures agreement with its clean prediction.")
    if ours.n_samples != theirs.n_samples:
        raise InputError(f"{opening}: there are {ours.n_samples:,} and {theirs.n_samples:,}. {mend}")
    origins = [source.provenance.get("source_fingerprint") for source in (ours, theirs)]
    if origins[0] is not None and origins[0] == origins[1]:
        return True
    labels = [source.arrays.get("label") for source in (ours, theirs)]
    if labels[0] is not None and labels[1] is not None and not torch.equal(labels[0], labels[1]):
        raise InputError(f"{opening}: their labels differ. {mend}")
    prints = [source.provenance.get("data_fingerprint") for source in (ours, theirs)]
    if None in prints or prints[0] == prints[1]:
        return None not in prints
    versions = [str(source.provenance.get("torchstress")) for source in (ours, theirs)]
    if any(version.startswith("0.1.") for version in versions) and any(str(p).endswith(PIXELS) for p in prints):
        return False
    raise InputError(f"{opening}: the labels agree, but the fingerprints of the inputs differ. {mend}")
