"""What Python sees of the card: a tensor's device, copies to and fro, and calls that name a device."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.card import recurrent
from tests.support.card.kernels import Kernels
from tests.support.card.state import CARDS, DEVICE, HOST, is_on_card, storage_of, tensors_in

_ON_CARD = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
# These run no kernel. They are most of all calls, so it pays to let them pass.
_QUESTIONS = {"__set__", "__len__", "__hash__", "size", "dim", "numel", "is_floating_point", "is_inference"}
_DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "uniform_", "normal_", "bernoulli"}


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not CARDS or name in _QUESTIONS or name == "_parse_to":  # a thread may outlive its card
            return func(*args, **kwargs)
        return _SPECIAL.get(name, _call)(CARDS[-1], func, *args, **kwargs)


def _is_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _device_of(tensor):
    return DEVICE if is_on_card(tensor) else tensor.device


def _call(card, func, /, *args, **kwargs):
    name, device = getattr(func, "__name__", ""), kwargs.get("device")
    given = tensors_in([*args, *kwargs.values()])
    if not (any(map(is_on_card, given)) if device is None else _is_card(device)):
        if name in _DRAWS:
            card.draw_on_host()
        pin = kwargs.pop("pin_memory", False)
        return _pinned(func(*args, **kwargs)) if pin else func(*args, **kwargs)
    if kwargs.get("generator") not in (None, card.generator):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    with Kernels(card, name), _autocast():
        if device is None:
            return func(*args, **kwargs)
        for tensor in tensors_in([made := func(*args, **kwargs | {"device": HOST})]):
            card.hold(tensor)
        return made


def _autocast():
    if not torch.is_autocast_enabled("cuda"):
        return nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"), cache_enabled=False)


def _attribute(card, getter, tensor, /):
    name = getattr(getter.__self__, "__name__", "")
    if name in _ON_CARD and is_on_card(tensor):
        return _ON_CARD[name]
    return _beside(card, getter(tensor), tensor) if name == "grad" else getter(tensor)


def _beside(card, gradient, leaf):
    """A backward pass runs on one device from end to end, so its results are put where they belong."""
    if gradient is not None and is_on_card(leaf):
        card.hold(gradient)
    elif gradient is not None and is_on_card(gradient):
        del storage_of(gradient).on_card
    return gradient


def _grad(card, func, outputs, inputs, /, *args, **kwargs):
    gradients = _call(card, func, outputs, inputs, *args, **kwargs)
    return tuple(_beside(card, gradient, leaf) for gradient, leaf in zip(gradients, inputs, strict=True))


def _moved(card, x, device, dtype=None, *, non_blocking=False, copy=False, memory_format=None):
    to_card = _is_card(device)
    if crosses := to_card != is_on_card(x):
        card.copy(non_blocking)
    options = {"dtype": dtype, "copy": copy or crosses, "memory_format": memory_format or torch.preserve_format}
    if not to_card:
        return x.to(device, **options)
    with Kernels(card):
        return card.hold(x.to(HOST, **options))


def _to(card, _, x, /, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = _device_of(args[0]), args[0].dtype, *args[1:]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    return _moved(card, x, device or _device_of(x), dtype, non_blocking=non_blocking, copy=copy, memory_format=layout)


def _from_data(card, func, /, *args, device=None, **kwargs):
    """`torch.tensor` and its kin build on the host, unless they are given a tensor."""
    if isinstance(args[0], Tensor):
        device = _device_of(args[0]) if device is None else device
    if isinstance(args[-1], Tensor) and is_on_card(args[-1]):
        return _moved(card, _call(card, func, *args, **kwargs), device)
    if any(map(is_on_card, tensors_in(args[-1:]))):
        card.wait("tensor")
    pin = kwargs.pop("pin_memory", False)
    if device is None or not _is_card(device):
        made = func(*args, device=device, **kwargs)
        return _pinned(made) if pin else made
    needs_grad = kwargs.pop("requires_grad", False)
    made = _moved(card, func(*args, **kwargs), device)
    return made.requires_grad_() if needs_grad else made


def _numpy(card, func, x, /, *args, **kwargs):
    if is_on_card(x):
        if not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
        x = _moved(card, x, HOST)
    return func(x, *args, **kwargs)


def _read(card, func, x, /, *args, **kwargs):
    if is_on_card(x):
        card.wait(func.__name__)
    return func(x, *args, **kwargs)


def _deep_copy(card, func, x, memo, /):
    return card.hold(func(x, memo)) if is_on_card(x) else func(x, memo)


def _recurrent(card, func, /, *args):
    recurrent.check(args, made := _call(card, func, *args))
    return made


def _pinned(tensor):
    storage_of(tensor).is_page_locked = True
    return tensor


_SPECIAL = {
    "__get__": _attribute,
    "grad": _grad,
    **dict.fromkeys(("to", "to.device"), _to),
    "to.dtype_layout": lambda card, _, x, layout=None, **options: _to(card, None, x, **options),
    "cuda": lambda card, _, x, device=None, non_blocking=False: _moved(card, x, DEVICE, non_blocking=non_blocking),
    "cpu": lambda card, _, x, **options: _moved(card, x, HOST, **options),
    "type_as": lambda card, _, x, other: _moved(card, x, _device_of(other), other.dtype),
    "get_device": lambda card, func, x: 0 if is_on_card(x) else func(x),
    "pin_memory": lambda card, _, x: _pinned(x.clone()),
    "is_pinned": lambda card, _, x: hasattr(storage_of(x), "is_page_locked"),
    "record_stream": lambda *_: None,
    "_cudnn_rnn_flatten_weight": lambda card, _, weights, *__: _call(card, recurrent.flatten, weights),
    **dict.fromkeys(recurrent.LAYERS, _recurrent),
    "__deepcopy__": _deep_copy,
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor"), _from_data),
    **dict.fromkeys(("numpy", "__array__"), _numpy),
    **dict.fromkeys(("tolist", "__repr__", "__reduce_ex__"), _read),
}
