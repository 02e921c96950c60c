"""MuJoCo's parameters by name."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchstress.core.errors import InputError, unknown
from torchstress.rl.config.spec import Resolved
from torchstress.rl.physics.simulator import Parameter, Simulator

_TINY = 1e-9


class _Field(NamedTuple):
    array: str
    entity: str
    columns: int | slice | None = None
    floor: float = -np.inf


_XYZ = slice(0, 3)
_PHYSICAL = {
    "gravity": _Field("gravity", "axis"),
    "wind": _Field("wind", "axis"),
    "body_mass": _Field("body_mass", "body", None, _TINY),
    "body_inertia": _Field("body_inertia", "body", 0, _TINY),
    "body_pos": _Field("body_pos", "body", 2),
    "body_pos_xyz": _Field("body_pos", "body", _XYZ),
    "dof_damping": _Field("dof_damping", "dof", None, 0),
    "dof_frictionloss": _Field("dof_frictionloss", "dof", None, 0),
    "geom_friction": _Field("geom_friction", "geom", 0, 0),
    "geom_size": _Field("geom_size", "geom", 0, _TINY),
    "geom_size_xyz": _Field("geom_size", "geom", _XYZ, _TINY),
    "actuator_gear": _Field("actuator_gear", "actuator", 0),
    "freejoint_pos": _Field("qpos", "free joint"),
}
_VISUAL = {
    "geom_rgba": _Field("geom_rgba", "geom", _XYZ, 0),
    "mat_rgba": _Field("mat_rgba", "mat", _XYZ, 0),
    "light_diffuse": _Field("light_diffuse", "light", _XYZ, 0),
    "light_ambient": _Field("light_ambient", "light", _XYZ, 0),
    "light_pos": _Field("light_pos", "light", _XYZ),
    "cam_pos": _Field("cam_pos", "cam", _XYZ),
    "cam_quat": _Field("cam_quat", "cam", slice(0, 4)),
    "cam_fovy": _Field("cam_fovy", "cam", None, _TINY),
}
_FIELDS = {"dynamics": {**_PHYSICAL, "cam_pos": _VISUAL["cam_pos"]}, "appearance": _VISUAL}
_POSITIONS = ("body_pos_xyz", "freejoint_pos", "cam_pos", "light_pos")
_COUNTS = {"actuator": "nu", "joint": "njnt"}
# The compiler derives constants from these, such as the weights of constraints and the offsets of tracking cameras.
_COMPILED_FROM = ("body_mass", "body_inertia", "body_pos", "actuator_gear", "cam_pos", "cam_quat", "light_pos")


def is_mujoco(env: Any) -> bool:
    mujoco = sys.modules.get("mujoco")
    return mujoco is not None and isinstance(getattr(env, "model", None), mujoco.MjModel) and hasattr(env, "data")


def stepper(env: Any) -> Any:
    """The environment that steps the physics. A maze of Gymnasium-Robotics holds it as a part."""
    return getattr(env, "point_env", None) or getattr(env, "ant_env", None) or env


class MuJoCo(Simulator):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._written: set[str] = set()

    @property
    def library(self) -> Any:
        return sys.modules["mujoco"]

    def names(self, entity: str) -> list[str]:
        model = self.env.model
        count = getattr(model, _COUNTS.get(entity, f"n{entity}"))
        return [getattr(model, entity)(position).name for position in range(count)]

    def find(self, entity: str, index: int | str, names: Sequence[str] | None = None) -> list[int]:
        """The positions of the entities that `index` names."""
        names = self.names(entity) if names is None else names
        if not names:
            raise InputError(f"This task's model has no {entity}. Choose another parameter.")
        found = [position for position, name in enumerate(names) if index in ("all", position) or index == name != ""]
        if not found:
            raise unknown(entity, index, dict.fromkeys(name or position for position, name in enumerate(names)))
        return found

    def _rows(self, param: str, entity: str, index: int | str | None) -> Any:
        model = self.env.model
        index = (2 if param == "gravity" else 0) if index is None else index
        if entity == "axis":
            return self.find(entity, index, "xyz")
        if entity == "dof":
            return self.find("joint", index, np.array(self.names("joint"))[model.dof_jntid].tolist())
        free = np.flatnonzero(model.jnt_type == int(self.library.mjtJoint.mjJNT_FREE))
        if entity == "free joint":
            bodies = [model.body(model.jnt_bodyid[joint]).name for joint in free]
            names = bodies if index in bodies else [model.joint(joint).name for joint in free]
            return model.jnt_qposadr[free[self.find(entity, index, names)]][:, None] + np.arange(3)
        rows, idle, why = self.find(entity, index), [], ""
        if entity == "body":
            idle = [0, *(model.jnt_bodyid[free] if param.startswith("body_pos") else ())]
            why = "the world body" if rows == [0] else "a free body, whose place is freejoint_pos"
        elif param.startswith("geom_size"):
            shapes = self.library.mjtGeom
            fixed = (shapes.mjGEOM_PLANE, shapes.mjGEOM_HFIELD, shapes.mjGEOM_MESH)
            idle, why = list(np.flatnonzero(np.isin(model.geom_type, [int(s) for s in fixed]))), "a plane or a mesh"
        if not (rows := [row for row in rows if row not in idle]):
            others = [name or row for row, name in enumerate(self.names(entity)) if row not in idle]
            raise InputError(f"{param} of {entity} {index!r} has no effect: it is {why}. Give an index from {others}.")
        return rows

    def parameter(self, spec: Resolved, others: list[Resolved]) -> Parameter:
        param, known, model = spec.params["param"], _FIELDS[spec.target], self.env.model
        if param not in known:
            raise unknown(f"{spec.target} param of a MuJoCo task", param, known)
        if spec.mode == "translate" and param not in _POSITIONS:
            raise InputError(f"translate moves a position, and {param} is none. Use one of {', '.join(_POSITIONS)}.")
        if param == "wind" and not (model.opt.density or model.opt.viscosity):
            raise InputError("This task's air has no density or viscosity, so wind has no effect. Use the mode push.")
        if param == "cam_quat" and (spec.mode != "set" or not np.any(spec.params["value"])):
            raise InputError("cam_quat is a rotation, which no factor changes. Use set, with a unit quaternion.")
        if param == "freejoint_pos" and spec.kind.scheduled and spec.schedule.type != "constant":
            raise InputError("freejoint_pos is where a body starts, so it cannot follow a schedule. Leave that out.")
        field = known[param]
        if param.endswith("rgba") and np.size(spec.params.get("value", 0)) == 4:
            field = field._replace(columns=slice(0, 4))
        return self.cells(param, field, self._rows(param, field.entity, spec.params.get("index")))

    def colours(self, geoms: list[int]) -> Parameter:
        return self.cells("geom_rgba", _Field("geom_rgba", "geom", slice(0, 4), 0), geoms)

    def cells(self, name: str, field: _Field, rows: Any) -> Parameter:
        where = rows if field.columns is None else (rows, field.columns)

        def write(simulator: MuJoCo, values: np.ndarray) -> None:
            if name == "cam_quat":
                values = values / np.linalg.norm(values, axis=-1, keepdims=True)
            simulator.write(field.array, where, values)

        return Parameter(
            name,
            frozenset((field.array, row) for row in np.ravel(rows).tolist()),
            lambda simulator: simulator.array(field.array)[where].astype(np.float64),
            write,
            field.floor,
        )

    def array(self, name: str) -> np.ndarray:
        model = self.env.model
        return getattr({"gravity": model.opt, "wind": model.opt, "qpos": self.env.data}.get(name, model), name)

    def write(self, name: str, where: Any, values: np.ndarray) -> None:
        array = self.array(name)
        if np.array_equal(array[where], values):
            return
        array[where] = values
        self._written.add(name)

    def settle(self) -> None:
        written, self._written = self._written, set()
        mujoco, model = self.library, self.env.model
        if "geom_size" in written:
            self._bound_geoms()
        if written.intersection(_COMPILED_FROM):
            view = model.stat.extent, model.stat.meansize, model.stat.center.copy()  # the model may state its own
            mujoco.mj_setConst(model, mujoco.MjData(model))
            model.stat.extent, model.stat.meansize, model.stat.center = view
        if written:
            mujoco.mj_forward(model, self.env.data)

    def _bound_geoms(self) -> None:
        """With the bounding volumes of the old sizes, a geom that grew would pass through others."""
        model, shapes = self.env.model, self.library.mjtGeom
        a, b, c = model.geom_size.T
        boxes = {
            shapes.mjGEOM_SPHERE: ((a, a, a), a),
            shapes.mjGEOM_CAPSULE: ((a, a, a + b), a + b),
            shapes.mjGEOM_CYLINDER: ((a, a, b), np.hypot(a, b)),
            shapes.mjGEOM_ELLIPSOID: ((a, b, c), model.geom_size.max(1)),
            shapes.mjGEOM_BOX: ((a, b, c), np.linalg.norm(model.geom_size, axis=1)),
        }
        for shape, (half_sides, radius) in boxes.items():
            rows = model.geom_type == int(shape)
            model.geom_aabb[rows, 3:], model.geom_rbound[rows] = np.stack(half_sides, 1)[rows], radius[rows]
        # Only the compiler builds the tree over those volumes. Without it the same contacts are found.
        model.opt.disableflags |= int(self.library.mjtDisableBit.mjDSBL_MIDPHASE)

    def can_observe(self) -> bool:
        method = getattr(stepper(self.env), "_get_obs", None)
        return method is not None and all(
            p.default is not p.empty for p in inspect.signature(method).parameters.values()
        )

    def observation(self) -> Any:
        if not self.can_observe():
            return None
        inner = stepper(self.env)
        seen = inner._get_obs()
        return seen if inner is self.env else self.env._get_obs(seen[0] if isinstance(seen, tuple) else seen)
