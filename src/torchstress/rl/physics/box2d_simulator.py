"""The parameters of Gymnasium's Box2D tasks by name."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from torchstress.core.errors import InputError, unknown
from torchstress.rl.config.spec import Resolved
from torchstress.rl.physics.simulator import Parameter, Simulator

_PACKAGE = "gymnasium.envs.box2d"
# By the module of the task: the module whose constants its step reads, and the constants behind each parameter.
_CONSTANTS = {
    "lunar_lander": (
        "lunar_lander",
        {
            "main_engine_power": ["MAIN_ENGINE_POWER"],
            "side_engine_power": ["SIDE_ENGINE_POWER"],
            "engine_power": ["MAIN_ENGINE_POWER", "SIDE_ENGINE_POWER"],
        },
    ),
    "bipedal_walker": ("bipedal_walker", {"engine_power": ["MOTORS_TORQUE"]}),
    "car_racing": ("car_dynamics", {"engine_power": ["ENGINE_POWER"], "friction": ["FRICTION_LIMIT"]}),
}
_WEATHER = ("enable_wind", "wind_power", "turbulence_power")


def is_box2d(env: Any) -> bool:
    library = sys.modules.get("Box2D")
    return library is not None and isinstance(getattr(env, "world", None), library.b2World)


def _attribute(name: str) -> Parameter:
    def write(simulator: Simulator, values: np.ndarray) -> None:
        setattr(simulator.env, name, bool(values[0]) if name == "enable_wind" else float(values[0]))

    def read(simulator: Simulator) -> np.ndarray:
        return np.array([float(getattr(simulator.env, name))])

    return Parameter(name, frozenset({(name, 0)}), read, write, 0, before_reset=True)


def _read_gravity(simulator: Simulator) -> np.ndarray:
    return np.array([simulator.env.world.gravity[1]])


def _write_gravity(simulator: Simulator, values: np.ndarray) -> None:
    env = simulator.env
    env.world.gravity = (env.world.gravity[0], float(values[0]))
    if hasattr(env, "gravity"):  # LunarLander builds a new world from it on every reset
        env.gravity = float(values[0])


class Box2D(Simulator):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        homes = (cls.__module__.removeprefix(f"{_PACKAGE}.") for cls in type(env).__mro__)
        self._module, self._constants = next((_CONSTANTS[home] for home in homes if home in _CONSTANTS), ("", {}))
        module = sys.modules.get(f"{_PACKAGE}.{self._module}")
        self.values = {name: getattr(module, name) for names in self._constants.values() for name in names}
        self.fixtures: list[Any] = []

    def parameter(self, spec: Resolved, others: list[Resolved]) -> Parameter:
        if spec.target != "dynamics" or spec.mode == "translate":
            raise InputError(f"{spec.target} {spec.mode} needs a MuJoCo task, but this one runs on Box2D.")
        if spec.params.get("index", 0) not in (0, "all"):
            raise InputError("A Box2D parameter belongs to the whole task. Leave index out.")
        known = {
            "gravity": Parameter("gravity", frozenset({("gravity", 0)}), _read_gravity, _write_gravity, -np.inf, True),
            **{name: _attribute(name) for name in _WEATHER if hasattr(self.env, name)},
            "friction": Parameter("friction", frozenset({("friction", 0)}), Box2D._friction, Box2D._set_friction, 0),
            **{name: _constants(name, constants) for name, constants in self._constants.items()},
        }
        if (name := spec.params["param"]) not in known:
            raise unknown("dynamics param of this Box2D task", name, known)
        if name == "enable_wind" and spec.mode != "set":
            raise InputError("enable_wind is a switch. Use the mode set, with a value of true or false.")
        switches = [other.params.get("value") for other in others if other.params.get("param") == "enable_wind"]
        if name in _WEATHER[1:] and not [self.env.enable_wind, *switches][-1]:
            raise InputError(f"{name} has no effect while the wind is off. Build the task with enable_wind=True.")
        return known[name]

    def _friction(self) -> np.ndarray:
        """Of every fixture: a contact's friction is the geometric mean of its two."""
        self.fixtures = [fixture for body in self.env.world.bodies for fixture in body.fixtures]
        return np.array([fixture.friction for fixture in self.fixtures])

    def _set_friction(self, values: np.ndarray) -> None:
        for fixture, value in zip(self.fixtures, values.tolist(), strict=True):
            fixture.friction = value
        for contact in self.env.world.contacts:
            contact.ResetFriction()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The constants belong to a module that all tasks of the process share, so they are ours for one call only."""
        module = vars(sys.modules[f"{_PACKAGE}.{self._module}"]) if self._module else {}
        shared = {name: module[name] for name in self.values}
        module.update(self.values)
        try:
            yield
        finally:
            module.update(shared)


def _constants(name: str, constants: list[str]) -> Parameter:
    def read(simulator: Box2D) -> np.ndarray:
        return np.array([simulator.values[constant] for constant in constants], dtype=np.float64)

    def write(simulator: Box2D, values: np.ndarray) -> None:
        simulator.values.update(zip(constants, values.tolist(), strict=True))

    return Parameter(name, frozenset((constant, 0) for constant in constants), read, write, 0, before_reset=True)
