"""Gives a model's statistics of observations and rewards to wrappers, and keeps NaN out of them."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_robust.base.in_workers import Workers
from sb3_robust.base.layers import NORMALIZE, REWARDS, Layer, Wrapper, gym_wrappers, statistics_of
from sb3_robust.envs.vec_envs import local_envs, vec_wrappers

_ATTRIBUTES = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}
_CHECKPOINTS: dict[int, "Checkpoint"] = {}


def _learned(layers: Sequence[Layer]) -> list[Layer]:
    return [each for each in layers if each.kind in (NORMALIZE, REWARDS) and each.settings and not each.is_new]


def give_statistics(layers: Sequence[Layer], wrappers_inside_out: Sequence[Wrapper]) -> list[Wrapper]:
    """Give the layers' statistics to the wrappers of the same names. Return those that got some."""
    waiting = _learned(layers)
    served = []
    for wrapper in wrappers_inside_out:
        for kind, own in statistics_of(wrapper).items():
            matches = [each for each in waiting if (each.name, each.kind) == (type(wrapper).__name__, kind)]
            if not matches:
                continue
            settings = matches[0].settings
            waiting = [each for each in waiting if each is not matches[0]]
            for key in own.keys() & settings["statistics"].keys():
                vars(own[key]).update(copy.deepcopy(vars(settings["statistics"][key])))
            vars(wrapper)["epsilon"] = settings["epsilon"]
            if isinstance(wrapper, VecNormalize) and kind == NORMALIZE:
                wrapper.clip_obs = settings["limit"]
            served.append(wrapper)
    return served


def restore_statistics(layers: Sequence[Layer], env: VecEnv) -> None:
    """Let an environment's normalisation go on from where the layers' stood."""
    give_statistics(layers, vec_wrappers(env))
    for each in local_envs(env):
        give_statistics(layers, gym_wrappers(each))
    workers = env.unwrapped
    if isinstance(workers, Workers):
        for layer in _learned(layers):
            name = _ATTRIBUTES.get(layer.name)
            if name is not None and workers.has_attr(name):
                workers.env_method("set_wrapper_attr", name, layer.settings["statistics"][None])


class Checkpoint:
    """The running statistics of an environment in this process, as they stood before its last step."""

    def __init__(self, env: VecEnv) -> None:
        self._wrappers: list[Wrapper] = [*vec_wrappers(env)]
        for each in local_envs(env):
            self._wrappers += gym_wrappers(each)
        self._statistics: list[RunningMeanStd] = []
        for wrapper in self._wrappers:
            for parts in statistics_of(wrapper).values():
                self._statistics += parts.values()
        self._moments: list[dict[str, object]] = []
        self.take()

    def take(self) -> None:
        """An update replaces their arrays, so these need no copy."""
        if self._statistics:
            self._moments = [vars(each).copy() for each in self._statistics]

    def undo_nan(self) -> None:
        for statistics, moments in zip(self._statistics, self._moments, strict=True):
            if not np.isfinite(statistics.var).all():
                vars(statistics).update(moments)
        for wrapper in self._wrappers:
            for name in ("returns", "discounted_reward"):
                if statistics_of(wrapper) and name in vars(wrapper):
                    vars(wrapper)[name] = np.nan_to_num(vars(wrapper)[name], posinf=0, neginf=0)


@contextmanager
def guarding_statistics(env: VecEnv) -> Iterator[None]:
    """A step that holds NaN is refused only after the wrappers have seen it. This takes it out of them again."""
    checkpoint = Checkpoint(env)
    _CHECKPOINTS[id(env)] = checkpoint
    try:
        yield
    except Exception:
        checkpoint.undo_nan()
        raise
    finally:
        _CHECKPOINTS.pop(id(env), None)


def checkpoint_of(env: VecEnv) -> Checkpoint | None:
    """That of :func:`guarding_statistics`, for whoever makes the steps."""
    return _CHECKPOINTS.get(id(env))
