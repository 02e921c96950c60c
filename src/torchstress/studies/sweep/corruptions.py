"""The figures of the common-corruptions protocol, from a sweep that holds the standard 15 at the 5 severities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import Tensor

from torchstress.core import stats
from torchstress.core.metric_names import metric_label, metric_text
from torchstress.core.sections import Block, Facts, Table
from torchstress.core.text import percent
from torchstress.transforms.base import Transform
from torchstress.transforms.corruptions.corruption import Corruption
from torchstress.transforms.corruptions.presets import INTENSITIES, PRESETS, STANDARD

# AlexNet's top-1 errors on all of ImageNet-C, in the order of STANDARD, and on clean images (Hendrycks and Dietterich).
_ALEXNET = (
    *(0.886428, 0.894468, 0.922640, 0.819880, 0.826268, 0.785948, 0.798360, 0.866816),
    *(0.826572, 0.819324, 0.564592, 0.853204, 0.646056, 0.717840, 0.606500),
)
_ALEXNET_CLEAN = 0.435
_MADE_FOR = {"imagenet": [224, 224], "cifar": [32, 32]}


def corruption_metadata(transforms: Mapping[str, Transform], x: Tensor) -> dict[str, Any]:
    """What a sweep records of its common corruptions, since their labels may be the user's own."""
    made = {label: [t.preset, t.corruption] for label, t in transforms.items() if isinstance(t, Corruption)}
    return {"corruptions": {"made_on_the_fly": made, "image_size": list(x.shape[-2:])}} if made else {}


def standard_grids(
    metadata: Mapping[str, Any], labels: Sequence[str], intensities: Sequence[float]
) -> dict[str, tuple[list[int], list[int]]]:
    """For each preset that was run in full, the rows of its 15 corruptions and the columns of the 5 severities."""
    if "corruptions" not in metadata or not set(INTENSITIES) <= set(intensities):
        return {}
    rows = {tuple(kind): labels.index(label) for label, kind in metadata["corruptions"]["made_on_the_fly"].items()}
    return {
        preset: ([rows[preset, name] for name in STANDARD], [intensities.index(level) for level in INTENSITIES])
        for preset in PRESETS
        if all((preset, name) in rows for name in STANDARD)
    }


@dataclass(frozen=True)
class CorruptionSummary:
    """A model's leading metric over 15 corruptions x 5 severities that were made on the fly, with no attack.

    Attributes:
        preset: "imagenet", "cifar" or "coco".
        metric: The name of the metric.
        clean: Its value on the clean images.
        by_corruption: Its mean over the severities, for each corruption.
        interval: For accuracy, the 95% interval of `mean` over the images; else None.
        image_size: The height and width of the images.
        is_fraction: Whether the metric is shown as a percentage.
    """

    preset: str
    metric: str
    clean: float
    by_corruption: dict[str, float]
    interval: tuple[float, float] | None
    image_size: list[int]
    is_fraction: bool

    @property
    def mean(self) -> float:
        """The mean over the 75 conditions: mPC (Michaelis et al., 2019)."""
        return fmean(self.by_corruption.values())

    @property
    def relative(self) -> float:
        """`mean` divided by `clean`: rPC. NaN where `clean` is 0."""
        return self.mean / self.clean if self.clean else float("nan")

    @property
    def mce(self) -> float | None:
        """The mean corruption error, for accuracy; else None.

        In the preset "imagenet" each corruption's error is first divided by AlexNet's on ImageNet-C. The others have
        no such baseline, and give the plain mean error, as papers on CIFAR-10-C do.
        """
        if self.metric != "accuracy":
            return None
        baseline = _ALEXNET if self.preset == "imagenet" else [1.0] * len(STANDARD)
        return fmean((1 - self.by_corruption[name]) / error for name, error in zip(STANDARD, baseline, strict=True))

    @property
    def relative_mce(self) -> float | None:
        """The mean rise of the error over the clean one, as a multiple of AlexNet's. Only where mCE uses AlexNet."""
        if self.metric != "accuracy" or self.preset != "imagenet":
            return None
        pairs = zip(STANDARD, _ALEXNET, strict=True)
        return fmean((self.clean - self.by_corruption[name]) / (error - _ALEXNET_CLEAN) for name, error in pairs)

    @property
    def _label(self) -> str:
        return metric_label(self.metric)

    def _text(self, value: float) -> str:
        return metric_text(value, is_fraction=self.is_fraction)

    def _relative_text(self) -> str:
        return percent(self.relative) if self.clean else "undefined"

    def verdict(self, model_name: str) -> str:
        mce = "" if self.mce is None else f", mCE {percent(self.mce)}"
        return (
            f"Under the 15 x 5 {self.preset} corruptions, made on the fly, the mean {self._label} of {model_name} is "
            f"{self._text(self.mean)} (rPC {self._relative_text()}{mce})."
        )

    def blocks(self) -> list[Block]:
        interval = "" if self.interval is None else f" (95% interval {' to '.join(map(self._text, self.interval))})"
        facts = {
            f"Clean {self._label}": self._text(self.clean),
            f"Mean corrupted {self._label} (mPC)": self._text(self.mean) + interval,
            "Relative to clean (rPC)": self._relative_text(),
        }
        if self.mce is not None:
            against = "against AlexNet on ImageNet-C" if self.preset == "imagenet" else "the plain mean error"
            facts[f"mCE ({against})"] = percent(self.mce)
        if self.relative_mce is not None:
            facts["Relative mCE"] = percent(self.relative_mce)
        note = (
            "The corruptions were made on the fly, so these figures differ from those on a released data set, and "
            "cannot be ranked on a leaderboard. Intensity k/5 is the published severity k."
        )
        if (made_for := _MADE_FOR.get(self.preset, self.image_size)) != self.image_size:
            height, width = self.image_size
            note += f" The preset was made for images of {made_for[0]} pixels, and these are {height} x {width}."
        rows = [[name, self._text(value)] for name, value in self.by_corruption.items()]
        table = Table(["corruption", self._label], rows, "The mean over the 5 severities.", folded="By corruption")
        return [Facts(facts), note, table]


def corruption_table(models: Sequence[str], summaries: Sequence[CorruptionSummary], n_samples: int) -> Table:
    """For a paper: a column for each model, with its clean figure, each corruption, mPC, rPC and mCE."""
    first = summaries[0]
    rows = [
        ["clean", *(s._text(s.clean) for s in summaries)],
        *([name, *(s._text(s.by_corruption[name]) for s in summaries)] for name in first.by_corruption),
        ["mPC", *(s._text(s.mean) for s in summaries)],
        ["rPC", *(s._relative_text() for s in summaries)],
    ]
    if first.mce is not None:
        rows.append(["mCE", *(percent(s.mce or 0.0) for s in summaries)])
    caption = (
        f"Mean {first._label} over the 5 severities of the {first.preset} corruptions, made on the fly, on "
        f"{n_samples:,} samples, with no attack."
    )
    return Table(["corruption", *models], rows, caption)


def accuracy_interval(correct: Tensor) -> tuple[float, float] | None:
    """For verdicts `[corruption, severity, N]`. An image's 75 verdicts count as one observation."""
    if correct.shape[2] < 2:
        return None
    low, high = stats.mean_interval(correct.double().mean((0, 1)))
    return max(float(low), 0.0), min(float(high), 1.0)
