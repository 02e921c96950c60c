"""Distances between answers that are names or text: classes, places in a hierarchy, transcripts."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstress.core.checks import as_tensor
from torchstress.core.distances import decision
from torchstress.core.errors import InputError, require, unknown


class AnswerDistance:
    """1 for any change of answer. A subclass grades the change in `between`.

    Answers are compared as text, without case and outer white space; a class without a name is its index.
    """

    name = "flip"

    def canonical(self, answer: object) -> str:
        """`answer` in the form in which answers are compared."""
        return str(answer).strip().casefold()

    def between(self, first: str, second: str) -> float:
        """The distance of the clean answer `first` and the perturbed one `second`, which are canonical and differ."""
        return 1.0

    def distance(self, first: object, second: object) -> float:
        """From the clean answer `first` to the perturbed one `second`; 0 if they are the same."""
        first, second = self.canonical(first), self.canonical(second)
        return 0.0 if first == second else self.between(first, second)

    def __call__(self, reference: Tensor | Sequence[str], perturbed: Tensor | Sequence[str]) -> Tensor:
        """`[B]`, from `reference` to `perturbed`: scores `[B, classes]`, class indices or strings, read on the host."""
        sides = [decision(side).tolist() if isinstance(side, Tensor) else side for side in (reference, perturbed)]
        device = reference.device if isinstance(reference, Tensor) else None
        return torch.tensor([self.distance(*pair) for pair in zip(*sides, strict=True)], device=device)

    def _by_answer(self, entries: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
        table = {self.canonical(answer): value for answer, value in entries}
        if len(table) != len(entries):
            raise InputError("Some class names differ only in case or outer spaces. Give each class its own name.")
        return table


def _look_up(table: Mapping[str, Any], answer: str) -> Any:
    if answer not in table:
        error = unknown("class", answer, table)
        raise InputError(f"{error} If the model returns scores, pass class_names.") if answer.isdigit() else error
    return table[answer]


class TableDistance(AnswerDistance):
    """A distance between answers, read from a table of costs.

    Args:
        table: `[classes, classes]`: `table[i][j]` is the cost of class i turning into class j. The diagonal is 0.
        class_names: The classes' names, in order. By default their indices.

    Examples:
        >>> TableDistance([[0, 0.2], [0.9, 0]], ["cat", "dog"]).distance("dog", "cat")
        0.9
    """

    name = "table"

    def __init__(self, table: Any, class_names: Sequence[str] | None = None) -> None:
        values = as_tensor(table, "the table").double().cpu()
        names = range(len(values) if values.ndim else 0) if class_names is None else class_names
        if values.shape != (len(names), len(names)) or not len(names):
            raise InputError(f"The table has shape {list(values.shape)} for {len(names)} classes. Give a square.")
        if not bool((values.isfinite() & (values >= 0)).all()) or bool(values.diagonal().any()):
            raise InputError("The table's costs must be finite and at least 0, with 0 on the diagonal.")
        self.table = values
        self._index = self._by_answer([(name, index) for index, name in enumerate(names)])

    def between(self, first: str, second: str) -> float:
        return float(self.table[_look_up(self._index, first), _look_up(self._index, second)])


class HierarchyDistance(AnswerDistance):
    """From 0.5 upwards for any change, reaching 1 for classes with no ancestor in common.

    The distance is 0.5 + 0.5 (1 - shared ancestors / the depth of the deeper class).

    Args:
        ancestors: For each class, its ancestors from the root down, or just its parent.

    Examples:
        >>> animals = HierarchyDistance({"cat": ["animal"], "dog": ["animal"], "car": ["vehicle"]})
        >>> animals.distance("cat", "dog"), animals.distance("cat", "car")
        (0.75, 1.0)
    """

    name = "hierarchy"

    def __init__(self, ancestors: Mapping[Any, Sequence[Any] | str]) -> None:
        if not isinstance(ancestors, Mapping) or not ancestors:
            raise InputError("A hierarchy is a dict from each class to its ancestors: {'cat': ['animal', 'feline']}.")
        paths = [(name, list(up) if isinstance(up, list | tuple) else [up]) for name, up in ancestors.items()]
        self.ancestors = self._by_answer(paths)

    def between(self, first: str, second: str) -> float:
        one, other = _look_up(self.ancestors, first), _look_up(self.ancestors, second)
        same = [a == b for a, b in zip(one, other, strict=False)]
        return 1 - 0.5 * [*same, False].index(False) / (1 + max(len(one), len(other)))


class EditDistance(AnswerDistance):
    """The Levenshtein distance between transcripts, divided by the longer one's length.

    Args:
        unit: "char" or "word".
        normalise: Ignore case, punctuation and spacing.

    Examples:
        >>> EditDistance("word").distance("Call me Ishmael.", "call me maybe")  # doctest: +ELLIPSIS
        0.333...
    """

    def __init__(self, unit: str = "char", *, normalise: bool = True) -> None:
        if unit not in ("char", "word"):
            raise unknown("unit", unit, ["char", "word"])
        require("rapidfuzz", "audio")
        self.unit, self.normalise, self.name = unit, normalise, f"{unit} edit"

    def canonical(self, answer: object) -> str:
        if not self.normalise:
            return str(answer)
        text = unicodedata.normalize("NFKC", str(answer)).casefold()
        return " ".join("".join(c for c in text if not unicodedata.category(c).startswith("P")).split())

    def between(self, first: str, second: str) -> float:
        pair = (first.split(), second.split()) if self.unit == "word" else (first, second)
        return float(require("rapidfuzz.distance", "audio").Levenshtein.normalized_distance(*pair))


class OwnDistance(AnswerDistance):
    """A user's object with `distance(first, second)` on strings. It sees the answers as they were spelled."""

    def __init__(self, source: Any) -> None:
        self.source, self.name = source, type(source).__name__

    def distance(self, first: object, second: object) -> float:
        value = float(self.source.distance(str(first), str(second)))
        if not 0 <= value < math.inf:
            raise InputError(f"{self.name} gave {value} for {first!r} and {second!r}. Return a finite number >= 0.")
        return value
