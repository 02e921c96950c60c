"""`run_campaign`: the six stages on one evaluator, with one memory of the subsets optimised so far."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import numpy as np
import torch

from torchstress.core.checks import as_number
from torchstress.params.campaign_result import StructuralFuzzReport
from torchstress.params.compositional import compose, greedy_plan
from torchstress.params.evaluator import EvaluateFn, Evaluator
from torchstress.params.inputs import INACTIVE, SEARCH_RANGE, SearchRange
from torchstress.params.mri import Draws, mri_of_vector
from torchstress.params.resumable import ResumableSearch
from torchstress.params.sensitivity import ablate
from torchstress.params.subsets import PARETO_TOLERANCE, SEARCH_SEED
from torchstress.params.thresholds import search_thresholds
from torchstress.runtime.cost import Budget
from torchstress.runtime.study import Options, Study


def run_campaign(
    dim_names: Sequence[str],
    evaluate_fn: EvaluateFn,
    *,
    max_subset_dims: int = 4,
    pareto_tolerance: float = PARETO_TOLERANCE,
    n_mri_perturbations: int = 300,
    mri_scale: float = 0.5,
    mri_weights: Sequence[float] = (0.5, 0.3, 0.2),
    adversarial_tolerance: float = 0.5,
    start_dim: int | str = 0,
    candidate_dims: Iterable[int | str] | None = None,
    inactive_value: float = INACTIVE,
    n_grid: int = 20,
    n_random: int = 5000,
    search_range: SearchRange = SEARCH_RANGE,
    seed: int = SEARCH_SEED,
    batched: bool = False,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    shard_size: int | None = None,
    distributed: bool | None = None,
    verbose: bool = False,
    budget: Budget | None = None,
    confirm: bool = False,
) -> StructuralFuzzReport:
    """Subsets, their Pareto frontier, then sensitivity, MRI and thresholds of the best, and greedy composition.

    Args:
        dim_names: One name for each of the D dimensions.
        evaluate_fn: From a parameter vector `[D]` to `(mae, {target: error})`, or to the MAE alone.
        max_subset_dims: The size of the largest subsets.
        pareto_tolerance: How far a subset must lower the MAE to join the frontier.
        n_mri_perturbations: The draws of the MRI.
        mri_scale: The standard deviation of the logarithm of the MRI's factors.
        mri_weights: The MRI's weights for the mean, P75 and P95.
        adversarial_tolerance: The change in a target's error that counts as a threshold.
        start_dim: Where greedy composition starts, by name or index.
        candidate_dims: The dimensions that it adds; by default all others.
        inactive_value: The value that switches a dimension off.
        n_grid: The points per dimension of the logarithmic grid, for one or two dimensions.
        n_random: The log-uniform draws, for three or more.
        search_range: `(low, high)` for all dimensions, or a dict from some of them to theirs; the others keep
            (0.01, 100). A best point at an end of its range raises the finding `optimum-on-edge`.
        seed: The seed of the draws, and of the global generators while `evaluate_fn` runs.
        batched: `evaluate_fn` takes `[vectors, D]`, and returns one value per vector in each place.
        batch_size: The most vectors in one batched call; 512 by default.
        device: Give `evaluate_fn` float64 tensors on this device, and not NumPy arrays.
        checkpoint_dir: A folder for finished subsets, from which an interrupted run resumes.
        shard_size: The subsets that are stored together; 1 by default.
        distributed: Share the subsets among the processes of `torchrun`. By default, where it launched this one.
        verbose: Show a progress bar.
        budget: The time and cost above which the run needs `confirm`. By default there is no limit.
        confirm: Run even above the budget.

    Returns:
        The results of all six stages.

    Examples:
        >>> def evaluate(p):
        ...     errors = 1 / p[:, :2] - [2, 5]
        ...     return abs(errors).mean(1) + 1 / p[:, 2], {"first": errors[:, 0], "second": errors[:, 1]}
        >>> report = run_campaign(["a", "b", "noise"], evaluate, batched=True)
        >>> [result.dim_name for result in report.sensitivity_results]
        ['b', 'a', 'noise']
    """
    # Every setting is checked before the first evaluation, since a campaign can take hours.
    evaluator = Evaluator(evaluate_fn, batched=batched, batch_size=batch_size, device=device, seed=seed)
    search = ResumableSearch(dim_names, evaluator, inactive_value, n_grid, n_random, search_range)
    names, draws = search.names, Draws(n_mri_perturbations, mri_scale, mri_weights, seed)
    start, candidates = greedy_plan(start_dim, candidate_dims, names)
    tolerance = as_number(adversarial_tolerance, "adversarial_tolerance")
    pareto_tolerance = as_number(pareto_tolerance, "pareto_tolerance")

    options = Options(
        device=device,
        seed=seed,
        batch_size=batch_size,
        checkpoint_dir=checkpoint_dir,
        shard_size=shard_size,
        distributed=distributed,
        verbose=verbose,
        budget=budget,
        confirm=confirm,
    )
    work = search.work(max_subset_dims)
    larger = range(max_subset_dims + 1, len(candidates) + 2)  # the subsets that only the composition tries
    work += sum((len(candidates) + 2 - size) * search.n_points(size) for size in larger)

    with Study("subsets", options, evaluate_fn, engine=evaluator.engine) as study, evaluator:
        search.start(study, work)
        subsets = search.enumerate(max_subset_dims)
        best = subsets[0]
        mae_with, mae_without = ablate(best.param_values, names, evaluator, search.inactive)
        mri = mri_of_vector(best.param_values, names, evaluator, draws, search.inactive)
        thresholds = search_thresholds(best.param_values, best.dims, names, evaluator, tolerance)
        composition = compose(search, start, candidates)
        findings = search.findings(best)

    precision = "float64" if evaluator.engine.dtype is None else evaluator.engine.precision
    origin = study.provenance(batched=batched, evaluations=evaluator.count, precision=precision)
    mri.provenance, composition.provenance = dict(origin), dict(origin)
    targets = list(dict.fromkeys(target for subset in subsets for target in subset.errors))
    arrays = {
        "active": [[dim in subset.dims for dim in range(len(names))] for subset in subsets],
        "params": [subset.param_values for subset in subsets],
        "mae": [subset.mae for subset in subsets],
        "errors": [[subset.errors.get(target, math.nan) for target in targets] for subset in subsets],
        "mae_with": mae_with,
        "mae_without": mae_without,
    }
    report = StructuralFuzzReport(
        {name: torch.from_numpy(np.array(values)) for name, values in arrays.items()},
        axes={"dimension": names, "target": targets},
        metadata={
            "max_subset_dims": max_subset_dims,
            "pareto_tolerance": pareto_tolerance,
            "adversarial_tolerance": tolerance,
            **search.settings,
            "thresholds": [asdict(threshold) for threshold in thresholds],
        },
        provenance=origin,
        findings=[*findings, *evaluator.findings],
        parts={"mri": mri, "composition": composition},
    )
    return study.finish(report)
