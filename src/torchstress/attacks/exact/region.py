"""What is left of an ensemble within reach of one row: the splits that can go either way, and their leaves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from torchstress.tabular.trees import Trees

# Sums of multiples of this are exact in float64, and it is far above the solver's tolerances.
_VOTE_STEP = 2.0**-10
_SOLVER_SLACK = 1e-6


@dataclass(frozen=True)
class Reach:
    """One row and what may become of it. All arrays have one entry per feature; NaN is a missing value."""

    x: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    unit: np.ndarray
    eps: float
    order: float
    """The p of the Lp norm."""


@dataclass(frozen=True)
class LeafMargin:
    """Another class can win only if the `gain` of the leaves reached sums to `need` or more."""

    gain: np.ndarray
    """For each leaf: 0 for its tree's worst, so never negative."""
    need: float


class Region:
    """A feature's open thresholds, its *cuts*, divide its reach into *cells*, in which all trees answer alike.

    Each open split has two *branches*, `2 k` to the left and `2 k + 1` to the right. A leaf is reached if all the
    branches on its path hold. A point is one cell for each feature that has cuts.
    """

    def __init__(self, trees: Trees, reach: Reach) -> None:
        self.trees, self.reach = trees, reach
        self._splits, self._parent, leaves, self._last, owners = _walk(trees, reach)
        order = owners.argsort(kind="stable")
        self.leaves, self._last, self.tree = leaves[order], self._last[order], owners[order]
        self.first_leaf = np.searchsorted(self.tree, np.arange(len(trees.roots)))

    def goals(self, label: int) -> list[LeafMargin]:
        """One for each other class that the trees' best leaves, taken one by one, let win. The likeliest first."""
        trees, values, found = self.trees, self.trees.value[self.leaves], []
        for rival in np.flatnonzero(np.arange(len(trees.base)) != label):
            gain, need = values[:, rival] - values[:, label], trees.base[label] - trees.base[rival]
            if trees.counts_votes and rival > label:
                # A tie is not enough, and whole votes often tie. Only a leaf with uneven shares can tip one.
                uneven = (values[:, [rival, label]] % _VOTE_STEP != 0).any(1)
                if uneven.mean() < 0.5:
                    gain, need = gain + _VOTE_STEP * uneven, need + _VOTE_STEP
            worst = np.minimum.reduceat(gain, self.first_leaf)
            goal = LeafMargin(gain - worst[self.tree], need - worst.sum() - trees.rounding - _SOLVER_SLACK)
            if (room := np.maximum.reduceat(goal.gain, self.first_leaf).sum() - goal.need) >= 0:
                found.append((room, goal))
        return [goal for _, goal in sorted(found, key=lambda pair: -pair[0])]

    @cached_property
    def paths(self) -> sparse.csr_array:
        """`[leaves, branches]`."""
        rows, columns = [], []
        leaf, branch = np.arange(len(self.leaves)), self._last
        while len(leaf):
            leaf, branch = leaf[branch >= 0], branch[branch >= 0]
            rows.append(leaf)
            columns.append(branch)
            branch = self._parent[branch >> 1]
        places = np.concatenate(rows), np.concatenate(columns)
        return sparse.csr_array((np.ones(len(places[0])), places), (len(self.leaves), 2 * len(self._splits)))

    @cached_property
    def cells(self) -> "Cells":
        return Cells(self.trees, self.reach, self._splits)

    def reached(self, choice: np.ndarray) -> np.ndarray:
        """A mask of the leaves at the point whose cells are `choice`."""
        return self.paths @ (1 - self.cells.holding(choice)) == 0

    def nearest(self, choice: np.ndarray) -> np.ndarray:
        """The cells nearest to the row that lead to the same leaves as `choice`."""
        cells = self.cells
        needed = np.flatnonzero(self.paths.T @ self.reached(choice))
        met = cells.branches[needed].sum(0)
        best = np.maximum.reduceat(met, cells.first)[cells.owner]
        return cells.best(np.where(met == best, -cells.distance, -np.inf))


