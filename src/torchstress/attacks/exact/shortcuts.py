"""Two ways to decide a row without the solver: a search for an example, and a bound that rules one out."""

from collections.abc import Iterator

import numpy as np

from torchstress.attacks.exact.region import Cells, LeafMargin, Region

_SEARCH_STEPS, _BOUND_STEPS = 40, 300
_PATIENCE = 30
_BUDGET = 1 + 1e-12


def search(region: Region, goal: LeafMargin, start: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Cells that reach the goal, by mean-field annealing from the cells' chances `start`.

    Each feature draws its cell at random, and the chances climb the expected gain. Unlike a search that changes one
    feature at a time, this sees the leaves that take several changes to reach.
    """
    cells, wanted = region.cells, goal.gain > 0
    paths, gain = region.paths[wanted], goal.gain[wanted]
    by_branch, by_cell = paths.T.tocsr(), cells.branches.T.tocsr()
    logits = (
        np.zeros(len(cells.value))
        if start is None
        else np.log(start.clip(0) + 0.02 / np.bincount(cells.owner)[cells.owner])
    )
    price, best = 0.0, -np.inf
    for step in range(_SEARCH_STEPS):
        chances, price = _within_budget(cells, logits, price)
        choice = _likeliest(cells, chances)
        reached = gain @ (paths @ (1 - cells.holding(choice)) == 0)
        if reached >= goal.need and reached > best:
            yield choice
        best = max(best, reached)
        holds = (cells.branches @ chances).clip(1e-6)
        slope = by_cell @ (by_branch @ (gain * np.exp(paths @ np.log(holds))) / holds)
        slope -= np.maximum.reduceat(slope, cells.first)[cells.owner]
        spread = -np.minimum.reduceat(slope, cells.first)
        if not spread.any():
            return
        scale = spread.max() if cells.cost.any() else np.quantile(spread[spread > 0], 0.8)
        logits = 0.7 * logits + (1 + step / 2) * slope / scale


def _within_budget(cells: Cells, logits: np.ndarray, price: float) -> tuple[np.ndarray, float]:
    """Chances from `logits`, less a price on the cost that brings its mean near the budget."""
    for _ in range(12):
        tilted = logits - price * cells.cost
        chances = np.exp(tilted - np.maximum.reduceat(tilted, cells.first)[cells.owner])
        chances /= np.add.reduceat(chances, cells.first)[cells.owner]
        spent = np.add.reduceat(chances * cells.cost, cells.first)
        if (total := spent.sum()) < 1.05 and (total > 0.95 or price == 0):
            break
        variance = chances @ cells.cost**2 - spent @ spent
        change = np.log(max(total, 1e-9)) * total / max(variance, 1e-9)
        price = max(0.0, price + float(np.clip(change, -0.5 * price - 1, price + 4)))
    return chances, price


def _likeliest(cells: Cells, chances: np.ndarray) -> np.ndarray:
    """Each feature's likeliest cell; where they share a budget, the likeliest moves that fit in it."""
    if not cells.cost.any():
        return cells.best(chances)
    moves = cells.best(np.where(cells.cost > 0, chances, -1.0))
    order = np.argsort(-chances[moves], kind="stable")
    taken = order[cells.cost[moves[order]].cumsum() <= _BUDGET]
    choice = cells.home.copy()
    choice[taken] = moves[taken]
    return choice


def is_out_of_reach(region: Region, goal: LeafMargin) -> bool:
    """Whether a Lagrangian bound proves that no point reaches the goal.

    Each tree picks its best leaf, but pays a toll for every branch on the way; each feature picks the cell that
    collects most tolls. Any tolls give an upper bound, and subgradient steps lower it towards the linear program's.
    """
    cells, wanted = region.cells, goal.gain > 0
    paths, gain = region.paths[wanted], goal.gain[wanted]
    if not len(gain):
        return goal.need > 0
    _, first, tree = np.unique(region.tree[wanted], return_index=True, return_inverse=True)
    by_branch, by_cell = paths.T.tocsr(), cells.branches.T.tocsr()
    tolls, heading = np.zeros(paths.shape[1] + 1), np.zeros(paths.shape[1] + 1)  # the last is the budget's price
    marks: list[float] = []
    for _ in range(_BOUND_STEPS):
        worth = gain - paths @ tolls[:-1]
        tops = np.maximum.reduceat(worth, first).clip(0)
        income = by_cell @ tolls[:-1] - tolls[-1] * cells.cost
        choice = cells.best(income)
        excess = tops.sum() + income[choice].sum() + tolls[-1] * _BUDGET - goal.need
        if excess < 0:
            return True
        marks.append(min(excess, marks[-1]) if marks else excess)
        if len(marks) > _PATIENCE and marks[-1] > 0.85 * marks[-_PATIENCE]:
            break
        picked = (worth == tops[tree]) & (worth > 0)
        share = picked / np.add.reduceat(picked, first, dtype=float).clip(1)[tree]
        slope = np.append(by_branch @ share - cells.holding(choice), cells.cost[choice].sum() - 1)
        heading = 0.7 * heading + 0.3 * slope
        heading[(tolls <= 0) & (heading < 0)] = 0
        if (length := heading @ heading) == 0:
            break
        tolls = (tolls + 0.3 * (excess + 0.03 * marks[0]) / length * heading).clip(0)
    return False
