"""How many rows go through a model at once. It follows from sizes alone, never from timing, so that runs repeat."""

import gc
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchstress.core.errors import ResourceError
from torchstress.runtime import compat

MAX_ROWS = 2**16 - 8
"""Some CUDA kernels put the rows on an axis of their grid that ends at 65,535."""
# Input elements per chunk. A CPU is fastest while activations stay in cache; a GPU wants all that fits.
_CPU_ELEMENTS = 3 * 2**19
_LARGE_ROW = 2**15
_LARGEST_ON_HOST = 2**24  # bytes; malloc maps and clears a block of twice that anew for every layer
_WORTH_MEASURING = 2**20  # weights, on a CPU
# The rest of a card is for cuDNN's workspace, an attack's state and the allocator's gaps.
_USABLE = 0.6
# Copies of the largest activation that are alive at once: input, output, shortcut and their temporaries.
_LIVE_ACTIVATIONS = 6
_TRANSFORM_BYTES_PER_ELEMENT = 96
_LARGEST_ACTIVATION = 2**31  # bytes; larger ones gain no speed, and some kernels have 32-bit indices
_ASSUMED_BYTES_PER_ELEMENT = {False: 512, True: 2048}
# On paper, an A100 gets through these many bytes of activations, and back, in the few milliseconds that it takes to
# launch a pass. Larger models have more layers to launch, and the smallest are not worth more padding.
_BYTES_PER_CALL, _CALL_ROWS = 2**28, (8, 64)
# Besides plain lack of memory: cuDNN with no room for its workspace, and kernels with 32-bit indices.
_TOO_LARGE = (
    "out of memory",
    "can't allocate memory",
    "Failed to allocate memory",  # ONNX Runtime's, as are the next two
    "is smaller than requested bytes",
    "bad_alloc",
    "ALLOC_FAILED",
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
    "canUse32BitIndexMath",
    "32-bit index",
    "INT_MAX",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _TOO_LARGE)


class Attempt:
    """A context for work on `rows`, which ends quietly if memory runs out. Ask `has_fitted` after the block."""

    def __init__(self, rows: slice, device: torch.device) -> None:
        self._rows, self._device, self._refusal = rows, device, ""

    def __enter__(self) -> slice:
        return self._rows

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # Only the words are kept, since a traceback keeps the failed rows' tensors alive.
        if isinstance(error, ResourceError):  # of a single row inside, which may fit beside fewer others
            self._refusal = str(error)
        elif isinstance(error, Exception) and is_out_of_memory(error):
            reason = str(error).partition("\n")[0]
            self._refusal = (
                f"A single sample does not fit in the memory of {self._device} ({reason}). "
                "Free that memory, or use smaller inputs or half precision."
            )
        return bool(self._refusal)

    def has_fitted(self) -> bool:
        """If not, that memory is freed. For a single row that is an error."""
        if not self._refusal:
            return True
        if self._rows.stop - self._rows.start <= 1:
            raise ResourceError(self._refusal)
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return False


@dataclass(frozen=True)
class Footprint:
    """Bytes that a pass keeps for its gradient: per row in all, per row in its largest tensor, and for any batch."""

    saved: int
    largest: int
    fixed: int


def scaled(footprint: Footprint | None, factor: float) -> Footprint | None:
    return footprint and Footprint(int(footprint.saved * factor), int(footprint.largest * factor), footprint.fixed)


@dataclass
class Known:
    """What was learnt of one model on one device, by input elements per row. It outlives an engine."""

    footprints: dict[int, Footprint | None] = field(default_factory=dict)
    limits: dict[tuple[int, bool], int] = field(default_factory=dict)
    """Rows per chunk after memory ran out, without and with gradients."""
    weight_hashes: dict[Any, str] = field(default_factory=dict)
    """The last SHA-256 of the weights, under their checksums."""
    set_ups: dict[Any, Any] = field(default_factory=dict)
    """What the model checks found, for each set-up in which they ran."""


_KNOWN: dict[int, dict[Any, Known]] = {}


def known(model: object, *setting: Any) -> Known:
    """The notes on `model`, which go when it does. Nothing is written on the model itself."""
    if id(model) not in _KNOWN:
        try:
            weakref.finalize(model, _KNOWN.pop, id(model), None)
        except TypeError:  # it takes no weak reference
            return Known()
    return _KNOWN.setdefault(id(model), {}).setdefault(setting, Known())


def capacity(device: torch.device) -> int | None:
    """All bytes of a card, since what is free changes from run to run. None where memory does not size a chunk."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def is_large(weights: Iterable[Tensor]) -> bool:
    return sum(map(_count, weights)) >= _WORTH_MEASURING


def weight_bytes(model: nn.Module) -> int:
    return sum(_count(weight) * weight.element_size() for weight in compat.parameters(compat.modules(model)))


def _count(weight: Tensor) -> int:
    return 0 if compat.is_lazy(weight) else weight.numel()


def measure(forward: Callable[[Tensor], object], row: Tensor) -> Footprint | None:
    """From passes of two and of four copies of `row` `[1, ...]`. None for a model that keeps its graph to itself."""
    try:
        few, more = (_saved_bytes(forward, torch.cat([row.detach()] * count)) for count in (2, 4))
    except Exception:  # the first real pass explains what is wrong
        return None
    saved = (sum(more) - sum(few)) // 2
    if saved <= 2 * row.nbytes:
        return None
    largest = max((large - small) // 2 for small, large in zip(few, more, strict=False))
    return Footprint(saved, max(1, min(largest, saved)), max(0, sum(few) - 2 * saved))


def _saved_bytes(forward: Callable[[Tensor], object], x: Tensor) -> list[int]:
    storages: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(x.requires_grad_(x.is_floating_point()).clone())
    return [storage.nbytes() for storage in storages.values()]


def rows_on_card(memory: int, footprint: Footprint | None, row_elements: int, *, grad: bool) -> int:
    if footprint is None:
        rows = memory // (_ASSUMED_BYTES_PER_ELEMENT[grad] * row_elements)
    else:
        per_row = _LIVE_ACTIVATIONS * footprint.largest + _TRANSFORM_BYTES_PER_ELEMENT * row_elements
        rows = int(_USABLE * (memory - footprint.fixed)) // (per_row + grad * footprint.saved)
        rows = min(rows, _LARGEST_ACTIVATION // footprint.largest)
    return min(MAX_ROWS, rows - rows % 8 if rows > 16 else rows)  # tensor cores work on multiples of 8


def rows_per_call(footprint: Footprint | None, row_elements: int) -> int:
    saved = footprint.saved if footprint else _ASSUMED_BYTES_PER_ELEMENT[True] * row_elements
    return min(max(_BYTES_PER_CALL // saved, _CALL_ROWS[0]), _CALL_ROWS[1])


def rows_in_cache(footprint: Footprint | None, row_elements: int, *, grad: bool) -> int:
    # Gradients keep their activations, and models of large images are wide: both leave the cache sooner.
    heavy = grad or row_elements > _LARGE_ROW
    rows = min(MAX_ROWS, _CPU_ELEMENTS // (2 * row_elements if heavy else row_elements))
    if footprint is not None:
        rows = min(rows, max(2, _LARGEST_ON_HOST // footprint.largest))
    return rows - rows % 2  # threads share a few large rows evenly
