"""What every security report states, whether or not it was measured."""

from torchstress.core.result import Result
from torchstress.core.sections import Facts, Section, Table

NOT_MEASURED = "not measured"

_STATED = (
    "Attack",
    "Budget",
    "Clean accuracy",
    "Robust accuracy",
    "Attack success rate",
    "Detections evaded",
    "Space",
    "Split",
    "Poisoning",
    "Backdoor",
    "Drift",
)
# Threat, the fact that shows it was measured, MITRE ATLAS, NIST AI 100-2 E2025.
_REFERENCES = (
    ("Evasion", "Attack", "AML.T0015 Evade AI Model; AML.T0043 Craft Adversarial Data", "Section 2.2, Evasion Attacks"),
    ("Label poisoning", "Poisoning", "AML.T0020 Poison Training Data", "Section 2.3.1, Availability Poisoning"),
    (
        "Backdoor",
        "Backdoor",
        "AML.T0018 Manipulate AI Model; AML.T0043.004 Insert Backdoor Trigger",
        "Section 2.3.3, Backdoor Poisoning",
    ),
)


class SecurityResult(Result):
    """Opens with the same list of facts whichever study it holds."""

    kind = "security.report"
    title = "Security classifier report"

    def statement(self) -> dict[str, str]:
        """The facts that this result can state; the first part to state one has the word."""
        stated = [part.statement() for part in self.parts.values() if isinstance(part, SecurityResult)]
        return {name: fact for facts in reversed(stated) for name, fact in facts.items()}

    def details(self) -> list[Section]:
        """The report's sections that follow the summary."""
        parts = [part for part in self.parts.values() if isinstance(part, SecurityResult)]
        return [section for part in parts for section in part.details()]

    def sections(self) -> list[Section]:
        stated = self.statement()
        facts = Facts({name: stated.get(name, NOT_MEASURED) for name in _STATED})
        rows = [
            [threat, "measured" if fact in stated else NOT_MEASURED, atlas, nist]
            for threat, fact, atlas, nist in _REFERENCES
        ]
        references = Table(["Threat", "Here", "MITRE ATLAS", "NIST AI 100-2 E2025"], rows)
        return [Section("What was measured", [facts, references]), *self.details()]


def security_report(
    *, evasion: Result | None = None, poisoning: Result | None = None, drift: Result | None = None
) -> SecurityResult:
    """Join the results of `evasion`, `poisoning` and `drift` as parts. Those left out are shown as not measured."""
    parts = {"evasion": evasion, "poisoning": poisoning, "drift": drift}
    given = {name: part for name, part in parts.items() if part is not None}
    return SecurityResult(parts=given, provenance=next((part.provenance for part in given.values()), None))
