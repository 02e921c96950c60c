"""The Model Robustness Index and the draws behind it."""

import math
from typing import Any

import torch
from torch import Tensor

from torchstress.core import stats
from torchstress.core.result import Result
from torchstress.core.sections import Bars, Block, Curve, Curves, Facts, Section
from torchstress.core.text import number


class ModelRobustnessIndex(Result):
    """`mae` `[draws]` holds each perturbed MAE, and omega is its distance from `base_mae`. Lower is more robust.

    Where a draw has no finite MAE, the index is NaN: leaving that draw out would flatter the model.
    """

    kind = "params.mri"
    title = "Model Robustness Index"

    @property
    def base_mae(self) -> float:
        """The MAE without any perturbation."""
        return float(self.arrays["base_mae"])

    @property
    def omega(self) -> Tensor:
        """`[draws]`: the absolute change in MAE; NaN where the MAE was not finite."""
        return self._omega(self.arrays["mae"])

    @property
    def n_perturbations(self) -> int:
        """The number of draws."""
        return len(self.arrays["mae"])

    @property
    def n_non_finite(self) -> int:
        """The number of draws whose MAE was NaN or infinite."""
        return int(self.omega.isnan().sum())

    @property
    def mri(self) -> float:
        """The index, in the MAE's units: by default 0.5 mean + 0.3 P75 + 0.2 P95 of omega. Lower is more robust."""
        return float(self._index(self.omega))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% bootstrap interval of `mri`, over the draws."""
        if self.n_non_finite or self.n_perturbations < 2:
            return math.nan, math.nan
        return stats.bootstrap_interval(self.omega, self._index)

    @property
    def mean_omega(self) -> float:
        """The mean of omega."""
        return float(self.omega.mean())

    @property
    def p75_omega(self) -> float:
        """The 75th percentile of omega."""
        return float(self.omega.quantile(0.75))

    @property
    def p95_omega(self) -> float:
        """The 95th percentile of omega."""
        return float(self.omega.quantile(0.95))

    @property
    def worst_case_mae(self) -> float:
        """The highest MAE seen, the unperturbed one included."""
        return float(torch.maximum(self.arrays["mae"].max(), self.arrays["base_mae"]))

    @property
    def per_dimension(self) -> dict[str, float]:
        """The index with only one dimension perturbed; empty unless that was asked for."""
        if "mae_alone" not in self.arrays:
            return {}
        return dict(
            zip(self.axes["dimension"], self._index(self._omega(self.arrays["mae_alone"])).tolist(), strict=True)
        )

    def _omega(self, mae: Tensor) -> Tensor:
        return torch.where(mae.isfinite(), (mae - self.arrays["base_mae"]).abs(), torch.nan)

    def _index(self, omega: Tensor) -> Tensor:
        return stats.robustness_index(omega, self.metadata["weights"])

    def rows(self) -> list[dict[str, Any]]:
        low, high = self.interval
        names = (
            "mean_omega",
            "p75_omega",
            "p95_omega",
            "base_mae",
            "worst_case_mae",
            "n_perturbations",
            "n_non_finite",
        )
        whole = {"mri": self.mri, "mri_low": low, "mri_high": high, **{name: getattr(self, name) for name in names}}
        return [whole, *({"dimension": name, "mri": index} for name, index in self.per_dimension.items())]

    def _figure(self) -> str:
        low, high = self.interval
        return number(self.mri) + ("" if math.isnan(low) else f" (95% interval {number(low)} to {number(high)})")

    def verdict(self) -> list[str]:
        if self.n_non_finite:
            return [f"There is no MRI: {self.n_non_finite} of {self.n_perturbations} draws had no finite MAE."]
        sentence = (
            f"The MRI is {self._figure()}: under random scaling, the MAE of {number(self.base_mae)} moves by "
            f"{number(self.mean_omega)} on average, and is {number(self.worst_case_mae)} at worst."
        )
        if alone := {name: index for name, index in self.per_dimension.items() if index > 0}:
            sentence += f" On its own, {max(alone, key=alone.__getitem__)} moves it most."
        return [sentence]

    def sections(self) -> list[Section]:
        what = "weight" if self.metadata.get("per_weight") else "dimension"
        mean, p75, p95 = map(number, (self.mean_omega, self.p75_omega, self.p95_omega))
        factor = f"exp(N(0, {self.metadata['scale']:g}\N{SUPERSCRIPT TWO}))"
        facts = {
            "MRI (lower is more robust)": self._figure(),
            "Change in MAE": f"mean {mean}, P75 {p75}, P95 {p95}",
            "MAE": f"{number(self.base_mae)} unperturbed, {number(self.worst_case_mae)} at worst",
            "Draws": f"{self.n_perturbations:,}, each {what} times {factor}",
        }
        if self.metadata.get("measure"):
            facts["Measured as"] = self.metadata["measure"]
        if self.metadata["inactive"]:
            facts["Inactive, so not perturbed"] = ", ".join(self.metadata["inactive"])
        blocks: list[Block] = [Facts(facts)]
        finite = self.omega[self.omega.isfinite()]
        if len(finite) > 1:
            shares = torch.linspace(0, 1, 101, dtype=torch.float64)
            reached = shares * len(finite) / self.n_perturbations
            curve = Curve("", finite.quantile(shares).tolist(), reached.tolist())
            caption = (
                "The fraction of draws that changed the MAE by at most this. A long tail means rare, large changes."
            )
            blocks.append(Curves({"": [curve]}, "change in MAE", "fraction of draws", percent=True, caption=caption))
        if self.per_dimension:
            blocks.append(Bars(self.per_dimension, "MRI of each dimension alone"))
        return [Section("Model Robustness Index", blocks)]
