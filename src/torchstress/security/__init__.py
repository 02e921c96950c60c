"""How much of a security classifier's accuracy survives evasion, poisoning and time."""

from torchstress.loading.tables import read_table
from torchstress.security.detectors import activation_clustering, spectral_signatures
from torchstress.security.drift import evaluate_drift
from torchstress.security.evasion import evaluate_evasion
from torchstress.security.poisoning import evaluate_poisoning
from torchstress.security.problem_space import ProblemSpace
from torchstress.security.summary import security_report
from torchstress.tabular.constraints import Constraints

__all__ = [
    "Constraints",
    "ProblemSpace",
    "activation_clustering",
    "evaluate_drift",
    "evaluate_evasion",
    "evaluate_poisoning",
    "read_table",
    "security_report",
    "spectral_signatures",
]
