"""The shipped snapshot of RobustBench's boards."""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

from torchstress.core.errors import InputError, unknown
from torchstress.core.sections import Table
from torchstress.core.text import eps_text, percent, table_text
from torchstress.leaderboard.protocols import Protocol, protocol_for


@functools.cache
def snapshot() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("snapshot.json").read_text(encoding="utf-8"))


def as_published(share: float) -> float:
    """A share rounded as RobustBench publishes it, to two decimals of a percent. Ties are ties at that precision."""
    return round(round(100 * share, 2) / 100, 4)


@dataclass(frozen=True)
class Entry:
    """One model on a board. Accuracies are fractions from 0 to 1; a figure that its board lacks is None."""

    position: int
    """Tied entries have the same one."""
    name: str
    accuracy: float
    """What the board is ordered by: the best known attack's figure, or the mean over the corruptions."""
    clean_accuracy: float
    architecture: str
    extra_data: bool
    unreliable: bool
    """Whether RobustBench marks its evaluation so."""
    autoattack_accuracy: float | None
    eps: float | None
    mce: float | None
    notes: str
    """What keeps the figure from being a plain run of the board's protocol."""

    def as_dict(self) -> dict[str, Any]:
        """The fields, and three of them also under VisProbe's names."""
        return asdict(self) | {"rank": self.position, "robust_acc": self.accuracy, "clean_acc": self.clean_accuracy}


class Leaderboard:
    """One board of the shipped RobustBench snapshot (Croce et al., 2021), best entry first.

    Args:
        dataset: "cifar10", "cifar100" or "imagenet".
        threat: "Linf", "L2" or "corruptions".

    Examples:
        >>> board = Leaderboard("cifar10", "Linf")
        >>> board.position_of(1.0), board.position_of(0.0) <= len(board) + 1
        (1, True)
    """

    def __init__(self, dataset: str = "cifar10", threat: str = "Linf") -> None:
        protocol = protocol_for(dataset, threat)
        self.dataset, self.threat = protocol.dataset, protocol.threat
        self.date: str = snapshot()["date"]
        records = snapshot()["boards"][protocol.board]
        figures = [record["robust"] for record in records]
        self.entries = tuple(_entry(record, figures.index(record["robust"]) + 1, protocol) for record in records)

    def position_of(self, accuracy: float) -> int:
        """One more than the number of entries above `accuracy`, a fraction. This is a look-up, not a claim of rank."""
        try:
            valid = 0 <= float(accuracy) <= 1
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise InputError(f"accuracy is {accuracy!r}. Give a fraction from 0 to 1: 55% is 0.55.")
        published = as_published(float(accuracy))
        return 1 + sum(entry.accuracy > published for entry in self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __getitem__(self, key: int | str) -> Entry:
        """An entry by its index or its name."""
        if not isinstance(key, str):
            return self.entries[key]
        by_name = {entry.name: entry for entry in self.entries}
        if key not in by_name:
            raise unknown(f"entry of {self.dataset}/{self.threat}", key, by_name)
        return by_name[key]

    def __repr__(self) -> str:
        return f"Leaderboard({self.dataset!r}, {self.threat!r})"

    def __str__(self) -> str:
        rows = [
            [str(entry.position), entry.name, percent(entry.clean_accuracy, 2), percent(entry.accuracy, 2), entry.notes]
            for entry in self.entries
        ]
        caption = f"RobustBench {self.dataset}/{self.threat} as of {self.date}"
        return table_text(Table(["#", "Model", "Clean", "Robust", "Notes"], rows, caption))


def _entry(record: dict[str, Any], position: int, protocol: Protocol) -> Entry:
    def share(field: str) -> float | None:
        return round(record[field] / 100, 4) if field in record else None

    notes = ["unreliable"] if record["unreliable"] else []
    if not math.isclose(record.get("eps", protocol.eps), protocol.eps):
        notes.append(f"eps {eps_text(record['eps'], protocol.threat)}")
    if record.get("autoattack", record["robust"]) != record["robust"]:
        notes.append(f"a stronger attack; AutoAttack gives {record['autoattack']:.2f}%")
    return Entry(
        position=position,
        name=record["id"],
        accuracy=as_published(record["robust"] / 100),
        clean_accuracy=as_published(record["clean"] / 100),
        architecture=record["architecture"],
        extra_data=record["extra_data"],
        unreliable=record["unreliable"],
        autoattack_accuracy=share("autoattack"),
        eps=record.get("eps"),
        mce=share("mce"),
        notes="; ".join(notes),
    )
