"""Every target and mode of a shift, with the parameters that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torchstress.rl.config import fields
from torchstress.rl.config.fields import Amount, Count, Entity, Number, Positive, Probability, Size, Sizes, Whole


@dataclass(frozen=True)
class Mode:
    """At size `s`, each parameter in `size` is `centre + sign * s`. At size `neutral` the shift changes nothing."""

    params: Mapping[str, tuple[Any, Any]]
    """The keys of its `Schema`."""
    size: Mapping[str, int] = field(default_factory=dict)
    unit: str = "eps"
    neutral: float | None = 0.0
    centre: float = 0.0
    scheduled: bool = True

    @cached_property
    def schema(self) -> fields.Schema:
        return fields.Schema(**self.params)

    def default(self, key: str) -> Any:
        return self.params[key][1]


def _taking(modes: dict[str, Mode], **params: tuple[Any, Any]) -> dict[str, Mode]:
    return {name: replace(mode, params={**mode.params, **params}) for name, mode in modes.items()}


_SYMMETRIC = {"low": -1, "high": 1}
_NOISE = {
    "gauss": Mode({"mu": (Amount, 0.0), "sigma": (Sizes, 0.05)}, {"sigma": 1}),
    "uniform": Mode({"low": (Amount, ...), "high": (Amount, ...), "range": (Sizes, None)}, _SYMMETRIC),
    "shift": Mode({"shift": (Amount, ...)}, {"shift": 1}),
}
_SENSOR_ERRORS = {
    "relative": Mode({"frac": (Size, 0.05), "ref_std": (Sizes, None)}, {"frac": 1}, "fraction"),
    "bias": Mode({"low": (Amount, -0.05), "high": (Amount, 0.05), "sigma": (Sizes, None)}, _SYMMETRIC),
}
_ATTACK = Mode({"eps": (Sizes, 0.05), "steps": (Count, 10), "restarts": (Count, 16), "actor": (Any, None)}, {"eps": 1})
KINDS = {
    "oppose": Mode({"eps": (Size, 0.2)}, {"eps": 1}),
    "rotate": Mode({"degrees": (Number, 60.0)}, {"degrees": 1}, "degrees"),
    "oppose_goal": Mode({"eps": (Size, 1.0)}, {"eps": 1}, "fraction"),
}
_SLIPS = {
    "random": Mode({"prob": (Probability, 0.1)}, {"prob": 1}, "probability"),
    "sticky": Mode({"prob": (Probability, 0.25)}, {"prob": 1}, "probability"),
}

_RESAMPLE = {"resample": (fields.one_of("episode", "step"), "episode")}
_RELEASE = {"release": (fields.one_of("interval", "shift"), "interval")}
_LATENCY = {
    "fixed": Mode({"steps": (Whole, ...)}, {"steps": 1}, "steps", scheduled=False),
    "buffer": Mode({"low": (Whole, 0), "high": (Whole, 1), **_RESAMPLE}, {"high": 1}, "steps", scheduled=False),
    "substep": Mode({"lambda_low": (Positive, 125.0), "lambda_high": (Positive, 1000.0), "dt0": (Positive, None)}),
    "interp": Mode(
        {"low": (Size, 0.0), "high": (Size, 0.0), **_RESAMPLE, "control_dt": (Positive, 1.0)},
        {"low": 1, "high": 1},
        "seconds",
    ),
    "delay": Mode({"steps": (Count, 1), **_RELEASE}, {"steps": 1}, "steps", scheduled=False),
}

_DRAW = {"operation": (fields.one_of("scale", "set"), "scale"), "nominal": (Number, None)}
_VALUES = {
    "scale": Mode({"factor": (Number, 1.0)}, {"factor": 1}, "factor", neutral=1.0),
    "set": Mode({"value": (fields.Setting, ...)}, {"value": 1}, "value", None, scheduled=False),
    "translate": Mode({"offset": (fields.Vector, ...)}),
    "gauss": Mode({"mu": (Number, 1.0), "sigma": (Size, 0.1), **_DRAW}, {"sigma": 1}, "spread"),
    "uniform": Mode({"low": (Number, 0.8), "high": (Number, 1.2), **_DRAW}, _SYMMETRIC, "spread", centre=1.0),
    "loguniform": Mode({"low": (Positive, 0.8), "high": (Positive, 1.2), **_DRAW}, _SYMMETRIC, "spread", centre=1.0),
}
_EDITS = _taking(_VALUES, param=(fields.Text, ...), index=(Entity, None))
_PUSH = {
    "body": (Entity, "torso"),
    "interval": (Count, 200),
    "duration": (Count, 10),
    "force": (Size, 50.0),
    "direction": (fields.Direction, "random_xy"),
}
_STATE_NOISE = Mode(
    {"q_sigma": (Size, 0.0), "v_sigma": (Size, 0.0), "sigma": (Size, None)}, {"q_sigma": 1, "v_sigma": 1}
)
_GEOMS = {
    "geom_prefix": (fields.Entities, None),
    "geoms": (fields.Entities, None),
    "geom": (Entity, None),
    "degrees": (Number, 0.0),
}
_TINT = {"saturation": (Probability, 0.85), "value": (Probability, 1.0)}
_COLOURS = {
    "hue": Mode(_GEOMS, {"degrees": 1}, "degrees"),
    "tint": Mode({**_GEOMS, **_TINT}, {"degrees": 1}, "degrees", neutral=None),
    "swap": Mode({"geom_a": (Entity, ...), "geom_b": (Entity, ...)}),
}

MODES: dict[str, dict[str, Mode]] = {
    "observation": {"adversarial": _ATTACK, **_taking(_NOISE | _SENSOR_ERRORS, keys=(fields.Entities, None))},
    # "adversarial" stands for one of KINDS.
    "action": {"adversarial": Mode({}), **_taking(KINDS | _NOISE, clip_first=(fields.Flag, None)), **_SLIPS},
    "dynamics": {**_EDITS, "push": Mode(_PUSH, {"force": 1}, "newtons")},
    "transition": {"gauss": _STATE_NOISE},
    "latency": _LATENCY,
    "reward": {**_NOISE, "delay": _LATENCY["delay"]},
    "cost": _taking(_NOISE, info_key=(fields.Text, "cost")),
    "appearance": {**_COLOURS, **_EDITS},
}
