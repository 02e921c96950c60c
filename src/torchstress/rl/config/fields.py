"""The types of a configuration's fields, whether it was typed in Python or came from a file, and their errors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np

from torchstress.core.errors import InputError, require, unknown

pydantic = require("pydantic", "rl")
Before, After, Field = pydantic.BeforeValidator, pydantic.AfterValidator, pydantic.Field

_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_TRUTHS = {"true": True, "false": False}
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def unquoted(value: Any) -> Any:
    """Text that spells a number, true or false becomes that value, also inside lists and dicts."""
    if isinstance(value, dict):
        return {key: unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unquoted(item) for item in value]
    if isinstance(value, str) and _DECIMAL.fullmatch(text := value.strip()):
        return int(text) if _WHOLE.fullmatch(text) else float(text)
    return _TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    """An array or a tensor as a number or a flat list."""
    return (value.reshape(-1) if np.ndim(value) else value).tolist() if hasattr(value, "tolist") else value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _give(fix: str, **limits: Any) -> Any:
    """`fix` ends the sentence "Give ..." in the field's error."""
    return Field(description=fix, **limits)


def one_of(*options: str) -> Any:
    return Annotated[Literal[options], _give(f"one of {', '.join(options)}")]


_plain, _WRITTEN = Before(lambda value: unquoted(_listed(value))), "written like 0.05 or 5e-2"
Number = Annotated[float, _give(f"a finite number, {_WRITTEN}", strict=True, allow_inf_nan=False), _plain]
Size = Annotated[Number, _give(f"a finite number of at least 0, {_WRITTEN}", ge=0)]
Positive = Annotated[Number, _give(f"a finite number above 0, {_WRITTEN}", gt=0)]
Probability = Annotated[Number, _give("a number from 0 to 1", ge=0, le=1)]
Whole = Annotated[int, _give("a whole number of at least 0", strict=True, ge=0), Before(_whole), _plain]
Count = Annotated[Whole, _give("a whole number of at least 1", ge=1)]
Flag = Annotated[bool, _give("true or false", strict=True), _plain]
Text = Annotated[str, _give("a name", strict=True)]
Pairs = Annotated[dict[Any, Any], _give("`key: value` pairs"), After(unquoted)]

_Numbers = Annotated[tuple[Number, ...], Field(min_length=1)]
_Sizes = Annotated[tuple[Size, ...], Field(min_length=1)]
Amount = Annotated[Number | _Numbers, _give(f"a finite number or a list of them, {_WRITTEN}"), _plain]
Sizes = Annotated[Size | _Sizes, _give(f"a finite number of at least 0 or a list of them, {_WRITTEN}"), _plain]
Setting = Annotated[Amount, Before(lambda value: float(value) if isinstance(value, bool) else value)]
Vector = Annotated[tuple[Number, Number, Number], _give("three numbers: x, y and z"), _plain]
Direction = Annotated[Literal["random_xy", "random_x"] | Vector, _give("random_xy, random_x or three numbers")]

_Position = Annotated[int, Field(strict=True, ge=0), Before(_listed)]
Entity = Annotated[Text | _Position, _give("one name, or one position counted from 0")]
Entities = Annotated[
    tuple[Entity, ...],
    _give("names, or positions counted from 0", min_length=1),
    Before(lambda value: value if isinstance(value, list | tuple) else [value]),
]


class Schema:
    """Keys with their `(type, default)`. One whose default is `...` is required, and one that is None is left out."""

    def __init__(self, **keys: tuple[Any, Any]) -> None:
        self.keys = keys

    @cached_property
    def _model(self) -> Any:
        return pydantic.create_model("Schema", __config__={"extra": "forbid"}, **self.keys)

    def read(self, given: Any, what: str = "", *, partial: bool = False) -> dict[str, Any]:
        """The checked values with their defaults. With `partial`, keys may be missing; nothing is then returned."""
        unset = {key for key, (_, default) in self.keys.items() if default is None or default is ...}
        given = {key: value for key, value in mapping(given, what).items() if not (value is None and key in unset)}
        try:
            return {key: value for key, value in vars(self._model.model_validate(given)).items() if value is not None}
        except pydantic.ValidationError as error:
            faulty = [fault["loc"][0] for fault in error.errors()]
        for key in faulty:  # first, since a misspelt key is why another is missing
            if key not in self.keys:
                raise unknown(f"key of {what}", key, self.keys)
        for key in faulty:
            if key in given:
                fix = self._model.model_fields[key].description
                raise InputError(f"{key}{what and ' of '}{what} is {given[key]!r:.80}. Give {fix}.")
            if not partial:
                raise InputError(f"The key {key!r} is missing from {what}. Add it.")
        return {}


_COUNTS = Schema(seed=(Whole, None), num_envs=(Count, None), episodes=(Count, None), max_episode_steps=(Count, None))


def count(value: Any, name: str) -> Any:
    """One argument, read as it would be from a file. None stays None."""
    return _COUNTS.read({name: value}).get(name)


def mapping(value: Any, what: str) -> dict[str, Any]:
    """A copy. None is an empty mapping, as `params:` alone is in YAML."""
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"Expected {what} as `key: value` pairs, but found {value!r:.80}.")
    return dict(value or {})


@contextmanager
def located(place: object) -> Iterator[None]:
    """Say where an input error arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__
