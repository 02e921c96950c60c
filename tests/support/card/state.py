"""What the card keeps track of: which storages it holds, their bytes, and the host's waits for it."""

import sys
from collections import Counter
from contextlib import contextmanager

import torch

NAME = "Imitated card"
DEVICE, HOST = torch.device("cuda", 0), torch.device("cpu")
CARDS = []
"""The open cards. The last one is in use."""
_SOURCE = "/src/torchstress/"


class HostTrafficError(RuntimeError):
    pass


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def storage_of(tensor):
    """None for a tensor without one, such as a sparse or a lazy one."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return storage_of(torch._C._functorch.get_unwrapped(tensor)) if is_wrapped else None


def is_on_card(tensor):
    return hasattr(storage_of(tensor), "on_card")


class Allocation:
    """Lives as long as the storage that it marks."""

    def __init__(self, card, size):
        self.card, self.size = card, size
        card.allocated += size

    def __del__(self):
        self.card.allocated -= self.size


class Card:
    def __init__(self, memory):
        self.memory, self.allocated, self.peak = memory, 0, 0
        self.waits = Counter()
        self.generator = torch.Generator()
        self.is_started = False
        self.sync_debug_mode = 0
        self.graph = None
        """The graph that is being captured."""
        self._is_sealed = False

    def hold(self, tensor):
        """Take the storage of a new tensor."""
        if (storage := storage_of(tensor)) is not None and not hasattr(storage, "on_card"):
            # A graph keeps every tensor that it made, where a real one would use the memory again.
            size = 0 if self.graph else storage.nbytes()
            if self.allocated + size > self.memory:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size} bytes; {self.allocated} of {self.memory} in use."
                )
            storage.on_card, self.is_started = Allocation(self, size), True
            self.peak = max(self.peak, self.allocated)
        return tensor

    def wait(self, cause):
        if self._is_sealed or self.graph or self.sync_debug_mode in (2, "error"):
            raise HostTrafficError(f"called a synchronizing CUDA operation ({cause})")
        frame = sys._getframe()
        while frame and _SOURCE not in frame.f_code.co_filename:
            frame = frame.f_back
        line = f"{frame.f_code.co_filename.partition(_SOURCE)[2]}:{frame.f_lineno}" if frame else "elsewhere"
        self.waits[f"{line} {cause}"] += 1

    def copy(self, non_blocking=False):
        """Note a copy between the host and the card."""
        if self._is_sealed or self.graph or not non_blocking:
            self.wait("copy")

    def draw_on_host(self):
        if self._is_sealed:
            raise HostTrafficError("drew from the host's generator")

    @contextmanager
    def no_host_traffic(self):
        self._is_sealed = True
        try:
            yield
        finally:
            self._is_sealed = False
