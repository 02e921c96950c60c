"""The subset search as jobs of the run driver: a subset is a sample, and its size a stage."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstress.core.records import Record
from torchstress.params.search import Dims, SubsetResult, SubsetSearch
from torchstress.runtime.samples import Samples, Shard
from torchstress.runtime.shards import Job, Trial
from torchstress.runtime.study import Study

_REPLAYED = 8


class ResumableSearch(SubsetSearch):
    """Call `start` before the first subset."""

    def start(self, study: Study, work: int) -> None:
        """`work` is the number of vectors in all stages."""
        self._study, self._later, self._attempt = study, work, 0

    def _try(self, shard: Shard, count: int) -> None:
        """Evaluate `count` vectors, which the report does not count."""
        vectors, evaluations = self.candidates(tuple(shard.x[0].tolist())), self.evaluator.count
        for start in range(0, count, len(vectors)):
            self.evaluator(vectors[: count - start])
        self.evaluator.count = evaluations

    def _replay(self, shard: Shard) -> dict[str, Tensor]:
        vectors = self.candidates(tuple(shard.x[0].tolist()))
        scores = self.evaluator(vectors[:: -(-len(vectors) // _REPLAYED) | 1])
        errors = {f"errors of {target!r}": values for target, values in scores.errors.items()}
        return {name: torch.from_numpy(values) for name, values in {"MAEs": scores.mae, **errors}.items()}

    def _still_holds(self, results: list[SubsetResult]) -> bool:
        """A change may show only near the optimum, where the replayed points need not be."""
        if not (results := [result for result in results if np.isfinite(result.mae)]):
            return True
        scores = self.evaluator(np.stack([result.param_values for result in results]))
        for row, result in enumerate(results):
            now = scores.errors_at(row)
            pairs = [(result.mae, scores.mae[row]), *((old, now.get(k, np.nan)) for k, old in result.errors.items())]
            stored, fresh = np.transpose(pairs)
            if not np.allclose(stored, fresh, rtol=1e-5, atol=1e-7 * abs(result.mae), equal_nan=True):
                return False
        return True

    def search(self, subsets: list[Dims]) -> list[tuple[SubsetResult, int]]:
        computed: list[list[int]] = []

        def compute(shard: Shard) -> Record:
            computed.extend(shard.x.tolist())
            found = SubsetSearch.search(self, [tuple(dims) for dims in shard.x.tolist()])
            arrays = {
                "params": np.stack([result.param_values for result, _ in found]),
                "mae": np.array([result.mae for result, _ in found]),
                "failed": np.array([failed for _, failed in found]),
            }
            # As text, which keeps NaN and infinity through JSON.
            errors = [[[target, repr(error)] for target, error in result.errors.items()] for result, _ in found]
            return Record({name: torch.from_numpy(values) for name, values in arrays.items()}, {"errors": errors})

        weight, samples = self.n_points(len(subsets[0])), Samples(torch.tensor(subsets), labelled=False)
        self._later = max(self._later - weight * len(subsets), 0)
        while True:
            settings: Any = ("params", self.settings, self.evaluator.settings, self._attempt)
            job = Job(settings, compute, weight, self._replay, Trial(weight, self._try))
            [merged] = self._study.run(samples, [job], shard_size=1, later=self._later)
            errors = [{target: float(text) for target, text in row} for h in merged.headers for row in h["errors"]]
            results = list(
                map(self.result, subsets, merged.arrays["params"].numpy(), merged.arrays["mae"].tolist(), errors)
            )
            fresh = {tuple(dims) for part in self._study.team.gather_json(computed) for dims in part}
            if all(self._study.team.gather_json(self._still_holds([r for r in results if r.dims not in fresh]))):
                return list(zip(results, merged.arrays["failed"].tolist(), strict=True))
            self._attempt += 1
