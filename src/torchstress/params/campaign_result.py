"""All six stages of a campaign as one result."""

import math
from typing import Any

from torchstress.core.fields import Axis, Part
from torchstress.core.result import Result
from torchstress.core.sections import Bars, Curve, Curves, Section, Table
from torchstress.core.text import number
from torchstress.params.compositional import CompositionResult
from torchstress.params.mri_result import ModelRobustnessIndex
from torchstress.params.search import SubsetResult
from torchstress.params.sensitivity import SensitivityResult, ranked
from torchstress.params.subsets import with_frontier
from torchstress.params.thresholds import DIRECTIONS, REACH, AdversarialResult

_LISTED_SUBSETS = 10


class StructuralFuzzReport(Result):
    """Stages three to five start from `best`, the subset with the lowest MAE. `rows()` lists the subsets."""

    kind = "params.campaign"
    title = "Parameter campaign"

    dim_names = Axis[str](key="dimension")
    """The name of each parameter."""
    mri_result = Part[ModelRobustnessIndex](key="mri")
    """The Model Robustness Index of the best setting."""
    composition_result = Part[CompositionResult](key="composition")
    """The order in which a greedy search adds the dimensions."""

    @property
    def subset_results(self) -> list[SubsetResult]:
        """The lowest MAE first."""
        results = []
        columns = (self.arrays[name].numpy() for name in ("active", "params", "mae", "errors"))
        for active, values, mae, errors in zip(*columns, strict=True):
            dims = tuple(active.nonzero()[0].tolist())
            by_target = dict(zip(self.axes["target"], errors.tolist(), strict=True))
            names = tuple(self.dim_names[dim] for dim in dims)
            results.append(SubsetResult(dims, names, values.copy(), float(mae), by_target))
        return with_frontier(results, self.metadata["pareto_tolerance"])

    @property
    def best(self) -> SubsetResult:
        """The subset with the lowest MAE."""
        return self.subset_results[0]

    @property
    def pareto_results(self) -> list[SubsetResult]:
        """The subsets on the Pareto frontier, smallest first."""
        return sorted((r for r in self.subset_results if r.pareto_optimal), key=lambda result: result.n_dims)

    @property
    def sensitivity_results(self) -> list[SensitivityResult]:
        """What switching off each dimension of the best setting does, most important first."""
        return ranked(self.dim_names, float(self.arrays["mae_with"]), self.arrays["mae_without"].tolist())

    @property
    def adversarial_results(self) -> list[AdversarialResult]:
        """For the active dimensions of `best`; a direction without a threshold has no entry."""
        return [AdversarialResult(**fields) for fields in self.metadata["thresholds"]]

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "dimensions": " + ".join(result.dim_names),
                "n_dims": result.n_dims,
                "mae": result.mae,
                "pareto_optimal": result.pareto_optimal,
                **{f"param_{n}": v for n, v in zip(self.dim_names, result.param_values.tolist(), strict=True)},
                **{f"error_{target}": error for target, error in result.errors.items()},
            }
            for result in self.subset_results
        ]

    def verdict(self) -> list[str]:
        best, leading = self.best, self.sensitivity_results[0]
        opening = (
            f"The lowest MAE found among {len(self.arrays['mae']):,} subsets is {number(best.mae)}, "
            f"with {' + '.join(best.dim_names)}."
        )
        if not math.isfinite(leading.delta_mae):
            opening += f" Without {leading.dim_name} it is not finite."
        elif leading.delta_mae > 0:
            opening += f" {leading.dim_name} matters most: without it the MAE is {number(leading.mae_without)}."
        return [opening, self._first_break(), *self.mri_result.verdict()]

    def _first_break(self) -> str:
        tolerance = f"{self.metadata['adversarial_tolerance']:g}"
        if not (found := self.adversarial_results):
            return f"No one parameter, scaled up or down by {REACH:,}, moves an error by more than {tolerance}."
        first = min(found, key=lambda result: abs(math.log(result.threshold_ratio)))
        effect = "stops being finite" if first.non_finite else f"moves by more than {tolerance}"
        return (
            f"Its nearest threshold is where {first.dim_name} is multiplied by {first.threshold_ratio:.3g}: "
            f"the error '{first.target_flipped}' then {effect}."
        )

    def _subset_section(self) -> Section:
        subsets, frontier = self.subset_results, self.pareto_results

        def points(name: str, results: list[SubsetResult], *, joined: bool) -> Curve:
            return Curve(name, [r.n_dims for r in results], [r.mae for r in results], joined=joined)

        def table(results: list[SubsetResult], caption: str, folded: str = "") -> Table:
            rows = [
                [
                    str(r.n_dims),
                    number(r.mae),
                    ", ".join(f"{self.dim_names[d]} = {r.param_values[d]:.3g}" for d in r.dims),
                ]
                for r in results
            ]
            return Table(["dimensions", "MAE", "best values found"], rows, caption, folded=folded)

        others = [result for result in subsets if not result.pareto_optimal]
        curves = [points("Pareto frontier", frontier, joined=True), points("other subsets", others, joined=False)]
        step = f"{self.metadata['pareto_tolerance']:g}"
        return Section(
            "Subsets and their Pareto frontier",
            [
                Curves({"": curves}, "active dimensions", "MAE"),
                table(frontier, f"The frontier: each row lowers the MAE by more than {step} with more dimensions."),
                table(subsets[:_LISTED_SUBSETS], "The subsets with the lowest MAE.", "The best subsets"),
            ],
        )

    def _threshold_section(self) -> Section:
        found = {(result.dim, result.direction): result for result in self.adversarial_results}

        def cell(dim: int, direction: str) -> str:
            if (result := found.get((dim, direction))) is None:
                return "holds"
            target = result.target_flipped + (", not finite" if result.non_finite else "")
            return f"\N{MULTIPLICATION SIGN}{result.threshold_ratio:.3g} ({target})"

        best = self.best
        rows = [
            [self.dim_names[dim], f"{best.param_values[dim]:.3g}", *(cell(dim, direction) for direction in DIRECTIONS)]
            for dim in best.dims
        ]
        caption = (
            f"The factor at which an error first moves by more than {self.metadata['adversarial_tolerance']:g}, "
            f"and which error. The scan goes to a factor of {REACH:,}."
        )
        return Section("Thresholds", [Table(["dimension", "value", "scaled up", "scaled down"], rows, caption)])

    def sections(self) -> list[Section]:
        active = self.best.dims
        rises = {
            result.dim_name + ("" if result.dim in active else " (already off)"): result.delta_mae
            for result in self.sensitivity_results
        }
        caption = "One dimension of the best subset is switched off; the others keep their values."
        return [
            self._subset_section(),
            Section("Sensitivity", [Bars(rises, "rise in MAE", caption=caption)]),
            *self.mri_result.sections(),
            self._threshold_section(),
            *self.composition_result.sections(),
        ]
