"""The sweeps of several models."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchstress.core.checks import as_number
from torchstress.core.errors import InputError, unknown
from torchstress.core.result import Result
from torchstress.core.sections import Section, Table
from torchstress.studies.sweep.display import grid
from torchstress.studies.sweep.display.ranking import RankingDisplay
from torchstress.studies.sweep.evaluation import EvaluationResult
from torchstress.studies.sweep.result import SweepResult, intensity_index

if TYPE_CHECKING:
    import pandas as pd


class CompositionalResults(Result):
    """Its parts are one sweep per model, and any single evaluations that were added."""

    kind = "vision.compositional"

    @property
    def sweeps(self) -> dict[str, SweepResult]:
        """Each model's whole grid, by the model's name."""
        return {part.model_name: part for part in self.parts.values() if isinstance(part, SweepResult)}

    def _added(self) -> list[EvaluationResult]:
        return [part for part in self.parts.values() if isinstance(part, EvaluationResult)]

    def _cells(self) -> dict[str, dict[str, dict[float, EvaluationResult]]]:
        """By model, transform and intensity."""
        found: dict[str, dict[str, dict[float, EvaluationResult]]] = {}
        for cell in (*(cell for sweep in self.sweeps.values() for cell in sweep.cells()), *self._added()):
            found.setdefault(cell.model_name, {}).setdefault(cell.transform, {})[cell.intensity] = cell
        return found

    def _cells_of(self, model_name: str) -> dict[str, dict[float, EvaluationResult]]:
        if model_name not in (cells := self._cells()):
            raise unknown("model", model_name, cells)
        return cells[model_name]

    def add_result(self, model_name: str, scenario: str, severity: float, result: EvaluationResult) -> None:
        """File the evaluation `result` under `model_name`, a transform (`scenario`) and an intensity (`severity`)."""
        if not isinstance(result, EvaluationResult):
            raise InputError(f"add_result takes an EvaluationResult, not a {type(result).__name__}.")
        fields = {name: getattr(result, name) for name in ("axes", "metadata", "provenance", "findings", "parts")}
        added = type(result)(result.arrays, **fields)
        added.model_name, added.transform, added.intensity = model_name, scenario, as_number(severity, "The intensity")
        self.parts[f"{model_name!r}, {scenario!r} at {added.intensity!r}"] = added

    def get_result(self, model_name: str, scenario: str, severity: float) -> EvaluationResult:
        """The per-sample results of `model_name` under a transform (`scenario`) at an intensity (`severity`)."""
        if scenario not in (cells := self._cells_of(model_name)):
            raise unknown("transform", scenario, cells)
        intensities = sorted(cells[scenario])
        return cells[scenario][intensities[intensity_index(intensities, float(severity))]]

    def compare_to_leaderboard(
        self, model_name: str, dataset: str, threat: str, *, scenario: str | None = None, severity: float | None = None
    ) -> Any:
        """The `Ranking` of the `robustbench_eval` result of `model_name` on the board of `dataset` and `threat`.

        `scenario` and `severity` name another of its evaluations. `ProtocolError` lists every reason against a rank.
        """
        from torchstress.leaderboard.ranking import rank_result

        own = [cell for cell in self._added() if cell.model_name == model_name]
        if own and scenario is None and severity is None:
            board = [dataset.lower(), threat.lower()]
            matching = [c for c in own if [str(c.metadata.get(k)).lower() for k in ("dataset", "threat")] == board]
            return rank_result((matching or own)[-1], dataset, threat, model_name)
        cells = self._cells_of(model_name)
        scenario = scenario or ("none" if "none" in cells else next(iter(cells)))
        severity = max(cells.get(scenario, [0.0])) if severity is None else severity
        return rank_result(self.get_result(model_name, scenario, severity), dataset, threat, model_name)

    def ranking(self) -> "pd.DataFrame":
        """The models in order of their mean over the perturbed conditions; without the attack if that flattens all.

        The columns are `rank` (missing for a model that is not accurate), the `score` that decides it, the leading
        metric when `clean`, `unattacked` and `attacked`, and `breaking_eps`. Also the `difference` from the first
        with its 95% interval, and the `adjusted_p_value` of a paired test.
        """
        import pandas as pd

        return pd.DataFrame(RankingDisplay(list(self.sweeps.values())).rows()).astype({"rank": "Int64"})

    def per_sample(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The rows of `SweepResult.per_sample` for `transform` and `intensity`, model by model."""
        return self._joined(lambda sweep: sweep.per_sample(transform, intensity))

    def per_class(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The rows of `SweepResult.per_class` for `transform` and `intensity`, model by model."""
        return self._joined(lambda sweep: sweep.per_class(transform, intensity))

    def per_group(self, column: str, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The rows of `SweepResult.per_group` for `column`, `transform` and `intensity`, model by model."""
        return self._joined(lambda sweep: sweep.per_group(column, transform, intensity))

    def confusions(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The rows of `SweepResult.confusions` for `transform` and `intensity`, model by model."""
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
        curves = (curve for transforms in self._cells().values() for curve in transforms.values())
        return [row for curve in curves for cell in curve.values() for row in cell.rows()]

    def _compact_tables(self) -> list[Table]:
        grids: dict[str, list[SweepResult]] = {}
        for s in self.sweeps.values():
            grids.setdefault(repr([s.transforms, s.intensities, s.n_samples, s.attack, s.norm, s.eps]), []).append(s)
        added = (table for part in self._added() for table in part._compact_tables())
        return [*(table for sweeps in grids.values() for table in grid.compact_tables(sweeps)), *added]

    def verdict(self) -> list[str]:
        if len(self.sweeps) < 2:
            return super().verdict()
        try:
            opening = RankingDisplay(list(self.sweeps.values())).verdict()
        except InputError as error:
            opening = [f"The models are not ranked. {error}"]
        return [*opening, *super().verdict()]

    def sections(self) -> list[Section]:
        sweeps = list(self.sweeps.values())
        try:
            opening = [RankingDisplay(sweeps).section()]
        except InputError:  # the verdict gives the reason
            opening = []
        others = (part for part in self.parts.values() if not isinstance(part, SweepResult))
        return [*opening, *grid.joint_sections(sweeps, [section for part in others for section in part.sections()])]
