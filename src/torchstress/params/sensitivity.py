"""One dimension at a time: switched off (the sensitivity profile), or scaled by degrees (the response matrix)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from torchstress.core.checks import as_count, as_number
from torchstress.core.findings import Finding, distinct, warn
from torchstress.params.evaluator import EvaluateFn, Evaluator
from torchstress.params.inputs import INACTIVE, CallOptions, as_inactive, as_names, as_params, zero_findings


@dataclass(frozen=True)
class SensitivityResult:
    """What switching one dimension off does. Rank 1 raises the MAE most, and a NaN ranks above any number."""

    dim: int
    dim_name: str
    mae_with: float
    mae_without: float
    delta_mae: float
    importance_rank: int


def _non_finite(code: str, how: str, names: list[str], failed: np.ndarray) -> list[Finding]:
    if not failed.any():
        return []
    which = ", ".join(name for name, flag in zip(names, failed, strict=True) if flag)
    return [Finding(code, f"The MAE is NaN or infinite when {which} is {how}.", "Make evaluate_fn finite there.")]


def ablate(params: np.ndarray, names: list[str], evaluator: Evaluator, inactive: float) -> tuple[float, np.ndarray]:
    """The MAE of `params`, and `[D]` without each dimension."""
    base, without = evaluator.around(params, np.where(np.eye(len(params), dtype=bool), inactive, params))
    evaluator.findings += _non_finite("non-finite-ablation", "switched off", names, ~np.isfinite(without.mae))
    return float(base.mae[0]), without.mae


def ranked(names: list[str], mae_with: float, mae_without: list[float]) -> list[SensitivityResult]:
    order = sorted(range(len(names)), key=lambda dim: -math.inf if math.isnan(mae_without[dim]) else -mae_without[dim])
    return [
        SensitivityResult(dim, names[dim], mae_with, mae_without[dim], mae_without[dim] - mae_with, rank)
        for rank, dim in enumerate(order, start=1)
    ]


def sensitivity_profile(
    params: Any,
    dim_names: Sequence[str],
    evaluate_fn: EvaluateFn,
    *,
    inactive_value: float = INACTIVE,
    **options: Unpack[CallOptions],
) -> list[SensitivityResult]:
    """Set each of the `params` `[D]` to `inactive_value` in turn. The one that raises the MAE most comes first.

    `dim_names` and `evaluate_fn` are as for `run_campaign`, and `options` are `CallOptions`.
    """
    names = as_names(dim_names)
    with Evaluator(evaluate_fn, options) as evaluator:
        mae_with, mae_without = ablate(as_params(params, names), names, evaluator, as_inactive(inactive_value))
    warn(distinct(evaluator.findings))
    return ranked(names, mae_with, mae_without.tolist())


def probe_response_matrix(
    params: Any,
    dim_names: Sequence[str],
    evaluate_fn: EvaluateFn,
    n_intensities: int = 11,
    scale: float = 2.0,
    **options: Unpack[CallOptions],
) -> np.ndarray:
    """`[dimension, intensity]`: the absolute change in MAE when one of the `params` `[D]` is scaled at a time.

    The factor is exp(intensity * `scale`), at `n_intensities` even intensities from 0 to 1; nothing is clipped.
    `dim_names` and `evaluate_fn` are as for `run_campaign`, and `options` are `CallOptions`.

    Examples:
        >>> probe_response_matrix([-1.0, 2.0], ["a", "b"], lambda p: (p[0] + 3, {}), 3, np.log(4)).round(6)
        array([[0., 1., 3.],
               [0., 0., 0.]])
    """
    names = as_names(dim_names)
    params = as_params(params, names)
    steps = np.linspace(0, 1, as_count(n_intensities, "n_intensities", 2)) * as_number(scale, "scale", -100, 100)
    variants = params * np.exp(np.eye(len(names))[:, None, :] * steps[None, :, None])
    with Evaluator(evaluate_fn, options) as evaluator:
        base, scores = evaluator.around(params, variants.reshape(-1, len(names)))
    matrix = np.abs(scores.mae - base.mae[0]).reshape(len(names), len(steps))
    warn(
        evaluator.findings
        + _non_finite("non-finite-response", "scaled", names, ~np.isfinite(matrix).all(1))
        + zero_findings([name for name, value in zip(names, params, strict=True) if value == 0])
    )
    return matrix
