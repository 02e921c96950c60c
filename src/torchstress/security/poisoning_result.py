"""What poisoned training did to a classifier, and what the detectors saw."""

import math
from typing import Any

from torchstress.core import stats
from torchstress.core.findings import Finding
from torchstress.core.sections import Curve, Curves, Facts, Section, Table
from torchstress.core.text import percent
from torchstress.security.summary import SecurityResult

DETECTORS = ("activation_clustering", "spectral_signatures")


class PoisoningResult(SecurityResult):
    """One training per run, the clean one first; `rows()` and `to_dataframe()` give the figures.

    Arrays: label `[test]`, prediction and triggered `[run, test]`, poisoned `[run, train]`, and flagged
    `[run, detector, train]`.
    """

    kind = "security.poisoning"

    def rows(self) -> list[dict[str, Any]]:
        """Trigger success is the fraction of triggered test rows from other classes that get the target class."""
        label, about, rows = self.arrays["label"], self.metadata, []
        positives = label == (-1 if about["positive"] is None else about["positive"])
        for at, (attack, rate) in enumerate(self.axes["run"]):
            right, poisoned = self.arrays["prediction"][at] == label, self.arrays["poisoned"][at]
            obeyed = self.arrays["triggered"][at, label != about["target"]] == about["target"]
            has_trigger = about["trigger"] is not None and attack in ("none", "backdoor")
            row = {
                "attack": attack,
                "rate": rate,
                "poisoned_rows": int(poisoned.sum()),
                "clean_accuracy": float(stats.share(right)),
                "detection_rate": float(stats.share(right[positives])),
                "trigger_success": float(stats.share(obeyed)) if has_trigger else math.nan,
            }
            for name, flagged in zip(self.axes["detector"], self.arrays["flagged"][at], strict=True):
                row[f"{name}_flagged"] = int(flagged.sum())
                row[f"{name}_precision"] = float(stats.share(poisoned[flagged])) if rate else math.nan
                row[f"{name}_recall"] = float(stats.share(flagged[poisoned]))
            rows.append(row)
        return rows

    def _worst(self) -> tuple[dict[str, Any], dict[str, Any] | None, dict[str, Any] | None]:
        """The clean run, the most harmful flipping and the most successful backdoor."""
        clean, *rows = self.rows()
        flips, backdoors = ([row for row in rows if (row["attack"] == "backdoor") == kind] for kind in (False, True))
        flip = min(flips, key=lambda row: row["clean_accuracy"], default=None)
        return clean, flip, max(backdoors, key=lambda row: row["trigger_success"], default=None)

    def _beats_chance(self, run: int, detector: int) -> bool:
        """Whether flagging as many samples at random would find as much poison less than once in 20 times."""
        from scipy.stats import hypergeom

        poisoned, flagged = self.arrays["poisoned"][run], self.arrays["flagged"][run, detector]
        found, counts = int((poisoned & flagged).sum()), (len(poisoned), int(poisoned.sum()), int(flagged.sum()))
        return found > 0 and bool(hypergeom.sf(found - 1, *counts) < 0.05)

    def doubts(self) -> tuple[Finding, ...]:
        """The findings about the trigger and the detectors."""
        clean, found = self.rows()[0], []
        others = self.arrays["label"] != self.metadata["target"]
        missed_anyway = float(stats.share(self.arrays["prediction"][0, others] == self.metadata["target"]))
        if clean["trigger_success"] > missed_anyway + 0.25:
            evidence = (
                f"The trigger already works on {percent(clean['trigger_success'])} of the rows without any poison."
            )
            mend = "Choose features that the clean model does not rely on."
            found.append(Finding("trigger-needs-no-poison", evidence, mend))
        backdoors = {run: rate for run, (attack, rate) in enumerate(self.axes["run"]) if attack == "backdoor"}
        blind = [
            f"{name.replace('_', ' ')} at {', '.join(rates)}"
            for at, name in enumerate(self.axes["detector"])
            if (rates := [percent(rate) for run, rate in backdoors.items() if not self._beats_chance(run, at)])
        ]
        if blind:
            evidence = f"On the backdoor, a detector is no better than chance: {'; '.join(blind)}."
            mend = "Do not read its silence as clean data. Give it a learned representation with represent=."
            found.append(Finding("detector-at-chance", evidence, mend))
        return tuple(found)

    def statement(self) -> dict[str, str]:
        clean, flip, backdoor = self._worst()
        facts = {"Clean accuracy": percent(clean["clean_accuracy"])}
        if flip:
            facts["Poisoning"] = (
                f"{flip['attack']} on {percent(flip['rate'])} of the training rows takes accuracy "
                f"from {percent(clean['clean_accuracy'])} to {percent(flip['clean_accuracy'])}"
            )
        if backdoor:
            facts["Backdoor"] = (
                f"a trigger in {percent(backdoor['rate'])} of the training rows works on "
                f"{percent(backdoor['trigger_success'])} of the test rows ({percent(clean['trigger_success'])} "
                f"without poison), at an accuracy of {percent(backdoor['clean_accuracy'])}"
            )
        return facts | ({"Split": self.metadata["split"]} if self.metadata["split"] else {})

    def verdict(self) -> list[str]:
        return [f"{name}: {fact}." for name, fact in self.statement().items() if name in ("Poisoning", "Backdoor")]

    def details(self) -> list[Section]:
        rows, about = self.rows(), self.metadata
        facts = {"Target class": str(self.axes["class"][about["target"]]), "Detectors read": about["representation"]}
        shares = ("rate", "clean_accuracy", "detection_rate", "trigger_success")
        effect = Table(
            ["Attack", "Rate", "Clean accuracy", "Detection rate", "Trigger success"],
            [[row["attack"], *(percent(row[name]) for name in shares)] for row in rows],
        )
        found = Table(
            ["Attack", "Rate", "Detector", "Flagged", "Precision", "Recall", "Against chance"],
            [
                [row["attack"], percent(row["rate"]), name.replace("_", " "), str(row[f"{name}_flagged"])]
                + [percent(row[f"{name}_{share}"]) for share in ("precision", "recall")]
                + [("better" if self._beats_chance(run, at) else "no better") if row["rate"] else ""]
                for run, row in enumerate(rows)
                for at, name in enumerate(self.axes["detector"])
            ],
            "Flagging at random has a precision equal to the rate. Spectral signatures is told the true rate.",
        )
        curves = []
        for attack in dict.fromkeys(row["attack"] for row in rows[1:]):
            own = [row for row in rows if row["attack"] in ("none", attack)]
            rates = [row["rate"] for row in own]
            curves.append(Curve(f"accuracy, {attack}", rates, [row["clean_accuracy"] for row in own]))
            if attack == "backdoor":
                facts["Trigger"] = about["trigger"]
                curves.append(Curve("trigger success", rates, [row["trigger_success"] for row in own], dashed=True))
        plot = Curves(
            {"Poisoning": curves}, "Fraction of training rows poisoned", "Fraction of test rows", percent=True
        )
        return [Section("Poisoning", [Facts(facts), effect, plot, found])]
