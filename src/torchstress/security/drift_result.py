"""A classifier's scores period by period, and whether the split can be trusted."""

import math
from typing import Any

import torch
from torch import Tensor

from torchstress.core import stats
from torchstress.core.errors import unknown
from torchstress.core.fields import Axis, Field
from torchstress.core.findings import Finding
from torchstress.core.rate import Rate
from torchstress.core.sections import Curve, Curves, Facts, Section, Table
from torchstress.core.text import percent
from torchstress.security.summary import SecurityResult

METRICS = {"f1": "F1", "precision": "Precision", "recall": "Recall", "accuracy": "Accuracy"}

_RULES = {
    "C1": ("All training data precedes all test data", "Split by a date."),
    "C2": ("Both classes come from the same time window", "Use longer periods, or collect both classes together."),
    "C3": (
        "The test class ratio is realistic",
        "Resample the test rows, or read recall, which the ratio leaves alone.",
    ),
}
_RATIO_SLACK = 0.02
_SEEN_SHARE = 0.01


def as_metric(name: str) -> str:
    if str(name).lower() not in METRICS:
        raise unknown("metric", name, METRICS)
    return name.lower()


def _number(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.3f}"


class DriftResult(SecurityResult):
    """Arrays over the test rows: index, period, time (Unix seconds), label, prediction, seen_in_training.

    train_time and train_label describe the training rows; random_label and random_prediction the random split's test.
    """

    kind = "security.drift"

    periods = Axis[str](key="period")
    """The names of the test periods, in order."""
    positive = Field[int]()
    """The index of the class that counts as a detection."""

    @property
    def marks(self) -> dict[str, str]:
        """Periods without a score ("empty", "one class", for precision "nothing flagged"), or with "few rows"."""
        marks, scores = {}, self.scores()
        for name, rows in self._period_rows().items():
            fewest = min(self._counts(rows))
            if fewest and math.isnan(scores[name]):
                marks[name] = "nothing flagged"
            elif fewest < self.metadata["min_per_class"]:
                marks[name] = "few rows" if fewest else "one class" if bool(rows.any()) else "empty"
        return marks

    def scores(self, metric: str | None = None) -> dict[str, float]:
        """By period, the run's `metric`, or f1, precision, recall or accuracy; NaN where a class is absent."""
        label, prediction, metric = self.arrays["label"], self.arrays["prediction"], metric and as_metric(metric)
        return {
            name: self._score(label[rows], prediction[rows], metric) if min(self._counts(rows)) else math.nan
            for name, rows in self._period_rows().items()
        }

    @property
    def aut(self) -> float:
        """Over the periods that have a score, bridging those that have none; NaN with fewer than two."""
        return self._aut(skipped=())

    @property
    def aut_unmarked(self) -> float:
        """The same without the periods that have few rows."""
        return self._aut(skipped=tuple(self.marks))

    @property
    def time_split_score(self) -> float:
        """The metric over all test rows together."""
        return self._score(self.arrays["label"], self.arrays["prediction"])

    @property
    def random_split_score(self) -> float:
        """The metric after training on as many rows, drawn from all periods."""
        return self._score(self.arrays["random_label"], self.arrays["random_prediction"])

    @property
    def gap(self) -> float:
        """How much a random split overstates the metric."""
        return self.random_split_score - self.time_split_score

    @property
    def constraints(self) -> dict[str, bool | None]:
        """TESSERACT's C1 to C3: whether each holds, or None where it was not checked."""
        return {name: holds for name, (holds, _) in self._checks().items()}

    def _period_rows(self) -> dict[str, Tensor]:
        return {name: self.arrays["period"] == at for at, name in enumerate(self.periods)}

    def _counts(self, rows: Tensor) -> tuple[int, int]:
        positives = int((self.arrays["label"][rows] == self.positive).sum())
        return int(rows.sum()) - positives, positives

    def _score(self, label: Tensor, prediction: Tensor, metric: str | None = None) -> float:
        actual, flagged = label == self.positive, prediction == self.positive
        outcomes = {
            "precision": actual[flagged],
            "recall": flagged[actual],
            "f1": torch.cat([actual[flagged], flagged[actual]]),
            "accuracy": label == prediction,
        }
        return float(stats.share(outcomes[metric or self.metadata["metric"]]))

    def _aut(self, skipped: tuple[str, ...]) -> float:
        scores = enumerate(self.scores().items())
        kept = {at: score for at, (name, score) in scores if name not in skipped and not math.isnan(score)}
        heights = torch.tensor(list(kept.values()), dtype=torch.float64)
        return float(stats.area_under_curve(list(kept), heights)) if len(kept) > 1 else math.nan

    def _checks(self) -> dict[str, tuple[bool | None, str]]:
        time, positive = self.arrays["time"], self.arrays["label"] == self.positive
        late = int((self.arrays["train_time"] >= time.min()).sum())
        windows = {name: (time[rows], positive[rows]) for name, rows in self._period_rows().items() if rows.any()}
        training = (self.arrays["train_time"], self.arrays["train_label"] == self.positive)
        apart = [name for name, window in {"training": training, **windows}.items() if self._are_apart(*window)]
        rates = {name: Rate.of(flags) for name, (_, flags) in windows.items()}
        ratios = [rate.value for rate in rates.values()]
        seen = f"Positives make up {percent(min(ratios))} to {percent(max(ratios))} of a period"
        ratio: tuple[bool | None, str] = (None, f"{seen}; no expected rate was given.")
        if (expected := self.metadata["expected_positive_rate"]) is not None:
            off = [name for name, r in rates.items() if not r.low - _RATIO_SLACK <= expected <= r.high + _RATIO_SLACK]
            far = f", which is ruled out for {', '.join(off)}" if off else ""
            ratio = (not off, f"{seen}; {percent(expected)} is expected{far}.")
        unmixed = f"A class is absent, or the classes' dates do not overlap, in {', '.join(apart)}."
        return {
            "C1": (not late, f"{late:,} training rows are as late as the first test row."),
            "C2": (not apart, unmixed if apart else "Training and every test period hold both classes."),
            "C3": ratio,
        }

    def _are_apart(self, time: Tensor, positive: Tensor) -> bool:
        first, second = time[positive], time[~positive]
        if min(len(first), len(second)) < self.metadata["min_per_class"]:  # a few dates can lie apart by chance
            return not (len(first) and len(second))
        return bool((first.max() < second.min()) | (second.max() < first.min()))

    def doubts(self) -> tuple[Finding, ...]:
        """The findings about the split and the periods."""
        found = [
            Finding(f"tesseract-{name.lower()}", evidence, _RULES[name][1])
            for name, (holds, evidence) in self._checks().items()
            if holds is False
        ]
        if marks := self.marks:
            listed = ", ".join(f"{name} ({mark})" for name, mark in list(marks.items())[:8])
            evidence = (
                f"{len(marks)} of {len(self.periods)} periods are marked: {listed}. AUT counts those with few rows."
            )
            found.append(Finding("thin-periods", evidence, "Use longer periods, or read aut_unmarked."))
        if (seen := float(stats.share(self.arrays["seen_in_training"]))) > _SEEN_SHARE:
            evidence = f"{percent(seen)} of the test rows have the same features as a training row."
            found.append(Finding("repeated-rows", evidence, "Remove duplicates, or the scores reward memory."))
        return tuple(found)

    def statement(self) -> dict[str, str]:
        metric = METRICS[self.metadata["metric"]]
        drift = f"AUT({metric}) {_number(self.aut)} over {len(self.periods)} periods, {len(self.marks)} of them marked"
        return {"Split": self.metadata["split"], "Drift": drift}

    def verdict(self) -> list[str]:
        metric = METRICS[self.metadata["metric"]]
        return [
            f"{metric} is {_number(self.time_split_score)} on later data and {_number(self.random_split_score)} "
            f"on a random split; {self.statement()['Drift']}."
        ]

    def rows(self) -> list[dict[str, Any]]:
        scores, marks = {metric: self.scores(metric) for metric in METRICS}, self.marks
        return [
            {
                "period": name,
                **dict(zip(("negatives", "positives"), self._counts(rows), strict=True)),
                **{metric: scores[metric][name] for metric in METRICS},
                "mark": marks.get(name, ""),
            }
            for name, rows in self._period_rows().items()
        ]

    def details(self) -> list[Section]:
        metric, scores = METRICS[self.metadata["metric"]], list(self.scores().values())
        facts = {
            "Split": self.metadata["split"],
            f"AUT({metric})": f"{_number(self.aut)}; without marked periods {_number(self.aut_unmarked)}",
            f"{metric}, split by time": _number(self.time_split_score),
            f"{metric}, split at random": f"{_number(self.random_split_score)} (a gap of {self.gap:+.3f})",
        }
        periods = Table(
            ["Period", "Negatives", "Positives", *METRICS.values(), "Mark"],
            [[_number(cell) if isinstance(cell, float) else str(cell) for cell in row.values()] for row in self.rows()],
        )
        said = {True: "holds", False: "violated", None: "not measured"}
        checks = Table(
            ["TESSERACT constraint", "Outcome", "Evidence"],
            [[f"{name}: {_RULES[name][0]}", said[holds], why] for name, (holds, why) in self._checks().items()],
        )
        steps = range(1, len(scores) + 1)
        flat = Curve("random split", steps, [self.random_split_score] * len(scores), dashed=True)
        plot = Curves({"Drift": [Curve("time split", steps, scores), flat]}, f"Period (1 is {self.periods[0]})", metric)
        return [Section("Drift", [Facts(facts), periods, plot, checks])]
