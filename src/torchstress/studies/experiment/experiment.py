"""Several models over environment x attack x severity, with an estimate first and checkpoints throughout."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from torchstress.attacks.base import Attack
from torchstress.core.errors import InputError
from torchstress.runtime import cost
from torchstress.runtime.adapters.normalization import Statistics
from torchstress.runtime.cost import Budget, Estimate
from torchstress.runtime.engine import Model
from torchstress.runtime.placement import ModelMemoryManager
from torchstress.runtime.progress import Progress
from torchstress.runtime.reader import shared
from torchstress.runtime.shards import ShardedRun
from torchstress.runtime.study import Study, estimate, start
from torchstress.studies.experiment.results import CompositionalResults
from torchstress.studies.model_study import StudyOptions
from torchstress.studies.sweep.assembly import assemble
from torchstress.studies.sweep.plan import SweepPlan
from torchstress.tasks.base import Task
from torchstress.threats.norms import Norm


class CompositionalExperiment:
    """A sweep of each model: every transform at every intensity, and then the attack on the corrupted image.

    Args:
        models: The models by name. One at a time is on the device.
        images: Inputs `[N, ...]` (images in [0, 1], or uint8), or a Dataset or DataLoader, which is streamed. A dict
            by model name gives each model the same samples in its own preprocessing.
        labels: Targets `[N, ...]`, unless the data set yields them; or "predicted", as in `sweep`.
        env_strategies: A list or dict of transforms or their names. By default blur, noise, brightness and lowlight.
        attack: A name, an `Attack` or "none".
        severities: Intensities from 0 to 1. By default 0, 0.2, ..., 1.
        eps_fn: The attack's radius as a function of the intensity, in place of `eps`.
        checkpoint_dir: A folder for finished shards, from which a run that was stopped in any way resumes.
        batch_size: Samples per model call. By default as many as fit.
        device: Where to run. By default a GPU, if there is one.
        verbose: Whether to print an estimate and a progress bar.
        eps: The radius at intensity 1, in input units. By default the attack's: 8/255 in Linf and 0.5 in L2.
        norm: A name or a `Norm`. By default Linf, or that of the `Attack`.
        task: A name or a `Task`, which says what the outputs mean. By default classification.
        normalized_with: `(mean, std)`, if the images arrive normalised and the model expects them so. Transforms and
            eps still apply to pixels in [0, 1].
        sample_rate: In hertz, if the samples are sound.
        seed: Decides the transforms' noise and the attack's starts.
        budget: Above it `run` needs `confirm=True`. By default one hour or $5.
        shard_size: Samples per shard.
        distributed: Whether to share the work with the other processes. By default, only under `torchrun`.
        cuda_graph: Whether gradient searches replay the model's passes on small batches as CUDA graphs.
    """

    def __init__(
        self,
        models: Mapping[str, Model],
        images: Any,
        labels: Any = None,
        env_strategies: Any = None,
        attack: str | Attack = "fast",
        severities: Iterable[float] | None = None,
        eps_fn: Callable[[float], float] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        device: str | torch.device | None = None,
        verbose: bool = True,
        *,
        eps: float | None = None,
        norm: str | Norm | None = None,
        task: str | Task | None = None,
        normalized_with: Statistics | None = None,
        sample_rate: int | None = None,
        seed: int = 0,
        budget: Budget | None = None,
        shard_size: int | None = None,
        distributed: bool | None = None,
        cuda_graph: bool = False,
    ) -> None:
        if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) for name in models):
            raise InputError('models must map names to models, such as {"my_model": model}.')
        options = StudyOptions(seed=seed, batch_size=batch_size, shard_size=shard_size, distributed=distributed)
        options.update({"cuda_graph": cuda_graph, "task": task, "normalized_with": normalized_with})
        options["sample_rate"] = sample_rate
        plan = partial(
            SweepPlan,
            list(models.values()),
            y=labels,
            options=options,
            transforms=env_strategies,
            levels=severities,
            attack=attack,
            eps=eps,
            eps_fn=eps_fn,
            norm=norm,
        )
        own = images if isinstance(images, Mapping) else dict.fromkeys(models, images)
        if own.keys() != models.keys():
            raise InputError(f"images has the keys {list(own)}. Give one data set, or one for each of {list(models)}.")
        plans = {key: plan(data) for key, data in {id(data): data for data in own.values()}.items()}
        self._given = {name: plans[id(own[name])] for name in models}
        self._plans = dict(self._given)
        self._memory = ModelMemoryManager(models, device, data=next(iter(plans.values())).samples.device)
        self.checkpoint_dir, self.verbose, self.budget = checkpoint_dir, verbose, budget or Budget()

    def estimate(self) -> Estimate:
        """Time and cost of a call of `run`: the model checks, and the work that is left."""
        with self._examined(confirm=False) as runs:
            return estimate(runs)

    def run(self, *, confirm: bool = False) -> CompositionalResults:
        """Run what is left.

        Args:
            confirm: Run even above the budget. Otherwise that raises `ConfirmationRequired`.

        Returns:
            One sweep per model.
        """
        parts = {}
        with self._examined(confirm=confirm) as runs, Progress() as progress:
            start(runs, "Sweeping", progress)
            for study, run in runs:
                with self._memory.use(study.name):
                    with study:
                        merged = study.complete(run)
                    parts[study.name] = assemble(self._plans[study.name], study, merged)
        origin = {**parts[runs[0][0].name].provenance, "weights_sha256": {s.name: s.weights_sha256 for s, _ in runs}}
        origin["warnings"] = list(dict.fromkeys(w for part in parts.values() for w in part.provenance["warnings"]))
        return CompositionalResults(parts=parts, provenance=origin)

    @contextmanager
    def _examined(self, *, confirm: bool) -> Iterator[list[tuple[Study, ShardedRun]]]:
        """Each model's run, checked and timed, with the stored shards that still hold."""
        runs: list[tuple[Study, ShardedRun]] = []
        device, readers = self._memory.device, (plan.samples.reader for plan in self._given.values())
        settings: dict[str, Any] = {"checkpoint_dir": self.checkpoint_dir, "verbose": self.verbose, "device": device}
        settings |= {"budget": self.budget, "confirm": confirm, "started": cost.now()}
        with torch.inference_mode(False), self._memory, shared(readers):
            for name, model in self._memory.models.items():
                with self._memory.use(name):
                    plan = self._plans[name] = self._given[name].for_model(model, device=device)
                    study = plan.study(name, **settings)
                    run = study.prepare(plan.samples, plan.jobs(study.engine), shard_size=plan.setup.shard_size(study))
                    with study:
                        run.restore()
                        study.examine(run, before=[earlier for _, earlier in runs])
                runs.append((study, run))
            yield runs
