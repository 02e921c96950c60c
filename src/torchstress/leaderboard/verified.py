"""What `verify` found, and what that does and does not prove."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from torchstress.core.findings import Finding
from torchstress.core.result import Result
from torchstress.core.sections import Section, Table
from torchstress.core.text import percent
from torchstress.leaderboard.result import RobustBenchResult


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

    @classmethod
    def of(
        cls,
        claim: RobustBenchResult,
        checks: Sequence[Check],
        violations: Sequence[str],
        passes: int,
        reattack: int,
        provenance: dict[str, Any],
    ) -> Self:
        """Gather the outcome of `verify`.

        Args:
            claim: The result that was replayed.
            checks: The outcome of each check.
            violations: The reasons why the claim may not be ranked.
            passes: The forward passes of the replay.
            reattack: How many robust samples were to be attacked again.
            provenance: The device and versions of the replay.

        Returns:
            The verification.
        """
        metadata = {
            "model_name": claim.model_name,
            "dataset": claim.protocol.dataset,
            "threat": claim.protocol.threat,
            "accuracy": claim.accuracy,
            "n_samples": claim.n_samples,
            "checks": [asdict(check) for check in checks],
            "violations": list(violations),
            "forward_passes": passes,
            "reattack": min(reattack, int(claim.correct_mask.sum())),
        }
        replayed = {name: claim.provenance.get(name) for name in ("weights_sha256", "evidence_sha256")}
        findings = list(claim.findings)
        if failed := [check.check for check in checks if not check.passed]:
            evidence = f"These did not hold: {'; '.join(failed)}."
            findings.append(Finding("verification-failed", evidence, "Do not quote this figure; evaluate again."))
        return cls(metadata=metadata, provenance=replayed | provenance, findings=findings)

    @property
    def failures(self) -> list[str]:
        """One line for each check that failed."""
        return [f"{row['check']}: no ({row['detail']})" for row in self.rows() if not row["passed"]]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return not self.failures

    @property
    def violations(self) -> list[str]:
        """Why the bundle has no rank even if it passed, such as a trial's sample count."""
        return list(self.metadata["violations"])

    def __bool__(self) -> bool:
        return self.passed

    def rows(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self.metadata["checks"]]

    def sections(self) -> list[Section]:
        about = self.metadata
        rows = [["ok" if row["passed"] else "FAILED", row["check"], row["detail"]] for row in self.rows()]
        caption = f"{about['forward_passes']:,} forward passes for {about['n_samples']:,} samples."
        title = f"Replay of {about['model_name']} on {about['dataset']}/{about['threat']}"
        return [Section(title, [Table(["Result", "Check", "Seen"], rows, caption)])]

    def verdict(self) -> list[str]:
        about = self.metadata
        figure = f"{percent(about['accuracy'], 2)} on these {about['n_samples']:,} samples"
        if not self.passed:
            return [f"Not verified: the claim of {figure} fails {len(self.failures)} of {len(self.rows())} checks."]
        if about["threat"] == "corruptions":
            sentences = [
                f"Verified: this model's accuracy under the corruptions is {figure}.",
                "This cannot show that the model was not trained on these corruptions or images.",
            ]
        else:
            attacked = (
                f"that the robust samples were attacked, beyond the {about['reattack']:,} that were attacked again"
                if about["reattack"]
                else "that the robust samples were attacked at all (reattack tests some of them)"
            )
            sentences = [
                f"Verified: this model's robust accuracy is at most {figure}.",
                f"This cannot show that no stronger attack exists, or {attacked}.",
            ]
        if self.violations:
            return [*sentences, f"The bundle has no rank: {'; '.join(self.violations)}."]
        return [*sentences, "The bundle also meets the protocol for a rank."]
