"""The tensor in what a model returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torchstress.core.errors import InputError

Model = Callable[[Tensor], Any]
Forward = Callable[[Tensor], Tensor]

USUAL_NAMES = ("logits", "out")  # those of transformers and of torchvision


def unwrap_output(output: Any, names: Sequence[str] = ()) -> Tensor:
    """The output itself, its part with one of the `names` or else with a usual one, or its only tensor."""
    if isinstance(output, Tensor):
        return output
    part = output.get if isinstance(output, Mapping) else lambda name: getattr(output, name, None)
    named = [name for name in names if part(name) is not None]
    named = named or [name for name in USUAL_NAMES if part(name) is not None][:1]
    if not named and isinstance(output, Mapping):
        named = [name for name, value in output.items() if isinstance(value, Tensor)] or list(output)
    if len(named) > 1:
        raise InputError(
            f"The model returned the outputs {named}, and which one to measure is not clear. "
            f"Wrap it so that it returns only that one, as in lambda x: model(x)[{named[0]!r}]."
        )
    output = part(named[0]) if named else output
    if isinstance(output, tuple | list) and output:
        tensors = [item for item in output if isinstance(item, Tensor)]
        if len(tensors) > 1:
            raise InputError(
                f"The model returned {len(tensors)} tensors, of shapes {[list(item.shape) for item in tensors]}. "
                "Wrap it so that it returns only the one to measure, or an object with a .logits field."
            )
        output = tensors[0] if tensors else output[0]
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}. Return a tensor, or an object with a .logits field."
        )
    return output


def unwrapping(model: Model, names: Sequence[str] = ()) -> Forward:
    """`model` as a function that returns a tensor."""
    return lambda x: unwrap_output(model(x), names)
