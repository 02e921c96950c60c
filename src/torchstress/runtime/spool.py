"""Tensors put aside in a nameless temporary file, so that they take no memory that the system cannot reclaim."""

import shutil
import tempfile
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchstress.core.records import tensor_bytes
from torchstress.runtime.threads import local_processes

_SHARE_OF_FREE_SPACE = 0.25


class Spooled(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class Spool:
    """For one thread at a time. The file goes when this object or the process does."""

    def __init__(self) -> None:
        self._file: Any = None
        self._end, self._room = 0, 0.0
        self.is_full = False

    def put(self, tensor: Tensor) -> Spooled | None:
        """Where `tensor` is now; None once there is no room."""
        try:
            if self._file is None and not self.is_full:
                self._room = shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_FREE_SPACE / local_processes()
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if not self.is_full and self._end + tensor.nbytes <= self._room:
                self._file.seek(start := self._end)
                if self._file.write(tensor_bytes(tensor)) == tensor.nbytes:
                    self._end += tensor.nbytes
                    return Spooled(start, tensor.shape, tensor.dtype)
        except OSError:  # a full or read-only disk costs only a second reading
            pass
        self.is_full = True
        return None

    def get(self, place: Spooled) -> Tensor:
        tensor = torch.empty(place.shape, dtype=place.dtype, device="cpu")
        self._file.seek(place.offset)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy())
        return tensor
