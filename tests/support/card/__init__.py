"""An imitated CUDA card with real values. Its tensors stay in host memory, and their storage is marked.

A test marked `cuda` runs on it, or on the real card under `pytest --real-card`:

    @pytest.mark.cuda                        # 1 GiB
    @pytest.mark.cuda(memory=2**28)          # the imitated card's bytes
    @pytest.mark.cuda(real="NCCL")           # skipped on the imitation, for this reason

A test that needs its counts, or a card of a given size on any machine, opens one itself:

    with imitated_card(memory=80 * 2**30) as card:
        result = ts.sweep(model, x, y)       # chooses "cuda"
        card.waits                           # waits for the card, by the line of torchstress that caused them
        card.peak                            # bytes; going over `memory` raises torch.OutOfMemoryError

    with sealed_card(transform) as device:   # or `with card.no_host_traffic():`
        transform(torch.rand(4, 3, 8, 8, device=device), 0.5)

    subprocess.run(command, env=card_environment())  # every Python process finds one

It has CUDA's rules on mixing devices, TF32 whose order of summation follows the batch size, a random generator of its
own, pinned memory, autocast, and graphs that replay their kernels on the same memory. It has no second card, NCCL,
`torch.compile`, `torch.Generator("cuda")`, workspaces, fragmentation, or work that overlaps, and says nothing of time.
"""

import importlib
import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.support.card import api
from tests.support.card.calls import Calls
from tests.support.card.state import CARDS, DEVICE, NAME, Card, HostTrafficError
from torchstress.runtime.placement import placed
from torchstress.transforms import pixel_range

__all__ = ["DEVICE", "NAME", "HostTrafficError", "card_environment", "imitated_card", "sealed_card"]

_MEMORY = 2**30


@contextmanager
def imitated_card(memory=_MEMORY):
    """Inside another one, it takes that one's place."""
    importlib.import_module("torch._dynamo")  # it keeps the functions of torch.cuda that it finds at its import
    with ExitStack() as stack:
        if not CARDS:
            stack.enter_context(Calls())
            stack.enter_context(_in_new_threads())
        CARDS.append(card := Card(memory))
        stack.callback(CARDS.pop)
        stack.enter_context(api.standing_in(card))
        yield card


@contextmanager
def sealed_card(*modules):
    """The device of a card that holds `modules`, and refuses any wait and any copy to or from the host."""
    with imitated_card() as card, ExitStack() as stack:
        for module in modules:
            stack.enter_context(placed(module, DEVICE))
            pixel_range._checked.update(module.modules())  # a transform reads the range of its first batch only
        with card.no_host_traffic():
            yield DEVICE


def _in_new_threads():
    start = threading.Thread._bootstrap_inner

    def start_with_calls(thread):
        with Calls():
            start(thread)

    return patch.object(threading.Thread, "_bootstrap_inner", start_with_calls)


def card_environment(memory=_MEMORY):
    """The environment of a machine that has the imitated card, which CUDA_VISIBLE_DEVICES can hide."""
    here = Path(__file__).parent
    path = filter(None, [str(here / "site"), str(here.parents[2]), os.environ.get("PYTHONPATH")])
    card = {"IMITATED_CARD_BYTES": str(memory), "CUDA_VISIBLE_DEVICES": "0"}
    return os.environ | card | {"PYTHONPATH": os.pathsep.join(path)}
