"""The one run driver. A study gives it jobs, and reduces what they return."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import torch

from torchstress.core.checks import as_count
from torchstress.core.errors import InputError
from torchstress.core.findings import Finding, distinct, warn
from torchstress.core.provenance import device_name, provenance
from torchstress.core.records import Record
from torchstress.core.result import Result
from torchstress.core.warning_log import WarningLog
from torchstress.runtime.adapters.find_modules import networks
from torchstress.runtime.cost import Budget, Estimate, seconds_of
from torchstress.runtime.distributed import Team
from torchstress.runtime.engine import Engine, Model
from torchstress.runtime.fingerprint import fingerprint, weights_hash
from torchstress.runtime.isolation import private_rng
from torchstress.runtime.placement import CPU, placed
from torchstress.runtime.replay import Replayer, rounding
from torchstress.runtime.samples import Samples, Shard
from torchstress.runtime.shards import Job, Merged, ShardedRun, progress_bar

AnyResult = TypeVar("AnyResult", bound=Result)
Check = Callable[[Engine, Samples], Iterable[Finding]]
_LONG_ENOUGH_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class Options:
    """What every study takes, under these names. Without a `budget`, no run needs `confirm`."""

    device: str | torch.device | None = None
    seed: int = 0
    batch_size: int | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    shard_size: int | None = None
    distributed: bool | None = None
    verbose: bool = False
    budget: Budget | None = None
    confirm: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", as_count(self.seed, "seed", 0))
        for name in ("batch_size", "shard_size"):
            if (size := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_count(size, name))
        if not isinstance(self.budget, Budget | None):
            raise InputError(f"budget is {self.budget!r}. Give a torchstress.Budget(hours=..., dollars=...).")

    def estimate(self, seconds: float, team: Team, device: torch.device) -> Estimate:
        """The same on every rank, so that all reach one decision. A card that waits for the others is paid for too."""
        seconds = max(team.gather_json(seconds))
        price = (self.budget or Budget()).price(device)
        return Estimate(seconds, team.size * seconds / 3600 * price, device_name(device))

    def approve(self, estimate: Estimate, team: Team, done: float) -> None:
        """Hold `estimate` against the budget and announce it. `done` is the fraction that was found stored."""
        if self.budget is not None:
            self.budget.approve(estimate, confirm=self.confirm)
        if self.verbose and team.rank == 0:
            print((f"Resuming with {done:.0%} done. " if done else "") + str(estimate), file=sys.stderr)


class Study:
    """One model's run: engine, model checks, shards, estimate and approval, progress, warnings and provenance.

        with Study(name, options, model, data=samples.device) as study:
            (merged,) = study.run(samples, [Job(settings, compute)], shard_size=512)
            result = MyResult(merged.arrays, provenance=study.provenance())
        return study.finish(result)

    Args:
        name: The label of the progress bar.
        options: The caller's options.
        model: What is measured. It is part of every shard's key, so a job's settings leave it out.
        engine: An engine that the study opens and closes itself; `model` may then be any object. By default the
            driver makes one, which is open inside the `with` block.
        data: Where the samples are, which is where a model runs that cannot be moved.
        modules: Transforms and the like, which go to the device with the model.
        check: The model checks. They run once, before the first shard, and their findings are raised at once.
        pace: Gives the seconds for one unit of `Job.weight`. By default the heaviest job is timed on a few samples.
    """

    def __init__(
        self,
        name: str,
        options: Options,
        model: Model | Any,
        *,
        engine: Engine | None = None,
        data: torch.device = CPU,
        modules: Iterable[object] = (),
        check: Check | None = None,
        pace: Callable[[Engine], float] | None = None,
    ) -> None:
        self.name, self.options, self._owns_engine = name, options, engine is None
        self.engine = engine or Engine(
            model,
            device=options.device or "auto",
            default_device=data,
            batch_size=options.batch_size,
            seed=options.seed,
        )
        self.model = self.engine.model if self._owns_engine else model
        self.team = Team(self.engine.device, distributed=options.distributed)
        self._modules, self._check, self._pace = list(modules), check, pace
        self.log, self._stack = WarningLog(), ExitStack()
        self._findings: list[Finding] = []
        self._notes: dict[str, set[str]] = {}
        self._digests: list[str] = []
        self._shard_size: int | None = None
        self._bar: Any = None
        with self.log.listening():  # now, before a call can leave anything cached in the model
            named = options.checkpoint_dir is not None or self.team.size > 1
            self._identity = fingerprint(self.model, networks(self.model)) if named else ""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.log.listening())
            stack.enter_context(self.engine if self._owns_engine else torch.inference_mode(False))
            for module in self._modules:
                stack.enter_context(placed(module, self.engine.device))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, samples: Samples, jobs: Sequence[Job], *, shard_size: int, later: float = 0.0) -> list[Merged]:
        """Each job's result on all `samples`, on every rank.

        `shard_size` is the study's default. A study in stages calls this several times, and says in the first call
        how much work comes `later`, for the estimate and the bar.
        """
        run = self.prepare(samples, jobs, shard_size=shard_size)
        run.restore()
        if self._bar is None:
            self._examine(samples)
            total, options = run.total_work + later, self.options
            if (options.budget and not options.confirm) or (options.verbose and self._pace):
                estimate = options.estimate(self.seconds(run, later), self.team, self.engine.device)
                options.approve(estimate, self.team, run.stored_work / total)
            bar = progress_bar(total, self.name, show=options.verbose, done=run.stored_work)
            self._bar = self._stack.enter_context(bar)
        else:
            self._bar.update(run.stored_work)
        return self.complete(run, self._bar.update)

    def prepare(self, samples: Samples, jobs: Sequence[Job], *, shard_size: int) -> ShardedRun:
        """The first step of `run`, for which the study need not be open."""
        options, engine = self.options, self.engine
        size = options.shard_size or shard_size
        self._shard_size = self._shard_size or size
        with self.log.listening():
            return ShardedRun(
                samples,
                [replace(job, compute=partial(self._noting, job.compute)) for job in jobs],
                shard_size=size,
                checkpoint_dir=options.checkpoint_dir,
                device=engine.device,
                seed=options.seed,
                team=self.team,
                identity=self._identity,
                replayer=Replayer(engine, rounding(engine.device, engine.dtype)),
            )

    def _noting(self, compute: Callable[[Shard], Record], shard: Shard) -> Record:
        """Each shard keeps how its work was done, since another process or an earlier run may have done it."""
        record = compute(shard)
        return replace(record, header={**record.header, "notes": dict(self.engine.notes)})

    def seconds(self, run: ShardedRun, later: float = 0.0) -> float:
        """How long the busiest process will take over what is left of `run`, and over `later` work like it."""
        if not (work := run.busiest(run.pending) + later * run.busiest(run.units) / run.total_work):
            return 0.0
        with private_rng(self.engine.device, self.options.seed):
            return work * (self._pace(self.engine) if self._pace else self._timed(run))

    def _timed(self, run: ShardedRun) -> float:
        job, count = max(run.jobs, key=lambda job: job.weight), 1
        while True:
            seconds = seconds_of(partial(job.compute, run.samples.head(count)), self.engine.device)
            if seconds >= _LONG_ENOUGH_SECONDS or 8 * count > len(run.spans[0]):
                return seconds / count / job.weight
            count *= 8

    def _examine(self, samples: Samples) -> None:
        check, self._check = self._check, None
        if check is not None:
            with private_rng(self.engine.device, self.options.seed):
                self._findings += check(self.engine, samples)
            self._say(self._findings)

    def complete(self, run: ShardedRun, advance: Callable[[float], object]) -> list[Merged]:
        """The last step of `run`: compute what is not stored."""
        self._examine(run.samples)
        merged = run.run(advance)
        self._digests.append(run.data_digest)
        self.log.extend(entry for job in merged for header in job.headers for entry in header.get("warnings", ()))
        for name, said in (note for job in merged for header in job.headers for note in header["notes"].items()):
            self._notes.setdefault(name, set()).add(said)
        return merged

    @cached_property
    def weights_sha256(self) -> str | None:
        return weights_hash(self.model)

    def provenance(self, **details: Any) -> dict[str, Any]:
        """The keys that every study records, and the study's own `details`, which may replace them."""
        common = {
            "weights_sha256": self.weights_sha256,
            "data_fingerprint": self._digests[0] if len(self._digests) == 1 else fingerprint(self._digests),
            "precision": self.engine.precision,
            "seed": self.options.seed,
            "batch_size": self.options.batch_size or "automatic",
            "shard_size": self._shard_size,
            "processes": self.team.size,
            **{name: "; ".join(sorted(said)) for name, said in self._notes.items()},
        }
        return provenance(self.engine.device, **common | details)

    def finish(self, result: AnyResult) -> AnyResult:
        """Add the findings of the checks and the run's warnings to `result`, and raise those not raised yet."""
        result.findings = distinct([*self._findings, *result.findings])
        self._say(known := result.all_findings())
        result.provenance["warnings"] = self.log.messages(beside=known)
        result.findings = distinct([*result.findings, *self.log.findings(beside=known)])
        return result

    def _say(self, findings: Iterable[Finding]) -> None:
        if self.team.rank == 0:
            warn(finding for finding in findings if not self.log.has_raised(finding))
