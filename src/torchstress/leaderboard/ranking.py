"""A place on a board, for a result that has passed the gate."""

import json
import math
from dataclasses import asdict
from typing import Any

from torchstress.core.errors import InputError, ProtocolError
from torchstress.core.fields import Field
from torchstress.core.rate import Rate
from torchstress.core.result import Result
from torchstress.core.sections import Facts, Section, Table
from torchstress.core.text import eps_text, percent
from torchstress.leaderboard import gate
from torchstress.leaderboard.board import Entry, Leaderboard, as_published
from torchstress.leaderboard.protocols import Protocol, protocol_for

_NEIGHBOURS = 3


def rank_result(result: Result, dataset: str, threat: str, name: str | None = None) -> "Ranking":
    """Place a result on its board, under its own name or `name`. `ProtocolError` lists every reason against it."""
    protocol = protocol_for(dataset, threat)
    if found := gate.violations(result, protocol):
        raise ProtocolError(_refusal(protocol, found), found)
    evaluation: Any = result
    board, accuracy = Leaderboard(dataset, threat), evaluation.metadata["accuracy"]
    rank = board.position_of(accuracy)
    ties = [entry for entry in board if entry.accuracy == as_published(accuracy)]
    low, high = evaluation.interval
    return Ranking(
        metadata={
            "model_name": name or evaluation.model_name,
            "dataset": protocol.dataset,
            "threat": protocol.threat,
            "accuracy": accuracy,
            "interval": [low, high],
            "clean_accuracy": evaluation.metadata["clean_accuracy"],
            "mce": evaluation.mce,
            "preprocessing": evaluation.metadata["data"].get("preprocessing"),
            "rank": rank,
            "rank_range": [board.position_of(high), board.position_of(low)],
            "total": len(board),
            "snapshot_date": board.date,
            "above": [asdict(entry) for entry in board.entries[: rank - 1][-_NEIGHBOURS:]],
            "ties": [asdict(entry) for entry in ties],
            "below": [asdict(entry) for entry in board.entries[rank - 1 + len(ties) :][:_NEIGHBOURS]],
        },
        provenance=result.provenance,
        findings=result.findings,
    )


def _refusal(protocol: Protocol, violations: list[str]) -> str:
    return (
        f"This result has no rank on RobustBench {protocol.board}:\n"
        + "".join(f"  - {violation}\n" for violation in violations)
        + f"A rank needs the unedited result of `torchstress rank`, or of robustbench_eval(model, "
        f"{protocol.dataset!r}, {protocol.threat!r}), on all {protocol.n_samples:,} official images."
    )


