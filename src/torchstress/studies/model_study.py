"""What the studies of a model under a task give the run driver: checks, a timing and a shard size."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstress.attacks.base import Attack
from torchstress.attacks.pgd import PGD
from torchstress.core import keys, records
from torchstress.core.errors import InputError
from torchstress.core.findings import Finding
from torchstress.core.rows import scattered, working_dtype
from torchstress.runtime.adapters.find_modules import networks
from torchstress.runtime.adapters.normalization import Normalization, recorded
from torchstress.runtime.checks.model import ModelChecks
from torchstress.runtime.engine import Engine, Model
from torchstress.runtime.grid import Cell, Grid
from torchstress.runtime.samples import Samples, Shard
from torchstress.runtime.shards import Trial, even_shard_size, rows_that_fit
from torchstress.runtime.study import Options, Study
from torchstress.studies.diagnose.transform_checks import unrepeatable_transforms
from torchstress.tasks.base import Task
from torchstress.transforms.base import Transform
from torchstress.transforms.waveform import rate_findings

_PLAIN_SHARD = 1024
_SEARCH_ROWS = 20_480
# The largest models whose shards have that many rows, and still take only minutes.
_CUDA_PARAMETERS, _CPU_PARAMETERS = 4e7, 2e6
_PROBE_ROWS, _PROBE_STEPS, _PROBE_SHARE = 32, 8, 1 / 50


def on_device(engine: Engine, shard: Shard, *, keyed: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and keys. Hashing a large image takes a CPU as long as decoding it, so `keyed` can be off."""
    assert shard.y is not None
    x = shard.x.to(engine.device, working_dtype(shard.x))
    key = keys.content_key(x, engine.seed) if keyed else x.new_zeros(len(x), dtype=torch.long)
    return x, shard.y.to(engine.device), key


