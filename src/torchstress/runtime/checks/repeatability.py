"""Whether a sample's output is its own: the same on every call, in any batch, whatever came before."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from torchstress.core.errors import InputError, ResourceError
from torchstress.core.text import percent
from torchstress.runtime.checks.first_layer import FirstLayer
from torchstress.runtime.checks.outcome import Outcome, judged
from torchstress.runtime.checks.rounding import TOLERANCE, condensed, differ, relative_change, resolution
from torchstress.runtime.checks.rows import measured
from torchstress.runtime.engine import Engine
from torchstress.runtime.isolation import private_rng, tensors_kept
from torchstress.tasks.base import Task
from torchstress.tasks.doubts import comparable
from torchstress.tasks.registry import CLASSIFICATION

# A defence that tosses one coin per batch repeats itself this often once in 2,000 runs.
_REPEATS = 12
_SEEDED_REPEATS = 4
_FEWEST_ROWS = 4
_BATCH_TOLERANCE = 0.05
_STATE_MEND = "Reset the state at the start of forward(), so that each call stands alone."


@dataclass(frozen=True)
class Observation:
    """The model's `outputs` on the rows `x`, and `repeats` `[calls, ...]` on the batch `x[probe]`.

    All but the `outputs` are as `compared` gives them.
    """

    x: Tensor
    outputs: Tensor
    probe: list[int]
    repeats: Tensor
    beside_faded: Tensor
    """The outputs of a batch of the first row and of others that have lost most of their contrast."""
    all_faded: Tensor
    """The same, with the first row faded too."""
    keeps_state: bool
    draws_matter: bool
    """Whether a change that could pass for rounding follows the global generators."""
    takes_any_batch: bool
    first_layer: FirstLayer


def has_eot(model: object) -> bool:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(getattr(module, "averages_draws", False) for module in modules)


def to_compare(task: Task, outputs: Tensor) -> Tensor:
    return outputs if comparable(task) else condensed(outputs)


def compared(engine: Engine, task: Task, x: Tensor) -> Tensor:
    """The outputs on `x`, condensed if they are large maps."""
    return measured(engine, x, lambda outputs, _: to_compare(task, outputs))


def state_kept(engine: Engine) -> AbstractContextManager[None]:
    """Take back what the calls inside leave in the model."""
    return tensors_kept(engine.modules)


def observe(engine: Engine, x: Tensor, usual_batch: int, task: Task = CLASSIFICATION) -> Observation:
    """Call the model on `x`, and up to four times on two of its rows; more often only if it may be random.

    A model that takes no other size of batch gets `usual_batch` rows each time.
    """
    engine.measure(x)
    if engine.chunk_rows(x[0].numel()) == 1:
        seen = _observe(engine, task, x, [0, 1][: len(x)], alone=True)
    else:
        # Too few rows get company, as they will in a sweep.
        shares = [1 - 0.2 * copy for copy in range(1, -(-_FEWEST_ROWS // len(x)))]
        joined = torch.cat([x, *(_faded(x, torch.mean, share) for share in shares)])
        try:
            seen = _observe(engine, task, joined, [len(joined) - 1, 0])
        except InputError:
            x, order = x[torch.arange(usual_batch, device=x.device) % len(x)], list(range(usual_batch))
            seen = _observe(engine, task, x, order[1:] + order[:1])
    if seen.keeps_state:
        _refuse_state_of_rows(engine, seen.x)
    return seen


def _faded(x: Tensor, centre: Callable[..., Tensor], share: float) -> Tensor:
    """`x` with a `share` of its contrast. Token ids have none to lose."""
    return torch.lerp(centre(x, 0) if x.ndim == 2 else centre(x), x, share) if x.is_floating_point() else x


def _observe(engine: Engine, task: Task, x: Tensor, probe: list[int], *, alone: bool = False) -> Observation:
    """Rows that go through the model `alone` have no batch to depend on, and their first pass serves as a repeat."""
    before, first_layer, call = _generator_states(engine.device), FirstLayer(engine), partial(compared, engine, task)
    with state_kept(engine):
        with first_layer.noting():
            outputs = engine.outputs(x)
        beside_faded = all_faded = to_compare(task, outputs[: len(probe)])
        repeats = [all_faded, call(x[probe[::-1]]).flip(0)] if alone else []
    if not alone:
        with state_kept(engine):
            repeats.append(call(x[probe]))
            # Rows of one data set have much the same statistics, but those of a sweep's conditions do not.
            # Each column of a table keeps to its own range: it may hold the indices of an embedding.
            faded = _faded(x, torch.amin, 0.25)[: len(probe)]
            try:
                beside_faded, all_faded = call(torch.cat([x[:1], faded[1:]])), call(faded)
            except ResourceError:
                raise
            except Exception:  # a model may accept only certain values, such as whole numbers
                pass
            repeats.append(call(x[probe]))
    draws, unequal = _generator_states(engine.device) != before, differ(engine, *repeats)
    keeps_state = False
    if unequal and not draws:
        with state_kept(engine):
            keeps_state = not differ(engine, repeats[0], call(x[probe]))
    if (draws or unequal) and not keeps_state:
        with state_kept(engine):
            repeats += [call(x[probe]) for _ in range(_REPEATS - len(repeats))]
    stacked = torch.stack(repeats)
    draws_matter = draws and _follows_generators(engine, stacked, partial(call, x[probe]))
    judgements = keeps_state, draws_matter, alone or len(probe) < len(x)
    return Observation(x, outputs, probe, stacked, beside_faded, all_faded, *judgements, first_layer)


def _follows_generators(engine: Engine, repeats: Tensor, call: Callable[[], Tensor]) -> bool:
    """Whether `repeats` that differ no more than the device may round them agree far better under one seed."""
    change = relative_change(repeats[0], repeats)
    if change <= TOLERANCE or differ(engine, repeats[0], repeats):
        return False
    seeded = []
    for _ in range(_SEEDED_REPEATS):
        with state_kept(engine), private_rng(engine.device, engine.seed):
            seeded.append(call())
    return change > 4 * relative_change(seeded[0], torch.stack(seeded))


def _generator_states(device: torch.device) -> tuple[object, ...]:
    _, words, position, *_ = np.random.get_state()
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return random.getstate(), np.asarray(words).tobytes(), position, [state.numpy().tobytes() for state in states]


def _refuse_state_of_rows(engine: Engine, x: Tensor) -> None:
    """State with a row for each sample, unlike a running statistic, is added to the outputs of other samples."""
    with state_kept(engine):
        engine(x[torch.arange(2, device=x.device) % len(x)])
        try:
            engine(x[torch.arange(3, device=x.device) % len(x)])
        except InputError as error:
            raise InputError(
                "The model keeps state from one call to the next, as spiking and recurrent layers do, so each batch "
                f"would inherit that of other samples. {_STATE_MEND}"
            ) from error


def is_random(engine: Engine, seen: Observation) -> bool:
    if has_eot(engine.model) or seen.draws_matter:
        return True
    return not seen.keeps_state and differ(engine, seen.repeats[0], seen.repeats)


def check_repeatability(engine: Engine, seen: Observation) -> list[Outcome]:
    calls, moved = len(seen.repeats), percent(relative_change(seen.repeats[0], seen.repeats), 2)
    chance = is_random(engine, seen)
    if has_eot(engine.model):
        randomness = Outcome("randomised-model", "passed", "The model is wrapped in EoT.")
    elif chance:
        randomness = Outcome(
            "randomised-model",
            "failed",
            f"In {calls} passes over the same samples the outputs moved by up to {moved} of their range, so each "
            "verdict and each gradient is a single random draw.",
            "If that is meant, wrap the model in torchstress.attacks.EoT; if not, look for dropout that stays on, "
            "or for state that outlives a call.",
        )
    else:
        randomness = Outcome(
            "randomised-model", "passed", "From the same state, the same samples give the same outputs."
        )
    if chance:
        unseen = ("stateful-model", "batch-dependent")
        return [randomness, *(Outcome(code, "not run", "The outputs are random.") for code in unseen)]
    state = judged(
        "stateful-model",
        seen.keeps_state,
        f"What two calls leave in the model's buffers and attributes moves the next outputs by {moved} of their range.",
        f"{_STATE_MEND} Freeze observers and running statistics.",
    )
    others = seen.outputs.expand(2, *seen.outputs.shape).clone()
    others[0, seen.probe], others[1, :1] = seen.repeats[0], seen.beside_faded[:1]
    # Scaling by the batch's extremes shows only on a faded row, since most images reach black and white.
    faded = (torch.cat([seen.outputs, outputs[1:]]) for outputs in (seen.beside_faded, seen.all_faded))
    change = max(relative_change(seen.outputs, others), relative_change(*faded))
    batch = judged(
        "batch-dependent",
        # With kept state, a later chunk of the batch differs for that reason.
        change > _BATCH_TOLERANCE + 8 * resolution(engine, seen.outputs) and not seen.keeps_state,
        f"The outputs for a sample move by up to {percent(change)} of their range when it is put in another batch.",
        "Normalise with stored statistics, not the batch's, and check that no layer takes the first axis for time.",
    )
    return [randomness, state, batch]
