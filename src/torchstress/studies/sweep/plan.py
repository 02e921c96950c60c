"""A sweep as jobs for the run driver."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from torchstress.attacks.autoattack import AutoAttack
from torchstress.attacks.base import Attack
from torchstress.attacks.registry import as_attack
from torchstress.core import checks
from torchstress.core.errors import InputError
from torchstress.core.records import Record
from torchstress.runtime.adapters.normalization import Statistics, as_normalization, undoing
from torchstress.runtime.engine import Engine, Model
from torchstress.runtime.samples import Samples, Shard
from torchstress.runtime.shards import Job
from torchstress.runtime.sizes import any_size_samples
from torchstress.runtime.study import Options, Study
from torchstress.studies.model_replay import replay_model
from torchstress.studies.model_study import Setup, on_device, task_samples
from torchstress.studies.sound import checked_rate, is_sound, sound_attack, sound_samples
from torchstress.studies.sweep import cells, source
from torchstress.studies.sweep.breaking import breaking_passes
from torchstress.studies.sweep.cells import Column
from torchstress.studies.sweep.corruptions import corruption_metadata
from torchstress.studies.sweep.trial import sweep_trial
from torchstress.tasks.base import Task
from torchstress.tasks.classification import Classification
from torchstress.tasks.registry import as_task
from torchstress.threats.norms import Norm
from torchstress.transforms.base import Transform
from torchstress.transforms.catalog import named_transforms, takes_images

DEFAULT_LEVELS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


def _may_read_key(transform: Transform) -> bool:
    """A user's own transform may do so without saying."""
    return transform.is_random or not type(transform).__module__.startswith("torchstress.")


