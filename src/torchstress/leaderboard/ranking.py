"""A place on a board, for a result that has passed the gate."""

import json
import math
from dataclasses import asdict
from typing import Any

from torchstress.core.errors import InputError, ProtocolError
from torchstress.core.result import Result
from torchstress.core.sections import Facts, Section, Table
from torchstress.core.text import eps_text, exports, percent, percent_with_interval
from torchstress.leaderboard import gate
from torchstress.leaderboard.board import Entry, Leaderboard, as_published
from torchstress.leaderboard.protocols import Protocol, protocol_for

_NEIGHBOURS = 3


def rank_result(result: Result, dataset: str, threat: str, name: str | None = None) -> "Ranking":
    """Place a result on its board. `ProtocolError` lists every reason why it has no rank.

    Args:
        result: From `robustbench_eval`.
        dataset: "cifar10", "cifar100" or "imagenet".
        threat: "Linf", "L2" or "corruptions".
        name: The model's name in the ranking. By default that in the result.

    Returns:
        The rank, its range and its neighbours.
    """
    protocol = protocol_for(dataset, threat)
    if found := gate.violations(result, protocol):
        raise ProtocolError(refusal(protocol, found), found)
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


def refusal(protocol: Protocol, violations: list[str]) -> str:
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

    @property
    def rank(self) -> int:
        """One more than the number of entries that are better."""
        return int(self.metadata["rank"])

    @property
    def total(self) -> int:
        """The entries on the board, without this model."""
        return int(self.metadata["total"])

    @property
    def rank_range(self) -> tuple[int, int]:
        """The best and the worst rank inside the accuracy's 95% interval."""
        best, worst = self.metadata["rank_range"]
        return best, worst

    @property
    def accuracy(self) -> float:
        """The robust accuracy that was ranked, from 0 to 1."""
        return float(self.metadata["accuracy"])

    @property
    def snapshot_date(self) -> str:
        """The date of the leaderboard's data, as YYYY-MM-DD."""
        return str(self.metadata["snapshot_date"])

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
    model_name = property(lambda self: self.metadata["model_name"])
    dataset = property(lambda self: self.metadata["dataset"])
    threat = property(lambda self: self.metadata["threat"])
    robust_acc = property(lambda self: self.accuracy)
    eps = property(lambda self: self._protocol.eps)
    attack = property(lambda self: "autoattack-standard" if self._protocol.has_attack else "none")
    percentile = property(lambda self: 100 * self.rank / self.total, doc="The x of 'in the top x%'.")
    neighbors_above = property(lambda self: tuple(entry.as_dict() for entry in self.above))
    neighbors_below = property(lambda self: tuple(entry.as_dict() for entry in self.below))

    @property
    def _protocol(self) -> Protocol:
        return protocol_for(self.metadata["dataset"], self.metadata["threat"])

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
            return [
                str(position),
                name,
                percent(math.nan if clean is None else clean, 2),
                percent(accuracy, 2),
                gap,
                notes,
            ]

        entries = [*self.above, *self.ties, *self.below]
        rows = [row(entry.position, entry.name, entry.clean_accuracy, entry.accuracy, entry.notes) for entry in entries]
        own = (self.metadata["model_name"], self.metadata["clean_accuracy"], as_published(self.accuracy))
        rows.insert(len(self.above), row(self.rank, *own, "this evaluation"))
        return Table(["#", "Model", "Clean", "Robust", "Gap", "Notes"], rows, caption, highlight=len(self.above))

    def verdict(self) -> list[str]:
        best, worst = self.rank_range
        reach = f"ranks {best} to {worst}" if best != worst else "no other rank"
        return [
            f"With {percent(self.accuracy, 2)}, {self.metadata['model_name']} ranks {self._place} on RobustBench "
            f"{self._protocol.board} as of {self.snapshot_date}. Its 95% interval covers {reach}."
        ]

    def sections(self) -> list[Section]:
        protocol, (best, worst) = self._protocol, self.rank_range
        facts = {
            "Rank": f"{self._place} (95% interval: {best} to {worst})",
            **figures(protocol, self.accuracy, self.metadata["interval"], self.metadata, protocol.n_samples),
            **({"Preprocessing": self._preprocessing} if self._preprocessing else {}),
            "Snapshot": self.snapshot_date,
        }
        return [Section(f"RobustBench {protocol.board}: {self.metadata['model_name']}", [Facts(facts), self._table()])]

    def rows(self) -> list[dict[str, Any]]:
        fields = ("dataset", "threat", "rank", "total", "accuracy", "clean_accuracy", "mce", "snapshot_date")
        row = {"model": self.metadata["model_name"], **{name: self.metadata[name] for name in fields}}
        bounds = ("accuracy_low", "accuracy_high", "rank_best", "rank_worst")
        return [row | dict(zip(bounds, [*self.metadata["interval"], *self.rank_range], strict=True))]

    def _published_table(self) -> Table:
        protocol = self._protocol
        sizing = f" ({self._preprocessing})" if self._preprocessing else ""
        return self._table(f"{self.verdict()[0]} Protocol: {protocol.method}, {protocol.n_samples:,} images{sizing}.")

    def to_markdown(self) -> str:
        return exports.markdown(self._published_table())

    def to_latex(self) -> str:
        """A table for the booktabs package."""
        return exports.latex(self._published_table())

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
        protocol, clean = self._protocol, self.metadata["clean_accuracy"]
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
        if self.metadata["mce"] is not None:
            record["corruptions_mce"] = f"{100 * self.metadata['mce']:.2f}"
        return json.dumps(record, indent=2) + "\n"


def figures(protocol: Protocol, accuracy: float, interval: Any, more: dict[str, Any], n_samples: int) -> dict[str, str]:
    """The lines that a result shows, ranked or not. `more` holds `clean_accuracy` and `mce`, which may be None."""
    optional = {"Clean accuracy": more["clean_accuracy"], "mCE": more["mce"]}
    return {
        "Robust accuracy": percent_with_interval(accuracy, interval[0], interval[1], digits=2),
        **{label: percent(value, 2) for label, value in optional.items() if value is not None},
        "Protocol": f"{protocol.method}, {n_samples:,} images",
    }
