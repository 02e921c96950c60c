"""How much of a security classifier's accuracy survives evasion, poisoning and time."""

from torchstress.loading.tables.read import read_table
from torchstress.security.detectors import activation_clustering as activation_clustering
from torchstress.security.detectors import spectral_signatures as spectral_signatures
from torchstress.security.drift import evaluate_drift
from torchstress.security.evasion import evaluate_evasion
from torchstress.security.poisoning import evaluate_poisoning
from torchstress.security.problem_space import ProblemSpace
from torchstress.security.summary import security_report
from torchstress.tabular.constraints import Constraints

__all__ = [
    "Constraints",
    "ProblemSpace",
    "evaluate_drift",
    "evaluate_evasion",
    "evaluate_poisoning",
    "read_table",
    "security_report",
]
