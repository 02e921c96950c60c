"""The objectives that `PGD` can raise."""

from collections.abc import Callable

from torch import Tensor

from torchstress.attacks.problem import Problem
from torchstress.attacks.search.step import Rows, rows_of
from torchstress.core.errors import InputError
from torchstress.tasks.classification import is_classifier
from torchstress.tasks.goals import Targeted

Loss = Callable[[Tensor, Tensor], Tensor]
"""`(outputs, targets) -> [B]`."""


def _own(problem: Problem, outputs: Tensor, rows: Rows) -> Tensor:
    return problem.task.loss(outputs, rows_of(problem.y, rows))


def _margin(problem: Problem, outputs: Tensor, rows: Rows) -> Tensor:
    return problem.task.closeness(outputs, problem.y[rows])


def _dlr(problem: Problem, outputs: Tensor, rows: Rows) -> Tensor:
    """The difference of logits ratio (Croce and Hein, 2020)."""
    ranks = 4 if isinstance(problem.task, Targeted) else 3
    if outputs.shape[1] < ranks:
        raise InputError(f"This DLR loss needs {ranks} classes, and the model has {outputs.shape[1]}. Use 'margin'.")
    top = outputs.topk(ranks, 1).values
    return _margin(problem, outputs, rows) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def _kl(problem: Problem, outputs: Tensor, rows: Rows) -> Tensor:
    """From the clean output, as in TRADES (Zhang et al., 2019)."""
    clean = problem.logits[rows].log_softmax(1)
    return (clean.exp() * (clean - outputs.log_softmax(1)).masked_fill(clean.isinf(), 0)).sum(1)


LOSSES = {"ce": _own, "margin": _margin, "dlr": _dlr, "kl": _kl}


def objective_for(loss: str | Loss, problem: Problem) -> Callable[[Tensor, Rows], Tensor]:
    """`(outputs, rows) -> [B]`, to be raised."""
    is_targeted = isinstance(problem.task, Targeted)
    if isinstance(loss, str):
        if loss != "ce" and not is_classifier(problem.task):
            raise InputError(
                f"The loss {loss!r} is for classifiers. Leave it out for the task's own, or give a function."
            )
        if loss == "kl" and is_targeted:
            raise InputError("The loss 'kl' leads away from the clean output, to no target. Use 'ce' or 'margin'.")
        return lambda outputs, rows: LOSSES[loss](problem, outputs, rows)

    def checked(outputs: Tensor, rows: Rows) -> Tensor:
        value = loss(outputs, problem.y[rows])
        if not isinstance(value, Tensor) or value.shape != (len(outputs),):
            shape = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputError(
                f"The loss returned {shape} for {len(outputs)} samples. Return one value for each, "
                'as with reduction="none".'
            )
        if outputs.requires_grad and not value.requires_grad:
            raise InputError("The loss has no gradient in the model's outputs. Compute it in torch, without detach.")
        return -value if is_targeted else value

    return checked
