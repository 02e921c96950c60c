"""What is set around the AutoAttack library while it runs: counting, listening, and undoing what it changes."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchstress.runtime import compat
from torchstress.runtime.engine import Engine


def counted(engine: Engine) -> Callable[[Tensor], Tensor]:
    def count(gradient: Tensor) -> None:
        engine.passes.backward += len(gradient)

    def forward(x: Tensor) -> Tensor:
        logits = engine(x).float()
        if logits.requires_grad:
            logits.register_hook(count)
        return logits

    return forward


def batches_given(attack: Any) -> list[int]:
    """A list that will hold the size of each batch that one of the library's attacks is given."""
    sizes, perturb = [], attack.perturb

    def noting(x: Tensor, *rest: Any, **options: Any) -> Tensor:
        sizes.append(len(x))
        return perturb(x, *rest, **options)

    attack.perturb = noting
    return sizes


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def listening(library: Any, adversary: Any) -> Iterator[list[str]]:
    """Collect AutoAttack's warnings whatever the logging set-up, and undo what its checks leave behind."""
    collector = _Collector()
    private = logging.Logger("auto-attack")
    private.addHandler(collector)
    private.isEnabledFor = lambda level: level >= logging.WARNING  # type: ignore[method-assign]
    adversary.logger = adversary.apgd.logger = adversary.apgd_targeted.logger = private
    # The check for dynamic defences never resets its counters, and removes the debugger's trace function.
    counters = getattr(getattr(library, "checks", None), "funcs", {})
    counters.update(dict.fromkeys(counters, 0))
    tracer = sys.gettrace()
    try:
        yield collector.messages
    finally:
        sys.settrace(tracer)


@contextmanager
def globals_kept() -> Iterator[None]:
    """AutoAttack needs float32 as the default dtype, and reseeds every card."""
    dtype, started = torch.get_default_dtype(), torch.cuda.is_initialized()
    torch.set_default_dtype(torch.float32)
    try:
        cards = range(torch.cuda.device_count() if started else 0)
        with compat.queued_seeds_kept(), torch.random.fork_rng(cards, device_type="cuda"):
            yield
    finally:
        torch.set_default_dtype(dtype)
