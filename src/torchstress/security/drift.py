"""`evaluate_drift`: train on the past and test on what came next, as TESSERACT (Pendlebury et al., 2019) asks."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchstress.core import checks, keys
from torchstress.core.errors import InputError, unknown
from torchstress.core.findings import warn
from torchstress.core.provenance import provenance
from torchstress.core.records import digest
from torchstress.core.text import some
from torchstress.loading.tables.dates import parse_dates
from torchstress.loading.tables.read import find_column
from torchstress.security.drift_result import DriftResult, as_metric
from torchstress.tabular.encoding import (
    as_label_array,
    distinct_labels,
    encode,
    is_frame,
    positions,
    positive_index,
    take,
)
from torchstress.tabular.fitting import Trained, as_rows

PERIODS = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
_MAX_PERIODS = 1000


def evaluate_drift(
    train: Any,
    x: Any,
    y: Any,
    time: Any,
    *,
    split: Any = None,
    period: str = "quarter",
    positive: Any = None,
    metric: str = "f1",
    expected_positive_rate: float | None = None,
    min_per_class: int = 10,
    date_order: str | None = None,
    seed: int = 0,
) -> DriftResult:
    """Train on the rows before a date, and score each later period (Pendlebury et al., TESSERACT, 2019).

    Args:
        train: An unfitted estimator, or a function `(x, y) -> model`.
        x: Features `[N, D]`: a DataFrame, an array, a tensor or a sparse matrix.
        y: Labels `[N]`.
        time: One date per row, or the name of a column of `x`, which is then no feature.
        split: The first date of the test rows. By default the start of the period that halves the rows. A mask of the
            training rows audits a split of your own.
        period: "day", "week", "month", "quarter" or "year".
        positive: The class that counts as a detection. By default it is inferred from names such as "malware" or 1.
        metric: "f1", "precision", "recall" or "accuracy".
        expected_positive_rate: The fraction of positives in deployment.
        min_per_class: A period with fewer rows of either class is marked.
        date_order: "day-first" or "month-first", for dates such as 01/02/2024.
        seed: Decides the training, and the random split that it is compared with.

    Returns:
        The scores per period, their AUT, the gap to a random split, and TESSERACT's three constraints.
    """
    metric = as_metric(metric)
    name = "time" if getattr(time, "name", None) is None else f"Column {time.name!r}"
    if isinstance(time, str):
        if not is_frame(x):
            raise InputError(f"time is {time!r}, but x has no column names. Pass one date per row.")
        column = find_column(time, x.columns)
        x, time, name = x.drop(columns=column), x[column], f"Column {column!r}"
    x = as_rows(x)
    labels, times = as_label_array(y, x.shape[0]), parse_dates(time, name, date_order)
    if len(times) != len(labels):
        raise InputError(f"There are {len(times)} dates for {len(labels)} samples. Give exactly one date each.")
    classes = distinct_labels(labels)
    if (detection := positive_index(classes, positive)) is None:
        raise InputError(f"Which of the classes {some(classes)} is a detection? Pass positive= (--positive).")
    trains, split_text = time_split(times, split, period, date_order)
    periods = times[~trains].to_period(_frequency(period))
    span = pd.period_range(periods.min(), periods.max())
    if len(span) > _MAX_PERIODS:
        raise InputError(f"The test dates span {len(span)} periods, to {span[-1]}. Use longer ones, or fix the dates.")

    def test(training: np.ndarray) -> tuple[Tensor, Tensor]:
        rows, rest = training.nonzero()[0], (~training).nonzero()[0]
        model = Trained(train, take(x, rows), labels[rows], seed=seed, positive=positive, like=y)
        return torch.from_numpy(positions(labels[rest], classes)), model.predict(take(x, rest), classes)

    label, prediction = test(trains)
    random_label, random_prediction = test(random_split(labels, trains.mean(), seed))
    rows, seconds = encode(x)[0].cpu(), torch.from_numpy(times.as_unit("s").asi8.copy())
    content = torch.unique(rows.flatten(1), dim=0, return_inverse=True)[1]
    result = DriftResult(
        {
            "index": torch.from_numpy((~trains).nonzero()[0]),
            "period": torch.from_numpy(span.get_indexer(periods)),
            "time": seconds[~trains],
            "label": label,
            "prediction": prediction,
            "seen_in_training": torch.isin(content[~trains], content[trains]),
            "train_time": seconds[trains],
            "train_label": torch.from_numpy(positions(labels[trains], classes)),
            "random_label": random_label,
            "random_prediction": random_prediction,
        },
        axes={"period": [str(item) for item in span], "class": classes},
        metadata={
            "metric": metric,
            "period": period,
            "positive": detection,
            "split": split_text,
            "min_per_class": checks.as_count(min_per_class, "min_per_class"),
            "expected_positive_rate": expected_positive_rate
            and checks.as_number(expected_positive_rate, "expected_positive_rate", 0, 1),
        },
        provenance=provenance(data_fingerprint=digest({"x": rows, "time": seconds}), seed=seed),
    )
    result.findings = result.doubts()
    warn(result.findings)
    return result


def time_split(times: pd.DatetimeIndex, split: Any, period: str, date_order: str | None) -> tuple[np.ndarray, str]:
    """Which rows are for training, and the split in words."""
    if split is None:
        starts = times.to_period(_frequency(period)).to_timestamp().sort_values()
        later = starts[len(starts) // 2 :]
        if not len(later := later[later > starts[0]]):
            raise InputError(f"All rows lie in one {period}. Use a shorter period.")
        split = later[0]
    if np.ndim(split):
        trains, how = np.asarray(split), "as given"
        if trains.dtype != bool or trains.shape != times.shape:
            raise InputError("split is neither a date nor a mask with True for each training row. Give one of them.")
    else:
        start = parse_dates([split], "split", date_order)[0]
        trains, how = np.asarray(times < start), f"by time, at {str(start).removesuffix(' 00:00:00')}"
    if trains.all() or not trains.any():
        raise InputError(
            f"The split ({how}) leaves no {'test' if trains.any() else 'training'} rows: the dates run from "
            f"{times.min().date()} to {times.max().date()}. Choose a date between them."
        )
    return trains, f"{how}: {trains.sum():,} training rows, {(~trains).sum():,} test rows"


def random_split(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of `share` of the rows of each class."""
    order = keys.fold(keys.index_key(torch.arange(len(labels)), seed), "split").argsort(stable=True).numpy()
    trains = np.zeros(len(labels), dtype=bool)
    for label in distinct_labels(labels):
        rows = order[labels[order] == label]
        trains[rows[: max(1, round(share * len(rows)))]] = True
    return trains


def _frequency(period: str) -> str:
    if period not in PERIODS and period not in PERIODS.values():
        raise unknown("period", period, PERIODS)
    return PERIODS.get(period, period)
