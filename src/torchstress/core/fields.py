"""A result's declared fields: attributes that stand for what it stores, as in `omega = Array()`."""

from typing import Any, Generic, TypeVar

from torch import Tensor

_REQUIRED: Any = object()
_Value = TypeVar("_Value")


class Field(Generic[_Value]):
    """An entry of the result's metadata, under the attribute's own name or `key`."""

    store = "metadata"

    def __init__(self, default: _Value = _REQUIRED, *, key: str = "") -> None:
        self.default, self.key = default, key

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = self.key or name

    def __get__(self, result: object, owner: type | None = None) -> _Value:
        if result is None:
            return self  # type: ignore[return-value]
        entries = getattr(result, self.store)
        return entries[self.key] if self.default is _REQUIRED else entries.get(self.key, self.default)

    def __set__(self, result: object, value: _Value) -> None:
        getattr(result, self.store)[self.key] = value


class Array(Field[Tensor]):
    store = "arrays"


class Axis(Field[list[_Value]]):
    store = "axes"


class Part(Field[_Value]):
    store = "parts"
