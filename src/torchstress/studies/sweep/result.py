"""One model over a grid of transforms and intensities, in words, tables and plots."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torchstress.core import stats
from torchstress.core.sections import Block, Curve, Curves, Example, Gallery, HeatMap, Section, Table
from torchstress.core.text import eps_text, percent
from torchstress.studies.sweep import resampling
from torchstress.studies.sweep.corruptions import corruption_table
from torchstress.studies.sweep.evaluation import answer_texts, attack_text
from torchstress.studies.sweep.failures import all_metrics, failure_sections
from torchstress.studies.sweep.metrics import EARLY_STOP_NOTE, metric_label, metric_text
from torchstress.studies.sweep.verdict import SweepVerdict


class SweepResult(SweepVerdict):
    """Per-sample arrays are `[transform, intensity, N]`, and reductions `[transform, intensity]`."""

    kind = "probing.sweep"

    def _top_axes(self) -> dict[str, tuple[str, dict[float, str]]]:
        """For plots: by transform, its physical quantity, and the value of that at each intensity."""
        return {
            name: (quantity, {level: f"{value:.3g}" for level, value in zip(self.intensities, values, strict=True)})
            for name, quantity, values in self.metadata.get("physical_units", ())
        }

    def _unattacked_curves(self, name: str) -> dict[str, Curve]:
        """Like `curves`, for the transforms alone, all under the one `name`."""
        order = sorted(range(len(self.intensities)), key=self.intensities.__getitem__)
        bands = stats.wilson_interval(self.arrays["unattacked_correct"]) if self.metrics[0] == "accuracy" else ()
        if "unattacked_resampled" in self.arrays:
            draws, is_fraction = self.arrays["unattacked_resampled"], self.is_fraction(self.metrics[0])
            bands = resampling.interval(self._leading()[1], draws, self.n_samples, is_fraction=is_fraction)
        lines = [values[:, order].tolist() for values in (self._leading()[1], *bands)]
        return {
            transform: Curve(name, sorted(self.intensities), *(values[row] for values in lines))  # type: ignore[arg-type]
            for row, transform in enumerate(self.transforms)
        }

    def curves(self, name: str | None = None) -> dict[str, Curve]:
        """Give the leading metric against the intensity, as plot data. That of the accuracy has its interval.

        Args:
            name: The curves' name in a legend. By default each transform's.

        Returns:
            A curve for each transform.
        """
        order = sorted(range(len(self.intensities)), key=self.intensities.__getitem__)
        x = [self.intensities[index] for index in order]
        lines = [self.accuracy, *self.interval] if self.metrics[0] == "accuracy" else [self._leading()[0]]
        lines += self.metric_interval(self.metrics[0]) if self.metadata.get("resampled") else ()
        return {
            transform: Curve(name or transform, x, *(values[row, order].tolist() for values in lines))  # type: ignore[arg-type]
            for row, transform in enumerate(self.transforms)
        }

    @property
    def heading(self) -> str:
        """The name of the leading metric, for titles."""
        return metric_label(self.measure, opens_sentence=True)

    def curves_caption(self) -> str:
        """What a reader of the curves must know: whether an attack is in them."""
        bands = "Bands are 95% intervals." if self.metrics[0] == "accuracy" else ""
        bands = "Bands are 95% intervals over the samples." if self.metadata.get("resampled") else bands
        if not self._attacked:
            return bands
        norm, eps = self.metadata["norm"], self.metadata["eps"]
        reach = " to ".join(dict.fromkeys(eps_text(value, norm) for value in (min(eps), max(eps))))
        attack = f"the {self.metadata['attack']} attack ({norm}, eps {reach})"
        alone = '; "none" is the attack alone' if "none" in self.transforms else ""
        return f"At each intensity the transform comes first, then {attack}{alone}. {bands}".strip()

    def examples(self) -> list[Example]:
        """Real failures among the first samples: right when clean, wrong under a condition."""
        names = self.metadata.get("class_names")
        found = []
        for index, (t, i, sample) in enumerate(self.metadata.get("examples", [])):
            label, prediction = answer_texts(self.arrays, names, sample, (t, i, sample))
            if "example_texts" in self.metadata:
                label, prediction = self.metadata["example_texts"][index]
            attacked = "example_texts" in self.metadata or bool(self.arrays["unattacked_correct"][t, i, sample])
            condition = (
                self._condition(t, i) if attacked else f"{self.transforms[t]} at intensity {self.intensities[i]:g}"
            )
            pair = self.arrays["example_images"][index]
            source = self._sample_id(sample) if "ids" in self.metadata else f"sample {sample}"
            found.append(Example(pair[0], pair[1], condition, label, prediction, source))
        return found

    def _table(self, *, alone: bool = False) -> Table:
        """The leading metric; with `alone`, without the attack."""
        values, caption = self._leading()[:2][alone], self._caption(alone=alone)
        area, is_fraction = stats.area_under_curve(self.intensities, values), self.is_fraction(self.metrics[0])
        rows = [
            [transform, *(metric_text(v, is_fraction=is_fraction) for v in [*values[row].tolist(), float(area[row])])]
            for row, transform in enumerate(self.transforms)
        ]
        return Table(["intensity", *(f"{level:g}" for level in self.intensities), "AUC"], rows, caption)

    @property
    def _interval_reach(self) -> float:
        low, high = self.interval
        return float(torch.maximum(high - self.accuracy, self.accuracy - low).max())

    def _caption(self, *, alone: bool = False) -> str:
        caption = f"{self.heading} on {self.n_samples:,} samples"
        if alone:
            return f"{caption} under the transforms alone, without the attack."
        if self.metrics[0] == "accuracy":
            caption += f" (95% intervals reach at most {100 * self._interval_reach:.1f} points)"
        caption += "."
        if self.measure == "agreement":
            caption += " Agreement is the fraction that keep their clean prediction; it is not accuracy."
        if self._attacked:
            norm = self.metadata["norm"]
            attack = attack_text(self.metadata["attack"], norm, is_estimate=self.metadata["is_estimate"])
            caption += f" Attack: {attack}, at eps {', '.join(eps_text(eps, norm) for eps in self.metadata['eps'])}."
        if "data_source" in self.metadata:
            caption += f" data_source: {self.metadata['data_source']}"
        return caption

    def table_blocks(self) -> list[Block]:
        """The heat map and the tables."""
        alone, levels = self._leads_without_attack, [f"{level:g}" for level in self.intensities]
        label = f"{self._label} under attack" if self._attacked and not alone else self._label
        values, is_fraction = self._leading()[:2][alone].tolist(), self.is_fraction(self.metrics[0])
        blocks: list[Block] = [
            *(block for summary in self._corruption_summaries() for block in summary.blocks()),
            HeatMap(values, self.transforms, levels, "intensity", label, is_fraction, self._caption(alone=alone)),
            replace(self._table(alone=alone), folded="As a table, with the area under each curve (AUC)"),
        ]
        if alone:
            blocks.append(replace(self._table(), folded="With the attack"))
        elif self._attacked and self._has_transforms:
            folded = "The transform alone, without the attack"
            blocks.append(replace(self._table(alone=True), caption="Without the attack.", folded=folded))
        blocks += all_metrics(self)
        stored = self.axes.get("metric", [])
        if mild := [metric_label(name) for name in self.metadata.get("depends_on_early_stop", ()) if name in stored]:
            blocks.append(EARLY_STOP_NOTE.format(f"its {', '.join(mild)} may"))
        return blocks

    def _compact_tables(self) -> list[Table]:
        return compact_tables([self])

    def gallery_sections(self) -> list[Section]:
        """The report's section of failures beside their clean images, if there are any."""
        examples = self.examples()
        truth = "clean prediction" if self.measure == "agreement" or "example_texts" in self.metadata else "label"
        caption = (
            f"Left: a clean image and its {truth}. Right: the mildest condition that fooled it, and the model's answer."
        )
        return [Section(f"Failures of {self.model_name}", [Gallery(examples, caption)])] if examples else []

    def sections(self) -> list[Section]:
        panels = {name: [curve] for name, curve in self.curves(self.model_name).items()}
        for name, alone in self._unattacked_curves("without the attack").items() if self._attacked else ():
            if self._leads_without_attack:
                panels[name] = [alone, Curve("with the attack", alone.x, panels[name][0].y, dashed=True)]
            else:
                panels[name].append(Curve(alone.name, alone.x, alone.y, dashed=True))
        is_fraction, caption = self.is_fraction(self.metrics[0]), self.curves_caption()
        plot = Curves(panels, "intensity", self._label, is_fraction, caption, top_axes=self._top_axes())
        return [
            Section(f"{self.heading} of {self.model_name}", [plot, *self.table_blocks()]),
            *failure_sections(self),
            *self.gallery_sections(),
        ]


