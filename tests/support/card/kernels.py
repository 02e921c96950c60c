"""The operators behind one call on the card: which CUDA refuses, which wait for it, and the memory that they take."""

from contextlib import contextmanager
from functools import cache

import torch
from torch import Tag
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from tests.support.card import rounding
from tests.support.card.state import is_on_card, storage_of, tensors_in

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_HOST_SCALARS = {aten.fill, aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_, aten.floor_divide}
_TAKE_NO_HOST_SCALARS = {aten.clamp, aten.clamp_}
_TAKE_HOST_LENGTHS = {aten._pack_padded_sequence, aten._ctc_loss}
# What a CPU has and CUDA lacks.
_LACKING = {aten.histogram, aten._histogramdd_bin_edges, aten._histogramdd_from_bin_cts}
_NEED_FLOATS = {
    *(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.dot, aten.mv, aten.convolution),
    *(aten.avg_pool2d, aten.max_pool2d_with_indices, aten.upsample_bilinear2d, aten.upsample_bicubic2d),
    *(aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa),
}
_WAIT = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}


class Kernels(TorchDispatchMode):
    def __init__(self, card, call=""):
        self.card, self.call = card, call

    # It is entered for every call, in any thread. The base class would also set global flags for the compiler.
    def __enter__(self):
        _push_mode(self)

    def __exit__(self, *_):
        _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper for that is slow

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        card, kwargs = self.card, kwargs or {}
        given = tensors_in([*args, *kwargs.values()])
        on_host = [tensor for tensor in given if not is_on_card(tensor)]
        if not on_host and not card.graph and _is_ordinary(op):
            for tensor in tensors_in([made := op(*args, **kwargs)]):
                card.hold(tensor)
            return made
        if op is aten.lift_fresh.default and args[0].ndim:  # a list, as in x[[0, 2]]
            card.copy()
            return card.hold(args[0])
        if given and len(on_host) == len(given):
            return op(*args, **kwargs)
        # A backward pass is not told where its graph crossed from the host.
        if on_host and self.call not in ("grad", "backward"):
            _check_mixing(card, op, args, kwargs, on_host)
        _check_kernel(op, given)
        if _waits(op, args, kwargs) and not (self.call == "one_hot" and op is aten._local_scalar_dense.default):
            card.wait(op.overloadpacket.__name__)
        made = card.graph.record(op, args, kwargs) if card.graph else run(card, op, args, kwargs)
        kept = [storage_of(tensor) for tensor in on_host]
        for place, tensor in enumerate(tensors_in([made])):
            is_lengths = place and op is aten._pack_padded_sequence.default
            if not is_lengths and not any(storage_of(tensor) is storage for storage in kept):
                card.hold(tensor)
        return made


@cache
def _is_ordinary(op):
    """Whether it does on a card just what it does on a CPU."""
    tags = {Tag.nondeterministic_seeded, Tag.dynamic_output_shape, Tag.data_dependent_output}
    is_listed = op in rounding.OPERATORS or op.overloadpacket in _INDEXING | _WAIT
    return not (is_listed or tags & set(op.tags) or op.overloadpacket in _LACKING | _NEED_FLOATS)


def run(card, op, args, kwargs):
    if Tag.nondeterministic_seeded in op.tags:
        with _drawing_from(card.generator):
            return op(*args, **kwargs)
    return rounding.as_on_a_card(op, args, kwargs)


@contextmanager
def _drawing_from(generator):
    """Not every random operator takes a generator."""
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


def _check_mixing(card, op, args, kwargs, on_host):
    kind = op.overloadpacket
    if kind is aten.copy_:
        return card.copy(args[2] if len(args) > 2 else kwargs.get("non_blocking", False))
    if kind in _INDEXING:
        if not is_on_card(args[0]) and any(map(is_on_card, tensors_in(args[1]))):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if kind is aten.index or is_on_card(args[2]) == is_on_card(args[0]) or not args[2].ndim:
            return None if _is_masked_fill(op, args) else card.copy()
    takes_scalars = (Tag.pointwise in op.tags or kind in _TAKE_HOST_SCALARS) and kind not in _TAKE_NO_HOST_SCALARS
    writes_to_host = op._schema.is_mutable and any(tensor is args[0] for tensor in on_host)
    if kind in _TAKE_HOST_LENGTHS or (takes_scalars and not writes_to_host and not any(t.ndim for t in on_host)):
        return None
    raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! (in {op})")


def _is_masked_fill(op, args):
    """`x[mask] = 1.0`, the one assignment by a mask that need not count it."""
    index = tensors_in(args[1])
    is_mask = len(index) == 1 and index[0].dtype == torch.bool and is_on_card(index[0])
    return is_mask and op.overloadpacket is not aten.index and not args[2].ndim and not is_on_card(args[2])


def _waits(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1])) and not _is_masked_fill(op, args)
    if Tag.dynamic_output_shape in op.tags:
        return kwargs.get("output_size") is None
    return Tag.data_dependent_output in op.tags or op.overloadpacket in _WAIT


def _check_kernel(op, given):
    if op.overloadpacket in _LACKING:
        raise NotImplementedError(f"Could not run '{op}' with arguments from the 'CUDA' backend.")
    if op.overloadpacket in _NEED_FLOATS and not (given[0].is_floating_point() or given[0].is_complex()):
        raise NotImplementedError(f"'{op}' is not implemented on CUDA for {given[0].dtype}")
