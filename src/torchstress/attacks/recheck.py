"""The fresh forward pass that decides every verdict, and what an attack does where it overturns a success."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchstress.attacks.problem import Problem, Search
from torchstress.attacks.search.ascent import ascend
from torchstress.core import checks, keys
from torchstress.core.errors import InputError
from torchstress.core.rows import piecewise
from torchstress.runtime.checks.repeatability import has_eot
from torchstress.runtime.engine import Engine
from torchstress.tasks.base import Task

_PUSH_STEPS = (0.1, 0.05, 0.02, 0.01)
_RETRIES = 3


def checked_outputs(engine: Engine, task: Task, candidates: Tensor) -> Tensor:
    if not all(map(math.isfinite, torch.stack(torch.aminmax(candidates)).tolist())):
        raise InputError(
            "The attack produced NaN, most likely from non-finite gradients, so those samples have no verdict. "
            "Run torchstress.diagnose on the model."
        )
    logits = engine.outputs(candidates)
    checks.check_finite_output(task.usable(logits), "under attack")
    return logits


def recheck(
    engine: Engine, problem: Problem, found: Search, search: Callable[[Problem], Search]
) -> tuple[Tensor, Tensor]:
    """The allowed points of what `search` has `found`, and the model's outputs at them.

    A search stops at its first success, which may be a near tie. Another batch size rounds it otherwise, much so with
    TF32 or half precision, and a random model draws again. Counting those rows as robust would overstate the model.
    """
    candidates = _allowed(problem, found)
    logits = checked_outputs(engine, problem.task, candidates)
    if found.claimed is not None:
        overturned = found.claimed & problem.task.correct(logits, problem.y)
        if len(rows := overturned.nonzero()[:, 0]):
            pushed = _push(engine, problem.take(rows), candidates[rows])
            candidates = candidates.index_copy(0, rows, pushed)
            logits = logits.index_copy(0, rows, checked_outputs(engine, problem.task, pushed))
    if has_eot(engine.model) and problem.task.stops_early:
        return _retry_close_calls(engine, problem, candidates.clone(), logits.clone(), search)
    return candidates, logits


def _allowed(problem: Problem, found: Search) -> Tensor:
    return piecewise(problem.threat.project, problem.x, found.candidates.detach().to(problem.x.dtype), problem.eps)


def _push(engine: Engine, problem: Problem, start: Tensor) -> Tensor:
    """A few small steps further over the boundary."""

    def objective(outputs: Tensor, rows: Tensor) -> tuple[Tensor, None]:
        return problem.task.closeness(outputs, problem.y[rows]), None

    return ascend(
        engine, problem.x, start, objective, threat=problem.threat, eps=problem.eps, step_sizes=_PUSH_STEPS
    ).best


def _retry_close_calls(
    engine: Engine, problem: Problem, candidates: Tensor, logits: Tensor, search: Callable[[Problem], Search]
) -> tuple[Tensor, Tensor]:
    """Search again where a random model's verdict was within chance."""
    task, y = problem.task, problem.y
    if not len(rows := task.correct(logits, y).nonzero()[:, 0]):
        return candidates, logits
    first, second = task.closeness(logits[rows], y[rows]), task.closeness(engine.outputs(candidates[rows]), y[rows])
    chance = 2 * (first - second).nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()
    rows = rows[torch.maximum(first, second) > -chance]
    for attempt in range(_RETRIES):
        if len(rows) == 0:
            break
        todo = replace(problem.take(rows), key=keys.fold(problem.key[rows], "retry", attempt))
        found = _allowed(todo, search(todo))
        outputs = engine.outputs(found)
        fooled = ~task.correct(outputs, y[rows])
        candidates[rows[fooled]], logits[rows[fooled]] = found[fooled], outputs[fooled]
        rows = rows[~fooled]
    return candidates, logits
