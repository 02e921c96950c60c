"""The best parameter values for each subset of dimensions, and the Pareto frontier of those subsets."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Unpack

from torchstress.core.checks import as_number
from torchstress.core.findings import warn
from torchstress.params.evaluator import EvaluateFn
from torchstress.params.inputs import SearchOptions, as_dim
from torchstress.params.search import SubsetResult, SubsetSearch

PARETO_TOLERANCE = 0.01


def pareto_frontier(results: Iterable[SubsetResult], *, tolerance: float = PARETO_TOLERANCE) -> list[SubsetResult]:
    """The best of `results` of each size, smallest first, if it lowers the MAE by more than `tolerance`."""
    tolerance = as_number(tolerance, "tolerance")
    frontier: list[SubsetResult] = []
    for result in sorted((r for r in results if math.isfinite(r.mae)), key=lambda r: (r.n_dims, r.mae)):
        if not frontier or result.mae < frontier[-1].mae - tolerance:
            frontier.append(replace(result, pareto_optimal=True))
    return frontier


def with_frontier(results: list[SubsetResult], tolerance: float) -> list[SubsetResult]:
    frontier = {result.dims: result for result in pareto_frontier(results, tolerance=tolerance)}
    return [frontier.get(result.dims, result) for result in results]


def optimize_subset(
    active_dims: Iterable[int | str],
    dim_names: Sequence[str],
    evaluate_fn: EvaluateFn,
    **options: Unpack[SearchOptions],
) -> SubsetResult:
    """The point with the lowest MAE while only `active_dims`, given by name or index, are active.

    `dim_names` and `evaluate_fn` are as for `run_campaign`, and `options` are `SearchOptions`.
    """
    search = SubsetSearch(dim_names, evaluate_fn, options)
    with search.evaluator:
        [result] = search.optimize([[as_dim(dim, search.names) for dim in active_dims]])
        search.refuse_if_all_failed()
        warn(search.findings(result))
    return result


def enumerate_subsets(
    dim_names: Sequence[str], evaluate_fn: EvaluateFn, *, max_dims: int = 4, **options: Unpack[SearchOptions]
) -> list[SubsetResult]:
    """The best point of every subset of up to `max_dims` dimensions, the lowest MAE first.

    `dim_names` and `evaluate_fn` are as for `run_campaign`, and `options` are `SearchOptions`.

    Examples:
        >>> def evaluate(p):  # only the second dimension helps
        ...     return abs(1 / p[1] - 1) + 1 / p[0], {}
        >>> enumerate_subsets(["noise", "signal"], evaluate)[0].dim_names
        ('signal',)
    """
    search = SubsetSearch(dim_names, evaluate_fn, options)
    with search.evaluator:
        results = search.enumerate(max_dims)
        warn(search.findings(results[0]))
    return with_frontier(results, PARETO_TOLERANCE)
