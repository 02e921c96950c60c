"""What `verify` found, and what that does and does not prove."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torchstress.core.fields import Field
from torchstress.core.result import Result
from torchstress.core.sections import Section, Table
from torchstress.core.text import percent


@dataclass(frozen=True)
class Check:
    check: str
    passed: bool
    detail: str

    @classmethod
    def of(cls, check: str, problems: Sequence[str], otherwise: str = "") -> Self:
        return cls(check, not problems, "; ".join(problems) or otherwise)


class Verification(Result):
    """True if every check passed."""

    kind = "vision.verification"
    title = "Verification"

    model_name, dataset, threat = Field[str](), Field[str](), Field[str]()
    accuracy, n_samples = Field[float](), Field[int]()
    checks = Field[list[dict[str, Any]]]()
    violations = Field[list[str]]()
    """Why the bundle has no rank even if it passed, such as a trial's sample count."""
    forward_passes = Field[int]()
    reattack = Field[int]()
    """How many robust samples were attacked again."""

    @property
    def failures(self) -> list[str]:
        """One line for each check that failed."""
        return [f"{row['check']}: no ({row['detail']})" for row in self.rows() if not row["passed"]]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def rows(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self.checks]

    def sections(self) -> list[Section]:
        rows = [["ok" if row["passed"] else "FAILED", row["check"], row["detail"]] for row in self.rows()]
        caption = f"{self.forward_passes:,} forward passes for {self.n_samples:,} samples."
        title = f"Replay of {self.model_name} on {self.dataset}/{self.threat}"
        return [Section(title, [Table(["Result", "Check", "Seen"], rows, caption)])]

    def verdict(self) -> list[str]:
        figure = f"{percent(self.accuracy, 2)} on these {self.n_samples:,} samples"
        if not self.passed:
            return [f"Not verified: the claim of {figure} fails {len(self.failures)} of {len(self.rows())} checks."]
        if self.threat == "corruptions":
            sentences = [
                f"Verified: this model's accuracy under the corruptions is {figure}.",
                "This cannot show that the model was not trained on these corruptions or images.",
            ]
        else:
            attacked = (
                f"that the robust samples were attacked, beyond the {self.reattack:,} that were attacked again"
                if self.reattack
                else "that the robust samples were attacked at all (reattack tests some of them)"
            )
            sentences = [
                f"Verified: this model's robust accuracy is at most {figure}.",
                f"This cannot show that no stronger attack exists, or {attacked}.",
            ]
        if self.violations:
            return [*sentences, f"The bundle has no rank: {'; '.join(self.violations)}."]
        return [*sentences, "The bundle also meets the protocol for a rank."]
