"""Starts each episode with a user's policy as it was given, wherever it keeps its memory."""

import copy
import dis
import gc
import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from logging import Logger
from types import CellType, FunctionType, ModuleType
from typing import Generic, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.common.user_code import is_users, nested_code

Policy = TypeVar("Policy")
Generator = np.random.BitGenerator | random.Random | th.Generator
_CONSTANTS = (str, bytes, int, float, complex, type(None), np.generic, np.dtype)
_KEPT_AS_THEY_ARE = (ModuleType, Logger, gym.Env, VecEnv, BaseAlgorithm, BaseModel)
_UNSET = object()


class _Variable(NamedTuple):
    """A place outside any object that ``deepcopy`` copies: a global, a closure's cell, or a class's attribute."""

    holder: object
    name: str

    def read(self) -> object:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, _UNSET)
        try:
            return getattr(self.holder, self.name)
        except ValueError:  # An empty cell.
            return _UNSET

    def write(self, value: object) -> None:
        if isinstance(self.holder, dict) and value is _UNSET:
            self.holder.pop(self.name, None)
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value
        elif value is not _UNSET:
            setattr(self.holder, self.name, value)


def _cannot_be_copied(value: object) -> bool:
    if isinstance(value, th.Tensor):
        return not value.is_leaf
    if hasattr(type(value), "__del__") or type(value).__module__.startswith("numba"):
        return True
    if isinstance(value, list | tuple | dict | set | np.ndarray) or inspect.ismethod(value):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:  # It is something like a lock or an open session.
        return True
    return False


def _globals_of(function: FunctionType) -> list[_Variable]:
    """Those that it reads or assigns, in its own module and in the user's modules that it names."""
    steps = [step for code in nested_code(function.__code__) for step in dis.get_instructions(code)]
    names = dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    attributes = dict.fromkeys(step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD")))
    variables = [_Variable(function.__globals__, name) for name in names]
    cells = [_Variable(cell, "cell_contents") for cell in function.__closure__ or ()]
    for variable in variables + cells:
        module = variable.read()
        if isinstance(module, ModuleType) and is_users(module.__name__):
            variables += [_Variable(vars(module), name) for name in attributes if name in vars(module)]
    return variables


def state_of(generator: Generator) -> object:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _set_state(generator: Generator, state: object) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state  # type: ignore[assignment]
    elif isinstance(generator, random.Random):
        generator.setstate(state)  # type: ignore[arg-type]
    else:
        generator.set_state(state)  # type: ignore[arg-type]


def _seed(generator: Generator, seed: int, place: int) -> None:
    sequence = np.random.SeedSequence([seed, 1, place])
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(sequence).state
    elif isinstance(generator, random.Random):
        generator.seed(int(sequence.generate_state(1)[0]))
    else:
        generator.manual_seed(int(sequence.generate_state(1)[0]))


@contextmanager
def seeding(generators: list[Generator], seed: int) -> Iterator[None]:
    """Afterwards they stand where they stood."""
    states = [state_of(generator) for generator in generators]
    for place, generator in enumerate(generators):
        _seed(generator, seed, place)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


def generators_of_model(model: object) -> list[Generator]:
    """Those that a trained model may draw its actions from, beside the global ones."""
    space = getattr(model, "action_space", None)
    found = [getattr(space, "np_random", None), getattr(model, "predict_generator", None)]
    return [each.bit_generator for each in found if each is not None]


class FreshCopies(Generic[Policy]):
    """
    Copies a function or an object, with all that it refers to. Environments, trained models and open sessions stay.

    :ivar generators: The random generators that it refers to. They are seeded in their places, and not copied.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._variables: dict[tuple[int, str], _Variable] = {}
        self._not_copied: dict[int, object] = {id(_UNSET): _UNSET}
        self.generators: list[Generator] = []
        seen: dict[int, object] = {}
        waiting: list[object] = [policy]
        while waiting:
            value = waiting.pop()
            if id(value) not in seen and not isinstance(value, _CONSTANTS):
                seen[id(value)] = value
                waiting += self._look_into(value)

    def _note(self, variables: list[_Variable]) -> list[object]:
        self._variables |= {(id(each.holder), each.name): each for each in variables}
        return [each.read() for each in variables]

    def _look_into(self, value: object) -> list[object]:
        """Note how it is to be copied, and return what it refers to."""
        if isinstance(value, FunctionType):
            return self._look_into_function(value)
        if isinstance(value, type):
            return self._look_into_class(value)
        if isinstance(value, np.random.Generator | np.random.RandomState):
            self._not_copied[id(value)] = value
            return [value._bit_generator]  # type: ignore[union-attr]
        if isinstance(value, Generator):
            self._not_copied[id(value)] = value
            self.generators += [] if isinstance(value, random.SystemRandom) else [value]
            return []
        if isinstance(value, gym.Space):
            self._not_copied[id(value)] = value
            return [value.np_random, getattr(value, "spaces", None)]
        if isinstance(value, _KEPT_AS_THEY_ARE):
            self._not_copied[id(value)] = value
            return [getattr(value, "action_space", None), getattr(value, "predict_generator", None)]
        if isinstance(value, property | staticmethod | classmethod | CellType):
            return gc.get_referents(value)
        if _cannot_be_copied(value):
            self._not_copied[id(value)] = value
            return []
        return [type(value), *gc.get_referents(value)]

    def _look_into_function(self, function: FunctionType) -> list[object]:
        cells = [_Variable(cell, "cell_contents") for cell in function.__closure__ or ()]
        if not is_users(function.__globals__.get("__name__")):
            # A decorator may hide one of the user's functions.
            return [each.read() for each in cells if isinstance(each.read(), FunctionType)]
        own = [_Variable(function, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")]
        return self._note(cells + own + _globals_of(function))

    def _look_into_class(self, kind: type) -> list[object]:
        if not is_users(kind.__module__):
            return []
        methods = [each for each in vars(kind).values() if callable(each) or hasattr(each, "__get__")]
        names = [name for name, each in vars(kind).items() if not any(each is method for method in methods)]
        is_plain = type(kind).__name__ in ("type", "ABCMeta")
        variables = [_Variable(kind, name) for name in names if is_plain and not name.startswith(("__", "_abc"))]
        return [*kind.__bases__, *methods, *self._note(variables)]

    def snapshot(self) -> Policy:
        """A copy that stays as it is when the object is changed. A function is itself."""
        return copy.deepcopy(self._policy, dict(self._not_copied))

    @contextmanager
    def for_episode(self, seed: int) -> Iterator[Policy]:
        """Afterwards the user's own objects are as they were."""
        variables = list(self._variables.values())
        originals = [each.read() for each in variables]
        policy, copies = copy.deepcopy((self._policy, originals), dict(self._not_copied))
        try:
            for variable, value in zip(variables, copies, strict=True):
                variable.write(value)
            with seeding(self.generators, seed):
                yield policy
        finally:
            for variable, value in zip(variables, originals, strict=True):
                variable.write(value)