class SweepPlan:
    """What to measure on one data set, checked, for any number of models."""

    def __init__(
        self,
        x: Any,
        y: Any,
        options: Options,
        *,
        transforms: Any,
        levels: Iterable[float] | None,
        attack: str | Attack | None,
        eps: float | None,
        eps_fn: Callable[[float], float] | None,
        norm: str | Norm | None,
        task: str | Task | None,
        normalized_with: Statistics | None = None,
        sample_rate: int | None = None,
    ) -> None:
        self.sample_rate = checked_rate(sample_rate)
        self.transforms, self.task = named_transforms(transforms, self.sample_rate), as_task(task)
        self.is_sound = is_sound(x, self.sample_rate, self.transforms.values())
        self.levels = checks.as_levels(DEFAULT_LEVELS if levels is None else levels, "intensities")
        build = partial(sound_attack, has_eps=eps is not None or eps_fn is not None) if self.is_sound else as_attack
        self.attack = build(attack, norm=norm, seed=options.seed)
        own_size = self.attack.batch_size if self.attack else None
        self.options = replace(options, batch_size=options.batch_size or own_size)
        if eps is not None and eps_fn is not None:
            raise InputError("eps and eps_fn are both given. Keep eps, the radius at intensity 1, or eps_fn.")
        if eps is not None and attack is None:
            raise InputError('eps is given, but no attack. Add attack="fast", or leave eps out.')
        self.eps = [self._eps_at(level, eps, eps_fn) for level in self.levels]
        self.threat = cells.sweep_threat(self.attack, x)
        self.normalization, self._x = as_normalization(normalized_with, self.attack), x
        self.is_unlabelled = source.is_unlabelled(x, y) and not self.task.compares_with_clean
        if self.is_unlabelled and type(self.task) is not Classification:
            raise InputError(f"Agreement is measured for classification only. Give targets for {self.task.name}.")
        self.samples = self._samples(None if self.is_unlabelled else y, labelled=not self.is_unlabelled)
        self.origin = source.describe(x, self.samples)
        self.class_names = getattr(x, "class_names", None)
        self.corruptions = corruption_metadata(self.transforms, self.samples.head(1).x)  # refuses bad inputs now
        self.groups = self._group_columns()
        self.setup = self._setup([column for columns in self.groups for column in columns])

    def _samples(self, y: Any, *, labelled: bool = True) -> Samples:
        build, prepare = (
            sound_samples if self.is_sound else any_size_samples,
            undoing(self.normalization, self._prepare),
        )
        return task_samples(build, self._x, y, self.task, prepare=prepare, labelled=labelled)

    def for_model(self, model: Model, **changes: Any) -> "SweepPlan":
        """The plan to run `model` with. Samples without labels get its clean predictions."""
        if self.task.compares_with_clean:
            plan = copy.copy(self)
            plan.setup = self.setup.for_model(replace(self.options, **changes), model)
            plan.task = plan.setup.task
            return plan
        if not self.is_unlabelled:
            return self
        engine = self.study("", model, checkpoint_dir=None, distributed=False, **changes).engine
        plan, (metadata, provenance) = copy.copy(self), self.origin
        plan.samples = self.samples.labelled_by(partial(source.clean_predictions, engine))
        plan.setup = replace(self.setup, samples=plan.samples)
        digest = provenance.get("source_fingerprint") or source.unlabelled_digest(self.samples)
        plan.origin = {**metadata, "labels": source.PREDICTED}, {**provenance, "source_fingerprint": digest}
        return plan

    def _eps_at(self, level: float, eps: float | None, eps_fn: Callable[[float], float] | None) -> float:
        if self.attack is None:
            return 0.0
        if eps_fn is not None:
            return checks.as_number(eps_fn(level), f"eps at intensity {level:g}")
        if eps is None and isinstance(self.attack.eps, Tensor):
            raise InputError("A sweep sets eps per intensity, not per sample. Give the attack one eps, or pass eps_fn.")
        radius = checks.as_number(self.attack.eps if eps is None else eps, "eps")
        return float(self.attack.threat.ball.round_eps(level * radius))

    def _prepare(self, x: Tensor) -> Tensor:
        if any(map(takes_images, self.transforms.values())):
            return checks.as_images(x)
        if self.threat is not None:
            return checks.as_rows(x, self.threat.bounds)
        return checks.as_samples(x)

    def _group_columns(self) -> list[list[Column]]:
        """The columns of each job. The first of all is the clean one, which every transform shares."""
        clean = Column(None, 0.0, self.eps[self.levels.index(0.0)] if 0.0 in self.levels else 0.0)
        steps = sorted((level, eps) for level, eps in zip(self.levels, self.eps, strict=True) if level > 0)
        curves = [[Column(transform, *step) for step in steps] for transform in self.transforms.values() if steps]
        if self.attack is None or self.attack.independent_rows:
            return [[clean, *(column for curve in curves for column in curve)]]
        return [[clean], *curves]

    def _setup(self, columns: Sequence[Column]) -> Setup:
        attacked = [column for column in columns if column.eps > 0]
        radii, transforms = [float(column.eps) for column in attacked], list(self.transforms.values())
        given = self.samples, self.task, self.attack, radii, transforms, len(columns), self.normalization
        return Setup(*given, cells=cells.cells_of(attacked))

    def study(self, name: str, model: Model, **changes: Any) -> Study:
        return self.setup.study(name, replace(self.options, **changes), model)

    def jobs(self, engine: Engine) -> list[Job]:
        # AutoAttack's verdicts depend on the batch size; no other's do.
        batch_size = engine.batch_size if isinstance(self.attack, AutoAttack) else None
        jobs, task = [], self.setup.task_key or self.task
        for columns in self.groups:
            setup, settings = self._setup(columns), ("sweep", task, columns, self.attack, self.threat, batch_size)
            replay = partial(replay_model, setup, engine, cells=cells.cells_of(columns))
            compute = partial(self._compute, engine, columns)
            afterwards = breaking_passes(self.setup) if columns is self.groups[-1] else 0
            trial = sweep_trial(engine, setup, columns, self.threat, compute, afterwards)
            jobs.append(Job(settings, compute, setup.work, replay, trial))
        return jobs

    def _compute(self, engine: Engine, columns: Sequence[Column], shard: Shard) -> Record:
        parts = (part for step in self.transforms.values() for part in step.modules() if isinstance(part, Transform))
        keyed = self.attack is not None or any(map(_may_read_key, parts))
        given = engine, self.task, columns, *on_device(engine, shard, keyed=keyed)
        if self.attack is None:
            scores = cells.measure_columns(*given)
        else:
            shows = cells.feeds_gallery(shard, self.samples.usual_shape)
            scores = cells.attack_columns(*given, attack=self.attack, threat=self.threat, keep_images=shows)
        return cells.shard_record(shard, self.task, columns, scores, self.samples.usual_shape)
