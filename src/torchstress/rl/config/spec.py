"""Declaring a shift, and checking its parameters."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from torchstress.core.errors import InputError, unknown
from torchstress.rl.config import fields
from torchstress.rl.config.modes import KINDS, MODES, Mode
from torchstress.rl.config.schedules import Schedule

_RANGE = 0.1
_REACH = fields.Schema(range=(fields.Sizes, ...))
_SHIFT = fields.Schema(
    target=(fields.Text, ...), mode=(fields.Text, ...), params=(fields.Pairs, None), schedule=(Any, None)
)


@dataclass(frozen=True)
class ShiftSpec:
    """One shift: what it acts on, how, with which parameters, and how its intensity follows the episode.

    It is checked when an environment is built from it. docs/rl.md lists every mode with its parameters.

    Args:
        target: "observation", "action", "dynamics", "transition", "latency", "reward", "cost" or "appearance".
        mode: How the target is changed, such as "gauss", "adversarial", "scale" or "fixed".
        params: The mode's parameters by name, in the task's own units.
        schedule: A multiplier on the intensity by step of the episode, such as `{"type": "linear", "t1": 500}`.

    Examples:
        >>> by_kind = ShiftSpec("action", "adversarial", {"kind": "oppose", "eps": 0.2})
        >>> resolve(by_kind) == resolve(ShiftSpec("action", "oppose"))
        True
    """

    target: str
    mode: str
    params: Mapping[str, Any] = field(default_factory=dict)
    schedule: Mapping[str, Any] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        # Gymnasium deep-copies an environment's spec; the actor in it stays the caller's own.
        return replace(self)


@dataclass(frozen=True)
class Resolved:
    """A checked shift: `kind` has become the mode, and every parameter has its value."""

    target: str
    mode: str
    params: dict[str, Any]
    schedule: Schedule
    actor: Any = None

    @property
    def is_attack(self) -> bool:
        return self.mode == "adversarial"

    @property
    def kind(self) -> Mode:
        return MODES[self.target][self.mode]

    @property
    def in_simulator(self) -> bool:
        """It edits the simulator, and not what passes between that and the policy."""
        return self.target in ("dynamics", "transition", "appearance") or self.mode == "substep"

    def record(self) -> dict[str, Any]:
        params = {key: list(value) if isinstance(value, tuple) else value for key, value in self.params.items()}
        return {"target": self.target, "mode": self.mode, "params": params, "schedule": asdict(self.schedule)}

    @property
    def size(self) -> float | None:
        """The place of this shift on the curve of its mode; None where it has none."""
        kind = self.kind
        values: list[Any] = [self.params.get(key) for key in kind.size]
        if not values or any(not isinstance(value, int | float) for value in values) or self.off_centre:
            return None
        sizes = [sign * (value - kind.centre) for sign, value in zip(kind.size.values(), values, strict=True)]
        return float(f"{sizes[-1]:.12g}") if math.isclose(sizes[0], sizes[-1]) else None

    @property
    def off_centre(self) -> bool:
        """It changes the task even at the neutral size."""
        shown = ["mu", "operation", *(["low"] if self.mode == "buffer" else [])]
        return any(self.params[key] != self.kind.default(key) for key in shown if key in self.params)


def as_specs(shifts: Any) -> tuple[ShiftSpec, ...]:
    """Specs from a list of specs or of their dicts."""
    if isinstance(shifts, ShiftSpec | Mapping):
        shifts = [shifts]
    if shifts is not None and (isinstance(shifts, str) or not isinstance(shifts, Iterable)):
        raise InputError(f"shifts is {shifts!r}. Give a list of shifts, each with a target and a mode.")
    return tuple(item if isinstance(item, ShiftSpec) else _from_dict(item) for item in shifts or ())


def _from_dict(item: Any) -> ShiftSpec:
    given = _SHIFT.read(item, "a shift")
    params = given.get("params", {})
    spec = ShiftSpec(given["target"], given["mode"], params, fields.unquoted(given.get("schedule")))
    # A bad parameter is named at once; a target, mode or kind is judged when the environment is built.
    if spec.mode in MODES.get(spec.target, ()) and str(params.get("kind", "oppose")) in KINDS:
        mode, params = _mode_and_params(spec)
        MODES[spec.target][mode].schema.read(params, f"{spec.target} {mode}", partial=True)  # a grid may give the size
        Schedule.parse(spec.schedule)
    return spec


def _mode_and_params(spec: ShiftSpec) -> tuple[str, dict[str, Any]]:
    """The mode, and the parameters that are given, with every shorthand written out."""
    target, mode, params = str(spec.target), str(spec.mode), fields.mapping(spec.params, "params")
    if target not in MODES:
        raise unknown("target", target, MODES)
    if mode not in MODES[target]:
        raise unknown(f"{target} mode", mode, MODES[target])
    if (target, mode) == ("action", "adversarial") and (mode := str(params.pop("kind", "oppose"))) not in KINDS:
        raise unknown("kind", mode, KINDS)
    if mode == "shift" and "value" in params and "shift" not in params:
        params["shift"] = params.pop("value")
    kind = MODES[target][mode]
    params = {k: v for k, v in params.items() if v is not None or k not in kind.params or kind.default(k) is not None}
    if "range" in params and "range" in kind.params:
        params = _symmetric(_REACH.read({"range": params.pop("range")}, f"{target} {mode}")["range"]) | params
    if target == "transition" and "sigma" in params:
        params = dict.fromkeys(("q_sigma", "v_sigma"), params.pop("sigma")) | params
    return mode, params


def _symmetric(reach: Any) -> dict[str, Any]:
    return {"low": np.negative(reach).tolist(), "high": reach}


def resolve(spec: ShiftSpec) -> Resolved:
    mode, given = _mode_and_params(spec)
    what, kind = f"{spec.target} {mode}", MODES[spec.target][mode]
    if "range" in kind.params and not {"low", "high"} & given.keys():
        given |= _symmetric(_RANGE)
    params = kind.schema.read(given, what)
    if mode == "bias" and np.any(params.get("sigma", 0)):
        if {"low", "high"} & given.keys():
            raise InputError(f"{what} has both sigma and bounds. Give sigma for a normal draw, or low and high.")
        del params["low"], params["high"]
    actor = params.pop("actor", None)
    _check_together(params, what)
    return Resolved(spec.target, mode, params, Schedule.parse(spec.schedule), actor)


def _check_together(params: dict[str, Any], what: str) -> None:
    per_component = [params.get(key) for key in ("mu", "sigma", "low", "high")]
    if len({len(value) for value in per_component if isinstance(value, tuple)}) > 1:
        raise InputError(f"The lists in {what} differ in length. Give one value per component in each.")
    for low, high in (("low", "high"), ("lambda_low", "lambda_high")):
        if low in params and np.any(np.greater(params[low], params[high])):
            raise InputError(f"{what} has {low} {params[low]} above {high} {params[high]}. Swap them.")
    if params.get("operation") == "set" and "nominal" not in params:
        raise InputError(f"{what} with operation 'set' needs nominal, the value at a multiplier of 0. Add it.")
    if params.get("direction") == (0, 0, 0):
        raise InputError(f"The direction of {what} points nowhere. Give a vector that is not zero.")
    if params.get("duration", 0) > params.get("interval", math.inf):
        raise InputError(f"{what} lasts longer than its interval, so pushes would overlap. Lower duration.")


def sized(spec: ShiftSpec, size: float) -> ShiftSpec:
    """`spec` at the given size, unless it has none or states its own: then `spec` itself."""
    mode, params = _mode_and_params(spec)
    kind = MODES[spec.target][mode]
    if not kind.size or any(key in params for key in kind.size) or (mode == "bias" and "sigma" in params):
        return spec
    params.update({key: kind.centre + sign * size for key, sign in kind.size.items()})
    return ShiftSpec(spec.target, mode, params, spec.schedule)
