"""Where models live: choosing a device, and moving models there and back."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from torchstress.core.errors import InputError
from torchstress.core.turns import TURN
from torchstress.runtime import compat
from torchstress.runtime.adapters.find_modules import held, held_functions, plain_attributes

CPU = torch.device("cpu")


def model_device(model: object) -> torch.device | None:
    """The device of the first weight; None for a model without any."""
    if not isinstance(model, nn.Module):
        return None
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def data_device(data: object) -> torch.device:
    """Where a tensor is, or the first of a list or pair; the CPU for other data."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    return first.device if isinstance(first, Tensor) else CPU


def synchronize(device: torch.device) -> None:
    """Wait for all that is queued on `device`."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)


def _is_split(model: object) -> bool:
    """Whether its weights lie on several cards, as those of a model that no single one holds."""
    return isinstance(model, nn.Module) and len({weight.device for weight in model.parameters()} - {CPU}) > 1


def _is_movable(model: object) -> bool:
    """Not a function, which hides its weights; nor a module with such parts, or one that is split over cards."""
    if not isinstance(model, nn.Module) or _is_split(model):
        return False
    for module in model.modules():
        quantised = type(module).__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized"))
        if quantised or getattr(module, "is_cpu_only", False) or compat.has_fixed_device(module):
            return False
    own, calls = {id(tensor) for tensor in _tensors([model])}, held_functions(model)
    if calls and not own:
        return False
    behind = held(*calls)
    hidden = [*_tensors(behind), *(item for item in behind if isinstance(item, Tensor))]
    return all(id(tensor) in own or tensor.ndim == 0 for tensor in hidden)


def choose_device(
    requested: str | torch.device | None = None, model: object = None, *, data: torch.device = CPU
) -> torch.device:
    """The requested device; else the accelerator that the model is on; else CUDA if there is one; else the CPU.

    A model that cannot be moved stays where it is; if that cannot be seen, it runs where its `data` is.
    Under `torchrun` each process takes the card of its local rank.
    """
    if requested is None or requested == "auto":
        home = model_device(model)
        if home is not None and home.type != "cpu" and not ("LOCAL_RANK" in os.environ and home.index == 0):
            return home
        if model is not None and not _is_movable(model):
            return data if home is None else home
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(requested)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device is {requested!r}. Give 'cpu', 'cuda' or 'cuda:N', or leave it out.") from error
    if device.type != "cuda":
        if not getattr(getattr(torch, device.type, None), "is_available", lambda: True)():
            raise InputError(f"device is '{device}', but torch sees none. Leave it out to choose automatically.")
        return CPU if device.type == "cpu" else device
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= cards:
        raise InputError(
            f"device is '{device}', but torch sees {cards} CUDA devices. Leave it out to choose automatically."
        )
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % cards)
    # Else pinned memory and NCCL open a context on card 0 for every rank. A script that uses that card keeps it.
    if "LOCAL_RANK" in os.environ and not torch.cuda.memory_reserved(torch.cuda.current_device()):
        torch.cuda.set_device(device)
    return device


def _tensors(models: Iterable[object]) -> list[Tensor]:
    """Weights, buffers and the tensors that were never registered, alone or in a plain container, each once."""
    found: dict[int, Tensor] = {}
    modules = {id(m): m for model in models if isinstance(model, nn.Module) for m in model.modules()}
    listed = [
        value for module in modules.values() for value in plain_attributes(module) if isinstance(value, nn.Module)
    ]
    for module in [*modules.values(), *(m for value in listed for m in value.modules())]:
        for value in [*module.parameters(False), *module.buffers(False), *plain_attributes(module)]:
            if isinstance(value, Tensor):
                found[id(value)] = value
    return list(found.values())


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    if device == CPU and tensor.is_cuda:
        # Pinned, because a parked model is copied to the card again.
        return torch.empty_like(tensor, device=CPU, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=device.type == "cuda")


def _flatten_recurrent(model: nn.Module, moved: Iterable[Tensor]) -> None:
    """As `Module.to` does. Else cuDNN copies a recurrent layer's weights into one block on every call."""
    ids = set(map(id, moved))
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and ids.intersection(map(id, module.parameters())):
            module.flatten_parameters()


@contextmanager
def _retargeted(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Export writes the device of its example into a program: at every cast, and wherever a tensor is made."""

    def retarget(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    with ExitStack() as stack:
        for program in (module for module in model.modules() if isinstance(module, torch.fx.GraphModule)):
            nodes = filter(compat.is_operator, program.graph.nodes)
            calls = [(node, field, getattr(node, field)) for node in nodes for field in ("args", "kwargs")]
            if changed := [call for call in calls if map_aggregate(call[2], retarget) != call[2]]:
                stack.callback(program.recompile)
                for node, field, values in changed:
                    stack.callback(setattr, node, field, values)
                    setattr(node, field, map_aggregate(values, retarget))
                program.recompile()
        yield


@contextmanager
def placed(model: object, device: torch.device) -> Iterator[None]:
    """Run `model` on `device`. The original storage is kept, so there is no copy back and `.grad` is untouched."""
    if not isinstance(model, nn.Module) or (_is_split(model) and model_device(model) == device):
        yield
        return
    with TURN:
        originals = [(tensor, tensor.data) for tensor in _tensors([model]) if tensor.device != device]
        try:
            for tensor, data in originals:
                tensor.data = _copy_to(data, device)
            _flatten_recurrent(model, (tensor for tensor, _ in originals))
            with _retargeted(model, device), compat.lightning_device(model, device) if originals else nullcontext():
                yield
        finally:
            for tensor, data in originals:
                tensor.data = data


class ModelMemoryManager:
    """Keeps one model on the device and the rest on the CPU, and puts all of them back at the end.

    A model that cannot be moved, and shows no device of its own, runs on that of the `data`.
    """

    def __init__(
        self, models: Mapping[str, Any], device: str | torch.device | None = None, *, data: torch.device = CPU
    ) -> None:
        self.models = dict(models)
        # One that cannot be moved decides for all.
        self.device = choose_device(device, min(self.models.values(), key=_is_movable, default=None), data=data)
        self._parked: list[Tensor] = []

    def __enter__(self) -> Self:
        TURN.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for tensor in self._parked:
                tensor.data = _copy_to(tensor.data, self.device)
            for model in self.models.values():
                if isinstance(model, nn.Module):
                    _flatten_recurrent(model, self._parked)
            self._parked.clear()
        finally:
            TURN.__exit__()

    @contextmanager
    def use(self, name: str) -> Iterator[Any]:
        """Put one model on the device, after parking on the CPU any other that lives there."""
        model = self.models[name]
        if self.device != CPU:
            needed = {id(tensor) for tensor in _tensors([model])}
            for tensor in _tensors(other for other in self.models.values() if not _is_split(other)):
                if id(tensor) not in needed and tensor.device == self.device:
                    tensor.data = _copy_to(tensor.data, CPU)
                    self._parked.append(tensor)
        with placed(model, self.device):
            yield model
