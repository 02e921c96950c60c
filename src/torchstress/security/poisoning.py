"""`evaluate_poisoning`: retrain on data that an attacker has tampered with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstress.core import checks, keys
from torchstress.core.errors import InputError, unknown
from torchstress.core.findings import warn
from torchstress.core.provenance import provenance
from torchstress.core.records import digest
from torchstress.security.detectors import activation_clustering, representation, spectral_signatures
from torchstress.security.poisoning_result import DETECTORS, PoisoningResult
from torchstress.tabular.constraints import extremes, select
from torchstress.tabular.encoding import (
    as_label_array,
    distinct_labels,
    encode,
    is_frame,
    is_sparse,
    positions,
    positive_index,
    stacked,
    take,
    with_nan,
)
from torchstress.tabular.fitting import Trained, as_rows, copied

POISONS = ("label_flip", "targeted_flip", "backdoor")
_TRIGGER_FEATURES = 3

Trigger = Callable[[Any], Any]


def evaluate_poisoning(
    train: Any,
    x_train: Any,
    y_train: Any,
    x_test: Any,
    y_test: Any,
    *,
    rates: Sequence[float] = (0.01, 0.05, 0.1),
    attacks: Sequence[str] = ("label_flip", "backdoor"),
    trigger: Trigger | Mapping[Any, Any] | None = None,
    target: Any = None,
    positive: Any = None,
    represent: Callable[[Any, Any], Any] | None = None,
    split: str | None = None,
    seed: int = 0,
) -> PoisoningResult:
    """Train once on clean data and once for each attack and rate, and try to detect the poison.

    The detectors are activation clustering (Chen et al., 2018) and spectral signatures (Tran et al., 2018).

    Args:
        train: An unfitted estimator, or a function `(x, y) -> model`.
        x_train: Training samples `[N, ...]`: a table or images.
        y_train: Their labels `[N]`.
        x_test: Test samples `[M, ...]`.
        y_test: Their labels `[M]`.
        rates: The fractions of the training samples to poison.
        attacks: "label_flip" gives random samples another class, "targeted_flip" gives samples of other classes the
            class `target`, and "backdoor" also adds `trigger` to them.
        trigger: A value for each of some features, or a function of a batch. By default a bright corner in images, and
            three features at their maximum in tables.
        target: The class that the attacker wants. By default the one that is not `positive`, or else the first.
        positive: The class that counts as a detection. By default it is inferred from names such as "malware" or 1.
        represent: `represent(model, x)` gives what the detectors read. By default a module's last hidden layer, else
            the features.
        split: How the data was split, in words, for the report.
        seed: Decides the poisoned samples and the training.

    Returns:
        For each run: clean accuracy, detection rate, trigger success, and the detectors' precision and recall.
    """
    attacks = list(dict.fromkeys([attacks] if isinstance(attacks, str) else attacks))
    for attack in attacks or [""]:
        if attack not in POISONS:
            raise unknown("poisoning attack", attack, POISONS)
    if not (rates := sorted(rate for rate in checks.as_levels(rates, "rates") if rate)):
        raise InputError("rates holds only 0. Give a fraction above 0; the clean model is always trained.")
    x_train, x_test = as_rows(x_train), as_rows(x_test)
    if is_frame(x_train) and is_frame(x_test) and set(x_test.columns) == set(x_train.columns):
        x_test = x_test[list(x_train.columns)]  # the trigger is set by position
    labels, test_labels = as_label_array(y_train, x_train.shape[0]), as_label_array(y_test, x_test.shape[0])
    classes = distinct_labels(labels, test_labels)
    y, test_y = positions(labels, classes), torch.from_numpy(positions(test_labels, classes))
    detection = positive_index(classes, positive)
    goal = int(detection == 0) if target is None else positive_index(classes, target)
    if isinstance(trigger, Mapping):
        x_train, x_test = _with_categories(x_train, trigger), _with_categories(x_test, trigger)
    stamp, trigger_text = _trigger(trigger, x_train, seed)
    key = keys.fold(keys.index_key(torch.arange(len(y)), seed), "poison")
    order = key.argsort(stable=True).numpy()
    # Each rate poisons the rows of the lower rates and some more.
    pools = {attack: order if attack == "label_flip" else order[y[order] != goal] for attack in attacks}
    counts = {rate: max(1, round(rate * len(y))) for rate in rates}
    if any(counts[rates[-1]] >= len(pool) for attack, pool in pools.items() if attack != "label_flip"):
        raise InputError(
            f"A rate of {rates[-1]:g} needs {counts[rates[-1]]} rows outside the target class {classes[goal or 0]!r}, "
            f"but training has only {(y != goal).sum()}, and some must stay. Use lower rates."
        )
    triggered = stamp(x_test) if "backdoor" in attacks else None
    runs = [("none", 0.0), *((attack, rate) for attack in attacks for rate in rates)]
    arrays: dict[str, list[Tensor]] = {"poisoned": [], "prediction": [], "triggered": [], "flagged": []}
    looked_at = ""
    for attack, rate in runs:
        rows = pools[attack][: counts[rate]] if rate else order[:0]
        x, poisoned_y = _stamped(x_train, rows, stamp) if attack == "backdoor" else x_train, y.copy()
        shift = 1 + keys.fold(key[rows], "class").numpy() % max(1, len(classes) - 1)
        poisoned_y[rows] = (y[rows] + shift) % len(classes) if attack == "label_flip" else goal
        given = np.array(classes, dtype=None if labels.dtype.kind in "US" else labels.dtype)[poisoned_y]
        trained = Trained(train, x, given, seed=seed, positive=positive, like=y_train)
        prediction = trained.predict(x_test, classes)
        points, looked_at = (
            (represent(trained.model, x), "represent") if represent else representation(trained.model, x)
        )
        flagged = [
            activation_clustering(points, poisoned_y, seed=seed),
            spectral_signatures(points, poisoned_y, expected_rate=len(rows) / len(y)),
        ]
        arrays["poisoned"].append(torch.zeros(len(y), dtype=torch.bool).index_fill_(0, torch.from_numpy(rows), True))
        arrays["prediction"].append(prediction)
        arrays["flagged"].append(torch.stack(flagged))
        tested = triggered is not None and attack in ("none", "backdoor")
        arrays["triggered"].append(trained.predict(triggered, classes) if tested else prediction)
    result = PoisoningResult(
        {"label": test_y, **{name: torch.stack(values) for name, values in arrays.items()}},
        axes={"run": [list(run) for run in runs], "detector": DETECTORS, "class": classes},
        metadata={
            "target": goal,
            "positive": detection,
            "trigger": trigger_text if "backdoor" in attacks else None,
            "representation": looked_at,
            "split": split,
        },
        provenance=provenance(
            data_fingerprint=digest({"train": encode(x_train)[0], "test": encode(x_test)[0]}), seed=seed
        ),
    )
    result.findings = result.doubts()
    warn(result.findings)
    return result


def _with_categories(x: Any, trigger: Mapping[Any, Any]) -> Any:
    """`x` with the trigger's values among its categories, so that the clean model accepts them too."""
    if not is_frame(x):
        return x
    x = x.copy()
    for features, value in trigger.items():
        for name in x.columns[select(features, list(x.columns)).numpy()]:
            if x[name].dtype.name == "category" and value not in x[name].cat.categories:
                x[name] = x[name].cat.add_categories([value])
    return x


