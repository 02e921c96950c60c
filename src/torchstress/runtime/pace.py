"""What a timing found, and the seconds that follow from it for any set of shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchstress.runtime.meter import Meter


@dataclass(frozen=True)
class JobPace:
    """Passes are per sample. A shard takes `depth` calls for its thin batches, beside those of `chunk` rows."""

    per_call: float = 0.0
    per_pass: float = 0.0
    passes: float = 0.0
    forward: float = 0.0
    chunk: int = 1
    depth: float = 0.0
    beside: Callable[[range], float] = lambda span: 0.0
    """The passes that a shard takes besides: for its replay, and for pictures."""
    afterwards: float = 0.0
    """Passes in all that follow the last shard."""

    def worth(self, meter: Meter) -> float:
        """The seconds that the work so far should have taken."""
        return self.per_pass * meter.passes + self.per_call * meter.calls

    def seconds(self, span: range) -> float:
        """For one shard."""
        passes, rows = self.passes * len(span) + self.beside(span), self.forward * len(span)
        return self.per_pass * passes + self.per_call * min(self.depth + rows / self.chunk, rows)


Hand = Mapping[range, Sequence[int]]
"""The jobs that a process has to do on each span."""


@dataclass(frozen=True)
class Pace:
    jobs: Sequence[JobPace]
    reading: float = 0.0
    """Seconds per sample."""
    overlap: float = 0.0
    """The share of the cores that read the next shard while the model runs."""

    @property
    def afterwards(self) -> float:
        return sum(job.afterwards * job.per_pass for job in self.jobs)

    def parts(self, hand: Hand) -> tuple[float, float]:
        """The seconds of reading and of computing, each alone."""
        computing = sum(self.jobs[job].seconds(span) for span, jobs in hand.items() for job in jobs)
        return self.reading * sum(map(len, hand)), computing

    def seconds(self, hand: Hand) -> float:
        """Nothing hides the reading of the first shard, nor the computing of the last."""
        reading, computing = self.parts(hand)
        return reading + computing - min(reading, self.overlap * computing) * (1 - 1 / max(len(hand), 1))
