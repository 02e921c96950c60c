"""Robustness in parameter space: a six-stage campaign, each stage on its own, and the MRI of a module's weights."""

from torchstress.params.compositional import compositional_test as compositional_test
from torchstress.params.mri import compute_mri
from torchstress.params.pipeline import run_campaign
from torchstress.params.sensitivity import probe_response_matrix
from torchstress.params.sensitivity import sensitivity_profile as sensitivity_profile
from torchstress.params.subsets import enumerate_subsets as enumerate_subsets
from torchstress.params.subsets import optimize_subset as optimize_subset
from torchstress.params.subsets import pareto_frontier as pareto_frontier
from torchstress.params.thresholds import find_adversarial_threshold

__all__ = ["compute_mri", "find_adversarial_threshold", "probe_response_matrix", "run_campaign"]
