"""Finds an environment's MuJoCo model and state, wherever it keeps them. Nothing is imported unless there is one."""

import functools
import sys
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym

_DEEPEST = 4
# For each model that has been changed, the mark of the Simulation that changed it.
_CHANGED_BY: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def _path_to(core: gym.Env, kind: type) -> tuple[str, ...] | None:
    """The shortest chain of attributes that leads to an object of the class, such as ``sim.model``."""
    waiting: list[tuple[tuple[str, ...], Any]] = [((), core)]
    seen = {id(core)}
    for path, holder in waiting:
        if isinstance(holder, kind):
            return path
        if len(path) < _DEEPEST and not callable(holder) and not isinstance(holder, type(sys) | gym.Space):
            for name, value in getattr(holder, "__dict__", {}).items():
                if id(value) not in seen and not isinstance(value, int | float | str | Simulation):
                    seen.add(id(value))
                    waiting.append(((*path, name), value))
    return None


class Simulation:
    """
    The model and the state are looked up anew each time, since a reset may replace them.

    :ivar is_stale: Whether a change to the model still waits for MuJoCo to derive its constants.
    """

    def __init__(self, core: gym.Env, model_path: tuple[str, ...], data_path: tuple[str, ...]) -> None:
        self._core, self._model_path, self._data_path = core, model_path, data_path
        self._scratch: Any = None
        self._mark = object()
        self.is_stale = False

    @property
    def model(self) -> Any:
        return functools.reduce(getattr, self._model_path, self._core)

    @property
    def data(self) -> Any:
        return functools.reduce(getattr, self._data_path, self._core)

    def claim_model(self) -> None:
        """Call it before any change."""
        if _CHANGED_BY.setdefault(self.model, self._mark) is not self._mark:
            raise ValueError(
                "Several environments share one MjModel, so a shift of one would reach the others. Load the model in "
                "the environment's constructor, or give each environment copy.copy(model)."
            )

    def settle(self) -> None:
        if self.is_stale:
            import mujoco

            # mj_setConst overwrites the state that it is given, and making a new one takes as long as twenty resets.
            if self._scratch is None or self._scratch.model is not self.model:
                self._scratch = mujoco.MjData(self.model)
            mujoco.mj_setConst(self.model, self._scratch)
            self.is_stale = False

    def take_divergences(self) -> int:
        """
        On a bad position, speed or acceleration, MuJoCo puts the state back to the start, counts that, and goes on.

        This reads the count and clears it, which a reset that only sets the state would not do.
        """
        from mujoco import mjtWarning

        count = 0
        for kind in (mjtWarning.mjWARN_BADQPOS, mjtWarning.mjWARN_BADQVEL, mjtWarning.mjWARN_BADQACC):
            count += self.data.warning[kind].number
            self.data.warning[kind].number = 0
        return count


def simulation_of(core: gym.Env) -> Simulation | None:
    """Of an unwrapped environment, which keeps it once it is found."""
    if "_mujoco_simulation" not in vars(core) and "mujoco" in sys.modules:
        model_path = _path_to(core, sys.modules["mujoco"].MjModel)
        data_path = model_path and _path_to(core, sys.modules["mujoco"].MjData)
        if model_path and data_path:
            vars(core)["_mujoco_simulation"] = Simulation(core, model_path, data_path)
    return vars(core).get("_mujoco_simulation")
