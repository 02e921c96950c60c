"""One model under one condition."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchstress.core import stats
from torchstress.core.result import Result
from torchstress.core.sections import Facts, Section
from torchstress.core.text import eps_text, percent, percent_with_interval
from torchstress.data.base import PREDICTED
from torchstress.studies.sweep import resampling
from torchstress.studies.sweep.metrics import flag_early_stop, metric_label


def measure_name(metadata: dict[str, Any]) -> str:
    """Without labels, a sample counts as right where the model keeps its clean prediction."""
    return "agreement" if metadata.get("labels") == PREDICTED else "accuracy"


def in_measure(row: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """`row`, with the word accuracy in its keys replaced where that is not what was measured."""
    return {name.replace("accuracy", measure_name(metadata)): value for name, value in row.items()}


def answer_texts(arrays: Mapping[str, Tensor], names: list[str] | None, sample: int, place: Any) -> tuple[str, str]:
    """The label of `sample` and the prediction at `place`, where these are classes."""
    answers = [arrays["label"][sample], arrays["prediction"][place]] if "prediction" in arrays else []
    if not answers or any(answer.ndim or answer.is_floating_point() for answer in answers):
        return "right", "wrong"
    label, prediction = (names[c] if names and c < len(names) else f"class {c}" for c in map(int, answers))
    return label, prediction


def attack_text(attack: str, norm: str, *, is_estimate: bool) -> str:
    return "none" if attack == "none" else f"{attack}, {norm}" + (" (an estimate)" if is_estimate else "")


class EvaluationResult(Result):
    """One model under one condition.

    Arrays `[N]`: label, correct, prediction, confidence, loss, and `unattacked_correct`, the verdict before
    the attack. Metadata: model_name, scenario, severity, attack, norm, eps, is_estimate.
    """

    kind = "probing.evaluation"

    @property
    def accuracy(self) -> float:
        """Over all samples, after the attack if there was one."""
        return float(stats.share(self.correct_mask))

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for `accuracy`."""
        low, high = stats.wilson_interval(self.correct_mask)
        return float(low), float(high)

    @property
    def unattacked_accuracy(self) -> float:
        """The accuracy under the transform alone, from 0 to 1."""
        return float(stats.share(self.arrays["unattacked_correct"]))

    @property
    def n_samples(self) -> int:
        """The number of samples."""
        return self.correct_mask.shape[-1]

    @property
    def correct_mask(self) -> Tensor:
        """Bool, with the samples on the last axis: whether the model was right."""
        return self.arrays["correct"]

    @property
    def predictions(self) -> Tensor:
        """The predicted class of each sample."""
        return self.arrays["prediction"]

    @property
    def confidences(self) -> Tensor:
        """The probability of each sample's predicted class."""
        return self.arrays["confidence"]

    @property
    def mean_confidence(self) -> float:
        """The mean probability of the predicted class. It warns if the attack stopped at its first success."""
        flag_early_stop(self.metadata, "confidence")
        return self._mean("confidence")

    @property
    def mean_loss(self) -> float:
        """The mean loss. It warns if the attack stopped at its first success."""
        flag_early_stop(self.metadata, "loss")
        return self._mean("loss")

    def _mean(self, name: str) -> float:
        return float(self.arrays[name].mean(dtype=torch.float64))

    @property
    def metrics(self) -> dict[str, float]:
        """The task's metrics by name, the leading one first."""
        return dict(self.metadata.get("metrics") or {"accuracy": self.accuracy})

    @property
    def model_name(self) -> str:
        """The model's name."""
        return str(self.metadata.get("model_name", "model"))

    @property
    def scenario(self) -> str:
        """The transform's name."""
        return str(self.metadata.get("scenario", "none"))

    @property
    def severity(self) -> float:
        """The intensity, from 0 to 1."""
        return float(self.metadata.get("severity", 0.0))

    @property
    def attack(self) -> str:
        """The attack's name, or "none"."""
        return str(self.metadata.get("attack", "none"))

    @property
    def norm(self) -> str:
        """The name of the attack's norm."""
        return str(self.metadata.get("norm", "Linf"))

    @property
    def eps(self) -> float:
        """The attack's radius at this intensity, in input units."""
        return float(self.metadata.get("eps", 0.0))

    @property
    def is_estimate(self) -> bool:
        """Whether the figure is marked as an estimate, as those of attacks cheaper than AutoAttack are."""
        return bool(self.metadata.get("is_estimate", True))

    def _metric_intervals(self) -> dict[str, float]:
        ends: dict[str, float] = {}
        for name, draws in zip(self.metadata.get("resampled", ()), self.arrays.get("resampled", ()), strict=True):
            value = torch.tensor(self.metrics[name], dtype=torch.float64)
            is_fraction = name not in self.metadata["errors"] and 0 <= self.metrics[name] <= 1
            low, high = resampling.interval(value, draws, self.n_samples, is_fraction=is_fraction)
            if name == self.metadata.get("verdict_metric"):
                low, high = stats.wilson_interval(self.correct_mask)
            ends |= {f"{name}_low": float(low), f"{name}_high": float(high)}
        return ends

    def rows(self) -> list[dict[str, Any]]:
        low, high = self.interval
        row: dict[str, Any] = {
            "model": self.model_name,
            "scenario": self.scenario,
            "severity": self.severity,
            "attack": self.attack,
            "norm": self.norm,
            "eps": self.eps,
            "is_estimate": self.is_estimate,
            "n_samples": self.n_samples,
            **self.metrics,
            **self._metric_intervals(),
            "accuracy": self.accuracy,
            "accuracy_low": low,
            "accuracy_high": high,
            "unattacked_accuracy": self.unattacked_accuracy,
            **{name: self._mean(name) for name in ("confidence", "loss") if name in self.arrays},
        }
        if "depends_on_early_stop" in self.metadata:
            row["depends_on_early_stop"] = " ".join(self.metadata["depends_on_early_stop"])
        if "data_source" in self.metadata:
            row["data_source"] = self.metadata["data_source"]
        return [in_measure(row, self.metadata)]

    def sections(self) -> list[Section]:
        facts = {
            "Transform": f"{self.scenario} at intensity {self.severity:g}",
            "Attack": attack_text(self.attack, self.norm, is_estimate=self.is_estimate),
            "Samples": f"{self.n_samples:,}",
            **{metric_label(name): f"{value:.4g}" for name, value in self.metrics.items() if name != "accuracy"},
            f"{measure_name(self.metadata).capitalize()} (95% interval)": percent_with_interval(
                self.accuracy, *self.interval, digits=2
            ),
        }
        if self.attack != "none":
            facts |= {
                "eps": eps_text(self.eps, self.norm),
                "Before the attack": percent(self.unattacked_accuracy, 2),
            }
        if "data_source" in self.metadata:
            facts["data_source"] = str(self.metadata["data_source"])
        return [Section(self.model_name, [Facts(facts)])]
