"""Robustness in parameter space: a six-stage campaign, each stage on its own, and the MRI of a module's weights."""

from torchstress.params.compositional import compositional_test
from torchstress.params.mri import compute_mri
from torchstress.params.pipeline import run_campaign
from torchstress.params.sensitivity import probe_response_matrix, sensitivity_profile
from torchstress.params.subsets import enumerate_subsets, optimize_subset, pareto_frontier
from torchstress.params.thresholds import find_adversarial_threshold

__all__ = [
    "compositional_test",
    "compute_mri",
    "enumerate_subsets",
    "find_adversarial_threshold",
    "optimize_subset",
    "pareto_frontier",
    "probe_response_matrix",
    "run_campaign",
    "sensitivity_profile",
]