class Ranking(Result):
    """A rank with its neighbours, as of `snapshot_date`. Accuracies are fractions from 0 to 1."""

    kind = "vision.ranking"
    title = "RobustBench rank"

    model_name, dataset, threat = Field[str](), Field[str](), Field[str]()
    rank = Field[int]()
    """One more than the number of entries that are better."""
    total = Field[int]()
    """The entries on the board, without this model."""
    accuracy = robust_acc = Field[float](key="accuracy")
    clean_accuracy = Field[float | None]()
    mce = Field[float | None]()
    snapshot_date = Field[str]()
    """The date of the leaderboard's data, as YYYY-MM-DD."""

    @property
    def rank_range(self) -> tuple[int, int]:
        """The best and the worst rank inside the accuracy's 95% interval."""
        best, worst = self.metadata["rank_range"]
        return best, worst

    @property
    def above(self) -> list[Entry]:
        """The nearest better entries."""
        return [Entry(**entry) for entry in self.metadata["above"]]

    @property
    def ties(self) -> list[Entry]:
        """The entries with the same accuracy, at the published two decimals."""
        return [Entry(**entry) for entry in self.metadata["ties"]]

    @property
    def below(self) -> list[Entry]:
        """The nearest worse entries."""
        return [Entry(**entry) for entry in self.metadata["below"]]

    # VisProbe's names for the same things.
    eps = property(lambda self: self._protocol.eps)
    attack = property(lambda self: "autoattack-standard" if self._protocol.has_attack else "none")
    percentile = property(lambda self: 100 * self.rank / self.total, doc="The x of 'in the top x%'.")
    neighbors_above = property(lambda self: tuple(entry.as_dict() for entry in self.above))
    neighbors_below = property(lambda self: tuple(entry.as_dict() for entry in self.below))

    @property
    def _protocol(self) -> Protocol:
        return protocol_for(self.dataset, self.threat)

    @property
    def _place(self) -> str:
        tied = f", tied with {', '.join(entry.name for entry in self.ties)}" if self.ties else ""
        return f"{self.rank} against {self.total} entries{tied}"

    @property
    def _preprocessing(self) -> str:
        """How ImageNet's files were sized; empty on the other boards."""
        steps = self.metadata.get("preprocessing") or {}
        return ", ".join(f"{name} {steps[name]}" for name in ("resize", "crop", "interpolation") if steps.get(name))

    def _table(self, caption: str = "") -> Table:
        """Entries keep their positions on the published board."""

        def row(position: int, name: str, clean: float | None, accuracy: float, notes: str) -> list[str]:
            gap = f"{100 * (accuracy - as_published(self.accuracy)):+.2f}"
            shown = [percent(math.nan if clean is None else clean, 2), percent(accuracy, 2)]
            return [str(position), name, *shown, gap, notes]

        entries = [*self.above, *self.ties, *self.below]
        rows = [row(entry.position, entry.name, entry.clean_accuracy, entry.accuracy, entry.notes) for entry in entries]
        own = (self.model_name, self.clean_accuracy, as_published(self.accuracy))
        rows.insert(len(self.above), row(self.rank, *own, "this evaluation"))
        return Table(["#", "Model", "Clean", "Robust", "Gap", "Notes"], rows, caption, highlight=len(self.above))

    def verdict(self) -> list[str]:
        best, worst = self.rank_range
        reach = f"ranks {best} to {worst}" if best != worst else "no other rank"
        return [
            f"With {percent(self.accuracy, 2)}, {self.model_name} ranks {self._place} on RobustBench "
            f"{self._protocol.board} as of {self.snapshot_date}. Its 95% interval covers {reach}."
        ]

    def sections(self) -> list[Section]:
        protocol, (best, worst) = self._protocol, self.rank_range
        facts = {
            "Rank": f"{self._place} (95% interval: {best} to {worst})",
            **figures(protocol, Rate(self.accuracy, *self.metadata["interval"]), self.clean_accuracy, self.mce),
            **({"Preprocessing": self._preprocessing} if self._preprocessing else {}),
            "Snapshot": self.snapshot_date,
        }
        return [Section(f"RobustBench {protocol.board}: {self.model_name}", [Facts(facts), self._table()])]

    def rows(self) -> list[dict[str, Any]]:
        fields = ("dataset", "threat", "rank", "total", "accuracy", "clean_accuracy", "mce", "snapshot_date")
        bounds = dict(zip(("accuracy_low", "accuracy_high"), self.metadata["interval"], strict=True))
        bounds["rank_best"], bounds["rank_worst"] = self.rank_range
        return [{"model": self.model_name, **{name: getattr(self, name) for name in fields}, **bounds}]

    def _compact_tables(self) -> list[Table]:
        protocol = self._protocol
        sizing = f" ({self._preprocessing})" if self._preprocessing else ""
        return [self._table(f"{self.verdict()[0]} Protocol: {protocol.method}, {protocol.n_samples:,} images{sizing}.")]

    def to_submission(
        self,
        *,
        name: str | None = None,
        authors: str | None = None,
        link: str | None = None,
        venue: str | None = None,
        architecture: str | None = None,
        additional_data: bool | None = None,
        number_forward_passes: int = 1,
    ) -> str:
        """Write a RobustBench `model_info` record. What is not given is null.

        Args:
            name: The paper's title.
            authors: Its authors.
            link: Its address.
            venue: Where it appeared.
            architecture: The network, such as "WideResNet-28-10".
            additional_data: Whether training used additional data.
            number_forward_passes: The forward passes that one prediction takes.

        Returns:
            The record as JSON text.
        """
        protocol, clean = self._protocol, self.clean_accuracy
        if clean is None:
            raise InputError("A submission needs the clean accuracy. Evaluate again with the clean images as data=.")
        record = {
            "link": link,
            "name": name,
            "authors": authors,
            "additional_data": additional_data,
            "number_forward_passes": number_forward_passes,
            "dataset": protocol.dataset,
            "venue": venue,
            "architecture": architecture,
            "eps": eps_text(protocol.eps, protocol.threat) if protocol.has_attack else None,
            "clean_acc": f"{100 * clean:.2f}",
            "reported": f"{100 * self.accuracy:.2f}",
            "autoattack_acc" if protocol.has_attack else "corruptions_acc": f"{100 * self.accuracy:.2f}",
        }
        if self.mce is not None:
            record["corruptions_mce"] = f"{100 * self.mce:.2f}"
        return json.dumps(record, indent=2) + "\n"


def figures(
    protocol: Protocol, rate: Rate, clean: float | None, mce: float | None, n_samples: int | None = None
) -> dict[str, str]:
    """The lines that a result shows, ranked or not."""
    return {
        "Robust accuracy": rate.text(2),
        **{label: percent(value, 2) for label, value in (("Clean accuracy", clean), ("mCE", mce)) if value is not None},
        "Protocol": f"{protocol.method}, {n_samples or protocol.n_samples:,} images",
    }
