"""The functions of `torch.cuda`, answered by the imitated card."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.support.card.graphs import Graph
from tests.support.card.state import NAME


def _nothing(*_, **__):
    return None


def _answer(value):
    return lambda *_, **__: value


class _Scope(nullcontext):
    """With one card and no work that overlaps, choosing a card or a stream changes nothing."""

    def __init__(self, *_):
        super().__init__()


def _queue(card, *_, **__):
    """A stream or an event."""
    orders = dict.fromkeys(("wait_stream", "wait_event", "record_event", "record", "wait"), _nothing)
    return SimpleNamespace(synchronize=lambda: card.wait("synchronize"), query=_answer(True), **orders)


def _device(card):
    properties = SimpleNamespace(name=NAME, total_memory=card.memory, major=9, minor=0, multi_processor_count=132)
    return {
        "is_available": _answer(True),
        "is_initialized": lambda: card.is_started,
        "device_count": lambda: int(torch.cuda.is_available()),
        "current_device": _answer(0),
        "get_device_properties": _answer(properties),
        "get_device_name": _answer(NAME),
        "get_device_capability": _answer((properties.major, properties.minor)),
        "is_bf16_supported": _answer(True),
        **dict.fromkeys(("device", "device_of"), _Scope),
        **dict.fromkeys(("set_device", "init", "_lazy_init"), _nothing),
    }


def _memory(card):
    return {
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: card.allocated),
        "max_memory_allocated": lambda *_: card.peak,
        "reset_peak_memory_stats": lambda *_: setattr(card, "peak", card.allocated),
        "mem_get_info": lambda *_: (card.memory - card.allocated, card.memory),
        "empty_cache": _nothing,
    }


def _randomness(card):
    generator = card.generator
    return {
        "default_generators": (generator,),
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), generator.manual_seed),
    }


def _streams_and_graphs(card):
    return {
        **dict.fromkeys(("Stream", "Event", "current_stream"), partial(_queue, card)),
        "stream": _Scope,
        "synchronize": lambda *_: card.wait("synchronize"),
        "get_sync_debug_mode": lambda: card.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, card, "sync_debug_mode"),
        "CUDAGraph": partial(Graph, card),
        "graph": Graph.capturing,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: card.graph is not None,
    }


@contextmanager
def standing_in(card):
    with ExitStack() as stack:
        answers = _device(card) | _memory(card) | _randomness(card) | _streams_and_graphs(card)
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        stack.enter_context(patch.multiple(torch.cuda.random, manual_seed=card.generator.manual_seed))
        stack.enter_context(patch.multiple(torch.backends.cudnn.m, version=_answer(90000), is_acceptable=_answer(True)))
        # Else a data loader would ask the real driver for pinned memory.
        stack.enter_context(patch.multiple(torch.accelerator, is_available=_answer(False)))
        yield
