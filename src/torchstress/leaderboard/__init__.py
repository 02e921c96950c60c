"""RobustBench's seven boards: evaluation, the gate, ranks, evidence that can be replayed, and head-to-heads."""

from torchstress.core.errors import ProtocolError
from torchstress.leaderboard.client import LeaderboardComparison as LeaderboardComparison
from torchstress.leaderboard.client import RobustBenchClient, validate_protocol

__all__ = ["ProtocolError", "RobustBenchClient", "validate_protocol"]
