"""The eps at which a model breaks, where even a sweep's smallest eps is too large to show it."""

from functools import partial

from torchstress.attacks.base import Attack
from torchstress.attacks.min_norm.radii import smallest_perturbations
from torchstress.core.findings import INACCURATE
from torchstress.core.records import Record
from torchstress.probing.model_replay import replay_model
from torchstress.probing.model_study import Setup, on_device
from torchstress.probing.sweeps.reductions import SweepReductions
from torchstress.runtime.checks.rows import from_samples
from torchstress.runtime.samples import Samples, Shard
from torchstress.runtime.shards import Job, rows_that_fit
from torchstress.runtime.study import Study
from torchstress.tasks.classification import Classification

_MOST_SAMPLES = 128
_NORMS = ("Linf", "L2", "L1", "L0")


def add_breaking_radii(result: SweepReductions, setup: Setup, study: Study) -> None:
    """Give a flattened sweep the array "breaking_radius", for a few evenly spaced clean samples."""
    attack, levels = setup.attack, sorted({eps for eps in result.metadata["eps"] if eps > 0})
    if attack is None or attack.needs != "gradients" or attack.constraints is not None or attack.norm not in _NORMS:
        return
    # One attack on the clean input is a question about that eps, and not a sweep to be explained.
    if not (isinstance(setup.task, Classification) and result.is_flattened and (levels[1:] or result._has_transforms)):
        return
    if any(finding.code in INACCURATE for finding in result.findings):
        return
    count = rows_that_fit(_MOST_SAMPLES, setup.samples.head(1).x.numel())
    samples = Samples(*from_samples(setup.samples, throughout=True)(count), task=setup.task)
    with study:
        compute = partial(_radii, study, setup, attack, levels[0])
        job = Job(
            ("breaking", setup.task, attack, levels[0]), compute, replay=partial(replay_model, setup, study.engine)
        )
        (merged,) = study.prepare(samples, [job], shard_size=count).run()
    result.arrays["breaking_radius"] = merged.arrays["radius"]


def _radii(study: Study, setup: Setup, attack: Attack, limit: float, shard: Shard) -> Record:
    x, y, _ = on_device(study.engine, shard, keyed=False)
    found = smallest_perturbations(study.engine, attack, x, y, x.new_tensor([limit]), setup.task)
    return Record({"radius": found.radius.cpu()})
