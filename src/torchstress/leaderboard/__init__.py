"""RobustBench's seven boards: evaluation, the gate, ranks, evidence that can be replayed, and head-to-heads."""

from torchstress.core.errors import ProtocolError
from torchstress.leaderboard.client import LeaderboardComparison, RobustBenchClient, validate_protocol

__all__ = ["LeaderboardComparison", "ProtocolError", "RobustBenchClient", "validate_protocol"]