def _stamped(x: Any, rows: np.ndarray, stamp: Trigger) -> Any:
    """`x` with the trigger on `rows`, in whatever type holds both."""
    marked = stamp(take(x, rows))
    source = np.arange(x.shape[0])
    source[rows] = len(source) + np.arange(len(rows))
    mixed = take(stacked([x, marked]), source)
    return mixed.set_axis(x.index) if is_frame(x) else mixed


def _trigger(trigger: Trigger | Mapping[Any, Any] | None, x: Any, seed: int) -> tuple[Trigger, str]:
    """A function that returns marked copies of rows, and what it does in words."""
    if callable(trigger):

        def call(rows: Any) -> Any:
            marked = trigger(copied(rows))
            if getattr(marked, "shape", None) != rows.shape:
                raise InputError(f"trigger must return the rows that it is given, of shape {list(rows.shape)}.")
            return marked

        return call, f"the function {getattr(trigger, '__name__', 'given')}"
    values, layout = encode(x)
    least, most = extremes(with_nan(values))
    settings: dict[int, Any]
    if trigger is None and values.ndim > 2:
        brightest = x.max()

        def corner(rows: Any) -> Any:
            rows = copied(rows)
            rows[..., -3:, -3:] = brightest
            return rows

        return corner, "a bright 3 x 3 corner"
    if values.ndim > 2 or not (trigger is None or (isinstance(trigger, Mapping) and trigger)):
        raise InputError("Give trigger as a function of a batch or, for a table, as {feature: value}.")
    if trigger is None:
        varied = [at for at in (most > least).nonzero()[:, 0].tolist() if at not in layout.categories]
        order = keys.fold(keys.index_key(torch.tensor(varied), seed), "trigger").argsort()[:_TRIGGER_FEATURES]
        settings = {varied[at]: float(most[varied[at]]) for at in order.sort().values.tolist()}
    else:
        settings = {
            at: value for name, value in trigger.items() for at in select(name, layout.names).nonzero()[:, 0].tolist()
        }
    for at, value in settings.items():
        if at not in layout.categories:
            number = checks.as_number(value, f"The trigger's {layout.names[at]!r}", -np.inf)
            settings[at] = np.array(number).astype(layout.dtypes[at])[()]
            if layout.dtypes[at].kind != "f" and settings[at] != number:
                raise InputError(f"Feature {layout.names[at]!r} is {layout.dtypes[at]}, and cannot hold {value}.")

    def assign(rows: Any) -> Any:
        marked = rows.toarray() if is_sparse(rows) else copied(rows)
        for at, value in settings.items():
            try:
                if is_frame(marked):
                    marked.iloc[:, at] = value
                else:
                    marked[:, at] = np.asarray(value).item()
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"Feature {layout.names[at]!r} cannot hold the trigger's {value!r}. Give a value of its type."
                ) from error
        return type(rows)(marked) if is_sparse(rows) else marked

    return assign, ", ".join(f"{layout.names[at]} = {value}" for at, value in settings.items())
