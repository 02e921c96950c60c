"""Projected ascent in a ball that shrinks while the sample is fooled, after FMN (Pintor et al., 2021).

It starts far outside, where a robust model has gradients that it hides near the sample. Several targets race, and
the slower ones drop out.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchstress.attacks.fast.trajectories import usable_gradient
from torchstress.attacks.problem import Problem
from torchstress.attacks.search.runner import run
from torchstress.attacks.search.step import Method, State, take
from torchstress.core.rows import along, choose, scaled
from torchstress.runtime.engine import Engine
from torchstress.tasks.classification import Classification
from torchstress.threats.threat import Threat

_TINY = 1e-30
_GROWTH = 1.2
_CLEARLY = 5e-4
"""A success counts from this fraction of the clean margin on, so that rounding seldom takes it back."""


@dataclass(frozen=True)
class Recipe:
    """Pairs are the values at the first step and at the last, with a cosine between them."""

    heats: tuple[tuple[int, int], ...]
    """How many targets run, and for how many steps."""
    first_radius: float
    """At most, as a fraction of the box's diameter."""
    step: tuple[float, float]
    """In radii; in a sparse norm, the largest change of a value, in widths of the box."""
    shrink: tuple[float, float]
    outside: float = 3.0
    """The first radius is also at most this multiple of what a linear model would need."""
    momentum: float = 0.5
    memory: float = 0.0
    """How much is kept of the change that the projection cut off, so that unused pixels gather evidence."""
    equalize: bool = False
    """Lifts values with small gradients, as Adam does."""


_DENSE = Recipe(((9, 2), (3, 8), (1, 44)), 0.2, (1.0, 0.02), (0.3, 0.002))
_PIXELS = Recipe(((6, 14), (3, 20), (1, 46)), 0.1, (1.0, 1.0), (0.2, 0.02), outside=10.0, momentum=0.0, memory=0.97)
RECIPES = {
    "L1": Recipe(((9, 5), (3, 14), (1, 97)), 0.1, (1.0, 0.02), (0.3, 0.003), equalize=True),
    "L0": _PIXELS,
    "L0-values": _PIXELS,
}


def recipe_for(norm: str) -> Recipe:
    return RECIPES.get(norm, _DENSE)


class _Shrinking(Method):
    def __init__(self, problem: Problem, recipe: Recipe, steps: int) -> None:
        assert isinstance(problem.task, Classification)
        self.problem, self.task, self.recipe, self.steps = problem, problem.task, recipe, steps

    def objective(self, state: State, outputs: Tensor) -> tuple[Tensor, ...]:
        margins = self.task.margins(outputs, self.problem.y[state["row"]])
        margin, lead = margins.gather(1, state["target"][:, None])[:, 0], margins.amax(1)
        return margin, (lead > _CLEARLY * state["clean"]) & lead.isfinite()

    def update(self, state: State, gradient: Tensor | None, scores: tuple[Tensor, ...]) -> State:
        assert gradient is not None
        recipe, threat, point, (margin, fooled) = self.recipe, self.problem.threat, state["point"], scores
        x, width, ball = self.problem.x[state["row"]], state["width"], threat.ball
        early = 0.5 + 0.5 * (math.pi / self.steps * state["age"]).cos()
        stride, shrink = (last + (first - last) * early for first, last in (recipe.step, recipe.shrink))
        size = threat.size(point - x)
        better = fooled & (size < state["smallest"])
        smallest, radius = size.where(better, state["smallest"]), state["radius"]
        grown = (
            (radius * (1 + shrink / 3)).minimum(smallest * (1 + shrink)).where(smallest.isfinite(), radius * _GROWTH)
        )
        radius = (radius.minimum(size) * (1 - shrink)).where(fooled, grown)
        if ball.counts:
            radius = radius.minimum(smallest - 1).clamp_min(1)
        gradient = usable_gradient(threat, gradient, x, point)
        gradient = _worth(threat, gradient, x, width)
        changes = {"velocity": recipe.momentum * state["velocity"] + gradient}
        direction = changes["velocity"]
        if recipe.equalize:
            changes["square"] = square = torch.lerp(state["square"], gradient.square(), 0.1)
            direction = direction / (square.sqrt() + along(square.flatten(1).mean(1).sqrt() + _TINY, x))
        direction, length = (scaled(direction), width) if ball.is_sparse else (threat.direction(direction), radius)
        wish = torch.lerp(point, state["wish"], recipe.memory) + direction * along(stride * length, x)
        # For the race: the radius at which a straight line through the clean margin would cross zero.
        guess = (size * state["clean"] / (margin + state["clean"]).clamp_min(_TINY)).to(x.dtype).minimum(4 * size)
        return changes | {
            "point": threat.project(x, wish, radius),
            "wish": wish,
            "radius": radius,
            "smallest": smallest,
            "guess": torch.lerp(state["guess"], guess, 0.7),
            "best": choose(better, point, state["best"]),
            "age": state["age"] + 1,
        }


