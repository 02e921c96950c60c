"""The boards and the gate under VisProbe's names."""

from typing import Any

from torchstress.core.checks import as_count
from torchstress.core.result import Result
from torchstress.leaderboard.board import Leaderboard, as_published
from torchstress.leaderboard.protocols import protocol_for
from torchstress.leaderboard.ranking import Ranking, rank_result

LeaderboardComparison = Ranking


def validate_protocol(result: Result, dataset: str, threat: str) -> None:
    """Raise a `ProtocolError` with every way in which `result` departs from the board of `dataset` and `threat`."""
    rank_result(result, dataset, threat)


class RobustBenchClient:
    """A `Leaderboard` whose entries are dicts, with `name`, `rank`, `robust_acc`, `clean_acc` and `architecture`.

    Args:
        dataset: "cifar10", "cifar100" or "imagenet".
        threat: "Linf", "L2" or "corruptions".

    Examples:
        >>> RobustBenchClient("cifar10", "Linf").top_k(1)[0]["rank"]
        1
    """

    def __init__(self, dataset: str, threat: str) -> None:
        self._board = Leaderboard(dataset, threat)
        self.dataset, self.threat, self.snapshot_date = self._board.dataset, self._board.threat, self._board.date
        self.eps = protocol_for(dataset, threat).eps

    def __len__(self) -> int:
        return len(self._board)

    def entries(self) -> list[dict[str, Any]]:
        """All entries, the best first. Accuracies are fractions from 0 to 1."""
        return [entry.as_dict() for entry in self._board]

    def top_k(self, k: int) -> list[dict[str, Any]]:
        """The best `k` entries."""
        return self.entries()[: as_count(k, "k", 0)]

    def rank(self, robust_acc: float) -> int:
        """`Leaderboard.position_of` the accuracy `robust_acc`. This is not a claim of rank."""
        return self._board.position_of(robust_acc)

    def neighbors(self, robust_acc: float, k: int = 3) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The `k` nearest entries above `robust_acc` and below it, each best first. Ties are left out."""
        entries, better, k = self.entries(), self.rank(robust_acc) - 1, as_count(k, "k", 0)
        below = [entry for entry in entries if entry["robust_acc"] < as_published(float(robust_acc))]
        return entries[max(better - k, 0) : better], below[:k]
