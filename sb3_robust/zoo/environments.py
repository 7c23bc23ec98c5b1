"""The environment of a zoo config's entry, as a model is scored in it."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from rl_zoo3.utils import get_class_by_name, get_wrapper_class
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack

from sb3_robust.perturbations.names import PERTURBATIONS
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.perturbations.randomization import DomainRandomization


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, list):
        return given
    return [given] if given else []


def _class_and_keywords(wrapper: Any) -> tuple[Any, dict[str, Any]]:
    """A config gives a wrapper as its class or any path to that, alone or as the key of its keywords."""
    if isinstance(wrapper, dict):
        name, keywords = next(iter(wrapper.items()))
    else:
        name = wrapper
        keywords = None
    return get_class_by_name(name) if isinstance(name, str) else name, keywords or {}


def unshifted_wrappers(entry: dict[str, Any]) -> list[Any]:
    """The entry's ``env_wrapper`` without the perturbations."""
    left_out = (*PERTURBATIONS.values(), ParameterShift, DomainRandomization)
    return [each for each in _as_list(entry.get("env_wrapper")) if _class_and_keywords(each)[0] not in left_out]


def wrap_in_ranges(entry: dict[str, Any]) -> None:
    """For an algorithm that does not take ``ranges`` itself, that key stands for a wrapper."""
    ranges = entry.pop("ranges", None)
    if ranges is not None:
        wrapper = {"sb3_robust.robustness.DomainRandomization": {"ranges": ranges}}
        entry["env_wrapper"] = [*_as_list(entry.get("env_wrapper")), wrapper]


def share_any_adversary(entry: dict[str, Any]) -> None:
    """Add the callback to an entry that has a parameter adversary."""
    callbacks = _as_list(entry.get("callback"))
    for wrapper, keywords in map(_class_and_keywords, _as_list(entry.get("env_wrapper"))):
        has_adversary = wrapper is DomainRandomization and float(keywords.get("adversary", 0))
        if has_adversary and "SharedAdversaryCallback" not in repr(callbacks):
            entry["callback"] = [*callbacks, "sb3_robust.robustness.SharedAdversaryCallback"]


def unshifted_env_maker(env_id: str, entry: dict[str, Any]) -> Callable[[], gym.Env]:
    """Makes the environment of a config's entry, without the perturbations that it trains under."""
    kept = unshifted_wrappers(entry)
    wrap: Any = get_wrapper_class({"env_wrapper": kept})

    def make_env() -> gym.Env:
        bare = gym.make(env_id, **entry.get("env_kwargs", {}))
        # As in the zoo, the score is then the environment's own rewards, whatever the wrappers make of them.
        return wrap(Monitor(bare)) if kept else bare

    return make_env


def as_trained(make_env: Callable[[], gym.Env], entry: dict[str, Any], normalizer: Any) -> VecEnv:
    """The environment in the VecEnv wrappers of an entry, for a model whose file does not hold its wrapping."""
    env: VecEnv = DummyVecEnv([make_env])
    wrap: Any = get_wrapper_class(entry, "vec_env_wrapper")
    env = wrap(env) if wrap else env
    if normalizer is not None:
        normalizer.set_venv(env)
        env = normalizer
    if entry.get("frame_stack"):
        return VecFrameStack(env, entry["frame_stack"])
    return env