def _worth(threat: Threat, gradient: Tensor, x: Tensor, width: Tensor) -> Tensor:
    """The gradient, at most 1. Where a pixel costs the same however far it moves, it is weighted by its room."""
    if threat.ball.counts:
        room = (threat.clip(x + gradient.sign() * along(width, x)) - x).abs()
        gradient = gradient * (room / along(width, x)).clamp_min(0.05)
    return scaled(gradient)


def search_smallest(engine: Engine, problem: Problem, effort: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each sample's smallest distance and its example; infinite, with the sample itself, where none was found."""
    recipe, n = recipe_for(problem.threat.norm), len(problem)
    state = _first_step(engine, problem, recipe)
    heats = [(runners, math.ceil(steps * effort)) for runners, steps in recipe.heats]
    method = _Shrinking(problem, recipe, sum(steps for _, steps in heats))
    for runners, steps in heats:
        state = run(engine, method, _leaders(state, n, runners), steps, early_stop=False)
    state = _leaders(state, n, 1)
    return _one_fewer(engine, method, state) if problem.threat.ball.counts else (state["smallest"], state["best"])


def _one_fewer(engine: Engine, method: _Shrinking, state: State) -> tuple[Tensor, Tensor]:
    """Try the pixels that a linear model would choose, which the search's long memory may have passed over."""
    x, threat, smallest = method.problem.x, method.problem.threat, state["smallest"]
    gradient = engine.gradient(state["best"], lambda outputs, rows: method.objective(take(state, rows), outputs))[0]
    point = threat.ball.steepest_point(
        x, gradient.nan_to_num(0.0, 0.0, 0.0), smallest.nan_to_num(posinf=1) - 1, threat.bounds
    )
    fooled = method.objective(state, engine.outputs(point))[1]
    return threat.size(point - x).where(fooled, smallest), choose(fooled, point, state["best"])


def _leaders(state: State, n: int, count: int) -> State:
    """The `count` best searches of each of the `n` samples. The best example so far stays with them."""
    smallest, guess = state["smallest"].view(n, -1), state["guess"].view(n, -1)
    if smallest.shape[1] <= count:
        return state
    first = torch.arange(n, device=smallest.device)[:, None] * smallest.shape[1]
    order = guess.minimum(smallest).argsort(dim=1, stable=True)
    kept = take(state, (first + order[:, :count]).flatten())
    winner = (first + smallest.argmin(1, keepdim=True)).expand(-1, count).flatten()
    is_leader = torch.arange(n * count, device=winner.device) % count == 0
    return kept | {name: choose(is_leader, state[name][winner], kept[name]) for name in ("smallest", "best")}


def _first_step(engine: Engine, problem: Problem, recipe: Recipe) -> State:
    """One search for each sample and each of its likeliest targets, at the point that a linear model suggests."""
    task, threat = problem.task, problem.threat
    assert isinstance(task, Classification)
    margins, targets = task.margins(problem.logits, problem.y).sort(dim=1, descending=True, stable=True)
    count = max(1, min(recipe.heats[0][0], int(margins.isfinite().sum(1).min())))
    row = torch.arange(len(problem), device=targets.device).repeat_interleave(count)
    x, target, clean = problem.x[row], targets[:, :count].flatten(), -margins[:, :count].flatten().clamp_max(-1e-12)

    def objective(outputs: Tensor, rows: slice) -> tuple[Tensor]:
        return (task.margins(outputs, problem.y[row[rows]]).gather(1, target[rows, None])[:, 0],)

    gradient, need = usable_gradient(threat, engine.gradient(x, objective)[0], x, x), clean.to(x.dtype)
    if threat.bounds is not None and math.isfinite(threat.bounds[1] - threat.bounds[0]):
        width = torch.full_like(need, threat.bounds[1] - threat.bounds[0])
    else:  # the change of one value that would fool a linear model
        width = (need / gradient.flatten(1).abs().amax(1)).nan_to_num(1.0, 1.0)
    radius = recipe.first_radius * threat.size(torch.ones_like(x) * along(width, x))
    for _ in range(2):  # the gain is not linear in the radius of a sparse norm
        radius = radius.clamp_min(1) if threat.ball.counts else radius
        point = threat.ball.steepest_point(x, gradient, radius, threat.bounds)
        guess = radius * need / ((point - x) * gradient).flatten(1).sum(1).clamp_min(_TINY)
        radius = radius.minimum(recipe.outside * guess)
    radius = radius.clamp_min(1) if threat.ball.counts else radius
    wish = point = threat.ball.steepest_point(x, gradient, radius, threat.bounds)
    if recipe.memory:  # the first choice of pixels is a poor one, and must not be remembered as a sure one
        wish = x + _worth(threat, gradient, x, width) * along(width, x)
        point = threat.project(x, wish, radius)
    return {
        "row": row,
        "target": target,
        "clean": clean,
        "width": width,
        "point": point,
        "wish": wish,
        "best": x,
        **dict.fromkeys(("velocity", "square") if recipe.equalize else ("velocity",), torch.zeros_like(x)),
        "radius": radius,
        "smallest": torch.full_like(radius, torch.inf),
        "guess": guess.minimum(4 * radius),
        "age": torch.zeros_like(radius),
    }
