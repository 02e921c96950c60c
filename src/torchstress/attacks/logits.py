"""A gradient search sees logits, even where the model gives probabilities."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from torchstress.attacks.problem import Problem
from torchstress.runtime.engine import Engine, Model
from torchstress.tasks.doubts import logit_function


class _Logits(nn.Module):
    def __init__(self, model: Model, call: Model, to_logits: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call, self.to_logits = model, call, to_logits

    def forward(self, x: Tensor) -> Tensor:
        return self.to_logits(self.call(x))


def on_logits(engine: Engine, problem: Problem) -> tuple[Engine, Problem]:
    """An engine that undoes the model's final softmax or sigmoid and shares the pass count, and its problem."""
    if (to_logits := logit_function(problem.task, problem.logits)) is None:
        return engine, problem
    undone = engine.with_model(_Logits(engine.model, engine.bind(engine.model), to_logits), to_logits)
    return undone, replace(problem, logits=to_logits(problem.logits))
