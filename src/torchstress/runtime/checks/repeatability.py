"""Whether a sample's output is its own: the same on every call, in any batch, whatever came before."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from torchstress.core.errors import InputError, ResourceError
from torchstress.core.text import percent
from torchstress.runtime.checks.outcome import Outcome, judged
from torchstress.runtime.engine import Engine
from torchstress.runtime.isolation import tensors_kept

# A defence that tosses one coin per batch repeats itself this often once in 2,000 runs.
_REPEATS = 12
_FEWEST_ROWS = 4
_TOLERANCE, _BATCH_TOLERANCE = 1e-4, 0.05
_STATE_MEND = "Reset the state at the start of forward(), so that each call stands alone."


@dataclass(frozen=True)
class Observation:
    """The model's `outputs` on the rows `x`, and `repeats` `[calls, ...]` on the batch `x[probe]`."""

    x: Tensor
    outputs: Tensor
    probe: list[int]
    repeats: Tensor
    beside_faded: Tensor
    """The outputs of a batch of the first row and of others that have lost most of their contrast."""
    all_faded: Tensor
    """The same, with the first row faded too."""
    keeps_state: bool

    @property
    def takes_any_batch(self) -> bool:
        return len(self.probe) < len(self.x)


def has_eot(model: object) -> bool:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(getattr(module, "averages_draws", False) for module in modules)


def resolution(engine: Engine, outputs: Tensor) -> float:
    """The relative rounding step of the model. Outputs give away half precision that is used inside it."""
    halves = (torch.bfloat16, torch.float16)
    used = (dtype for dtype in halves if dtype == engine.dtype or torch.equal(outputs.to(dtype).to(outputs), outputs))
    return torch.finfo(next(used, torch.float32)).eps


def relative_change(reference: Tensor, other: Tensor) -> float:
    """The largest change from `reference` to `other`, which may have more leading axes, as a fraction of its range."""
    reference = reference.float().nan_to_num(0.0, 0.0)
    # A class that is masked with -1e9 would dwarf everything else.
    kept = reference >= -100 * reference.max().abs().clamp_min(1)
    change = (other.float() - reference).nan_to_num(0.0, 0.0, 0.0) * kept
    values = reference[kept]
    spread = (values.max() - values.min()).clamp_min(0.1 * values.abs().max()).clamp_min(1e-30)
    return float(change.abs().max() / spread)


def differ(engine: Engine, reference: Tensor, other: Tensor) -> bool:
    """For outputs on one and the same batch."""
    # Some accelerator kernels sum in no fixed order, which moves the last bits.
    rounding = 0.0 if engine.device.type == "cpu" else 4 * resolution(engine, reference)
    return relative_change(reference, other) > max(_TOLERANCE, rounding)


@contextmanager
def state_kept(engine: Engine) -> Iterator[None]:
    """Take back what the calls inside leave in the model."""
    with ExitStack() as stack:
        for network in engine.networks:
            stack.enter_context(tensors_kept(network))
        yield


def observe(engine: Engine, x: Tensor, usual_batch: int) -> Observation:
    """Call the model on `x`, and four times on two of its rows; more often only if it may be random.

    A model that takes no other size of batch gets `usual_batch` rows each time.
    """
    # Too few rows get company, as they will in a sweep.
    shares = [1 - 0.2 * copy for copy in range(1, -(-_FEWEST_ROWS // len(x)))]
    joined = torch.cat([x, *(torch.lerp(x.mean(0) if x.ndim == 2 else x.mean(), x, share) for share in shares)])
    try:
        seen, x = _observe(engine, joined, [len(joined) - 1, 0]), joined
    except InputError:
        x, order = x[torch.arange(usual_batch, device=x.device) % len(x)], list(range(usual_batch))
        seen = _observe(engine, x, order[1:] + order[:1])
    if seen.keeps_state:
        _refuse_state_of_rows(engine, x)
    return seen


def _observe(engine: Engine, x: Tensor, probe: list[int]) -> Observation:
    before = _generator_states(engine.device)
    with state_kept(engine):
        outputs = engine.outputs(x)
    with state_kept(engine):
        repeats = [engine.outputs(x[probe])]
        # Rows of one data set have much the same statistics, but those of a sweep's conditions do not.
        # Each column of a table keeps to its own range: it may hold the indices of an embedding.
        faded = torch.lerp(x.amin(0) if x.ndim == 2 else x.min(), x[: len(probe)], 0.25)
        try:
            beside_faded, all_faded = engine.outputs(torch.cat([x[:1], faded[1:]])), engine.outputs(faded)
        except ResourceError:
            raise
        except Exception:  # a model may accept only certain values, such as whole numbers
            beside_faded = all_faded = outputs[: len(probe)]
        repeats.append(engine.outputs(x[probe]))
    draws, unequal = _generator_states(engine.device) != before, differ(engine, *repeats)
    keeps_state = False
    if unequal and not draws:
        with state_kept(engine):
            keeps_state = not differ(engine, repeats[0], engine.outputs(x[probe]))
    if (draws or unequal) and not keeps_state:
        with state_kept(engine):
            repeats += [engine.outputs(x[probe]) for _ in range(_REPEATS - len(repeats))]
    return Observation(x, outputs, probe, torch.stack(repeats), beside_faded, all_faded, keeps_state)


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
    return has_eot(engine.model) or (not seen.keeps_state and differ(engine, seen.repeats[0], seen.repeats))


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
