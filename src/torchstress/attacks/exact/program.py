"""The mixed-integer program of Kantchelian, Tygar and Joseph (2016), solved by SciPy's HiGHS."""

import time

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from torchstress.attacks.exact.region import LeafMargin, Region

_INFEASIBLE = 2


class Program:
    """Is there a point that reaches the goal?

    A binary variable for each cell says that its feature lies in that cell or an earlier one, and a continuous one
    for each leaf that gains says that it is reached. The leaves behind a branch can be reached only if it holds.
    """

    def __init__(self, region: Region, goal: LeafMargin) -> None:
        self._region, cells, wanted = region, region.cells, goal.gain > 0
        self._count = count = len(cells.value)
        self._leaves = int(wanted.sum())
        same_feature = (np.diff(cells.owner) == 0).astype(float)
        self._in_cell = sparse.csr_array(sparse.diags_array([np.ones(count), -same_feature], offsets=[0, -1]))
        self._holds = cells.branches @ self._in_cell
        behind = region.paths[wanted].T.tocsr()
        used = np.diff(behind.indptr) > 0
        self._gain = np.concatenate([np.zeros(count), goal.gain[wanted]])
        self._rules = [
            LinearConstraint(sparse.hstack([-self._holds[used], behind[used]]), ub=0),
            self._on_cells(-self._in_cell, 0),
            self._on_cells(sparse.csr_array(cells.cost[None]) @ self._in_cell, 1 + 1e-9),
            LinearConstraint(sparse.csr_array(self._gain[None]), lb=goal.need),
        ]
        self._least = np.zeros(len(self._gain))
        self._least[np.append(cells.first[1:], count) - 1] = 1

    def _on_cells(self, matrix: sparse.csr_array, limit: float) -> LinearConstraint:
        return LinearConstraint(sparse.hstack([matrix, sparse.csr_array((matrix.shape[0], self._leaves))]), ub=limit)

    def solve(self, deadline: float, *, relaxed: bool = False) -> np.ndarray | None:
        """How far each cell is chosen, or None where there is no such point. `deadline` is a `time.monotonic()`."""
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        found = milp(
            -self._gain,
            constraints=self._rules,
            integrality=(np.arange(len(self._gain)) < self._count) & (not relaxed),
            bounds=Bounds(self._least, 1),
            options={"time_limit": seconds, "mip_rel_gap": 1e9},  # the first solution will do
        )
        if found.status == _INFEASIBLE:
            return None
        if found.x is None:
            raise TimeoutError
        return np.asarray(self._in_cell @ found.x[: self._count])

    def exclude(self, choice: np.ndarray) -> None:
        """Rule out all points that lead to the same leaves as the cells `choice`."""
        needed = self._region.paths.T @ self._region.reached(choice) > 0
        self._rules.append(self._on_cells(sparse.csr_array(needed[None].astype(float)) @ self._holds, needed.sum() - 1))
