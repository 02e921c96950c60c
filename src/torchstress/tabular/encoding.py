"""Feature tables as tensors and back, and labels of any type as class indices."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchstress.core import checks
from torchstress.core.errors import InputError, unknown
from torchstress.core.rows import working_dtype
from torchstress.core.text import folded, some
from torchstress.threats.features import MISSING

LARGEST_EXACT = 2**53
"""Above it float64 no longer holds every whole number."""

Kind = Literal["tensor", "array", "frame", "sparse"]

_HARMFUL = ("malware", "malicious", "phishing", "phish", "spam", "attack", "fraud", "intrusion", "bad", "1", "true")
_HARMLESS = ("benign", "goodware", "clean", "ham", "legitimate", "legit", "normal", "good", "0", "false")


def is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "iloc")


def is_sparse(x: Any) -> bool:
    return hasattr(x, "tocsr")


@dataclass(frozen=True)
class Schema:
    """How rows were given, so that a model gets candidates in the same form."""

    kind: Kind
    names: Sequence[Any]
    """One per feature: the column's name, or its position."""
    dtypes: Sequence[np.dtype]
    categories: dict[int, Any] = field(default_factory=dict)
    """The values of each column that is not a number. Its rows hold positions in them."""
    sparse_type: Any = None
    stored_zeros: int = 0
    """Zeros that a sparse matrix held as entries. `decode` stores none."""
    gaps: dict[int, int] = field(default_factory=dict)
    """The columns that have missing values, and the first row in which each has one."""

    def gaps_error(self) -> InputError:
        return InputError(
            f"Column {some([self.names[at] for at in self.gaps])} has missing (NaN) values, first in row "
            f"{min(self.gaps.values())}, which the model does not take. Fill them in, or drop the column or those rows."
        )

    def decode(self, rows: Tensor, kind: Kind | None = None) -> Any:
        kind, rows = kind or self.kind, with_nan(rows) if self.gaps else rows
        if kind == "tensor":
            return rows
        values = rows.detach().cpu().numpy()
        if kind != "frame":
            keeps_type = self.kind in ("array", "sparse") and self.dtypes[0].kind != "f"
            values = values.astype(self.dtypes[0] if keeps_type else values.dtype)
            return self.sparse_type(values) if kind == "sparse" else values
        import pandas as pd

        # One block per type: building a frame column by column costs more than most models' prediction.
        groups: dict[np.dtype, list[int]] = {}
        for column, dtype in enumerate(self.dtypes):
            if column not in self.categories:
                groups.setdefault(values.dtype if dtype.kind == "f" or column in self.gaps else dtype, []).append(
                    column
                )
        blocks = [pd.DataFrame(values[:, at].astype(dtype, copy=False), columns=at) for dtype, at in groups.items()]
        blocks += [pd.DataFrame({at: kinds.take(values[:, at].astype(int))}) for at, kinds in self.categories.items()]
        frame = blocks[0] if len(blocks) == 1 else pd.concat(blocks, axis=1).sort_index(axis=1)
        return frame.set_axis(list(self.names), axis=1)


def with_nan(rows: Tensor) -> Tensor:
    """Encoded rows with NaN for their missing values."""
    return rows.masked_fill(rows == MISSING, torch.nan)


def encode(x: Any) -> tuple[Tensor, Schema]:
    """Finite rows `[N, ...]`, with `MISSING` in a table's gaps.

    All but float32 input becomes float64, so that large whole numbers stay exact.
    """
    if is_frame(x):
        return _encode_frame(x)
    kind: Kind = "tensor" if isinstance(x, Tensor) else "array"
    rows = checks.as_tensor(x.toarray() if is_sparse(x) else x, "inputs")
    if rows.ndim > 2 and rows.dtype == torch.uint8:
        rows = checks.as_rows(rows, (0.0, 1.0))
    floating = rows.is_floating_point()
    dtype = torch.empty(0, dtype=working_dtype(rows) if floating else rows.dtype).numpy().dtype
    rows = rows.to(working_dtype(rows) if floating else torch.float64)
    width = rows.shape[1:].numel()
    schema = Schema(kind, range(width), [dtype] * width)
    if is_sparse(x):
        matrix = x.tocsr()
        schema = replace(schema, kind="sparse", sparse_type=type(matrix), stored_zeros=int((matrix.data == 0).sum()))
    if rows.ndim == 2 and rows.numel():
        rows, schema = _checked(rows, schema)
    return checks.as_rows(rows), schema