def compact_tables(sweeps: Sequence[SweepResult]) -> list[Table]:
    """Transforms against intensities, for sweeps of one grid. Those without the attack lead where it flattens one."""
    flattened = any(sweep._leads_without_attack for sweep in sweeps)
    grids = [_merged(sweeps, [sweep._table(alone=alone) for sweep in sweeps]) for alone in [True] * flattened + [False]]
    by_preset = zip(*(sweep._corruption_summaries() for sweep in sweeps), strict=False)
    names = [sweep.model_name for sweep in sweeps]
    return [*(corruption_table(names, summaries, sweeps[0].n_samples) for summaries in by_preset), *grids]


def _merged(sweeps: Sequence[SweepResult], tables: Sequence[Table]) -> Table:
    """Several models stand together under each transform."""
    names = [[sweep.model_name] if len(sweeps) > 1 else [] for sweep in sweeps]
    rows = [
        [row[0], *name, *row[1:]]
        for together in zip(*(table.rows for table in tables), strict=True)
        for name, row in zip(names, together, strict=True)
    ]
    widest = max(range(len(sweeps)), key=lambda at: sweeps[at]._interval_reach)
    caption = f"{tables[widest].caption} Columns are intensities; AUC is the area under each row's curve."
    if sweeps[0].measure == "accuracy":
        clean = ", ".join(f"{sweep.model_name} {percent(sweep.clean_accuracy)}" for sweep in sweeps)
        caption += f" On clean samples: {clean}."
    return Table(["transform", *["model"] * len(names[0]), *tables[0].columns[1:]], rows, caption)
