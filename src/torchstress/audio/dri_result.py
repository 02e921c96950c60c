"""The Decoder Robustness Index of one decoder."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchstress.core.fields import Axis, Part
from torchstress.core.rate import Rate
from torchstress.core.result import Result
from torchstress.core.sections import Block, Facts, Section, Table
from torchstress.core.text import percent
from torchstress.studies.index import Index, index_value, index_with_interval
from torchstress.studies.structure.result import ProbeResult


class TransformResult(NamedTuple):
    """One transform at one intensity. `omegas` holds each clip's distance from its clean answer."""

    transform_name: str
    intensity: float
    omegas: list[float]
    mean_omega: float
    is_invariant: bool


class DRIResult(Result):
    """Lower is more robust. An index over no transforms is NaN, and a threshold that is never reached is infinity."""

    kind = "audio.dri"
    title = "Decoder Robustness Index"

    def _at_intensities(self, values: Tensor) -> Tensor:
        return values[:, [self.probe.intensities.index(level) for level in self.intensities]]

    probe = Part[ProbeResult]()
    """The curves, profiles, per-clip thresholds, interactions and topology."""
    intensities = Axis[float](key="intensity")
    """The intensities that were asked for."""

    @property
    def omega(self) -> Tensor:
        """`[transform, intensity, clip]`."""
        return self._at_intensities(self.probe.omega)

    @property
    def _above_zero(self) -> Tensor:
        """Every decoder is perfect at intensity 0, so no figure counts it."""
        return torch.tensor(self.intensities) > 0

    def _scopes(self) -> dict[str, Tensor]:
        chains, invariant = self.probe.interactions, self.probe.is_invariant
        omega = self.omega[:, self._above_zero]
        overall = torch.cat([omega.flatten(0, 1), *([] if chains is None else [chains.omega])])
        return {"overall": overall, "invariant": omega[invariant], "stress": omega[~invariant]}

    @property
    def dri(self) -> float:
        """Over every transform and intensity above 0, and the chains."""
        return index_value(self._scopes()["overall"])

    @property
    def dri_invariant(self) -> float:
        """The index over the invariant transforms; NaN if there is none."""
        return index_value(self._scopes()["invariant"])

    @property
    def dri_stress(self) -> float:
        """The index over the stress transforms; NaN if there is none."""
        return index_value(self._scopes()["stress"])

    @cached_property
    def indices(self) -> dict[str, Index]:
        """The "overall", "invariant" and "stress" index, each with its 95% bootstrap interval over clips."""
        return {scope: index_with_interval(omega) for scope, omega in self._scopes().items()}

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `dri`."""
        return self.indices["overall"][1:]

    @property
    def per_transform(self) -> dict[str, float]:
        """Mean omega."""
        return dict(zip(self.probe.transforms, self.omega[:, self._above_zero].mean((1, 2)).tolist(), strict=True))

    @property
    def chain_results(self) -> list[tuple[str, float]]:
        """Each chain's name and mean omega."""
        chains = self.probe.interactions
        return [] if chains is None else list(zip(chains.chains, chains.omega.mean(1).tolist(), strict=True))

    @property
    def adversarial_thresholds(self) -> dict[str, float]:
        """The intensity by which half the clips have flipped. `probe.thresholds` has every clip's own."""
        return self.probe.median_thresholds if "threshold" in self.probe.arrays else {}

    @property
    def clean_accuracy(self) -> float | None:
        """None without labels."""
        return self.probe.clean_accuracy

    @property
    def accuracy(self) -> Tensor | None:
        """`[transform, intensity]`; None without labels."""
        return None if self.probe.accuracy is None else self._at_intensities(self.probe.accuracy)

    def rows(self) -> list[dict[str, Any]]:
        scopes, accuracy, thresholds = self._scopes(), self.accuracy, self.adversarial_thresholds
        rows: list[dict[str, Any]] = [
            {"scope": scope, "dri": value, "dri_low": low, "dri_high": high, "mean_omega": float(scopes[scope].mean())}
            for scope, (value, low, high) in self.indices.items()
        ]
        for t, (name, mean) in enumerate(self.per_transform.items()):
            rows.append({"scope": name, "dri": index_value(self.omega[t, self._above_zero]), "mean_omega": mean})
            if accuracy is not None:
                rows[-1] |= {
                    "accuracy": float(accuracy[t, self._above_zero].mean()),
                    "clean_accuracy": self.clean_accuracy,
                }
            if thresholds:
                rows[-1]["median_threshold"] = thresholds[name]
        return rows

    def verdict(self) -> list[str]:
        said = [f"The DRI is {self.indices['overall']} on {self.omega.shape[-1]:,} clips; lower is more robust."]
        if any(finding.code == "constant-output" for finding in self.all_findings()):
            return [f"The decoder's answer never changes, so its DRI of {self.dri:g} says nothing about robustness."]
        if self.clean_accuracy is not None:
            said.append(f"The decoder is right on {percent(self.clean_accuracy)} of the clean clips.")
        return [*said, *self.probe.verdict()]

    def sections(self) -> list[Section]:
        facts = {
            "DRI (95% interval)": str(self.indices["overall"]),
            "invariant transforms": str(self.indices["invariant"]),
            "stress transforms": str(self.indices["stress"]),
            "clips": f"{self.omega.shape[-1]:,} at {self.metadata['sr']:,} Hz",
            "chains": str(len(self.chain_results)),
            "distance": self.probe.metadata["distance"],
        }
        if not math.isnan(gap := self.probe.sensitivity_gap):
            facts["sensitivity gap"] = f"{gap:.3g}"
        if self.clean_accuracy is not None:
            facts["clean accuracy"] = Rate.of(self.probe.arrays["clean_correct"]).text()
        rows = [
            [name, *(f"{mean:.3f}" for mean in omega.mean(1).tolist()), f"{index_value(omega[self._above_zero]):.3f}"]
            for name, omega in zip(self.probe.transforms, self.omega, strict=True)
        ]
        columns = ["intensity", *(f"{level:g}" for level in self.intensities), "DRI"]
        blocks: list[Block] = [Facts(facts), Table(columns, rows, "Mean omega, and the index of each transform alone.")]
        return [Section(self.title, blocks), *self.probe.sections()]
