"""Where a sweep's samples come from: their names and columns, and the labels of those that have none."""

import hashlib
import os
from typing import Any

import torch
from torch import Tensor

from torchstress.core import records
from torchstress.core.checks import check_finite_output, check_logit_shape, usable_logits
from torchstress.core.findings import Finding
from torchstress.core.rows import working_dtype
from torchstress.loading.data.image_set import ImageSet, printable
from torchstress.runtime.engine import Engine
from torchstress.runtime.loaders import inner_dataset
from torchstress.runtime.samples import Samples
from torchstress.runtime.shards import rows_that_fit
from torchstress.studies.sweep.evaluation import PREDICTED as PREDICTED

_FEWEST_TO_JUDGE = 5


def is_unlabelled(x: Any, y: Any) -> bool:
    dataset = inner_dataset(x, None)[0]
    return y == PREDICTED if isinstance(y, str) else y is None and getattr(dataset, "labelled", True) is False


def describe(x: Any, samples: Samples) -> tuple[dict[str, Any], dict[str, Any]]:
    """Metadata ("ids", "columns") and provenance ("source_fingerprint"), as far as the data set offers them."""
    dataset, order = inner_dataset(x, samples.order or range(len(samples)))
    if samples.is_stream or order is None or not isinstance(dataset, torch.utils.data.Dataset):
        return {}, {}
    ids, columns = getattr(dataset, "ids", None), getattr(dataset, "columns", None)
    if ids is None and hasattr(dataset, "imgs") and hasattr(dataset, "root"):  # torchvision's ImageFolder
        ids = [printable(os.path.relpath(path, dataset.root)) for path, _ in dataset.imgs]

    def picked(values: Any) -> list[str] | None:
        fits = hasattr(values, "__len__") and len(values) == len(dataset)  # type: ignore[arg-type]
        return [str(listed[place]) for listed in [list(values)] for place in order] if fits else None

    named = {str(name): picked(values) for name, values in columns.items()} if isinstance(columns, dict) else {}
    metadata = {"ids": picked(ids), "columns": {name: values for name, values in named.items() if values}}
    provenance: dict[str, Any] = {}
    if isinstance(dataset, ImageSet) and dataset.value_range:
        provenance["value_range"] = list(dataset.value_range)
    if source := getattr(dataset, "source_fingerprint", None):
        provenance["source_fingerprint"] = hashlib.sha256(f"{source}{list(order)}".encode()).hexdigest()
    return {name: values for name, values in metadata.items() if values}, provenance


def findings(x: Any) -> list[Finding]:
    """What was odd about the data set's files."""
    found = getattr(inner_dataset(x, None)[0], "findings", None)
    return [finding for finding in found if isinstance(finding, Finding)] if isinstance(found, list) else []


def unanimity(predictions: Tensor) -> list[Finding]:
    """A model that ignores its input agrees with itself under any condition, and no label can show that."""
    if len(predictions) < _FEWEST_TO_JUDGE or bool((predictions != predictions[0]).any()):
        return []
    evidence = (
        f"The model gives all {len(predictions):,} clean samples class {int(predictions[0])}. "
        "One that ignores its input would agree with itself throughout."
    )
    return [Finding("constant-prediction", evidence, "Check its weights and normalisation, or add other classes.")]


def clean_predictions(engine: Engine, x: Tensor) -> Tensor:
    """The class that the model of a closed `engine` gives each sample."""
    with engine:
        logits = engine.outputs(x.to(working_dtype(x)))
    check_logit_shape(logits)
    check_finite_output(usable_logits(logits), "on clean input")
    return logits.argmax(1).cpu()


def unlabelled_digest(samples: Samples) -> str:
    """A hash of the samples alone, by which the sweeps of models that predict differently are paired."""
    digest = hashlib.sha256()
    for shard in samples.read(samples.spans(rows_that_fit(1024, samples.row_elements))):
        digest.update(records.digest({"x": shard.x}).encode())
    return digest.hexdigest()
