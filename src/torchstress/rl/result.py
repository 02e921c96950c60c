"""One policy over a grid of conditions. This module needs no Gymnasium, so a stored result opens anywhere."""

import math
from typing import Any

import torch
from torch import Tensor

from torchstress.core import stats
from torchstress.core.errors import unknown
from torchstress.core.fields import Array, Axis, Field
from torchstress.core.rate import Rate
from torchstress.core.result import Result
from torchstress.core.sections import Block, Curve, Curves, Section, Table

_TAIL = 0.1
_AXES = {
    "factor": "factor on the nominal value",
    "spread": "spread of the factor",
    "steps": "delay in steps",
    "seconds": "delay in seconds",
    "newtons": "force in newtons",
}


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _with_interval(row: dict[str, Any], key: str) -> str:
    value, low, high = row[key], row[f"{key}_low"], row[f"{key}_high"]
    return _figure(value) if math.isnan(low) else f"{_figure(value)} ({_figure(low)} to {_figure(high)})"


def _settings(shift: dict[str, Any]) -> str:
    schedule = shift["schedule"]
    steady = schedule["type"] == "constant" and schedule["start"] == 1
    timing = {f"schedule {key}": value for key, value in schedule.items() if value or key in ("start", "end")}
    return ", ".join(f"{key} {value}" for key, value in (shift["params"] | ({} if steady else timing)).items())


