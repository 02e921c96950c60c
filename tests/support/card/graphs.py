"""CUDA graphs: a capture notes the kernels and leaves no result, and a replay runs them on the same memory."""

from contextlib import contextmanager

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.support.card.kernels import run
from tests.support.card.state import storage_of, tensors_in


class Graph:
    def __init__(self, card):
        self._card, self._kernels, self._overwritten = card, [], []

    @contextmanager
    def capturing(self, **_):
        self._card.graph, state = self, self._card.generator.get_state()
        try:
            yield
        finally:
            self._card.graph = None
            self._card.generator.set_state(state)
            with _unseen():
                while self._overwritten:
                    Tensor.copy_(*self._overwritten.pop())
                for *_, results in self._kernels:
                    for result in results.values():
                        result.fill_(torch.nan if result.is_floating_point() else 0)

    def record(self, op, args, kwargs):
        if op.is_view or Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        # Aliases, since a graph knows only addresses: it does not follow a tensor that is given other memory.
        fixed_args, fixed_kwargs = tree_map_only(Tensor, _alias, (args, kwargs))
        values = dict(zip((argument.name for argument in op._schema.arguments), fixed_args, strict=False))
        values |= fixed_kwargs
        written = [values.get(argument.name) for argument in op._schema.arguments if argument.is_write]
        self._overwritten += [(tensor, tensor.clone()) for tensor in tensors_in(written)]
        made = run(self._card, op, args, kwargs)
        old = [storage_of(tensor) for tensor in tensors_in(values.values())]
        results = {
            place: _alias(tensor)
            for place, tensor in enumerate(tensors_in([made]))
            if not any(storage_of(tensor) is storage for storage in old)
        }
        self._kernels.append((op, fixed_args, fixed_kwargs, results))
        return made

    def replay(self):
        with _unseen():
            for op, args, kwargs, results in self._kernels:
                made = tensors_in([run(self._card, op, args, kwargs)])
                for place, result in results.items():
                    result.copy_(made[place])

    def reset(self):
        self._kernels.clear()


def _alias(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def _unseen():
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.inference_mode(),
        torch.autocast("cpu", enabled=False),
    ):
        yield
