"""What each RobustBench board prescribes."""

from dataclasses import dataclass
from typing import Any

from torchstress.core.errors import InputError, unknown
from torchstress.core.text import eps_text
from torchstress.transforms.corruptions import presets

CORRUPTIONS = presets.STANDARD
SEVERITIES = (1, 2, 3, 4, 5)

STANDARD_SETTINGS: dict[str, Any] = {
    "attacks": ["apgd-ce", "apgd-t", "fab-t", "square"],
    "iterations": [100, 100, 100],
    "restarts": [1, 1, 1, 1],
    "targets": [9, 9],
    "queries": 5000,
}
"""Standard AutoAttack, in the terms in which the wrapper reads its settings back from the library."""


@dataclass(frozen=True)
class Protocol:
    dataset: str
    threat: str
    eps: float
    n_samples: int
    n_classes: int

    @property
    def board(self) -> str:
        return f"{self.dataset}/{self.threat}"

    @property
    def has_attack(self) -> bool:
        return self.threat != "corruptions"

    @property
    def corrupted_set(self) -> str:
        """The name of the official folder of corrupted images."""
        return {"cifar10": "CIFAR-10-C", "cifar100": "CIFAR-100-C", "imagenet": "ImageNet-C"}[self.dataset]

    @property
    def method(self) -> str:
        if self.has_attack:
            return f"standard AutoAttack, {self.threat}, eps {eps_text(self.eps, self.threat)}"
        return f"{self.corrupted_set}, {len(CORRUPTIONS)} corruptions x {len(SEVERITIES)} severities"


PROTOCOLS = {
    protocol.board: protocol
    for protocol in (
        Protocol("cifar10", "Linf", 8 / 255, 10_000, 10),
        Protocol("cifar10", "L2", 0.5, 10_000, 10),
        Protocol("cifar10", "corruptions", 0.0, 10_000, 10),
        Protocol("cifar100", "Linf", 8 / 255, 10_000, 100),
        Protocol("cifar100", "corruptions", 0.0, 10_000, 100),
        Protocol("imagenet", "Linf", 4 / 255, 5_000, 1000),
        Protocol("imagenet", "corruptions", 0.0, 5_000, 1000),
    )
}


def protocol_for(dataset: str, threat: str) -> Protocol:
    """The board's protocol; "CIFAR-10" and "linf" are understood too."""
    if not isinstance(dataset, str) or not isinstance(threat, str):
        raise InputError("dataset and threat are names, such as 'cifar10' and 'Linf'. Pass images as data=.")
    wanted = f"{dataset}/{threat}".lower().replace("-", "").replace("_", "")
    for board, protocol in PROTOCOLS.items():
        if board.lower() == wanted:
            return protocol
    raise unknown("RobustBench board", f"{dataset}/{threat}", PROTOCOLS)
