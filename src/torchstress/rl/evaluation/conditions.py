"""A grid: one task, its episodes, and the conditions to play them under."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from torchstress.core.errors import InputError
from torchstress.rl.config import fields
from torchstress.rl.config.schedules import Schedule
from torchstress.rl.config.spec import Resolved, ShiftSpec, as_specs, resolve, sized
from torchstress.rl.config.yaml_file import read_yaml
from torchstress.rl.envs.building import CONFIG, RobustConfig

_GRID = fields.Schema(
    **CONFIG.keys, episodes=(fields.Count, None), conditions=(Any, None), reference_returns=(fields.Amount, None)
)
_CONDITION = fields.Schema(name=(Any, None), shifts=(Any, None), eps=(fields.Sizes, None), factors=(fields.Sizes, None))
_EPISODES = 20
_MOST_EPISODES = 10**6
# The returns of a random and of an expert policy in D4RL (Fu et al. 2020), for episodes of 1,000 steps.
_D4RL = {
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.18, 12135.0),
    "Hopper": (-20.27, 3234.3),
    "Walker2d": (1.63, 4592.3),
}


@dataclass(frozen=True)
class Condition:
    """`curve` names the conditions that differ only in `eps`, their size; it is None for one that is on no curve.

    `unit` says what that size is, and at the size `neutral` the curve meets the clean return.
    """

    name: str
    shifts: tuple[Resolved, ...] = ()
    curve: str | None = None
    eps: float | None = None
    unit: str = "eps"
    neutral: float | None = None

    def record(self) -> dict[str, Any]:
        place = {"curve": self.curve, "eps": self.eps, "unit": self.unit, "neutral": self.neutral}
        return {**place, "shifts": [shift.record() for shift in self.shifts]}


def as_episodes(episodes: Any) -> int:
    if (count := fields.count(episodes, "episodes")) > _MOST_EPISODES:
        raise InputError(
            f"episodes is {count:,}, and the limit is {_MOST_EPISODES:,} per condition. Papers use 10 to 100."
        )
    return count


@dataclass(frozen=True)
class EvaluationGrid:
    """The first condition has no shifts: every other is compared with it."""

    env_id: Any
    env_kwargs: dict[str, Any]
    episodes: int
    seed: int
    conditions: list[Condition]
    reference_returns: tuple[float, ...] | None
    """The returns that score 0 and 100."""

    @classmethod
    def read(cls, source: Any) -> Self:
        if isinstance(source, str | os.PathLike):
            with fields.located(source):
                return cls._from_dict(read_yaml(source))
        return cls._from_dict(vars(source) if isinstance(source, RobustConfig) else source)

    @classmethod
    def _from_dict(cls, grid: Any) -> Self:
        given = _GRID.read(grid, "the grid")
        if given.get("shifts") and given.get("conditions"):
            raise InputError("The grid has both shifts and conditions. Move the shifts into a condition.")
        entries = given.get("conditions") or [{"shifts": given.get("shifts")}]
        if isinstance(entries, Mapping):
            entries = [{"name": name, "shifts": shifts} for name, shifts in entries.items()]
        if not isinstance(entries, list | tuple):
            raise InputError(f"conditions is {entries!r}. Give a list, each entry with a name and shifts.")
        conditions = []
        for position, entry in enumerate(entries, start=1):
            with fields.located(f"Condition {position}"):
                conditions += _expand(entry)
        env_kwargs = given.get("env_kwargs", {})
        return cls(
            given["env_id"],
            env_kwargs,
            as_episodes(given.get("episodes", _EPISODES)),
            given.get("seed", 0),
            _with_baseline(conditions),
            _reference_returns(given.get("reference_returns"), given["env_id"], env_kwargs),
        )


def _reference_returns(given: Any, env_id: Any, env_kwargs: dict[str, Any]) -> tuple[float, ...] | None:
    if given is None:
        is_standard = isinstance(env_id, str) and env_kwargs in ({}, {"max_episode_steps": 1000})
        return _D4RL.get(env_id.partition("-v")[0]) if is_standard else None
    if not (isinstance(given, tuple) and len(given) == 2 and given[0] < given[1]):
        raise InputError(f"reference_returns is {given!r}. Give the returns that score 0 and 100, the lower first.")
    return given


def _expand(entry: Any) -> list[Condition]:
    given = _CONDITION.read(entry, "a condition")
    specs, name = as_specs(given.get("shifts")), given.get("name")
    if len(swept := [key for key in ("eps", "factors") if key in given]) == 2:
        raise InputError("eps and factors are two names for the sizes of a condition. Keep one.")
    if swept:
        return _sweep(name, specs, given[swept[0]])
    shifts = tuple(map(resolve, specs))
    name = str(name or " + ".join(_label(shift, with_size=True) for shift in shifts) or "clean")
    if len(shifts) == 1 and shifts[0].size is not None and shifts[0].actor is None:
        return [Condition(name, shifts, _label(shifts[0], with_size=False), shifts[0].size, *_axis(shifts, [True]))]
    return [Condition(name, shifts)]


def _sweep(name: Any, specs: tuple[ShiftSpec, ...], sizes: float | tuple[float, ...]) -> list[Condition]:
    swept = [sized(spec, 0) is not spec for spec in specs]
    if not any(swept):
        raise InputError("eps has no shift to act on. Leave the size out of the params of each shift to sweep.")
    conditions = []
    for size in sizes if isinstance(sizes, tuple) else [sizes]:
        shifts = tuple(resolve(sized(spec, size)) for spec in specs)
        curve = str(name or " + ".join(_label(s, with_size=not free) for s, free in zip(shifts, swept, strict=True)))
        conditions.append(Condition(f"{curve} {size:.10g}", shifts, curve, size, *_axis(shifts, swept)))
    return conditions


def _axis(shifts: tuple[Resolved, ...], swept: list[bool]) -> tuple[str, float | None]:
    """What the size of these shifts is, and the size at which none of them changes anything."""
    kinds = [shift.kind for shift, free in zip(shifts, swept, strict=True) if free]
    units, neutrals = {kind.unit for kind in kinds}, {kind.neutral for kind in kinds}
    # A schedule on a factor moves the parameter even at a factor of 1.
    moved = any(shift.off_centre or (shift.kind.neutral and shift.schedule != Schedule()) for shift in shifts)
    vanishes = all(swept) and len(neutrals) == 1 and not moved
    return units.pop() if len(units) == 1 else "eps", neutrals.pop() if vanishes else None


def _label(shift: Resolved, *, with_size: bool) -> str:
    """Target and mode, with each setting that tells it from its like."""
    kind = shift.kind
    shown = {k: v for k, v in shift.params.items() if (with_size if k in kind.size else v != kind.default(k))}
    if shift.schedule != Schedule():
        shown.update({key: value for key, value in asdict(shift.schedule).items() if value or key == "start"})
    what = shown.pop("param", shift.target)
    settings = ", ".join(f"{key} {_short(key, value)}" for key, value in shown.items())
    return f"{what} {shift.mode}" + (f" ({settings})" if settings else "")


def _short(key: str, value: Any) -> str:
    if key in ("keys", "geoms", "geom_prefix", "offset", "direction", "value") and isinstance(value, tuple):
        return " ".join(_short(key, item) for item in value)
    if isinstance(value, tuple):
        return f"{min(value):.3g} to {max(value):.3g}"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _with_baseline(conditions: list[Condition]) -> list[Condition]:
    clean = next((condition for condition in conditions if not condition.shifts), Condition("clean"))
    ordered = [clean, *(condition for condition in conditions if condition is not clean)]
    seen = set()
    curves: dict[str, list[str]] = {}
    for condition in ordered:
        if condition.name in seen:
            raise InputError(
                f"Two conditions are called {condition.name!r}. Give each its own name and list each eps once; "
                "'clean' is taken by the run without shifts."
            )
        seen.add(condition.name)
        labels = [_label(shift, with_size=False) for shift in condition.shifts]
        if condition.curve is not None and curves.setdefault(condition.curve, labels) != labels:
            raise InputError(f"Two conditions with different shifts are called {condition.curve!r}. Rename one.")
    return ordered
