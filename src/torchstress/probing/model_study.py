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
from torchstress.core.rows import working_dtype
from torchstress.probing.diagnostics.transform_checks import unrepeatable_transforms
from torchstress.probing.timing import estimate_seconds
from torchstress.runtime.adapters.find_modules import networks
from torchstress.runtime.adapters.normalization import Normalization, recorded
from torchstress.runtime.checks.model import ModelChecks
from torchstress.runtime.engine import Engine, Model
from torchstress.runtime.grid import Cell, Grid
from torchstress.runtime.samples import Samples, Shard
from torchstress.runtime.shards import even_shard_size, rows_that_fit
from torchstress.runtime.study import Options, Study
from torchstress.tasks.base import Task
from torchstress.transforms.base import Transform
from torchstress.transforms.waveform import rate_findings

_PLAIN_SHARD = 1024
_SEARCH_ROWS = 20_480
# The largest models whose shards have that many rows, and still take only minutes.
_CUDA_PARAMETERS, _CPU_PARAMETERS = 4e7, 2e6
_TIMED_SAMPLES = 32
_GOLDEN = 0.618034  # its multiples spread over a grid without keeping to one intensity


def on_device(engine: Engine, shard: Shard, *, keyed: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and keys. Hashing a large image takes a CPU as long as decoding it, so `keyed` can be off."""
    assert shard.y is not None
    x = shard.x.to(engine.device, working_dtype(shard.x))
    key = keys.content_key(x, engine.seed) if keyed else x.new_zeros(len(x), dtype=torch.long)
    return x, shard.y.to(engine.device), key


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
        study = Study(name, options, model, data=data, modules=modules, check=self.check, pace=self.pace)
        study.engine.expect(self.task, self.normalization)
        return study

    def for_model(self, options: Options, model: Model) -> "Setup":
        """With the outputs of `model` on all clean samples in the task, if that compares with them."""
        if not self.task.compares_with_clean:
            return self
        outputs, digest = [], hashlib.sha256()
        with self.study("", replace(options, checkpoint_dir=None, distributed=False), model) as study:
            for shard in self.samples.read(self.samples.spans(rows_that_fit(1024, self.samples.head(1).x.numel()))):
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

    def pace(self, engine: Engine) -> float:
        (x, y, key), n = on_device(engine, self.samples.head(_TIMED_SAMPLES)), len(self.samples)

        def passes(survival: float) -> tuple[float, float]:
            forward, backward = self.passes(survival)
            return forward * n, backward * n

        return estimate_seconds(engine, x, passes, partial(self._probe, engine, x, y, key)) / (self.work * n)

    def _probe(self, engine: Engine, x: Tensor, y: Tensor, key: Tensor, count: int, steps: int) -> Tensor:
        """Which of `count` rows, from all over the attacked cells, withstand a short PGD."""
        assert self.attack is not None
        grid, threat = Grid(x, key, self.cells or [(None, 0.0)] * len(self.eps)), self.attack.threat
        cells = [int((row + 1) * _GOLDEN % 1 * len(self.eps)) for row in range(count)]
        rows = [slice(at := cell * len(x) + row % len(x), at + 1) for row, cell in enumerate(cells)]
        inputs = torch.cat([grid.build(row) for row in rows])
        targets = torch.cat([grid.targets(row, y, self.task) for row in rows])
        eps = x.new_tensor([self.eps[cell] for cell in cells])
        attack = PGD(max(self.eps), steps=steps, norm=threat.ball, bounds=threat.bounds)
        return attack.run(engine, inputs, targets, eps=eps, task=self.task).robust

    def shard_size(self, study: Study, beside: int = 0) -> int:
        """Every search ends in a tail of small batches, so one whose rows are independent gets large shards."""
        attack, engine, row_elements = self.attack, study.engine, self.samples.head(1).x.numel()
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