def _encode_frame(frame: Any) -> tuple[Tensor, Schema]:
    import pandas as pd

    if frame.empty:
        raise InputError(f"The table has shape {list(frame.shape)}. Give at least one row and one feature.")
    if frame.columns.has_duplicates:
        raise InputError(f"The column {some(list(frame.columns[frame.columns.duplicated()]))} occurs twice. Rename it.")
    values, dtypes, categories = np.empty(frame.shape), list(frame.dtypes), {}
    # NumPy's own numbers go in one call: column by column, a wide table takes longer to read than to classify.
    plain = np.array([isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes])
    values[:, plain] = frame.iloc[:, plain].to_numpy(float)
    for at in np.flatnonzero(~plain).tolist():
        column = frame.iloc[:, at]
        if column.dtype == object:
            column = column.infer_objects()
        if pd.api.types.is_numeric_dtype(column.dtype):
            values[:, at] = column.to_numpy(float, na_value=np.nan)
            dtypes[at] = np.dtype(getattr(column.dtype, "numpy_dtype", getattr(column.dtype, "subtype", column.dtype)))
        else:
            values[:, at], categories[at] = pd.factorize(column, use_na_sentinel=False)
            dtypes[at] = np.dtype(np.int64)
    return _checked(torch.from_numpy(values), Schema("frame", list(frame.columns), dtypes, categories))


def _checked(rows: Tensor, schema: Schema) -> tuple[Tensor, Schema]:
    if bool((infinite := rows.isinf()).any()):
        names = [schema.names[at] for at in infinite.any(0).nonzero()[:, 0].tolist()]
        raise InputError(
            f"Column {some(names)} has infinite values, first in row {int(infinite.any(1).nonzero()[0])}. "
            "Replace them, or drop the column or those rows."
        )
    large = (rows.nan_to_num().abs().amax(0) > LARGEST_EXACT - 1).nonzero()[:, 0].tolist()
    if names := [schema.names[at] for at in large if schema.dtypes[at].kind in "iu"]:
        raise InputError(
            f"Column {some(names)} holds whole numbers of 2**53 or more, which cannot be changed exactly. "
            "Drop it if it is an identifier, or convert it to float."
        )
    missing = rows.isnan()
    gaps = {at: int(missing[:, at].int().argmax()) for at in missing.any(0).nonzero()[:, 0].tolist()}
    return rows.masked_fill(missing, MISSING) if gaps else rows, replace(schema, gaps=gaps)


def take(x: Any, rows: Any) -> Any:
    """Rows of a frame, array, sparse matrix or tensor by position."""
    return x.iloc[rows] if hasattr(x, "iloc") else x[rows]


def stacked(parts: Sequence[Any]) -> Any:
    """The rows of frames, arrays, sparse matrices or tensors, one part after another."""
    if is_frame(parts[0]):
        import pandas as pd

        return pd.concat(parts)
    if is_sparse(parts[0]):
        from scipy import sparse

        return sparse.vstack(parts, format="csr")
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def as_label_array(y: Any, n_rows: int) -> np.ndarray:
    """Labels `[n_rows]` of any type, none of them missing."""
    import pandas as pd

    labels = y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(
            f"Labels have shape {list(labels.shape)}; expected one per row. For one-hot labels pass y.argmax(1)."
        )
    if len(labels) != n_rows:
        raise InputError(f"There are {len(labels)} labels for {n_rows} samples. Give exactly one label each.")
    if (missing := pd.isna(labels)).any():
        name = f"The label column {y.name!r} has" if getattr(y, "name", None) is not None else "The labels have"
        raise InputError(f"{name} missing values, first in row {missing.argmax()}. Label or remove those rows.")
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise InputError("Labels are not whole numbers. Give classes, not probabilities.")
    return labels


def distinct_labels(*groups: Any) -> list[Any]:
    """Sorted, as plain Python values."""
    import pandas as pd

    found = {label for group in groups for label in pd.unique(np.asarray(group)).tolist()}
    return sorted(found, key=lambda label: (isinstance(label, str), label))


def positions(labels: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
    """The index of each label in `classes`, or -1. True, 1 and 1.0 are one label.

    Letter case matters only where it tells two classes apart.
    """
    import pandas as pd

    codes, found = pd.factorize(labels)
    index = {folded(label): at for at, label in enumerate(classes) if isinstance(label, str)}
    index |= {label: at for at, label in enumerate(classes)}
    keys = (folded(label) if isinstance(label, str) and label not in index else label for label in found.tolist())
    return np.array([*(index.get(key, -1) for key in keys), -1])[codes]


def absent_labels(labels: Sequence[Any], classes: Sequence[Any]) -> list[Any]:
    found = positions(np.array(labels, dtype=object), classes)
    return [label for label, at in zip(labels, found, strict=True) if at < 0]


def positive_index(classes: Sequence[Any], positive: Any) -> int | None:
    """Which class is a detection: `positive`, or else the one of two whose name says so."""
    names = [folded(int(label) if isinstance(label, float) else label) for label in classes]
    if positive is not None:
        if positive in classes:
            return list(classes).index(positive)
        if folded(positive) not in names:
            raise unknown("class", positive, classes)
        return names.index(folded(positive))
    votes = {at for at, name in enumerate(names) if name in _HARMFUL}
    votes |= {1 - at for at, name in enumerate(names) if name in _HARMLESS}
    return votes.pop() if len(classes) <= 2 and len(votes) == 1 and max(votes) < len(classes) else None
