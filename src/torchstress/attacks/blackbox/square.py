"""Random search on the model's scores, one window at a time, after Square (Andriushchenko et al., 2020)."""

import torch
from torch import Tensor

from torchstress.attacks.problem import Problem
from torchstress.attacks.search.runner import run
from torchstress.attacks.search.step import Method, State
from torchstress.core import keys
from torchstress.core.rows import along, choose
from torchstress.runtime.engine import Engine

_WINDOWS = (0.4, 0.01)
_DRAWS = 2**14


def square_search(engine: Engine, problem: Problem, queries: int) -> Tensor:
    """A candidate for each row, from at most `queries` forward passes of it and no gradient."""
    return search_windows(engine, problem, stripes(problem), queries - 1, _WINDOWS)["point"]


def stripes(problem: Problem) -> Tensor:
    """Random vertical stripes at the edge of the ball, to which convolutions are sensitive; or random pixels."""
    if (threat := problem.threat).ball.is_sparse:
        return threat.random_point(problem.x, problem.eps, keys.fold(problem.key, "stripes"))
    x = _as_planes(problem.x)
    signs = _signs(keys.uniform(keys.fold(problem.key, "stripes"), (x.shape[1], 1, x.shape[3])))
    delta = threat.direction(signs.to(x.dtype).expand_as(x)) * along(problem.eps, x)
    return threat.clip(x + delta).reshape(problem.x.shape)


class Windows(Method):
    """Each step after the first changes one random window, and keeps the change unless it lowers the margin."""

    takes_gradients = False
    looks_ahead = True

    def __init__(self, problem: Problem, queries: int, fractions: tuple[float, float]) -> None:
        self.problem, self.task, self.threat = problem, problem.task, problem.threat
        channels, height, width = _as_planes(problem.x).shape[1:]
        device, (first, last) = problem.x.device, fractions
        progress = torch.arange(-1, queries + 1, device=device) / max(1, queries - 1)
        area = height * width * first * (last / first) ** progress
        area = torch.ones_like(area) if self.threat.ball.is_sparse else area
        tall = area.sqrt().maximum(area / width).round().clamp(1, height)
        self._sides = torch.stack([tall, (area / tall).round().clamp(1, width)], 1) * (progress >= 0)[:, None]
        # Each sample reads the same table of draws from a place of its own, which is cheaper than hashing on each step.
        self._draws = keys.uniform(keys.index_key(torch.arange(_DRAWS, device=device)), (2 + channels,))
        self._draws[:, 2:] = _signs(self._draws[:, 2:])
        self._down, self._across = (torch.arange(count, device=device) for count in (height, width))

    def prepare(self, state: State) -> State:
        threat, point = self.threat, _as_planes(state["point"])
        x, eps = (values.index_select(0, state["row"]) for values in (_as_planes(self.problem.x), self.problem.eps))
        draw = self._draws.index_select(0, (state["key"] + state["step"]) % _DRAWS)
        sides = self._sides.index_select(0, state["step"])
        down, across = _span(self._down, sides[:, :1], draw[:, :1]), _span(self._across, sides[:, 1:], draw[:, 1:2])
        window = down[:, None, :, None] & across[:, None, None, :]
        change = (draw[:, 2:] * eps[:, None])[:, :, None, None]
        if threat.ball.is_box:
            # The opposite corner where the drawn one would change nothing, and so waste a query.
            is_same = (threat.clip(x + change).where(window, point) == point).flatten(1).all(1)
            candidate = threat.clip(x + choose(is_same, -change, change)).where(window, point)
        elif threat.ball.is_sparse:
            # One pixel goes as far as it can, and the projection takes that from the others.
            shape = state["point"].shape
            direction, length = threat.stride(window * change, eps)
            moved = point + direction * along(length, x)
            candidate = threat.project(x.reshape(shape), moved.reshape(shape), eps)
        else:
            # Each value moves by the mean magnitude of a full perturbation; the others shrink to pay for it.
            delta = point - x + window * change / threat.size(torch.ones_like(x[:1]))
            candidate = threat.clip(x + delta * along(eps / threat.size(delta).clamp_min(1e-30), x))
            candidate = choose(state["step"] > 0, candidate, point)
        return {"input": candidate.reshape(state["point"].shape)}

    def objective(self, state: State, outputs: Tensor) -> tuple[Tensor, ...]:
        y = self.problem.y.index_select(0, state["row"])
        # A point at which the model fails ends the search, so that the caller's re-check meets it.
        value = self.task.closeness(outputs, y)
        return value, ~self.task.correct(outputs, y) | value.isnan()

    def update(self, state: State, gradient: Tensor | None, scores: tuple[Tensor, ...]) -> State:
        value, done = scores
        better = (value >= state["margin"]) | done  # ties are taken, so that the search can cross a plateau
        point = choose(better, state["input"], state["point"])
        return {"point": point, "margin": value.where(better, state["margin"]), "done": done, "moved": better}


def search_windows(
    engine: Engine, problem: Problem, start: Tensor, queries: int, fractions: tuple[float, float]
) -> State:
    """Score `start`, then try `queries` windows whose area shrinks geometrically between two `fractions` of a row.

    The "point" is the first misclassified one, which makes the search "done", or else that of highest "margin".
    """
    state = {
        "row": torch.arange(len(problem), device=start.device),
        "key": keys.fold(problem.key, "windows"),
        "point": start,
        "margin": problem.logits.new_full((len(problem),), -torch.inf),
    }
    return run(engine, Windows(problem, queries, fractions), state, queries + 1)


def _span(places: Tensor, length: Tensor, draw: Tensor) -> Tensor:
    """`[B, places]`: a run of `length` `[B, 1]` true entries, at a random place."""
    offset = places - (draw * (len(places) + 1 - length)).floor()
    return (offset >= 0) & (offset < length)


def _as_planes(x: Tensor) -> Tensor:
    """Any rows as `[B, channels, height, width]`. A flat row is one line of one channel."""
    channels = x.shape[1] if x.ndim > 3 else 1
    return x.reshape(len(x), channels, -1, x.shape[-1])


def _signs(uniform: Tensor) -> Tensor:
    return (uniform > 0.5).to(uniform.dtype) * 2 - 1
