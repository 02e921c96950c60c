"""The numbers of a sweep."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchstress.core import stats
from torchstress.core.errors import InputError, TorchstressWarning, unknown
from torchstress.core.result import Result
from torchstress.data.base import PREDICTED
from torchstress.studies.sweep import resampling
from torchstress.studies.sweep.corruptions import CorruptionSummary, accuracy_interval, standard_grids
from torchstress.studies.sweep.evaluation import EvaluationResult, measure_name
from torchstress.studies.sweep.metrics import NOT_AIMED_NOTE, flag_early_stop, metric_label, over_cells
from torchstress.tasks.registry import CLASSIFICATION
from torchstress.transforms.corruptions.presets import STANDARD

_OF_CLASSIFICATION = ("correct", "prediction", "confidence", "loss", "label_rank")
FLATTENED = 0.25


def level_index(levels: list[float], level: float, what: str) -> int:
    """The position of `level`, allowing for float32 rounding and no more."""
    nearest = min(range(len(levels)), key=lambda index: abs(levels[index] - level), default=None)
    if nearest is None or abs(levels[nearest] - level) > 2e-7 * abs(level):
        raise unknown(what, level, levels)
    return nearest


class SweepReductions(Result):
    """The part of `SweepResult` that reduces its arrays to metrics and cells."""

    @property
    def transforms(self) -> list[str]:
        """The transforms' names."""
        return self.axes["transform"]

    @property
    def intensities(self) -> list[float]:
        """The intensities, from 0 to 1."""
        return self.axes["intensity"]

    @property
    def model_name(self) -> str:
        """The model's name."""
        return str(self.metadata["model_name"])

    @property
    def n_samples(self) -> int:
        """The number of samples."""
        return len(self.labels)

    @property
    def labels(self) -> Tensor:
        """`[N, ...]`: the targets, or what the task keeps of them."""
        return self.arrays["label"]

    @property
    def predictions(self) -> Tensor:
        """`[transform, intensity, N]`: the predicted classes."""
        return self.arrays["prediction"]

    @property
    def correct(self) -> Tensor:
        """Bool `[transform, intensity, N]`: whether the model was right."""
        return self.arrays["correct"]

    @property
    def clean_accuracy(self) -> float:
        """The accuracy with no transform and no attack, from 0 to 1."""
        return float(stats.share(self.arrays["clean_correct"]))

    @property
    def accuracy(self) -> Tensor:
        """Over all samples, after the attack if there was one."""
        return stats.share(self.correct).float()

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """Wilson's 95% interval for `accuracy`."""
        low, high = stats.wilson_interval(self.correct)
        return low.float(), high.float()

    @property
    def unattacked_accuracy(self) -> Tensor:
        """Under the transform alone."""
        return stats.share(self.arrays["unattacked_correct"]).float()

    @property
    def confidence(self) -> Tensor:
        """The mean probability of the predicted class. It warns where an attack stopped early."""
        flag_early_stop(self.metadata, "confidence")
        return self.arrays["confidence"].mean(-1, dtype=torch.float64).float()

    @property
    def loss(self) -> Tensor:
        """The task's mean loss, for classification the cross-entropy. It warns where an attack stopped early."""
        flag_early_stop(self.metadata, "loss")
        return self.arrays["loss"].mean(-1, dtype=torch.float64).float()

    @property
    def auc(self) -> Tensor:
        """`[transform]`: the area under the leading metric's curves, divided by the span of the intensities."""
        return stats.area_under_curve(self.intensities, self._leading()[0]).float()

    @property
    def metrics(self) -> list[str]:
        """The names that `metric` takes. Reports lead with the first."""
        if "metric" in self.axes:
            return self.axes["metric"]
        return [name for name in CLASSIFICATION.metrics if not self._why_missing(name)]

    def _why_missing(self, name: str) -> str:
        if name != "accuracy" and self.metadata.get("labels") == PREDICTED:
            return f"{name} needs labels, and this sweep measured agreement with the clean prediction. Give it labels."
        if name == "top5" and "label_rank" not in self.arrays:
            return (
                "top5 needs the rank of each label, which the version of torchstress that stored this result did not "
                "keep. Run the sweep again."
            )
        return ""

    @property
    def statistics(self) -> dict[str, Tensor]:
        """What the task keeps of each sample: arrays `[transform, intensity, N, ...]`."""
        names = self.metadata.get("statistics", _OF_CLASSIFICATION)
        return {name: self.arrays[name] for name in names if name in self.arrays}

    @property
    def measure(self) -> str:
        """The name of the leading metric: "agreement" stands for "accuracy" where the samples have no labels."""
        return measure_name(self.metadata) if self.metrics[0] == "accuracy" else self.metrics[0]

    @property
    def _label(self) -> str:
        return metric_label(self.measure)

    def metric(self, name: str) -> Tensor:
        """One of the task's metrics, after the attack if there was one.

        Args:
            name: One of `metrics`. For classification: "accuracy", "top5", "balanced_accuracy",
                "worst_class_accuracy" and "ece". Under an attack, top-5 and ECE are not worst cases, and warn.

        Returns:
            Its values `[transform, intensity]`.
        """
        name = "accuracy" if name == self.measure == "agreement" else name
        if "metric" not in self.axes and name in CLASSIFICATION.metrics and (reason := self._why_missing(name)):
            raise InputError(reason)
        if name not in self.metrics:
            raise unknown("metric", name, self.metrics)
        if name in ("top5", "ece") and any(self.metadata["eps"]):
            warnings.warn(NOT_AIMED_NOTE.format(name), TorchstressWarning, stacklevel=2)
        else:
            flag_early_stop(self.metadata, name)
        if "metric" in self.axes:
            return self.arrays["metrics"][self.metrics.index(name)].float()
        flat = {key: values.flatten(0, 1) for key, values in self.statistics.items()}
        return over_cells(CLASSIFICATION, name, flat, self.labels).view(self.correct.shape[:2]).float()

    def metric_interval(self, name: str) -> tuple[Tensor, Tensor]:
        """The 95% interval of a metric, from a bootstrap over the samples; for the accuracy, Wilson's.

        Args:
            name: One of `metrics` that the task resamples: the first, and for the tasks built in usually all.

        Returns:
            Its lower and upper ends `[transform, intensity]`.
        """
        resampled = self.metadata.get("resampled", [])
        if name in ("accuracy", "agreement", self.metadata.get("verdict_metric")):
            return self.interval
        if name not in resampled:
            raise unknown("metric with an interval", name, [*resampled, "accuracy"])
        values, draws = (
            self.arrays["metrics"][self.metrics.index(name)],
            self.arrays["resampled"][resampled.index(name)],
        )
        low, high = resampling.interval(values, draws, self.n_samples, is_fraction=self.is_fraction(name))
        return low.float(), high.float()

    def _leading(self) -> tuple[Tensor, Tensor, float]:
        """The first metric: in each cell, there without the attack, and on clean input."""
        if "metric" not in self.axes:
            return stats.share(self.correct), stats.share(self.arrays["unattacked_correct"]), self.clean_accuracy
        return self.arrays["metrics"][0], self.arrays["unattacked_metrics"][0], float(self.arrays["clean_metrics"][0])

    def is_fraction(self, name: str) -> bool:
        """Say how a metric is shown.

        Args:
            name: One of `metrics`.

        Returns:
            Whether it is shown as a percentage.
        """
        if "metric" not in self.axes:
            return name not in CLASSIFICATION.errors
        values = self.arrays["metrics"][self.metrics.index(name)]
        return name not in self.metadata["errors"] and not bool(((values < 0) | (values > 1)).any())

    def corruption_summary(self, preset: str | None = None) -> CorruptionSummary:
        """The mean over the standard 15 corruptions x 5 severities (mPC), the relative figure (rPC) and mCE.

        Args:
            preset: "imagenet", "cifar" or "coco". It is needed only if the sweep holds several.

        Returns:
            Those figures for the leading metric, without the attack if there was one.
        """
        found = [summary for summary in self._corruption_summaries() if preset in (None, summary.preset)]
        if len(found) > 1:
            raise InputError(f"The sweep holds several presets. Name one: {', '.join(s.preset for s in found)}.")
        if not found:
            raise InputError(
                "This needs all 15 standard corruptions of one preset at the intensities 0.2, 0.4, 0.6, 0.8 and 1. "
                f'Sweep with transforms="{preset or "imagenet"}-c" and the default intensities.'
            )
        return found[0]

    def _corruption_summaries(self) -> Iterator[CorruptionSummary]:
        for preset, (rows, columns) in standard_grids(self.metadata, self.transforms, self.intensities).items():
            name, (_, values, clean) = self.metrics[0], self._leading()
            means = dict(zip(STANDARD, values[rows][:, columns].double().mean(1).tolist(), strict=True))
            correct = self.arrays["unattacked_correct"][rows][:, columns]
            interval = accuracy_interval(correct) if name == "accuracy" else None
            if "unattacked_resampled" in self.arrays and self.is_fraction(name):
                draws = self.arrays["unattacked_resampled"][rows][:, columns].mean((0, 1))
                low, high = resampling.interval(
                    values[rows][:, columns].mean(), draws, self.n_samples, is_fraction=True
                )
                interval = float(low), float(high)
            size = self.metadata["corruptions"]["image_size"]
            yield CorruptionSummary(preset, self.measure, clean, means, interval, size, self.is_fraction(name))

    @property
    def _attacked(self) -> bool:
        return bool(self.metadata["attack"] != "none")

    @property
    def _has_transforms(self) -> bool:
        """Whether any cell has a transform other than "none", at an intensity above 0."""
        return any(name != "none" for name in self.transforms) and max(self.intensities) > 0

    def _perturbed_cells(self, *, alone: bool = False) -> Tensor:
        """Which cells differ from the clean input.

        Args:
            alone: Whether to leave the attack out of account.

        Returns:
            A mask `[transform, intensity]`. Where no cell differs, it holds the first.
        """
        mask = torch.tensor([[name != "none" and level > 0 for level in self.intensities] for name in self.transforms])
        if not alone:
            mask |= torch.tensor(self.metadata["eps"]) > 0
        mask[0, 0] |= not mask.any()
        return mask

    @property
    def is_flattened(self) -> bool:
        """Whether even the smallest eps leaves at most a quarter of what the transforms alone leave."""
        radii, name = self.metadata["eps"], self.metrics[0]
        if not any(radii) or not self.is_fraction(name):
            return False
        column = radii.index(min(eps for eps in radii if eps > 0))
        attacked, alone = (float(values[:, column].mean()) for values in self._leading()[:2])
        return alone > 0 and attacked <= FLATTENED * alone

    @property
    def breaking_eps(self) -> float | None:
        """An eps that suffices to fool the model on half of the clean samples that it gets right.

        It is measured where a gradient attack flattens the sweep, on up to 128 samples; otherwise it is None.
        """
        radii = self.arrays.get("breaking_radius", torch.zeros(0))
        median = float(radii[radii > 0].median())
        return median if math.isfinite(median) else None

    def cell(self, transform: str, intensity: float) -> EvaluationResult:
        """Pick one condition.

        Args:
            transform: One of `transforms`.
            intensity: One of `intensities`.

        Returns:
            The per-sample results under it.
        """
        if transform not in self.transforms:
            raise unknown("scenario", transform, self.transforms)
        return self._cell(self.transforms.index(transform), level_index(self.intensities, intensity, "severity"))

    def cells(self) -> Iterator[EvaluationResult]:
        """Every cell, transform by transform."""
        return (self._cell(t, i) for t in range(len(self.transforms)) for i in range(len(self.intensities)))

    def _cell(self, row: int, column: int) -> EvaluationResult:
        arrays = {**self.statistics, "unattacked_correct": self.arrays["unattacked_correct"]}
        metadata = {
            **{name: value for name, value in self.metadata.items() if name not in ("examples", "example_texts")},
            "scenario": self.transforms[row],
            "severity": self.intensities[column],
            "eps": self.metadata["eps"][column],
        }
        if "metric" in self.axes:
            metadata["metrics"] = dict(zip(self.metrics, self.arrays["metrics"][:, row, column].tolist(), strict=True))
        draws = {"resampled": self.arrays["resampled"][:, row, column]} if "resampled" in self.arrays else {}
        return EvaluationResult(
            {"label": self.labels, **{name: values[row, column] for name, values in arrays.items()}, **draws},
            metadata=metadata,
            provenance=self.provenance,
            findings=self.findings,
        )

    def rows(self) -> list[dict[str, Any]]:
        return [cell.rows()[0] for cell in self.cells()]
