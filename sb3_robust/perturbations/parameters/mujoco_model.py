"""The parameters of a MuJoCo model. Each changes the model as an edit of its XML file would."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_robust.perturbations.parameters.base import Gravity, Parameter, check_positive
from sb3_robust.perturbations.parameters.mujoco_simulation import simulation_of

if TYPE_CHECKING:
    from mujoco import MjModel

_AXES = ("x", "y", "z")
_FREE_JOINT = 0


class _Entry(Parameter):
    """Some numbers of one part of the model, which all get the value."""

    part_kind: ClassVar[str]
    changes_constants: ClassVar[bool] = False
    """Whether MuJoCo derives constants from it."""

    def __init__(self, core: gym.Env, name: str, part: int) -> None:
        self._part = part
        super().__init__(core, name)

    @property
    def _simulation(self) -> Any:
        return simulation_of(self.core)

    @property
    def _model(self) -> Any:
        return self._simulation.model

    @staticmethod
    def is_had_by(model: "MjModel", part: int) -> bool:
        return True

    def _entries(self) -> np.ndarray:
        """A view into the model."""
        return getattr(self._model, self.name.partition(".")[0])[self._part : self._part + 1].reshape(-1)[:1]

    def read(self) -> float:
        return float(self._entries()[0])

    def check(self, value: float) -> None:
        if value < 0:
            raise ValueError(f"{self.name} must not be negative, but would be {value:g}.")

    def write(self, value: float) -> None:
        self._simulation.claim_model()
        super().write(value)

    def _write(self, value: float) -> None:
        self._entries()[:] = value
        self._simulation.is_stale |= self.changes_constants

    def settle(self) -> None:
        self._simulation.settle()


class _Mass(_Entry):
    """The inertia follows, as if the density had changed."""

    part_kind = "body"
    changes_constants = True

    def __init__(self, core: gym.Env, name: str, part: int) -> None:
        super().__init__(core, name, part)
        self._inertia = self._model.body_inertia[part].copy()

    @staticmethod
    def is_had_by(model: "MjModel", part: int) -> bool:
        return model.body_mass[part] > 0

    def check(self, value: float) -> None:
        check_positive(self.name, value)

    def _write(self, value: float) -> None:
        super()._write(value)
        self._model.body_inertia[self._part] = self._inertia * (value / self.nominal)


class _CentreOfMass(_Entry):
    part_kind = "body"
    changes_constants = True
    is_had_by = staticmethod(_Mass.is_had_by)

    def _entries(self) -> np.ndarray:
        return self._model.body_ipos[self._part, _AXES.index(self.name[-1]) :][:1]

    def check(self, value: float) -> None:
        if self._model.body_simple[self._part] and value != self.nominal:
            raise ValueError(
                f'MuJoCo has compiled the body of {self.name} with a fixed centre of mass. Give it simple="false" in '
                "the XML file."
            )

    def _write(self, value: float) -> None:
        import mujoco

        model = self._model
        body = self._part
        before = model.body_ipos[body].copy()
        super()._write(value)
        # The boxes by which collisions are found are placed relative to the centre of mass, and must stay put.
        frame = np.empty(9)
        mujoco.mju_quat2Mat(frame, model.body_iquat[body])
        boxes = slice(model.body_bvhadr[body], model.body_bvhadr[body] + model.body_bvhnum[body])
        model.bvh_aabb[boxes, :3] -= (model.body_ipos[body] - before) @ frame.reshape(3, 3)


class _Friction(_Entry):
    """The sliding friction. A contact takes that of the geom with the higher priority, or else the larger."""

    part_kind = "geom"

    def _partners(self) -> np.ndarray:
        """The geoms that it can rub against."""
        model = self._model
        geom = self._part
        collides = (model.geom_contype & model.geom_conaffinity[geom]) | (
            model.geom_conaffinity & model.geom_contype[geom]
        )
        has_friction = np.maximum(model.geom_condim, model.geom_condim[geom]) > 1
        bodies = model.body_weldid[model.geom_bodyid]
        return np.flatnonzero((collides > 0) & has_friction & (bodies != bodies[geom]))

    def why_idle(self, value: float, others: Mapping[str, float]) -> str | None:
        model = self._model
        partners = self._partners()
        is_ground = model.body_weldid[model.geom_bodyid] == 0
        for pair in np.flatnonzero(model.pair_dim > 1):
            geoms = [model.pair_geom1[pair], model.pair_geom2[pair]]
            name = f"pair_friction.{model.pair(pair).name or pair}"
            is_overruled = is_ground[geoms].any() and name not in others
            if self._part in geoms and (is_overruled or not len(partners)):
                return f'the contact of a <pair> has its own friction. Shift {name}, or "pair_friction.*".'
        if not len(partners):
            return "the geom has no contact with friction."
        touched = [other for other in self._simulation.first_contacts.get(self._part, []) if other in partners]
        reasons = [self._why_overruled(value, other, others) for other in touched or partners]
        return reasons[0] if all(reasons) else None

    def _why_overruled(self, value: float, other: int, others: Mapping[str, float]) -> str | None:
        model = self._model
        name = f"geom_friction.{model.geom(other).name or other}"
        friction = others.get(name, model.geom_friction[other, 0])
        if friction == -np.inf or (model.geom_priority[other], friction) <= (model.geom_priority[self._part], value):
            return None
        return (
            f"a contact takes the larger friction, or that of higher priority, and {name} is {friction:g}. "
            'Shift both at once, as "geom_friction.*" does. For one draw, end its range with "shared".'
        )


class _PairFriction(_Entry):
    """The sliding friction of a ``<pair>``, in both directions."""

    part_kind = "pair"

    @staticmethod
    def is_had_by(model: "MjModel", part: int) -> bool:
        return model.pair_dim[part] > 1

    def _entries(self) -> np.ndarray:
        return self._model.pair_friction[self._part, :2]


class _OfJoint(_Entry):
    part_kind = "joint"

    def __init__(self, core: gym.Env, name: str, part: int) -> None:
        super().__init__(core, name, part)
        # Damping a free base, or giving it a spring, would hold the whole robot in the air.
        self.is_in_patterns = self._model.jnt_type[part] != _FREE_JOINT


class _OfEachAxis(_OfJoint):
    """A ball or a free joint has several."""

    changes_constants = True

    def _entries(self) -> np.ndarray:
        model = self._model
        first = model.jnt_dofadr[self._part]
        n_axes = (6, 3, 1, 1)[model.jnt_type[self._part]]
        return getattr(model, self.name.partition(".")[0])[first : first + n_axes]


class _Gear(_Entry):
    """The first number of the gear that is not 0. The others keep their proportion to it."""

    part_kind = "actuator"
    changes_constants = True

    def __init__(self, core: gym.Env, name: str, part: int) -> None:
        self.core = core
        self._part = part
        self._gears = self._rows().copy()
        super().__init__(core, name, part)

    def _rows(self) -> np.ndarray:
        model = self._model
        actuator = self._part
        if not hasattr(model, "actuator_outadr"):  # Before MuJoCo let an actuator have several outputs.
            return model.actuator_gear[actuator]
        return model.actuator_gear[model.actuator_outadr[actuator] :][: model.actuator_outnum[actuator]].reshape(-1)

    def _entries(self) -> np.ndarray:
        return self._rows()[np.argmax(self._gears != 0) :][:1]

    def check(self, value: float) -> None:
        """A negative gear turns a motor round."""

    def _write(self, value: float) -> None:
        if self.nominal:
            self._rows()[:] = self._gears * (value / self.nominal)
        super()._write(value)


class _PositionGain(_Entry):
    """A servo holds it twice: negated in its bias, and for most kinds as its gain too."""

    part_kind = "actuator"
    column = 1

    def __init__(self, core: gym.Env, name: str, part: int) -> None:
        super().__init__(core, name, part)
        gain = self._model.actuator_gainprm[part]
        bias = self._model.actuator_biasprm[part]
        self._is_also_gain = gain[0] == self.nominal != 0 and not bias[1 : self.column].any()

    @staticmethod
    def is_had_by(model: "MjModel", part: int) -> bool:
        return _is_servo(model, part) and model.actuator_biasprm[part, 1] < 0

    def read(self) -> float:
        return 0.0 - float(self._model.actuator_biasprm[self._part, self.column])

    def _write(self, value: float) -> None:
        self._model.actuator_biasprm[self._part, self.column] = -value
        if self._is_also_gain:
            self._model.actuator_gainprm[self._part, 0] = value


class _SpeedGain(_PositionGain):
    column = 2

    @staticmethod
    def is_had_by(model: "MjModel", part: int) -> bool:
        return _is_servo(model, part)


def _is_servo(model: "MjModel", actuator: int) -> bool:
    from mujoco import mjtBias

    return mjtBias(model.actuator_biastype[actuator]).name in ("mjBIAS_AFFINE", "mjBIAS_SO3")


class _Gravity(_Entry):
    check = Gravity.check

    def _entries(self) -> np.ndarray:
        return self._model.opt.gravity[2:]


class _ForceLimit(_Entry):
    """The end of an actuator's ``forcerange`` that lies further from 0. The other keeps its proportion to it."""

    part_kind = "actuator"

    def __init__(self, core: gym.Env, name: str, part: int) -> None:
        super().__init__(core, name, part)
        self._range = self._model.actuator_forcerange[part].copy()

    @staticmethod
    def is_had_by(model: "MjModel", part: int) -> bool:
        return bool(model.actuator_forcelimited[part])

    def read(self) -> float:
        return float(np.abs(self._model.actuator_forcerange[self._part]).max())

    def _write(self, value: float) -> None:
        self._model.actuator_forcerange[self._part] = self._range * (value / self.nominal)