def scattered_rows(
    engine: Engine, task: Task, shard: Shard, cells: Sequence[Cell], count: int
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """`count` rows from all over the grid of `cells` and samples: inputs, targets, keys, and the place of each cell."""
    x, y, key = on_device(engine, shard.head(count))
    places, parts = scattered(count, len(cells)), []
    for first, place in enumerate(places[: len(cells)]):
        own = torch.arange(first, count, len(cells), device=x.device) % len(x)
        grid, rows = Grid(x[own], key[own], [cells[place]]), slice(0, len(own))
        inputs = engine.map(len(own), grid.build, x[0].numel())
        parts.append((inputs, grid.targets(rows, y[own], task), grid.key, [place] * len(own)))
    built, targets, own_keys, own_places = zip(*parts, strict=True)
    return torch.cat(built), torch.cat(targets), torch.cat(own_keys), [place for part in own_places for place in part]


def task_samples(build: Callable[..., Samples], x: Any, y: Any, task: Task, **options: Any) -> Samples:
    """`build(x, y)` for a `task`. One that takes no labels gets each sample's place, whatever the data set yields."""
    if task.compares_with_clean:
        if y is not None:
            raise InputError(f"The task {task.name} compares with the clean outputs. Pass None for the labels.")
        y = torch.arange(len(build(x, None, task=task, **options | {"labelled": False})))
    return build(x, y, task=task, **options)


@dataclass(frozen=True)
class Setup:
    """`samples` of a `task`, under `transforms` and then `attack` at each of the radii `eps`."""

    samples: Samples
    task: Task
    attack: Attack | None = None
    eps: Sequence[float] = ()
    transforms: Iterable[Transform] = ()
    plain_passes: float = 1.0
    """Forward passes per sample, besides those of the attack."""
    normalization: Normalization | None = None
    task_key: Any = None
    """What stands for the task in a job's settings, where the task holds outputs, which vary by rounding."""
    cells: Sequence[Cell] = ()
    """The transform and level that come before each of `eps`. By default none."""

    def __post_init__(self) -> None:
        if self.attack is not None:
            self.attack.check_task(self.task)

    def study(self, name: str, options: Options, model: Model) -> Study:
        """A study whose jobs' weights add up to `work`."""
        data, modules = self.samples.device, self.transforms
        study = Study(name, options, model, data=data, modules=modules, check=self.check)
        study.engine.expect(self.task, self.normalization)
        return study

    def for_model(self, options: Options, model: Model) -> "Setup":
        """With the outputs of `model` on all clean samples in the task, if that compares with them."""
        if not self.task.compares_with_clean:
            return self
        outputs, digest = [], hashlib.sha256()
        with self.study("", replace(options, checkpoint_dir=None, distributed=False), model) as study:
            for shard in self.samples.read(self.samples.spans(rows_that_fit(1024, self.samples.row_elements))):
                outputs.append(study.engine.outputs(shard.x.to(working_dtype(shard.x))))
                digest.update(records.digest({"x": shard.x}).encode())
        task = self.task.with_clean(self.samples.in_given_order(torch.cat(outputs)))
        return replace(self, task=task, task_key=(self.task, digest.hexdigest()))

    def passes(self, survival: float = 1.0) -> tuple[float, float]:
        """Forward and backward passes per sample."""
        forward, backward = self.attack.passes_for(self.task, survival) if self.attack else (0.0, 0.0)
        return self.plain_passes + len(self.eps) * forward, len(self.eps) * backward

    @property
    def work(self) -> float:
        return sum(self.passes())

    def check(self, engine: Engine, samples: Samples) -> list[Finding]:
        x, _, key = on_device(engine, samples.head(1))
        on_table = self.attack is not None and self.attack.constraints is not None
        findings = ModelChecks(self.task, self.attack, max(self.eps, default=0.0), on_table)(engine, samples)
        return findings + rate_findings(self.transforms) + unrepeatable_transforms(self.transforms, x, key)

    def trial(self, engine: Engine) -> Trial:
        return Trial(passes=partial(self._expected_passes, engine))

    def _expected_passes(self, engine: Engine, shard: Shard) -> float:
        """An attack's cost lies in the rows that it cannot fool. A short PGD shows how many those are."""
        count = min(_PROBE_ROWS, int(_PROBE_SHARE * self.passes()[1] * len(self.samples) / _PROBE_STEPS))
        if self.attack is None or self.attack.constraints is not None or not count or self.passes(0.0) == self.passes():
            return self.work
        x, y, _, places = scattered_rows(engine, self.task, shard, self.cells or [(None, 0.0)] * len(self.eps), count)
        threat, eps = self.attack.threat, x.new_tensor([self.eps[place] for place in places])
        probe = PGD(max(self.eps), steps=_PROBE_STEPS, norm=threat.ball, bounds=threat.bounds)
        robust = int(probe.run(engine, x, y, eps=eps, task=self.task).robust.sum())
        return sum(self.passes((robust + 0.5) / (count + 0.5)))

    def shard_size(self, study: Study, beside: int = 0) -> int:
        """Every search ends in a tail of small batches, so one whose rows are independent gets large shards."""
        attack, engine, row_elements = self.attack, study.engine, self.samples.row_elements
        row_elements *= self.task.footprint
        if attack is None or not attack.independent_rows:
            return rows_that_fit(attack.shard_size if attack else _PLAIN_SHARD, row_elements)
        parameters = sum(weight.numel() for network in networks(engine.model) for weight in network.parameters())
        scale = min(1.0, (_CUDA_PARAMETERS if engine.device.type == "cuda" else _CPU_PARAMETERS) / max(parameters, 1))
        most = min(
            _SEARCH_ROWS * scale / max(len(self.eps), 1),
            attack.rows_per_search(engine, row_elements, beside) / self.plain_passes,
        )
        return even_shard_size(len(self.samples), max(1, int(most)), study.team.size)

    def provenance(self) -> dict[str, Any]:
        attack = self.attack.settings() if self.attack else "none"
        return {"task": repr(self.task), "attack": attack, **recorded(self.normalization)}
