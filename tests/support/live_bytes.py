"""Counts the bytes of the tensors that are alive, and runs out of memory above a limit."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Only tensors that are made inside count; views of older ones do not."""

    def __init__(self, limit=float("inf")):
        super().__init__()
        self.limit, self.now, self.peak, self.refusals, self._known = limit, 0, 0, 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        new = {id(storage): storage for storage in _storages(out) if id(storage) not in self._known}
        for storage in _storages((args, kwargs)) if new else ():
            new.pop(id(storage), None)
        if self.now + sum(storage.nbytes() for storage in new.values()) > self.limit:
            self.refusals += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        for name, storage in new.items():
            self._known.add(name)
            self.now += storage.nbytes()
            weakref.finalize(storage, self._free, name, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return out

    def _free(self, name, size):
        self._known.discard(name)
        self.now -= size


def _storages(values):
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
