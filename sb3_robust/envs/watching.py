"""Judges a wrapper of unknown kind by what goes in and comes out on the steps that are played."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np

_WATCH = "_watch_of_changes"
_TAKE_ACTIONS = ("step", "step_async")
_GIVE_OBSERVATIONS = ("step", "step_wait", "reset")


def are_equal(left: object, right: object) -> bool:
    """Of observations or actions in any form."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(are_equal(left[key], right[key]) for key in left)
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(are_equal, left, right))
    one = np.asarray(left)
    other = np.asarray(right)
    return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")


class _Inner:
    """Stands for what a wrapper wraps during one call, and tells the watch what passes."""

    def __init__(self, inner: object, watch: "Watch") -> None:
        vars(self).update(_inner=inner, _watch=watch)

    def __getattr__(self, name: str) -> object:
        if name in _TAKE_ACTIONS + _GIVE_OBSERVATIONS:
            return partial(self._watch.call_inner, self._inner, name)  # type: ignore[attr-defined]
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)


class Watch:
    """
    Takes the place of the methods of a Gymnasium wrapper, or of a VecEnv's, until it has seen a change.

    :ivar n_steps: How many steps it has seen.
    :ivar has_seen_change: Whether an action or an observation came out otherwise than it went in.
    """

    def __init__(self, wrapper: object) -> None:
        self.n_steps = 0
        self.has_seen_change = False
        self._wrapper = wrapper
        self._is_gyms = isinstance(wrapper, gym.Wrapper)
        self._is_in_call = False
        self._action: object = None
        self._inner_actions: list[object] = []
        self._inner_observation: object = None
        names: tuple[str, ...]
        if self._is_gyms:
            names = ("step", "reset")
        else:
            names = ("step", "step_async", "step_wait", "reset")
        self._replaced = {name: vars(wrapper).get(name) for name in names}
        for name in names:
            vars(wrapper)[name] = partial(self._call, name)

    def _observation_in(self, name: str, result: tuple) -> object:
        if name == "reset" and not self._is_gyms:
            return result
        return result[0]

    def call_inner(self, inner: object, name: str, /, *arguments: object, **keywords: object) -> object:
        if name in _TAKE_ACTIONS:
            self._inner_actions.append(deepcopy([*arguments, *keywords.values()][0]))
        result = getattr(inner, name)(*arguments, **keywords)
        if name in _GIVE_OBSERVATIONS:
            self._inner_observation = deepcopy(self._observation_in(name, result))
        return result

    def _call(self, name: str, /, *arguments: object, **keywords: object) -> object:
        wrapper = self._wrapper
        method = self._replaced[name] or partial(getattr(type(wrapper), name), wrapper)
        if self._is_in_call:
            return method(*arguments, **keywords)
        if name in _TAKE_ACTIONS:
            self._action = deepcopy([*arguments, *keywords.values()][0])
            self._inner_actions = []
        holder = "env" if self._is_gyms else "venv"
        inner = vars(wrapper)[holder]
        stand_in = _Inner(inner, self)
        vars(wrapper)[holder] = stand_in
        self._is_in_call = True
        try:
            result = method(*arguments, **keywords)
        finally:
            self._is_in_call = False
            if vars(wrapper)[holder] is stand_in:
                vars(wrapper)[holder] = inner
        if name in _GIVE_OBSERVATIONS:
            self._judge(name, self._observation_in(name, result))
        return result

    def _judge(self, name: str, observation: object) -> None:
        is_unchanged = are_equal(observation, self._inner_observation)
        if name != "reset":
            self.n_steps += 1
            is_unchanged = is_unchanged and are_equal(tuple(self._inner_actions), (self._action,))
        if not is_unchanged:
            self.has_seen_change = True
            self._stop()

    def _stop(self) -> None:
        for name, method in self._replaced.items():
            del vars(self._wrapper)[name]
            if method is not None:
                vars(self._wrapper)[name] = method


def watch_of(wrapper: object) -> Watch:
    """It starts with the first call."""
    if _WATCH not in vars(wrapper):
        vars(wrapper)[_WATCH] = Watch(wrapper)
    return vars(wrapper)[_WATCH]
