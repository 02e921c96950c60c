"""Distances between outputs: `(reference, perturbed) -> [B]`."""

from collections.abc import Callable

import torch
from torch import Tensor

Distance = Callable[[Tensor, Tensor], Tensor]


def decision(output: Tensor) -> Tensor:
    """Classes `[B]` from scores `[B, classes]`; class ids pass through."""
    return output.argmax(1) if output.ndim > 1 else output


def flip(reference: Tensor, perturbed: Tensor) -> Tensor:
    """1 where the predicted class changed, else 0."""
    return (decision(reference) != decision(perturbed)).float()


def _norm(reference: Tensor, perturbed: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm((perturbed - reference).reshape(len(reference), -1), order, dim=1)


def l1(reference: Tensor, perturbed: Tensor) -> Tensor:
    return _norm(reference, perturbed, 1)


def l2(reference: Tensor, perturbed: Tensor) -> Tensor:
    return _norm(reference, perturbed, 2)


def linf(reference: Tensor, perturbed: Tensor) -> Tensor:
    return _norm(reference, perturbed, torch.inf)


def cosine(reference: Tensor, perturbed: Tensor) -> Tensor:
    """1 minus the cosine of the angle, as half the squared chord: that is exactly 0 for equal outputs."""
    first, second = (torch.nn.functional.normalize(side.reshape(len(side), -1)) for side in (reference, perturbed))
    return (first - second).square().sum(1) / 2


def kl(reference: Tensor, perturbed: Tensor) -> Tensor:
    """KL(reference || perturbed) between the softmaxes of logits, in nats."""
    log_p, log_q = reference.log_softmax(1), perturbed.log_softmax(1)
    possible = log_p > -torch.inf
    return (log_p.exp() * (torch.where(possible, log_p, 0) - torch.where(possible, log_q, 0))).sum(1)