class _Wind(_Entry):
    def _entries(self) -> np.ndarray:
        return self._model.opt.wind[_AXES.index(self.name[-1]) :][:1]

    def check(self, value: float) -> None:
        """It may blow either way."""

    def why_idle(self, value: float, others: Mapping[str, float]) -> str | None:
        if self._model.opt.density or self._model.opt.viscosity or others.keys() & {"density", "viscosity"}:
            return None
        return 'the model has no air. Give it some: "density": (1.2, 1.2).'


class _Option(_Entry):
    """A number of ``<option>``."""

    def read(self) -> float:
        return getattr(self._model.opt, self.name)

    def _write(self, value: float) -> None:
        setattr(self._model.opt, self.name, value)


class _TimeStep(_Option):
    def check(self, value: float) -> None:
        check_positive(self.name, value)


_OF_PARTS: dict[str, type[_Entry]] = {
    "body_mass.{}": _Mass,
    "geom_friction.{}": _Friction,
    "pair_friction.{}": _PairFriction,
    "dof_damping.{}": _OfEachAxis,
    "actuator_gear.{}": _Gear,
    "actuator_kp.{}": _PositionGain,
    "actuator_kv.{}": _SpeedGain,
    "actuator_forcelimit.{}": _ForceLimit,
    "dof_armature.{}": _OfEachAxis,
    "dof_frictionloss.{}": _OfEachAxis,
    "jnt_stiffness.{}": _OfJoint,
    **{f"body_ipos.{{}}.{axis}": _CentreOfMass for axis in _AXES},
}
_OF_THE_WHOLE: dict[str, type[_Entry]] = {
    "gravity": _Gravity,
    "timestep": _TimeStep,
    "density": _Option,
    "viscosity": _Option,
    **{f"wind.{axis}": _Wind for axis in _AXES},
}