class PolicyResult(Result):
    """Per-episode arrays are `[condition, episode]`, and reductions `[condition]`.

    The first condition has no shifts, and each column is one reset seed throughout.
    """

    kind = "rl.evaluation"

    conditions = Axis[str](key="condition")
    """The conditions' names."""
    seeds = Array(key="seed")
    """The reset seed of each episode."""
    returns = Array(key="return")
    """`[condition, episode]`: the sums of the rewards."""
    lengths = Array(key="length")
    """`[condition, episode]`: the numbers of steps."""
    reference_returns = Field[list[float] | None](None)
    """The returns that score 0 and 100."""

    @property
    def mean_return(self) -> Tensor:
        """`[condition]`: the mean over the episodes."""
        return self.returns.mean(-1)

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """Student's 95% interval for `mean_return`; NaN for a single episode."""
        return stats.mean_interval(self.returns)

    @property
    def success_rate(self) -> Tensor | None:
        """The fraction of episodes in which the task reported success at some step; None where it never says."""
        return stats.share(self.arrays["success"]) if self.metadata["reports_success"] else None

    @property
    def score(self) -> Tensor | None:
        """The normalised score of `mean_return`, not clipped; None for a task without reference returns."""
        return self._scored(self.mean_return) if self.reference_returns else None

    def _scored(self, returns: Tensor) -> Tensor:
        low, high = self.metadata["reference_returns"]
        return 100 * (returns - low) / (high - low)

    def summary(self, condition: str) -> dict[str, Any]:
        """The entry of one `condition` in `rows()`."""
        if condition not in self.conditions:
            raise unknown("condition", condition, self.conditions)
        return self.rows()[self.conditions.index(condition)]

    def rows(self) -> list[dict[str, Any]]:
        change = self.returns - self.returns[0]
        columns: dict[str, Tensor] = {}

        def add(key: str, value: Tensor, interval: tuple[Tensor, Tensor]) -> None:
            columns.update({key: value, f"{key}_low": interval[0], f"{key}_high": interval[1]})

        add("mean_return", self.mean_return, self.interval)
        if (score := self.score) is not None:
            add("score", score, (self._scored(self.interval[0]), self._scored(self.interval[1])))
        add("change", change.mean(-1), stats.mean_interval(change))
        columns.update(min_return=self.returns.amin(-1), cvar=stats.lower_tail_mean(self.returns, _TAIL))
        columns["mean_length"] = self.lengths.double().mean(-1)
        if (success := self.success_rate) is not None:
            add("success_rate", success, stats.wilson_interval(self.arrays["success"]))
            columns["success_at_end"] = stats.share(self.arrays["success_at_end"])
        return [
            {
                "policy": self.metadata["policy_name"],
                "condition": name,
                "eps": record["eps"],
                "episodes": len(self.seeds),
                **{key: float(values[index]) for key, values in columns.items()},
            }
            for index, (name, record) in enumerate(zip(self.conditions, self.metadata["conditions"], strict=True))
        ]

    def curves(self) -> dict[str, Curve]:
        """Mean return against the size of each swept shift, with its interval.

        The clean return is the point where the shifts change nothing: at a size of 0, or a factor of 1.
        """
        points: dict[str, dict[float, int]] = {}
        for index, record in enumerate(self.metadata["conditions"]):
            if record["curve"] is not None:
                vanishes = len(record["shifts"]) == 1 and not record["shifts"][0]["params"].get("mu")
                neutral = record.get("neutral", 0.0 if vanishes else None)  # results of 0.1 do not state it
                points.setdefault(record["curve"], {} if neutral is None else {neutral: 0})[record["eps"]] = index
        curves, estimates = {}, torch.stack([self.mean_return, *self.interval])
        for name, at in points.items():
            x = sorted(at)
            y, low, high = estimates[:, [at[eps] for eps in x]].tolist()
            curves[name] = Curve(name, x, y, low, high) if len(self.seeds) > 1 else Curve(name, x, y)
        return curves

    def verdict(self) -> list[str]:
        clean, *shifted = self.rows()
        opening = (
            f"{clean['policy']} has a mean return of {_with_interval(clean, 'mean_return')} on "
            f"{self.metadata['env_id']} without shifts, over {clean['episodes']:,} episode(s)."
        )
        if "score" in clean:
            opening += f" That is a normalised score of {clean['score']:.1f}."
        if not shifted:
            return [opening]
        worst = min(shifted, key=lambda row: row["mean_return"])
        doubt = "" if worst["change_high"] < 0 else " These episodes do not show a loss."
        return [
            opening,
            f"Its lowest under a shift is {_figure(worst['mean_return'])}, under {worst['condition']}: a change of "
            f"{_with_interval(worst, 'change')} on the same seeds.{doubt}",
        ]

    def _panels(self) -> dict[str, dict[str, list[Curve]]]:
        """The curves by the unit of their sizes, and then by what is shifted."""
        panels: dict[str, dict[str, list[Curve]]] = {}
        records = {record["curve"]: record for record in self.metadata["conditions"]}
        for name, curve in self.curves().items():
            first, *others = records[name]["shifts"]
            titles = {"rotate": "action rotation, in degrees", "oppose_goal": "fraction of the goal component removed"}
            title = "stacks of shifts" if others else titles.get(first["mode"], f"{first['target']} shifts")
            panels.setdefault(records[name].get("unit", "eps"), {}).setdefault(title, []).append(curve)
        return panels

    def sections(self) -> list[Section]:
        columns = ["condition", "mean return", "change from clean", "minimum", "CVaR 10%", "mean length"]
        lines = []
        for index, row in enumerate(self.rows()):
            line = [
                row["condition"],
                _with_interval(row, "mean_return"),
                _with_interval(row, "change") if index else "",
            ]
            line += [_figure(row[key]) for key in ("min_return", "cvar", "mean_length")]
            if "score" in row:
                line.append(_with_interval(row, "score"))
            if self.metadata["reports_success"]:
                line.append(Rate.of(self.arrays["success"][index]).text())
            lines.append(line)
        caption = (
            f"Reset seeds {int(self.seeds[0])} to {int(self.seeds[-1])} under every condition. "
            "Brackets hold 95% intervals; that of a change is paired by seed."
        )
        if self.reference_returns:
            columns.append("normalised score")
            caption += " A return of {:g} scores 0, and one of {:g} scores 100.".format(*self.reference_returns)
        blocks: list[Block] = [
            Curves(panels, _AXES.get(unit, unit), "mean return", caption="Bands are 95% intervals.")
            for unit, panels in self._panels().items()
        ]
        blocks.append(Table(columns + ["success"] * self.metadata["reports_success"], lines, caption))
        shifts = [
            [name, f"{shift['target']} {shift['mode']}", _settings(shift)]
            for name, record in zip(self.conditions, self.metadata["conditions"], strict=True)
            for shift in record["shifts"]
        ]
        if shifts:
            order = "A condition's first shift sits closest to the task."
            blocks.append(Table(["condition", "shift", "settings"], shifts, order, folded="The shifts in full"))
        return [Section(f"Return of {self.metadata['policy_name']} on {self.metadata['env_id']}", blocks)]
