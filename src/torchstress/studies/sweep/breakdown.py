"""A sweep by class, by sample and by any column of its data."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchstress.core import stats
from torchstress.core.errors import InputError, unknown
from torchstress.studies.sweep.evaluation import in_measure
from torchstress.studies.sweep.reductions import SweepReductions, level_index

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, Any]


def numbered(values: Sequence[str]) -> tuple[list[str], Tensor]:
    """The distinct values in sorted order, and each sample's place among them."""
    places = {value: place for place, value in enumerate(sorted(set(values)))}
    return list(places), torch.tensor([places[value] for value in values])


def totals(values: Tensor, index: Tensor) -> Tensor:
    """The sum of `values` `[N]` within each group."""
    return index.bincount(values.double())


def count_pairs(label: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """The mistakes that occur, as pairs `[P, 2]` with the commonest first, and their counts. No matrix is made."""
    wrong = label != prediction
    width = int(prediction.max()) + 1 if len(prediction) else 1
    codes, counts = (label[wrong] * width + prediction[wrong]).unique(return_counts=True)
    counts, order = counts.sort(descending=True, stable=True)
    return torch.stack([codes // width, codes % width], 1)[order], counts


class SweepBreakdown(SweepReductions):
    """The part of `SweepResult` that says where the failures are."""

    def _class_name(self, index: int) -> str:
        """The data set's name for the class `index`, or "class 7"."""
        names = self.metadata.get("class_names")
        return str(names[index]) if names and 0 <= index < len(names) else f"class {index}"

    def _sample_id(self, index: int) -> str:
        """The file or id of the sample `index`; its position, where the data has none."""
        return str(self.metadata["ids"][index]) if "ids" in self.metadata else str(index)

    def per_sample(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """Every sample's verdict.

        Args:
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            One row per cell and sample: `sample` (its position), `id` (its file, as text), the label, the task's
            figures for it after the attack, `unattacked_correct`, `clean_correct`, and the data's own columns as
            text. One of those whose name is taken gets the prefix "data_".
        """
        fixed: Columns = {"sample": range(self.n_samples), "id": [self._sample_id(n) for n in range(self.n_samples)]}
        if self._has_classes:
            fixed |= {"label": self.labels, "label_name": self._class_names(self.labels)}

        def columns(t: int, i: int) -> Columns:
            found = fixed | {name: values[t, i] for name, values in self.statistics.items() if values.ndim == 3}
            if self._has_classes:
                found["prediction_name"] = self._class_names(found["prediction"])
            found["unattacked_correct"] = self.arrays["unattacked_correct"][t, i]
            found["clean_correct"] = self.arrays["clean_correct"]
            for name, values in self.metadata.get("columns", {}).items():
                while name in found or name in self._cell_columns(t, i):
                    name = f"data_{name}"
                found[name] = values
            return found

        return self._frame(transform, intensity, columns)

    def per_class(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The task's figures for each class that occurs.

        Args:
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            One row per cell and class: `class`, `class_name`, `count`, each figure after the attack, and the leading
            one as `unattacked_...` and `clean_...`. For classification that is the accuracy (the recall), with
            Wilson's 95% interval as `accuracy_low` and `accuracy_high`.
        """
        if "per_class" in self.arrays:
            return self._frame(transform, intensity, self._stored_classes)
        self._require_classes("Figures per class")
        classes, index = self.labels.unique(return_inverse=True)
        names = {"class": classes, "class_name": self._class_names(classes)}
        return self._frame(transform, intensity, lambda t, i: names | self._accuracies(index, t, i))

    def per_group(self, column: str, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """The accuracy for each value of one of the data's own columns, such as the camera or the site.

        Args:
            column: A column of the manifest, or a key of the data set's `columns`.
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            One row per cell and value: `group` (the value as text, "" for an empty cell), `count`, `accuracy` with
            Wilson's 95% interval, `unattacked_accuracy` and `clean_accuracy`. For other tasks than classification,
            accuracy is the fraction of samples that the task counts as right.
        """
        if not (known := self.metadata.get("columns")):
            raise InputError(
                "This sweep's data has no columns. Load it from a manifest that has some, or give your Dataset the "
                "attribute `columns`, a dict of lists with one value per sample."
            )
        if column not in known:
            raise unknown("column", column, known)
        groups, index = numbered(known[column])
        return self._frame(transform, intensity, lambda t, i: {"group": groups} | self._accuracies(index, t, i))

    def confusions(self, transform: str | None = None, intensity: float | None = None) -> "pd.DataFrame":
        """Which classes are taken for which, after the attack if there was one.

        Args:
            transform: Only this transform. By default all.
            intensity: Only this intensity. By default all.

        Returns:
            One row per cell and mistake that occurs, the commonest first: `label`, `prediction`, their names and
            `count`.
        """
        self._require_classes("Confusions")

        def columns(t: int, i: int) -> Columns:
            pairs, counts = count_pairs(self.labels, self.predictions[t, i])
            sides = dict(zip(("label", "prediction"), pairs.T, strict=True))
            return sides | {f"{side}_name": self._class_names(of) for side, of in sides.items()} | {"count": counts}

        return self._frame(transform, intensity, columns)

    @property
    def _has_classes(self) -> bool:
        """Whether each sample has one class as its label, and one as its prediction."""
        prediction = self.arrays.get("prediction")
        if prediction is None or prediction.ndim != 3 or self.labels.ndim != 1:
            return False
        return prediction.dtype == self.labels.dtype == torch.long

    def _require_classes(self, what: str) -> None:
        if not self._has_classes:
            raise InputError(f"{what} are not defined for the task {self.metadata.get('task')!r}. Use per_sample().")

    def _class_names(self, classes: Tensor) -> list[str]:
        return [self._class_name(index) for index in classes.tolist()]

    def _accuracies(self, index: Tensor, t: int, i: int) -> Columns:
        count, right = index.bincount(), totals(self.correct[t, i], index)
        low, high = stats.wilson_bounds(right / count, count)
        figures = {
            "accuracy": right / count,
            "accuracy_low": low,
            "accuracy_high": high,
            "unattacked_accuracy": totals(self.arrays["unattacked_correct"][t, i], index) / count,
            "clean_accuracy": totals(self.arrays["clean_correct"], index) / count,
        }
        return {"count": count, **in_measure(figures, self.metadata)}

    def _stored_classes(self, t: int, i: int) -> Columns:
        figures = dict(zip(self.axes["class_figure"], self.arrays["per_class"][:, t, i], strict=True))
        leading = self.axes["class_figure"][0]
        figures[f"unattacked_{leading}"] = self.arrays["unattacked_per_class"][0, t, i]
        figures[f"clean_{leading}"] = self.arrays["clean_per_class"][0]
        classes = (~figures[leading].isnan() | ~figures[f"clean_{leading}"].isnan()).nonzero()[:, 0]
        shown = {name: values[classes] for name, values in figures.items()}
        count = {"count": shown.pop("count").nan_to_num().long()} if "count" in shown else {}
        return {"class": classes, "class_name": self._class_names(classes), **count, **shown}

    def _cell_columns(self, t: int, i: int) -> Columns:
        names = {"model": self.model_name, "transform": self.transforms[t]}
        return names | {"intensity": self.intensities[i], "eps": self.metadata["eps"][i]}

    def _frame(
        self, transform: str | None, intensity: float | None, columns: Callable[[int, int], Mapping[str, Any]]
    ) -> "pd.DataFrame":
        import pandas as pd

        if transform is not None and transform not in self.transforms:
            raise unknown("transform", transform, self.transforms)
        rows = range(len(self.transforms)) if transform is None else [self.transforms.index(transform)]
        levels = self.intensities
        places = range(len(levels)) if intensity is None else [level_index(levels, intensity, "intensity")]
        frames = []
        for t in rows:
            for i in places:
                found = {name: v.numpy() if isinstance(v, Tensor) else v for name, v in columns(t, i).items()}
                frames.append(pd.DataFrame(self._cell_columns(t, i) | found))
        return pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
