"""Where an environment's legal actions come from."""

from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize

from sb3_robust.common.masks import MASK_KEY, has_mask_part
from sb3_robust.envs.perturbation import ActionPerturbation
from sb3_robust.envs.table_env import TableEnv
from sb3_robust.envs.vec_envs import local_envs
from sb3_robust.envs.wrappers import layers_of

_FOLLOW = ActionPerturbation.follow_info_masks.__name__


class MaskSource(Enum):
    METHOD, INFO, OBSERVATION = range(3)


def _masks_nothing(env: gym.Env) -> bool:
    """A FiniteMDP's environment offers masks even if all are true. Leaving those unread is quicker."""
    owner = getattr(env.get_wrapper_attr("action_masks"), "__self__", None)
    return type(owner) is TableEnv and not owner.has_illegal_actions


def _check_perturbations_see_masks(env: gym.Env) -> None:
    for layer in layers_of(env):
        if isinstance(layer, ActionPerturbation) and layer.use_masking is None:
            below = layer.env.get_wrapper_attr("action_masks") if layer.env.has_wrapper_attr("action_masks") else None
            if below != env.get_wrapper_attr("action_masks"):
                raise ValueError(
                    f"{type(layer).__name__} lies inside the wrapper that gives action_masks(), so it would play "
                    "illegal actions. Wrap the other way round."
                )


def _offers(env: gym.Env | VecEnv, method: str) -> bool:
    if not isinstance(env, VecEnv):
        return env.has_wrapper_attr(method)
    if isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv):
        return env.has_attr(method)
    try:  # Other people's VecEnvs often answer every get_attr with None, or not at all.
        return callable(env.get_attr(method)[0])
    except (AttributeError, LookupError, NotImplementedError, TypeError):
        return False


def _observations_show_masks(env: gym.Env | VecEnv, use_masking: bool | None) -> bool:
    inner = env.unwrapped if isinstance(env, VecEnv) else env
    if not has_mask_part(inner.observation_space, inner.action_space):
        return False
    normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
    is_normalized = normalizer is not None and normalizer.norm_obs and MASK_KEY in (normalizer.norm_obs_keys or ())
    if has_mask_part(env.observation_space, env.action_space) and not is_normalized:
        return True
    if use_masking is None:
        raise ValueError(
            f'The observations hold "{MASK_KEY}", but a VecEnv wrapper changes it, so the model cannot read it. '
            "Leave it out of VecNormalize's norm_obs_keys, or give the environment a method action_masks(). Pass "
            "use_masking=False if it is no mask."
        )
    return False


def mask_source(env: gym.Env | VecEnv, use_masking: bool | None) -> MaskSource | None:
    """Where a model with this setting reads masks. If in the infos, the perturbations are told to read them too."""
    if use_masking is False:
        return None
    if _offers(env, "action_masks"):
        envs = local_envs(env) if isinstance(env, VecEnv) else [env]
        for each in envs:
            _check_perturbations_see_masks(each)
        return None if envs and all(map(_masks_nothing, envs)) else MaskSource.METHOD
    if _observations_show_masks(env, use_masking):
        return MaskSource.OBSERVATION
    if not use_masking:
        return None
    if _offers(env, _FOLLOW):
        call = env.env_method if isinstance(env, VecEnv) else lambda name: env.get_wrapper_attr(name)()
        call(_FOLLOW)
    return MaskSource.INFO


def tabled_masks(env: VecEnv) -> np.ndarray | None:
    """Every state's mask, if the environments show one MDP as it is. A model then knows even states it never saw."""
    envs = local_envs(env)
    core: Any = envs[0].unwrapped if envs else None
    if type(core) is not TableEnv or env.observation_space is not core.observation_space:
        return None
    owners = [getattr(each.get_wrapper_attr("action_masks"), "__self__", None) for each in envs]
    is_one_table = all(type(owner) is TableEnv and owner.P.table is core.P.table for owner in owners)
    return core.P.table.legal() if is_one_table and env.action_space is core.action_space else None


def mask_in(info: dict[str, Any]) -> ArrayLike:
    if MASK_KEY not in info:
        raise ValueError(
            'use_masking=True needs action_masks(), or info["action_mask"] from every reset and step, and this '
            "environment gives neither. Leave use_masking at None."
        )
    return info[MASK_KEY]


def read_mask(env: gym.Env, source: MaskSource, observation: Any, info: dict[str, Any]) -> ArrayLike:
    """The mask of an environment that has just given this observation and info."""
    if source is MaskSource.METHOD:
        return env.get_wrapper_attr("action_masks")()
    return mask_in(info) if source is MaskSource.INFO else observation[MASK_KEY]


class InfoMasks(gym.Wrapper):
    """Offers ``info["action_mask"]`` as ``action_masks()``, which is all that sb3-contrib's evaluation reads."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, self._info = self.env.reset(seed=seed, options=options)
        return observation, self._info

    def step(self, action: Any) -> Any:
        *result, self._info = self.env.step(action)
        return *result, self._info

    def action_masks(self) -> ArrayLike:
        return mask_in(self._info)
