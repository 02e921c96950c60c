"""What an attack found, row by row."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstress.attacks.attack_report import AttackReport
from torchstress.core.errors import InputError
from torchstress.core.findings import Finding, distinct
from torchstress.core.stats import share
from torchstress.runtime.adapters.normalization import Normalization
from torchstress.runtime.engine import Passes
from torchstress.transforms.sound.clips import Padded

STATUSES = ("robust", "broken", "misclassified", "no-start", "nan", "undecided")
"""What became of a row. The last three are failures of the attack: such a row is neither robust nor broken."""
ROBUST, BROKEN, MISCLASSIFIED, NO_START, NAN, UNDECIDED = range(len(STATUSES))


@dataclass(frozen=True)
class AttackResult:
    """The adversarial examples and verdicts of one attack, as tensors `[N, ...]` on the device of the input.

    Args:
        x_adv: Inside the threat model for every sample; float32 even for half-precision input. An attack that stops
            early, as most do, leaves it just over the boundary, and unchanged where the model is wrong already. That
            is no example for transfer: use `torchstress.transfer`, or `PGD(early_stop=False)`.
        robust: Correct on the clean input, and not fooled.
        clean_correct: Correct on the clean input.
        logits: The outputs at `x_adv`, from a forward pass without gradients.
        clean_logits: The outputs at the clean input.
        size: The norm of each perturbation.
        passes: The forward and backward passes that were spent.
        findings: Reasons to doubt the verdicts.
        details: What each search said of itself.
        is_estimate: False only for standard AutoAttack, and for `exact` where it decided every sample.
        queries: From query attacks, as are the next three: how often the model saw each sample, the clean pass
            included.
        failure: `NO_START`, `NAN` or, from `exact`, `UNDECIDED` where the attack failed, else 0.
        nearest: The closest misclassified point that was found, within eps or not; the clean sample where none was.
        distance: How far away that point is: 0 for a misclassified sample, infinite where none was found.
        table: For a table: `x_adv` in the form in which the rows were given.
        target: From a targeted attack, as is the next: the class that each sample was to reach.
        targeted_success: Right on the clean input, and classified as its target at `x_adv`.
        label: The targets that were given.
        provenance: The attack's settings, the device and the versions.
    """

    x_adv: Tensor
    robust: Tensor
    clean_correct: Tensor
    logits: Tensor
    clean_logits: Tensor
    size: Tensor
    passes: Passes
    findings: tuple[Finding, ...] = ()
    details: tuple[dict[str, Any], ...] = ()
    is_estimate: bool = True
    queries: Tensor | None = None
    failure: Tensor | None = None
    nearest: Tensor | None = None
    distance: Tensor | None = None
    table: Any = None
    target: Tensor | None = None
    targeted_success: Tensor | None = None
    label: Tensor | None = None
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def undecided(self) -> Tensor:
        """The attack failed, so the sample counts neither as robust nor as a success."""
        return torch.zeros_like(self.robust) if self.failure is None else self.failure > 0

    @property
    def success(self) -> Tensor:
        """Bool `[N]`: correct on the clean input, and fooled."""
        return self.clean_correct & ~self.robust & ~self.undecided

    @property
    def status(self) -> np.ndarray:
        """One of `STATUSES` for each sample."""
        codes = torch.where(self.clean_correct, self.success * BROKEN, MISCLASSIFIED)
        return np.array(STATUSES)[(codes if self.failure is None else codes + self.failure).cpu().numpy()]

    @property
    def robust_accuracy(self) -> float:
        """Over all samples."""
        return float(share(self.robust))

    @property
    def robust_range(self) -> tuple[float, float]:
        """Robust accuracy if all undecided samples can be fooled, and if none can."""
        return self.robust_accuracy, float(share(self.robust | self.undecided))

    @property
    def success_rate(self) -> float:
        """Over the samples that were right at first; NaN where there are none."""
        return float(share(self.success[self.clean_correct]))

    @property
    def targeted_success_rate(self) -> float:
        """Over the samples that were right at first. Any other wrong class counts against `robust_accuracy` only."""
        if self.targeted_success is None:
            raise InputError("This attack had no target. Call it with target=, or read success_rate.")
        return float(share(self.targeted_success[self.clean_correct]))

    def to_result(self) -> AttackReport:
        """As a `Result`, which `torchstress.load` gives back and which can be printed, reported and exported."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        for name in ("x_adv", "nearest"):
            if isinstance(clips := getattr(self, name), list):  # stored with zeros after each clip's `length`
                padded = Padded(clips)
                arrays |= {name: padded.x, "length": torch.tensor(padded.lengths)}
        metadata = {"is_estimate": self.is_estimate, "passes": self.passes.total, "details": list(self.details)}
        return AttackReport(arrays, metadata=metadata, provenance=self.provenance, findings=self.findings)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the examples and verdicts, for `torchstress.load`.

        Args:
            path: A safetensors file, or a folder.

        Returns:
            The file that was written.
        """
        return self.to_result().save(path)

    def report(self, path: str | os.PathLike[str] = "report.html") -> Path:
        """Write one self-contained HTML page.

        Args:
            path: A name that ends in .html, or a folder.

        Returns:
            The file that was written.
        """
        return self.to_result().report(path)

    def __repr__(self) -> str:
        label = " (estimate)" if self.is_estimate else ""
        return (
            f"AttackResult({int(self.robust.sum())} of {len(self.robust)} robust{label}, "
            f"{int(self.clean_correct.sum())} right when clean, {self.passes.total} passes, "
            f"findings={[finding.code for finding in self.findings]})"
        )


def joined(parts: Sequence[AttackResult], device: torch.device) -> AttackResult:
    if len(parts) == 1 and parts[0].x_adv.device == device:
        return parts[0]
    arrays: dict[str, Any] = {
        item.name: torch.cat([getattr(part, item.name).to(device) for part in parts])
        if len(parts) > 1
        else getattr(parts[0], item.name).to(device)
        for item in fields(parts[0])
        if isinstance(getattr(parts[0], item.name), Tensor)
    }
    return replace(
        parts[0],
        **arrays,
        passes=Passes(sum(part.passes.forward for part in parts), sum(part.passes.backward for part in parts)),
        findings=distinct(finding for part in parts for finding in part.findings),
        details=tuple(detail for part in parts for detail in part.details),
    )


def joined_clips(parts: Sequence[AttackResult], places: Sequence[Tensor]) -> AttackResult:
    """For parts whose rows differ in length, and belong at `places`. The examples become lists."""
    order = torch.cat(list(places)).argsort()
    whole = joined([replace(part, x_adv=part.size, nearest=None) for part in parts], parts[0].x_adv.device)
    arrays: dict[str, Any] = {name: value[order] for name, value in vars(whole).items() if isinstance(value, Tensor)}
    for name in ("x_adv", "nearest"):
        if getattr(parts[0], name) is not None:
            rows = [row for part in parts for row in getattr(part, name)]
            arrays[name] = [rows[place] for place in order.tolist()]
    return replace(whole, **arrays)


def in_units(result: AttackResult, unit: Tensor) -> AttackResult:
    """Sizes as multiples of each row's `unit`, as its eps was given."""
    unit = unit.clamp_min(torch.finfo(unit.dtype).tiny)
    return replace(
        result, size=result.size / unit, distance=None if result.distance is None else result.distance / unit
    )


def normalized(result: AttackResult, normalization: Normalization) -> AttackResult:
    nearest = None if result.nearest is None else normalization(result.nearest)
    return replace(result, x_adv=normalization(result.x_adv), nearest=nearest)
