"""Greedy composition: from one dimension, keep adding the one that lowers the MAE most."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import torch

from torchstress.core.findings import warn
from torchstress.core.provenance import provenance
from torchstress.core.result import Result
from torchstress.core.sections import Curve, Curves, Section, Table
from torchstress.core.text import number
from torchstress.params.evaluator import EvaluateFn
from torchstress.params.inputs import SearchOptions, as_dim
from torchstress.params.search import SubsetSearch, by_mae


class CompositionResult(Result):
    """Step k has the first k + 1 dimensions of `order` active, with all of them optimised anew.

    `arrays["params"]` holds the best parameters `[step, D]`.
    """

    kind = "params.composition"
    title = "Greedy composition"

    @property
    def order(self) -> list[int]:
        """The dimensions' indices, in the order in which they were added."""
        return self.arrays["order"].tolist()

    @property
    def order_names(self) -> list[str]:
        """The dimensions' names, in the order in which they were added."""
        return [self.axes["dimension"][dim] for dim in self.order]

    @property
    def mae_sequence(self) -> list[float]:
        """The MAE after each addition."""
        return self.arrays["mae"].tolist()

    def rows(self) -> list[dict[str, Any]]:
        maes = self.mae_sequence
        return [
            {"step": step, "added": name, "mae": mae, "change": mae - before}
            for step, (name, mae, before) in enumerate(zip(self.order_names, maes, [math.nan, *maes], strict=False))
        ]

    def verdict(self) -> list[str]:
        maes, start = self.mae_sequence, self.order_names[0]
        best = min(range(len(maes)), key=lambda step: math.inf if math.isnan(maes[step]) else maes[step])
        if best == 0:
            return [f"Built greedily from {start}, no added dimension lowers the MAE of {number(maes[0])}."]
        added = ", ".join(self.order_names[1 : best + 1])
        return [
            f"Built greedily from {start}, the MAE goes from {number(maes[0])} to {number(maes[best])} with {added}."
        ]

    def sections(self) -> list[Section]:
        sizes = list(range(1, len(self.order) + 1))
        curve = Curves({"": [Curve("", sizes, self.mae_sequence)]}, "active dimensions", "MAE")
        rows = [
            [str(size), row["added"], number(row["mae"]), "" if math.isnan(row["change"]) else f"{row['change']:+.4g}"]
            for size, row in zip(sizes, self.rows(), strict=True)
        ]
        caption = (
            "A plateau followed by a drop means that dimensions help only together. A rise means that the added "
            "dimension does harm, or that the search is too coarse for that many dimensions."
        )
        return [Section("Greedy composition", [curve, Table(["dimensions", "added", "MAE", "change"], rows, caption)])]


def greedy_plan(
    start_dim: int | str, candidate_dims: Iterable[int | str] | None, names: list[str]
) -> tuple[int, list[int]]:
    start = as_dim(start_dim, names)
    candidates = range(len(names)) if candidate_dims is None else [as_dim(dim, names) for dim in candidate_dims]
    return start, [dim for dim in dict.fromkeys(candidates) if dim != start]


def compose(search: SubsetSearch, start: int, candidates: list[int]) -> CompositionResult:
    order, steps = [start], search.optimize([[start]])
    for _ in candidates:
        left = [dim for dim in candidates if dim not in order]
        trials = dict(zip(left, search.optimize([*order, dim] for dim in left), strict=True))
        order.append(min(trials, key=lambda dim: by_mae(trials[dim])))
        steps.append(trials[order[-1]])
    search.refuse_if_all_failed()
    return CompositionResult(
        {
            "order": torch.tensor(order),
            "mae": torch.tensor([step.mae for step in steps], dtype=torch.float64),
            "params": torch.from_numpy(np.stack([step.param_values for step in steps])),
        },
        axes={"dimension": search.names},
    )


def compositional_test(
    start_dim: int | str,
    candidate_dims: Iterable[int | str] | None,
    dim_names: Sequence[str],
    evaluate_fn: EvaluateFn,
    **options: Unpack[SearchOptions],
) -> CompositionResult:
    """From `start_dim`, add the `candidate_dims` (None for all others) one at a time, the most helpful first.

    Dimensions are names or indices. `dim_names` and `evaluate_fn` are as for `run_campaign`, and `options` are
    `SearchOptions`. The result has their order, and the MAE and the values after each step.

    Examples:
        >>> def evaluate(p):
        ...     return float(abs(1 / p - [1, 2, 8]).mean()), {}
        >>> compositional_test(0, [1, 2], ["a", "b", "c"], evaluate, n_random=100).order_names
        ['a', 'c', 'b']
    """
    search = SubsetSearch(dim_names, evaluate_fn, options)
    with search.evaluator as evaluator:
        result = compose(search, *greedy_plan(start_dim, candidate_dims, search.names))
        steps = [search.optimize([result.order[: step + 1]])[0] for step in range(len(result.order))]
        result.findings = tuple(search.findings(min(steps, key=by_mae)))
    result.metadata = search.settings
    result.provenance = provenance(evaluator.engine.device, seed=evaluator.engine.seed, evaluations=evaluator.count)
    warn(result.findings)
    return result
