"""The masses, frictions, dampings, gears and gravity of a MuJoCo model. Nothing is imported unless there is one."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym

from sb3_robust.common.classes import inherits_from
from sb3_robust.perturbations.parameters.base import Parameter, check_positive

# Each array of the model, with the kind of part that names its rows and the count of those.
_ARRAYS = {
    "body_mass": ("body", "nbody"),
    "geom_friction": ("geom", "ngeom"),
    "dof_damping": ("joint", "njnt"),
    "actuator_gear": ("actuator", "nu"),
}


# mj_setConst overwrites the state that it is given, and making a new one takes as long as twenty resets.
_SCRATCH: WeakKeyDictionary[gym.Env, Any] = WeakKeyDictionary()


def _model_of(core: gym.Env) -> Any:
    model = vars(core).get("model")
    return model if inherits_from(model, "mujoco._structs.MjModel") else None


class _ModelEntry(Parameter):
    """Of a vector, it is the sliding friction, the first gear, or the signed z of gravity."""

    def __init__(self, core: Any, name: str, part: int) -> None:
        self._array, self._part = name.partition(".")[0], part
        super().__init__(core, name)
        # A contact takes the larger friction of its two geoms, and a geom may touch nothing.
        self.is_known_to_matter = self._array != "geom_friction"
        self._inertia = core.model.body_inertia[part].copy() if self._array == "body_mass" else None

    def _entries(self) -> Any:
        """A view into the model."""
        model = self.core.model
        if self._array == "gravity":
            return model.opt.gravity[2:]
        if self._array == "dof_damping":
            return model.joint(self._part).damping  # A ball or a free joint has several.
        return getattr(model, self._array)[self._part : self._part + 1].reshape(-1)[:1]

    def read(self) -> float:
        return float(self._entries()[0])

    def check(self, value: float) -> None:
        if self._array == "body_mass":
            check_positive(self.name, value)
        elif self._array in ("geom_friction", "dof_damping") and value < 0:
            raise ValueError(f"{self.name} must not be negative, but would be {value:g}.")

    def _write(self, value: float) -> None:
        import mujoco

        model = self.core.model
        self._entries()[:] = value
        if self._inertia is not None:
            model.body_inertia[self._part] = self._inertia * (value / self.nominal)
        if self._array in ("body_mass", "actuator_gear"):
            if self.core not in _SCRATCH or _SCRATCH[self.core].model is not model:
                _SCRATCH[self.core] = mujoco.MjData(model)
            mujoco.mj_setConst(model, _SCRATCH[self.core])


def _parts(model: Any) -> dict[str, int]:
    """From each parameter's name to its part's number. A part that has no name goes by that number."""
    parts = {}
    for array, (kind, count) in _ARRAYS.items():
        for part in range(getattr(model, count)):
            if array != "body_mass" or model.body_mass[part] > 0:
                parts[f"{array}.{getattr(model, kind)(part).name or part}"] = part
    return parts | {"gravity": 0}


def values_of(core: gym.Env) -> dict[str, float]:
    model = _model_of(core)
    return {} if model is None else {name: _ModelEntry(core, name, part).read() for name, part in _parts(model).items()}


def find(core: gym.Env, name: str) -> Parameter | None:
    if (model := _model_of(core)) is None:
        return None
    parts = _parts(model)
    parts = {f"{each.partition('.')[0]}.{part}": part for each, part in parts.items() if each != "gravity"} | parts
    return _ModelEntry(core, name, parts[name]) if name in parts else None


def copy_model(source: gym.Env, copied: Any) -> None:
    """A copied environment reads its XML file again, and so lacks what has been changed since."""
    if (model := _model_of(source)) is not None:
        import mujoco

        copied.model = copy.copy(model)
        copied.data = mujoco.MjData(copied.model)