def _part_names(model: "MjModel", kind: str) -> list[str]:
    """A part that has no name goes by its number."""
    counts = {"body": model.nbody, "geom": model.ngeom, "pair": model.npair, "joint": model.njnt}
    counts["actuator"] = len(model.actuator_gaintype)
    return [getattr(model, kind)(part).name or str(part) for part in range(counts[kind])]


def _entries_of(core: gym.Env, prefix: str = "") -> Iterator[tuple[str, str, type[_Entry], int]]:
    """The name, the name by number, the class and the part of each parameter whose name starts so."""
    simulation = simulation_of(core)
    if simulation is None:
        return
    for pattern, kind in _OF_PARTS.items():
        if pattern.startswith(prefix):
            for part, name in enumerate(_part_names(simulation.model, kind.part_kind)):
                if kind.is_had_by(simulation.model, part):
                    yield pattern.format(name), pattern.format(part), kind, part
    for name, kind in _OF_THE_WHOLE.items():
        yield name, name, kind, 0


def values_of(core: gym.Env) -> dict[str, float]:
    return {name: kind(core, name, part).nominal for name, _, kind, part in _entries_of(core)}


def find(core: gym.Env, wanted: str) -> Parameter | None:
    """A part may be given by its number, though it has a name."""
    for name, by_number, kind, part in _entries_of(core, wanted.partition(".")[0]):
        if wanted in (name, by_number):
            return kind(core, name, part)
    return None
