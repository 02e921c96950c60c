"""The results of an experiment: models x scenarios x severities."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from torchstress.core import stats
from torchstress.core.checks import as_number
from torchstress.core.errors import InputError, unknown
from torchstress.core.result import Result
from torchstress.core.sections import Curve, Curves, Section, Table
from torchstress.studies.experiment.model_ranking import ModelRanking
from torchstress.studies.sweep.evaluation import EvaluationResult
from torchstress.studies.sweep.failures import failure_sections
from torchstress.studies.sweep.reductions import level_index
from torchstress.studies.sweep.result import SweepResult, compact_tables

if TYPE_CHECKING:
    import pandas as pd


class CompositionalResults(Result):
    """Its parts are one sweep per model, and any single evaluations that were added."""

    kind = "vision.compositional"

    @property
    def sweeps(self) -> dict[str, SweepResult]:
        """Each model's whole grid, by the model's name."""
        return {part.model_name: part for part in self.parts.values() if isinstance(part, SweepResult)}

    def _added(self) -> Iterator[EvaluationResult]:
        return (part for part in self.parts.values() if isinstance(part, EvaluationResult))

    def _cells(self) -> dict[tuple[str, str, float], EvaluationResult]:
        swept = (cell for sweep in self.sweeps.values() for cell in sweep.cells())
        return {(cell.model_name, cell.scenario, cell.severity): cell for cell in (*swept, *self._added())}

    def _index(self) -> dict[str, dict[str, list[float]]]:
        index = {
            name: {scenario: list(sweep.intensities) for scenario in sweep.transforms}
            for name, sweep in self.sweeps.items()
        }
        for cell in self._added():
            levels = index.setdefault(cell.model_name, {}).setdefault(cell.scenario, [])
            if cell.severity not in levels:
                levels.append(cell.severity)
        return index

    def add_result(self, model_name: str, scenario: str, severity: float, result: EvaluationResult) -> None:
        """File a single evaluation under these names. For look-ups it replaces whatever was there.

        Args:
            model_name: The model's name.
            scenario: The transform's name.
            severity: The intensity, from 0 to 1.
            result: The evaluation, such as that of `robustbench_eval`.
        """
        if not isinstance(result, EvaluationResult):
            raise InputError(f"add_result takes an EvaluationResult, not a {type(result).__name__}.")
        severity = as_number(severity, "severity")
        self.parts[f"{model_name!r}, {scenario!r} at {severity!r}"] = type(result)(
            result.arrays,
            axes=result.axes,
            metadata={**result.metadata, "model_name": model_name, "scenario": scenario, "severity": severity},
            provenance=result.provenance,
            findings=result.findings,
            parts=result.parts,
        )

    def get_models(self) -> list[str]:
        """The models' names."""
        return list(self._index())

    def get_scenarios(self, model_name: str | None = None) -> list[str]:
        """List the transforms.

        Args:
            model_name: Only those of this model. By default those of any.

        Returns:
            Their names.
        """
        index = self._index()
        if model_name is not None and model_name not in index:
            raise unknown("model", model_name, index)
        return list(dict.fromkeys(name for model in index if model_name in (None, model) for name in index[model]))

    def get_severities(self, model_name: str, scenario: str) -> list[float]:
        """List the intensities of one model and transform.

        Args:
            model_name: The model's name.
            scenario: The transform's name.

        Returns:
            The intensities in rising order.
        """
        if scenario not in (scenarios := self.get_scenarios(model_name)):
            raise unknown("scenario", scenario, scenarios)
        return sorted(self._index()[model_name][scenario])

    def get_result(self, model_name: str, scenario: str, severity: float) -> EvaluationResult:
        """Pick one condition of one model.

        Args:
            model_name: The model's name.
            scenario: The transform's name.
            severity: The intensity, from 0 to 1.

        Returns:
            The per-sample results under it.
        """
        levels = self.get_severities(model_name, scenario)
        severity = levels[level_index(levels, float(severity), "severity")]
        for cell in self._added():
            if (cell.model_name, cell.scenario, cell.severity) == (model_name, scenario, severity):
                return cell
        return self.sweeps[model_name].cell(scenario, severity)

    def compute_auc(self, model: str, scenario: str) -> float:
        """Summarise the leading metric over the intensities.

        Args:
            model: The model's name.
            scenario: The transform's name.

        Returns:
            The area under its curve, divided by the span of the intensities.
        """
        levels = self.get_severities(model, scenario)
        cells = self._cells()
        values = [next(iter(cells[model, scenario, level].metrics.values())) for level in levels]
        return float(stats.area_under_curve(levels, torch.tensor(values, dtype=torch.float64)))

    def compare_to_leaderboard(
        self,
        model_name: str,
        dataset: str,
        threat: str,
        *,
        scenario: str | None = None,
        severity: float | None = None,
    ) -> Any:
        """Rank a model's `robustbench_eval` result. `ProtocolError` lists every reason why it has no rank.

        Args:
            model_name: The model's name.
            dataset: "cifar10", "cifar100" or "imagenet".
            threat: "Linf", "L2" or "corruptions".
            scenario: With `severity`, names the evaluation to rank in place of that one.
            severity: The intensity, from 0 to 1.

        Returns:
            The `Ranking`, with the rank and its neighbours.
        """
        from torchstress.leaderboard.ranking import rank_result

        if scenario is None and severity is None:
            own = [cell for cell in self._added() if cell.model_name == model_name]
            board = [dataset.lower(), threat.lower()]
            matching = [c for c in own if [str(c.metadata.get(k)).lower() for k in ("dataset", "threat")] == board]
            if own:
                return rank_result((matching or own)[-1], dataset, threat, model_name)
        scenarios = self.get_scenarios(model_name)
        scenario = scenario or ("none" if "none" in scenarios else scenarios[0])
        severity = self.get_severities(model_name, scenario)[-1] if severity is None else severity
        return rank_result(self.get_result(model_name, scenario, severity), dataset, threat, model_name)

    def ranking(self) -> "pd.DataFrame":
        """The models in order of their mean over the perturbed cells; without the attack if that flattens them all.

        Returns:
            One row per model: `rank` (missing for a model that is not accurate), the `score` that decides it, the
            leading metric when `clean`, `unattacked` and `attacked`, and `breaking_eps`. Also the `difference`
            from the first with its 95% interval, and the `adjusted_p_value` of a paired test.
        """
        import pandas as pd

        return pd.DataFrame(map(asdict, ModelRanking(list(self.sweeps.values())).places)).astype({"rank": "Int64"})

    def per_sample(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """Every sample's verdict, with its file or id.

        Args:
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            The rows of `SweepResult.per_sample` for one model after another.
        """
        return self._joined(lambda sweep: sweep.per_sample(transform, intensity))

    def per_class(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The task's figures for each class.

        Args:
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            The rows of `SweepResult.per_class` for one model after another.
        """
        return self._joined(lambda sweep: sweep.per_class(transform, intensity))

    def per_group(self, column: str, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The accuracy for each value of one of the data's own columns.

        Args:
            column: A column of the manifest, such as the camera or the site.
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            The rows of `SweepResult.per_group` for one model after another.
        """
        return self._joined(lambda sweep: sweep.per_group(column, transform, intensity))

    def confusions(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """Which classes are taken for which.

        Args:
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            The rows of `SweepResult.confusions` for one model after another.
        """
        return self._joined(lambda sweep: sweep.confusions(transform, intensity))

    def _joined(self, frame: Callable[[SweepResult], "pd.DataFrame"]) -> "pd.DataFrame":
        import pandas as pd

        if not self.sweeps:
            raise InputError("These results hold single evaluations and no sweep. Run an experiment for them.")
        return pd.concat(map(frame, self.sweeps.values()), ignore_index=True)

    def print_summary(self) -> None:
        """Print the verdict and the tables."""
        print(self)

    def rows(self) -> list[dict[str, Any]]:
        cells = self._cells()
        return [
            row
            for model, scenarios in self._index().items()
            for scenario, levels in scenarios.items()
            for level in levels
            for row in cells[model, scenario, level].rows()
        ]

    def _compact_tables(self) -> list[Table]:
        grids: dict[str, list[SweepResult]] = {}
        for sweep in self.sweeps.values():
            setting = [sweep.metadata.get(name) for name in ("attack", "norm", "eps")]
            grids.setdefault(repr([sweep.transforms, sweep.intensities, sweep.n_samples, setting]), []).append(sweep)
        added = (table for part in self._added() for table in part._compact_tables())
        return [*(table for grid in grids.values() for table in compact_tables(grid)), *added]

    def verdict(self) -> list[str]:
        if len(self.sweeps) < 2:
            return super().verdict()
        try:
            opening = ModelRanking(list(self.sweeps.values())).verdict()
        except InputError as error:
            opening = [f"The models are not ranked. {error}"]
        return [*opening, *super().verdict()]

    def _ranking_sections(self) -> list[Section]:
        try:
            return [ModelRanking(list(self.sweeps.values())).section()]
        except InputError:  # the verdict gives the reason
            return []

    def _overview(self, *, alone: bool) -> Section:
        """All models in one plot per transform."""
        sweeps = list(self.sweeps.values())
        panels: dict[str, list[Curve]] = {}
        for sweep in sweeps:
            for scenario, curve in (sweep._unattacked_curves if alone else sweep.curves)(sweep.model_name).items():
                panels.setdefault(scenario, []).append(curve)
        first, caption = sweeps[0], " ".join(dict.fromkeys(sweep.curves_caption() for sweep in sweeps))
        if alone:
            caption = "Without the attack." + " Bands are 95% intervals." * ("Bands" in caption)
        axes = {
            name: axis
            for name, axis in first._top_axes().items()
            if all(s._top_axes().get(name) == axis for s in sweeps)
        }
        if any("preprocessing" in sweep.provenance for sweep in sweeps):
            caption += " Transforms apply to the image that is passed to each model, so pixels are that image's."
        plot = Curves(panels, "intensity", first._label, first.is_fraction(first.metrics[0]), caption, top_axes=axes)
        return Section(f"{first.heading} {'under the transforms alone' if alone else 'by intensity'}", [plot])

    def sections(self) -> list[Section]:
        sweeps = self.sweeps.values()
        flattened = [sweep._leads_without_attack for sweep in sweeps]
        others = (part for part in self.parts.values() if not isinstance(part, SweepResult))
        return [
            *self._ranking_sections(),
            *([self._overview(alone=True)] if any(flattened) else []),
            *([] if all(flattened) else [self._overview(alone=False)]),
            *(Section(f"{sweep.heading} of {sweep.model_name}", sweep.table_blocks()) for sweep in sweeps),
            *(section for part in others for section in part.sections()),
            *(section for sweep in sweeps for section in (*failure_sections(sweep), *sweep.gallery_sections())),
        ]
