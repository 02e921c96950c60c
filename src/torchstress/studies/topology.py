"""Persistent homology of a response matrix: which transforms act alike, and which close a loop."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchstress.core.errors import require
from torchstress.core.sections import Block, Section, Table

_SHORTEST_LOOP = 0.01


@dataclass(frozen=True)
class Loop:
    """A ring of transforms, each near the next. It closes at the distance `birth`, and fills in at `death`."""

    transforms: tuple[str, ...]
    birth: float
    death: float


@dataclass(frozen=True, eq=False)
class Topology:
    """Each transform is a point, and two lie as far apart as the root mean square difference of their curves."""

    clusters: list[list[str]]
    """The components in the widest gap between two merges."""
    loops: list[Loop]
    """The longest-lived first; those that last under 1% of the largest distance are left out."""
    diagrams: list[np.ndarray]
    """`[birth, death]` rows for dimensions 0 and 1, as ripser gives them."""

    def section(self) -> Section:
        """The clusters and loops, as a section of a report."""
        groups = [[str(number), ", ".join(names)] for number, names in enumerate(self.clusters, 1)]
        blocks: list[Block] = [Table(["cluster", "transforms"], groups, "Transforms with similar curves.")]
        rings = [[", ".join(loop.transforms), f"{loop.birth:.3g}", f"{loop.death:.3g}"] for loop in self.loops]
        blocks.append(Table(["loop", "birth", "death"], rings) if rings else "The curves form no loop.")
        return Section("Topology of the responses", blocks)


def response_topology(matrix: Tensor, names: Sequence[str]) -> Topology:
    """The Vietoris-Rips homology of the rows of `matrix`."""
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial.distance import cdist

    ripser = require("ripser", "topology").ripser
    rows = matrix.double().numpy()
    # Rounded as ripser rounds, so that its births and deaths are entries of this table.
    apart = (cdist(rows, rows) / math.sqrt(rows.shape[1])).astype(np.float32).astype(np.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it guesses at the layout of small matrices
        diagrams = ripser(apart, maxdim=1, distance_matrix=True)["dgms"]

    deaths = diagrams[0][:, 1]
    merges = np.sort(np.append(deaths[np.isfinite(deaths)], 0.0))
    cut = merges[np.diff(merges).argmax()] if len(merges) > 1 else 0.0
    count, member = connected_components(apart <= cut, directed=False)
    clusters = [[name for name, m in zip(names, member, strict=True) if m == cluster] for cluster in range(count)]

    lasting = [(birth, death) for birth, death in diagrams[1].tolist() if death - birth > _SHORTEST_LOOP * apart.max()]
    loops = [Loop(tuple(names[i] for i in _ring(apart, birth)), birth, death) for birth, death in lasting]
    return Topology(clusters, sorted(loops, key=lambda loop: loop.birth - loop.death), diagrams)


def _ring(apart: np.ndarray, birth: float) -> list[int]:
    """The edge that closes a loop, and the shortest other way between its ends."""
    from scipy.sparse.csgraph import shortest_path

    near = apart <= birth
    longest: list[int] = []
    for start, end in np.argwhere(np.triu(apart == birth, 1)).tolist():  # edges can tie in length
        near[start, end] = near[end, start] = False
        _, previous = shortest_path(near, directed=False, unweighted=True, indices=start, return_predecessors=True)
        ring = [end]
        while previous[ring[-1]] >= 0:
            ring.append(int(previous[ring[-1]]))
        # Ends that are still joined through one neighbour only close a triangle, which is filled at once.
        near[start, end] = near[end, start] = len(ring) != 3
        longest = max(longest, ring[::-1], key=len)
    return longest
