"""How long a run will take, from a short timing of the model itself."""

import math
from collections.abc import Callable

from torch import Tensor

from torchstress.core.rows import working_dtype
from torchstress.runtime.cost import seconds_of
from torchstress.runtime.engine import Engine

_ENOUGH_SECONDS, _MOST_SECONDS = 0.05, 1.0
_WORTH_A_CLOSER_LOOK = 10.0
_PROBE_ROWS, _PROBE_STEPS = 32, 8


def seconds_per_row(engine: Engine, x: Tensor, work: Callable[[Tensor], object], *, limit: int) -> float:
    """The time of `work` per row, on growing batches up to `limit`, so that a slow model is timed briefly."""
    x, rows, before = x.to(engine.device, working_dtype(x)), min(2, limit), math.inf
    while True:
        batch = x.repeat(-(-rows // len(x)), *[1] * (x.ndim - 1))[:rows]
        # The first call at a new size pays for kernel selection.
        seconds = min(seconds_of(lambda batch=batch: work(batch), engine.device) for _ in range(2))  # type: ignore[misc]
        # Until the time grows with the batch it is that of a call, as on a card or a busy machine, and not of its rows.
        if rows >= limit or seconds >= min(max(_ENOUGH_SECONDS, 4 * before), _MOST_SECONDS):
            return seconds / rows
        rows, before = min(rows * 8, limit), seconds


def estimate_seconds(
    engine: Engine,
    x: Tensor,
    passes: Callable[[float], tuple[float, float]],
    probe: Callable[[int, int], Tensor] | None = None,
) -> float:
    """Seconds for `passes(survival)` forward and backward passes over rows like `x`, inside an open engine.

    An attack's cost lies in the rows that it cannot fool. `probe(rows, steps)` says which of that many stay robust
    under a short PGD. It gets at most a twentieth of the passes that the run could take.
    """
    forward_passes, backward_passes = most = passes(1.0)
    # The timing itself stays a small share of the run.
    limit = max(1, min(engine.chunk_rows(x.shape[1:].numel()), 512, int(forward_passes) // 50))
    forward = backward = seconds_per_row(engine, x, engine.outputs, limit=limit)
    if backward_passes:
        step = seconds_per_row(
            engine,
            x,
            lambda rows: engine.gradient(rows, lambda out, _: (out.reshape(len(out), -1)[:, 0],)),
            limit=limit,
        )
        backward = max(step - forward, 0.0)
    seconds = forward * forward_passes + backward * backward_passes
    rows = min(_PROBE_ROWS, int(backward_passes) // (20 * _PROBE_STEPS))
    if probe is None or not rows or passes(0.0) == most or seconds < _WORTH_A_CLOSER_LOOK:
        return seconds
    forward_passes, backward_passes = passes((int(probe(rows, _PROBE_STEPS).sum()) + 0.5) / (rows + 0.5))
    return forward * forward_passes + backward * backward_passes
