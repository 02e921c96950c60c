"""The models of an experiment in order, each with a paired test against the first."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchstress.core import stats
from torchstress.core.errors import InputError
from torchstress.core.findings import DISQUALIFYING, INACCURATE
from torchstress.core.sections import Section, Table
from torchstress.studies.compare.entries import ModelCells, models_in, shared_conditions
from torchstress.studies.sweep import resampling
from torchstress.studies.sweep.metrics import metric_text
from torchstress.studies.sweep.result import SweepResult
from torchstress.studies.sweep.verdict import radius_text

_ALPHA, _Z = 0.05, 1.959964


@dataclass(frozen=True)
class Place:
    """One model. `score`, `unattacked` and `attacked` are means of the leading metric over the perturbed cells."""

    model: str
    rank: int | None
    score: float
    clean: float
    unattacked: float
    attacked: float
    breaking_eps: float | None
    difference: float = math.nan
    difference_low: float = math.nan
    difference_high: float = math.nan
    adjusted_p_value: float = math.nan


def _is_accurate(sweep: SweepResult) -> bool:
    is_void = sweep.is_fraction(sweep.metrics[0]) and sweep._leading()[2] == 0
    return not is_void and not any(finding.code in INACCURATE for finding in sweep.findings)


class ModelRanking:
    """Sweeps of one grid on the same samples; others are refused. A model that is not accurate gets no rank."""

    def __init__(self, sweeps: Sequence[SweepResult]) -> None:
        if len(sweeps) < 2:
            raise InputError("A ranking needs at least two models. Give the experiment another.")
        if len({repr([s.transforms, s.intensities, s.metadata["eps"], s.metrics[0]]) for s in sweeps}) > 1:
            raise InputError("The models were swept over different grids. Compare what they share with ts.compare.")
        shared_conditions([ModelCells(sweep.model_name, models_in(sweep)[sweep.model_name]) for sweep in sweeps])
        self.sweeps, self.first = {sweep.model_name: sweep for sweep in sweeps}, sweeps[0]
        accurate = [sweep for sweep in sweeps if _is_accurate(sweep)]
        self.alone = bool(accurate) and all(sweep.is_flattened for sweep in accurate)
        self.cells = self.first._perturbed_cells(alone=self.alone)
        self.is_tested = self.first.metrics[0] == "accuracy" or all("resampled" in sweep.arrays for sweep in sweeps)
        self.is_fraction = all(sweep.is_fraction(sweep.metrics[0]) for sweep in sweeps)
        sign = 1 if self.first.metrics[0] in self.first.metadata.get("errors", ()) else -1
        places = [self._place(sweep) for sweep in accurate]
        keys = [math.inf if math.isnan(place.score) else round(sign * place.score, 12) for place in places]
        ranked = [replace(p, rank=1 + sum(other < key for other in keys)) for p, key in zip(places, keys, strict=True)]
        self.ranked = self._tested(sorted(ranked, key=lambda place: place.rank or 0))
        self.places = [*self.ranked, *(self._place(sweep) for sweep in sweeps if not _is_accurate(sweep))]

    def _place(self, sweep: SweepResult) -> Place:
        after, before, clean = sweep._leading()
        attacked = float(after[sweep._perturbed_cells()].mean())
        unattacked = float(before[sweep._perturbed_cells(alone=True)].mean())
        score = unattacked if self.alone else attacked
        return Place(sweep.model_name, None, score, clean, unattacked, attacked, sweep.breaking_eps)

    def _tested(self, places: list[Place]) -> list[Place]:
        """The first was picked for its score and could have been any model, so Holm's adjustment counts every pair."""
        if not self.is_tested or len(places) < 2:
            return places
        tests = [self._test(places[0], place) for place in places[1:]]
        adjusted = stats.holm([p for *_, p in tests] + [1.0] * (math.comb(len(places), 2) - len(tests)))
        first = places[0].score
        return places[:1] + [
            replace(place, difference=place.score - first, difference_low=low, difference_high=high, adjusted_p_value=p)
            for place, (low, high, _), p in zip(places[1:], tests, adjusted, strict=False)
        ]

    def _test(self, first: Place, other: Place) -> tuple[float, float, float]:
        """The 95% interval of the other's score less the first's, and the p-value."""
        pair, n = [self.sweeps[place.model].arrays for place in (first, other)], self.first.n_samples
        difference = other.score - first.score
        if self.first.metrics[0] != "accuracy":
            ours, theirs = (of["unattacked_resampled"] if self.alone else of["resampled"][0] for of in pair)
            draws = (theirs - ours)[self.cells].double().mean(0)
            low, high = resampling.interval(draws.new_tensor(difference), draws, n)
            return float(low), float(high), resampling.p_value(difference, draws, n)
        ours, theirs = (of["unattacked_correct" if self.alone else "correct"][self.cells].sum(0) for of in pair)
        gaps = (theirs - ours).double() / int(self.cells.sum())
        # Agresti and Min's interval, as in `paired_test`: equal verdicts still leave room for a difference.
        centre = n * difference / (n + 2)
        half = _Z * math.sqrt(float(gaps.square().sum()) + 1 - centre * n * difference) / (n + 2)
        return max(-1.0, centre - half), min(1.0, centre + half), stats.sign_flip_p_value(theirs - ours)

    def _text(self, value: float) -> str:
        return metric_text(value, is_fraction=self.is_fraction)

    @property
    def _basis(self) -> str:
        first, count = self.first, int(self.cells.sum())
        if not first._has_transforms and (self.alone or not any(first.metadata["eps"])):
            return f"{first._label} on clean input"
        attack = " without the attack" if self.alone else " with the attack" if first._attacked else ""
        if count == 1:
            return f"{first._label} under the one perturbed condition{attack}"
        return f"mean {first._label} over {count} conditions{attack}"

    def verdict(self) -> list[str]:
        unranked = ", ".join(place.model for place in self.places if place.rank is None)
        aside = [f"Not ranked, for not being accurate on clean input: {unranked}."] if unranked else []
        if len(self.ranked) < 2:
            return [*(f"Only {place.model} is accurate enough to be ranked." for place in self.ranked), *aside]
        best, second = self.ranked[:2]
        figures = f"{self._basis}: {self._text(best.score)} against {self._text(second.score)} for {second.model}"
        unclear = [place.model for place in self.ranked[1:] if not place.adjusted_p_value <= _ALPHA]
        if second.rank == 1:
            said = f"{best.model} and {second.model} tie in {self._basis}, at {self._text(best.score)}."
        elif not self.is_tested:
            said = f"{best.model} ranks first in {figures}. This task keeps no draws for a paired test."
        elif unclear:
            said = (
                f"No clear winner. {best.model} leads in {figures}, but {self.first.n_samples:,} samples cannot tell "
                f"it from {', '.join(unclear)} (paired test, p {_p_text(self._least_p(unclear))})."
            )
        else:
            p = max(place.adjusted_p_value for place in self.ranked[1:])
            said = f"{best.model} ranks first in {figures}. That is more than noise (paired test, p {_p_text(p)})."
        return [" ".join([said, *self._cautions(best)]), *aside]

    def _least_p(self, models: list[str]) -> float:
        return min(place.adjusted_p_value for place in self.ranked if place.model in models)

    def _cautions(self, best: Place) -> list[str]:
        said = ["None of the models withstands the attack."] if self.alone else []
        cleanest = max(self.ranked, key=lambda place: place.clean)
        if self.first.measure == "agreement":
            said.append("Without labels this ranks how stable the models are, and not which is right.")
        elif self.is_fraction and cleanest.clean > best.clean:
            figures = f"{self._text(cleanest.clean)} against {self._text(best.clean)}"
            said.append(f"On clean input {cleanest.model} is ahead, with {figures}.")
        if codes := [found.code for found in self.sweeps[best.model].findings if found.code in DISQUALIFYING]:
            said.append(f"The figures of {best.model} are in doubt ({', '.join(codes)}), and so is its place.")
        return said

    def section(self) -> Section:
        first, places = self.first, self.places
        columns = {"#": [str(place.rank or "-") for place in places], "model": [place.model for place in places]}
        figures = {"perturbed": "score"}
        if first._attacked:
            figures = {"attacked": "attacked", **({"transforms alone": "unattacked"} if first._has_transforms else {})}
        figures = dict(reversed(figures.items())) if self.alone else figures
        for heading, field in itertools.chain(figures.items(), [("clean", "clean")]):
            columns[heading] = [self._text(getattr(place, field)) for place in places]
        caption = f"By {self._basis}, on {first.n_samples:,} samples."
        if any(place.breaking_eps for place in places):
            norm = first.metadata["norm"]
            columns["fooled at eps"] = [radius_text(p.breaking_eps, norm) if p.breaking_eps else "-" for p in places]
        if self.is_tested and len(self.ranked) > 1:
            heading = f"{'points behind' if self.is_fraction else 'difference'} (95% interval)"
            columns[heading] = [_gap_text(place, is_fraction=self.is_fraction) for place in places]
            columns["p"] = ["-" if math.isnan(p.adjusted_p_value) else _p_figure(p.adjusted_p_value) for p in places]
            test = "permutation test" if first.metrics[0] == "accuracy" else "bootstrap"
            caption += f" p is from a paired {test} against the first, Holm-adjusted for all pairs."
        is_clear = self.is_tested and all(place.adjusted_p_value <= _ALPHA for place in self.ranked[1:])
        rows = list(zip(*columns.values(), strict=True))
        return Section("Ranking", [Table(list(columns), rows, caption, 0 if is_clear and self.ranked else None)])


def _p_figure(p: float) -> str:
    return f"{p:.2g}" if p >= 1e-4 else "<0.0001"


def _p_text(p: float) -> str:
    return f"= {p:.2g}" if p >= 1e-4 else "< 0.0001"


def _gap_text(place: Place, *, is_fraction: bool) -> str:
    if math.isnan(place.difference):
        return "-"
    if not is_fraction:
        return f"{place.difference:+.3g} ({place.difference_low:+.3g} to {place.difference_high:+.3g})"
    gap, low, high = (0.0 - 100 * value for value in (place.difference, place.difference_high, place.difference_low))
    return f"{gap:.1f} ({low:.1f} to {high:.1f})"
