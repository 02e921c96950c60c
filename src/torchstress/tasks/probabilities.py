"""Outputs that are probabilities where logits are expected, and how to get the logits back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchstress.core.checks import are_probabilities
from torchstress.core.rows import working_dtype

_FEWEST_VALUES = 10


class Form(NamedTuple):
    """`to_logits` is increasing, so it changes no prediction."""

    evidence: str
    mend: str
    to_logits: Callable[[Tensor], Tensor]


def log_probabilities(probabilities: Tensor) -> Tensor:
    """Logits again, up to a constant per row, from the output of a softmax."""
    probabilities = probabilities.to(working_dtype(probabilities))
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


def inverse_sigmoid(probabilities: Tensor) -> Tensor:
    return log_probabilities(probabilities) - log_probabilities(1 - probabilities)


def inverse_tanh(outputs: Tensor) -> Tensor:
    return (log_probabilities(1 + outputs) - log_probabilities(1 - outputs)) / 2


def probability_form(outputs: Tensor) -> Form | None:
    """The form of `outputs` `[B, classes]`, if they are probabilities."""
    outputs = outputs.float()
    if not (least := float(outputs.min())) >= 0:
        if -1 <= least < -0.98 and _look_squashed((outputs + 1) / 2) and _crowd_at_both_ends(outputs):
            return Form("crowd toward -1 and 1 and never pass them", "Remove the final tanh.", inverse_tanh)
        return None
    if are_probabilities(outputs):
        return Form("are non-negative and sum to 1", "Remove the final softmax.", log_probabilities)
    if total := _constant_sum(outputs):
        mend = "Return their logarithm, which for an ensemble keeps every prediction."
        return Form(f"are non-negative and always sum to {total:.3g}", mend, log_probabilities)
    if _look_squashed(outputs):
        return Form("crowd toward 0 and 1 and never pass them", "Remove the final sigmoid.", inverse_sigmoid)
    return None


def _constant_sum(outputs: Tensor) -> float:
    """That of several softmaxes, or of percentages; else 0."""
    sums = outputs.sum(1)
    total, spread = float(sums.mean()), float(sums.max() - sums.min())
    # Logits with a large offset have a nearly constant sum too, but none of them is near 0.
    if not 0 < total < torch.inf or float(outputs.amin(1).median()) > 0.5 * total / outputs.shape[1]:
        return 0.0
    if len(outputs) >= 4 and not torch.equal(outputs[0], outputs[-1]):
        return total * (spread < 5e-3 * total)
    return total * (total <= 100.1 and spread + abs(total - round(total)) < 1e-5 * total)


def _look_squashed(outputs: Tensor) -> bool:
    # A sigmoid is hardly ever exactly 0, as a ReLU is.
    if outputs.numel() < _FEWEST_VALUES or outputs.max() > 1 or (outputs == 0).float().mean() > 0.25:
        return False
    return bool(outputs.amax(1).median() > 0.9 or (outputs.max() > 0.5 and outputs.median() < 0.05))


def _crowd_at_both_ends(outputs: Tensor) -> bool:
    """Cosines lie within [-1, 1] too, but only those of two classes can be this near the ends."""
    return outputs.shape[1] > 2 and bool((outputs.abs() > 0.9).float().mean() > 0.2)
