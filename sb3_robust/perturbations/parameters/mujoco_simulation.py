"""Finds the MuJoCo model that an environment simulates, wherever it keeps it. Nothing is imported unless it has one."""

import copy
import inspect
import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np

from sb3_robust.perturbations.parameters import paths
from sb3_robust.perturbations.parameters.recipes import Recipe

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

_MOST_OBJECTS = 20_000
_LONGEST_LIST = 100
_STEPS_TO_TOUCH = 1000
# For each model that has been changed, the mark of the Simulation that changed it.
_CHANGED_BY: WeakKeyDictionary["MjModel", object] = WeakKeyDictionary()


class Reference(NamedTuple):
    """An object that the environment holds, and the attributes, keys and indices that lead to it."""

    path: list[Hashable]
    value: object


def _members(holder: object) -> dict[Hashable, object]:
    if isinstance(holder, dict):
        return holder if len(holder) <= _LONGEST_LIST else {}
    if isinstance(holder, list | tuple):
        if len(holder) <= _LONGEST_LIST:
            return dict(enumerate(holder))
        return {}
    if inspect.ismodule(holder) or inspect.isroutine(holder) or isinstance(holder, type | gym.Space):
        return {}
    return getattr(holder, "__dict__", {})


def _references_in(core: gym.Env) -> list[Reference]:
    """All that it holds, the nearest first. An object that is held twice is listed twice."""
    found = [Reference([], core)]
    opened = set()
    for path, holder in found:
        if id(holder) in opened or len(found) > _MOST_OBJECTS:
            continue
        opened.add(id(holder))
        for key, value in _members(holder).items():
            if not isinstance(value, int | float | str | Simulation | Recipe | None):
                found.append(Reference([*path, key], value))
    return found


def _is_view(value: object) -> bool:
    """Whether it may show the memory of a model or a state, and would go on showing that of a replaced one."""
    while isinstance(value, np.ndarray):
        if value.base is not None and not isinstance(value.base, np.ndarray):
            return True
        value = value.base
    return type(value).__module__.startswith("mujoco") and type(value).__name__.endswith("Views")


class Simulation:
    """
    The model and the state are looked up anew each time, since a reset may replace them.

    :param candidates: The ways to the states that are simulated. There should be one.
    :ivar is_stale: Whether a change to the model still waits for MuJoCo to derive its constants.
    """

    def __init__(self, core: gym.Env, candidates: list[list[Hashable]]) -> None:
        self._core = core
        self._candidates = candidates
        self._scratch: MjData | None = None
        self._mark = object()
        self.is_stale = False
        self._model_path = self._path_to_other_model()

    def _path_to_other_model(self) -> list[Hashable] | None:
        """An environment may have replaced the model that its state was made from, and step the new one."""
        models = [each for each in _references_in(self._core) if isinstance(each.value, type(self.data.model))]
        if any(each.value is self.data.model for each in models):
            return None
        return next((each.path for each in models if each.path[:-1] == self._candidates[0][:-1]), None)

    @property
    def data(self) -> "MjData":
        return paths.read_at(self._core, self._candidates[0])

    @property
    def model(self) -> "MjModel":
        if self._model_path is None:
            return self.data.model
        return paths.read_at(self._core, self._model_path)

    def claim_model(self) -> None:
        """Call it before any change. A model that others hold too is replaced by a copy."""
        if _CHANGED_BY.get(self.model) is self._mark:
            return
        if len(self._candidates) > 1:
            names = " and ".join(".".join(map(str, path)) for path in self._candidates)
            raise ValueError(
                f"The environment simulates several MuJoCo models, in {names}. Keep the state of the one to shift "
                "in its attribute data."
            )
        self._copy_if_shared()
        if _CHANGED_BY.setdefault(self.model, self._mark) is not self._mark:
            raise ValueError(
                "Several environments share one MjModel, so a shift of one would reach the others. Load the model in "
                "the environment's constructor, or give each environment copy.copy(model)."
            )

    def _copy_if_shared(self) -> None:
        import mujoco

        references = _references_in(self._core)
        if any(_is_view(each.value) for each in references):
            return
        to_model = [each.path for each in references if each.value is self.model]
        to_data = [each.path for each in references if each.value is self.data]
        del references
        # Asking for the count makes one reference, and a state holds one to the model that it was made from.
        is_shared = sys.getrefcount(self.model) > len(to_model) + 1 + (self._model_path is None)
        holds_all_of_the_state = sys.getrefcount(self.data) <= len(to_data) + 1
        if not (is_shared and to_model and holds_all_of_the_state):
            return
        model = copy.copy(self.model)
        data = mujoco.MjData(model)
        mujoco.mj_copyData(data, model, self.data)
        for path in to_model:
            paths.write_at(self._core, path, model)
        for path in to_data:
            paths.write_at(self._core, path, data)

    def settle(self) -> None:
        if self.is_stale:
            import mujoco

            # mj_setConst overwrites the state that it is given, and making a new one takes as long as twenty resets.
            if self._scratch is None or self._scratch.model is not self.model:
                self._scratch = mujoco.MjData(self.model)
            mujoco.mj_setConst(self.model, self._scratch)
            self.is_stale = False

    @cached_property
    def first_contacts(self) -> dict[int, list[int]]:
        """For each geom that touches any when the model is left to itself, those that it touches first."""
        import mujoco

        data = mujoco.MjData(self.model)
        touched: dict[int, list[int]] = {}
        for _ in range(_STEPS_TO_TOUCH):
            mujoco.mj_step(self.model, data)
            now: dict[int, list[int]] = {}
            for one, other in data.contact.geom.tolist():
                now.setdefault(one, []).append(other)
                now.setdefault(other, []).append(one)
            touched = now | touched
        return touched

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


def _make_one_step(core: gym.Env) -> None:
    """Its random stream is left as it was."""
    stream = {name: vars(core).pop(name) for name in ("_np_random", "_np_random_seed") if name in vars(core)}
    with suppress(Exception):  # It may need its wrappers. The real run reports a true error.
        core.reset(seed=0)
        core.step(copy.deepcopy(core.action_space).sample())
    vars(core).update({"_np_random": None, "_np_random_seed": None} | stream)


def _simulated_states(core: gym.Env) -> list[list[Hashable]]:
    """The way to a state of each model that moves in time. A controller may keep a model that does not."""
    by_model: dict[int, list[Hashable]] = {}
    for path, value in _references_in(core):
        if isinstance(value, sys.modules["mujoco"].MjData):
            by_model.setdefault(id(value.model), path)
    candidates = list(by_model.values())
    if len(candidates) < 2:
        return candidates

    def moving() -> list[list[Hashable]]:
        return [path for path in candidates if getattr(paths.read_at(core, path), "time", 0) > 0]

    if not moving():
        _make_one_step(core)
    candidates = moving() or candidates
    return [["data"]] if ["data"] in candidates else candidates


def simulation_of(core: gym.Env) -> Simulation | None:
    """Of an unwrapped environment, which keeps it once it is found."""
    if "_mujoco_simulation" not in vars(core) and "mujoco" in sys.modules:
        candidates = _simulated_states(core)
        if candidates:
            vars(core)["_mujoco_simulation"] = Simulation(core, candidates)
    return vars(core).get("_mujoco_simulation")


def known_simulation_of(core: gym.Env) -> Simulation | None:
    """Like :func:`simulation_of`, but an environment that has none is searched only once."""
    if vars(core).get("_has_no_simulation"):
        return None
    simulation = simulation_of(core)
    vars(core)["_has_no_simulation"] = simulation is None
    return simulation
