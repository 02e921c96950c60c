"""The black-box stage of `fast`: a cheap check for masked gradients, which widens when it succeeds."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchstress.attacks.blackbox.square import search_windows, stripes
from torchstress.attacks.blocks import any_in_group
from torchstress.attacks.fast.queue import Queue
from torchstress.attacks.fast.schedule import QueryRound
from torchstress.core import keys
from torchstress.core.findings import Finding


@dataclass(frozen=True)
class MaskingCheck:
    """Counts of samples: that the gradients left, that got the check, that it fooled, and that were not close."""

    survivors: int
    checked: int
    broken: int
    clear_wins: int
    widened: bool

    def findings(self) -> list[Finding]:
        # One or two wins among hundreds of samples are local optima, which any model has.
        if not self.widened or self.clear_wins < max(min(2, self.survivors / 10), 0.015 * self.survivors):
            return []
        evidence = (
            "A black-box check fooled samples that the gradient search had left, so gradients mislead on this model. "
            f"Widened to all {self.survivors} such samples of the batch, it fooled {self.broken}."
        )
        mend = "Treat the figure as an upper bound; raise effort, or confirm it with 'autoattack-standard'."
        return [Finding("black-box-beats-white-box", evidence, mend)]


def check_masking(queue: Queue, effort: float, name: str) -> list[MaskingCheck]:
    """Search without gradients on samples that are close, or whose gradients proved nothing, and on a few by lot.

    Whether to widen is the one decision of `fast` that samples share: those of one condition, in whatever order.
    There is one `MaskingCheck` for each condition. `name` tells the checks of one search apart.
    """
    samples, plan, problem, patience = queue.samples, queue.schedule, queue.problem, queue.patience
    left, relative, white_box = ~samples.fooled, samples.relative_margins().amin(1), samples.margin.clone()
    suspect = relative.isinf() | samples.gradient_size.isinf() | (samples.roughness > samples.gains().amax(1))
    drawn = keys.uniform(keys.fold(problem.key, "lottery")) < plan.lottery * effort
    checked = left & ((relative < plan.close * patience) | suspect | drawn)
    group = torch.zeros_like(problem.key) if problem.group is None else problem.group.unique(return_inverse=True)[1]

    def per_group(mask: Tensor) -> Tensor:
        return torch.zeros_like(group).index_add_(0, group, mask.long())

    def clear_wins() -> Tensor:
        return left & samples.fooled & (relative > plan.clear_win)

    def deepen(among: Tensor, stage: QueryRound, tag: str) -> None:
        hopeful = -samples.margin < stage.reach * patience * (samples.margin - white_box)
        if stage is plan.query_rounds[1]:  # where nothing has moved the margin at all, only chance is left
            hopeful |= samples.relative_margins().isinf().all(1)
        _search(queue, among & hopeful, stage.queries * effort, f"{tag} {stage}", afresh=stage.afresh)

    _search(queue, checked, plan.check_queries * effort, "check")
    for stage in plan.query_rounds:
        deepen(~any_in_group(clear_wins(), problem.group, (name, stage)), stage, "check")
    widened = any_in_group(clear_wins(), problem.group, name)
    if widened.any():
        _search(queue, widened, plan.wide_queries * effort, "wide")
        near = samples.relative_margins().amin(1) < plan.near * patience
        _search(queue, widened & near, plan.near_queries * effort, "near")
        for stage in plan.query_rounds[1:]:
            deepen(widened, stage, "wide")
    masks = (left, checked, left & samples.fooled, clear_wins())
    counts = torch.stack([per_group(mask) for mask in masks], 1)[: int(group.max()) + 1].tolist()
    return [MaskingCheck(n, n_checked, fooled, clear, clear > 0) for n, n_checked, fooled, clear in counts]


def _search(queue: Queue, chosen: Tensor, queries: float, tag: str, *, afresh: bool = False) -> None:
    samples, plan, threat = queue.samples, queue.schedule, queue.method.threat
    rows = (chosen & ~samples.fooled).nonzero()[:, 0]
    if len(rows) == 0:
        return
    problem = queue.problem.take(rows)
    problem = replace(problem, key=keys.fold(problem.key, tag))
    start, before = stripes(problem, threat) if afresh else samples.best[rows], samples.margin[rows]
    windows = plan.first_window_afresh if afresh else plan.first_window, plan.last_window
    found = search_windows(queue.engine, problem, threat, start, math.ceil(queries), windows)
    # Where the windows found higher ground (by more than rounding), the gradient may be of use again.
    better = ((found.margin > before * (1 - 1e-4)) | found.solved | afresh).nonzero()[:, 0]
    queue.climb(rows[better], found.best[better], plan.steps_after_queries)