class Cells:
    """The cells of all features in one line, each feature's in ascending order."""

    def __init__(self, trees: Trees, reach: Reach, splits: np.ndarray) -> None:
        feature, threshold = trees.feature[splits], trees.threshold[splits]
        marks = [threshold, *(np.full(len(splits), end) for end in trees.absent or ())]
        features, marked = np.tile(feature, len(marks)), np.concatenate(marks)
        marked = _last_value(marked, reach.whole[features], reach.x.dtype)
        inside = (reach.low[features] <= marked) & (marked < reach.high[features])
        # Complex numbers sort by feature and then by threshold. Each feature's last cell ends at its upper limit.
        self.features = np.unique(feature)
        tops = self.features + 1j * reach.high[self.features].astype(float)
        ends = np.unique(np.concatenate([features[inside] + 1j * marked[inside], tops]))
        at, top = ends.real.astype(int), ends.imag.astype(reach.x.dtype)
        self.first, self.owner = np.searchsorted(at, self.features), np.searchsorted(self.features, at)
        bottom = np.roll(top, 1)
        bottom = np.where(reach.whole[at], bottom + 1, np.nextafter(bottom, top))
        bottom[self.first] = reach.low[self.features]
        self.value = reach.x[at].clip(bottom, top)
        """The cell's value nearest to the row's."""
        self.distance = np.abs(self.value.astype(float) - reach.x[at]) / reach.unit[at]
        self.home = np.flatnonzero(self.value == reach.x[at])
        self.cost = np.zeros(len(at))
        """The share of the budget that the cell takes: nothing in Linf."""
        if np.isfinite(reach.order):
            moved = self.value != reach.x[at]
            self.cost = (self.distance / reach.eps) ** reach.order if reach.order else moved / reach.eps
        counts = np.diff(self.first, append=len(at))[np.searchsorted(self.features, feature)]
        split = np.arange(len(splits)).repeat(counts)
        cell = np.arange(len(split)) - (counts.cumsum() - counts - np.searchsorted(at, feature))[split]
        branch = 2 * split + ~trees.goes_left(splits[split], self.value[cell].astype(float))
        self.branches = sparse.csr_array((np.ones(len(cell)), (branch, cell)), (2 * len(splits), len(at)))
        """`[branches, cells]`: in which of its feature's cells a branch holds."""
        self._x = reach.x

    def best(self, scores: np.ndarray) -> np.ndarray:
        """For each feature, its first cell of highest score."""
        top = np.flatnonzero(scores == np.maximum.reduceat(scores, self.first)[self.owner])
        return top[np.searchsorted(top, self.first)]

    def holding(self, choice: np.ndarray) -> np.ndarray:
        """1 for each branch that holds in the cells `choice`."""
        return np.asarray(self.branches @ np.bincount(choice, minlength=len(self.value)).astype(float))

    def point(self, choice: np.ndarray) -> np.ndarray:
        row = self._x.copy()
        row[self.features] = self.value[choice]
        return row


def _last_value(limits: np.ndarray, whole: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The largest value up to each limit that a feature can take."""
    with np.errstate(over="ignore"):
        near = limits.astype(dtype)
        near = np.where(near > limits, np.nextafter(near, dtype.type(-np.inf)), near)
    return np.where(whole, np.floor(near), near).astype(float)


def _walk(trees: Trees, reach: Reach) -> tuple[np.ndarray, ...]:
    """Down all trees at once: the open splits, the branch above each, the leaves, the branch above each, its tree."""
    low, high = reach.low.astype(float), reach.high.astype(float)
    absent = None if trees.absent is None else (low <= trees.absent[1]) & (trees.absent[0] < high) & (low < high)
    nodes, above, tree = trees.roots, np.full(len(trees.roots), -1), np.arange(len(trees.roots))
    levels, count = [], 0
    while len(nodes):
        is_leaf = trees.left[nodes] < 0
        leaves = nodes[is_leaf], above[is_leaf], tree[is_leaf]
        nodes, above, tree = nodes[~is_leaf], above[~is_leaf], tree[~is_leaf]
        feature = trees.feature[nodes]
        left, right = trees.goes_left(nodes, low[feature]), ~trees.goes_left(nodes, high[feature])
        if absent is not None:  # the ends of the reach no longer tell what lies between
            threshold, missing_left, unsure = trees.threshold[nodes], trees.missing_left[nodes], absent[feature]
            left = np.where(unsure, missing_left | (low[feature] <= threshold), left)
            right = np.where(unsure, ~missing_left | (high[feature] > threshold), right)
        both = left & right
        number = 2 * (count + both.cumsum() - 1)
        count += int(both.sum())
        levels.append((nodes[both], above[both], *leaves))
        above = np.concatenate([np.where(both, number, above)[left], np.where(both, number + 1, above)[right]])
        nodes = np.concatenate([trees.left[nodes[left]], trees.right[nodes[right]]])
        tree = np.concatenate([tree[left], tree[right]])
    return tuple(map(np.concatenate, zip(*levels, strict=True)))
