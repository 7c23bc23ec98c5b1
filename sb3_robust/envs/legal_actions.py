"""Where an environment's legal actions come from."""

from contextlib import suppress
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import TaxiEnv
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_robust.common.classes import replaced
from sb3_robust.common.masks import MASK_KEY, has_mask_part, parse_masks
from sb3_robust.envs.perturbation import ActionPerturbation
from sb3_robust.envs.simulator import Simulator
from sb3_robust.envs.table_env import TableEnv
from sb3_robust.envs.vec_envs import has_method, local_envs
from sb3_robust.envs.wrappers import layers_of, reset_env
from sb3_robust.kernels.scaling import Grid

_MOST_TABLED_PAIRS = 200_000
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
            below = None
            if layer.env.has_wrapper_attr("action_masks"):
                below = layer.env.get_wrapper_attr("action_masks")
            if below != env.get_wrapper_attr("action_masks"):
                raise ValueError(
                    f"{type(layer).__name__} lies inside the wrapper that gives action_masks(), so it would play "
                    "illegal actions. Wrap the other way round."
                )


def _offers(env: gym.Env | VecEnv, method: str) -> bool:
    if isinstance(env, VecEnv):
        return has_method(env, method)
    return env.has_wrapper_attr(method)


def _observations_show_masks(env: gym.Env | VecEnv, use_masking: bool | None) -> bool:
    inner = env.unwrapped if isinstance(env, VecEnv) else env
    if not has_mask_part(inner.observation_space, inner.action_space):
        return False
    normalizer = None
    if isinstance(env, VecEnv):
        normalizer = unwrap_vec_normalize(env)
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
        if envs and all(map(_masks_nothing, envs)):
            return None
        return MaskSource.METHOD
    if _observations_show_masks(env, use_masking):
        return MaskSource.OBSERVATION
    if not use_masking:
        return None
    if _offers(env, _FOLLOW):
        if isinstance(env, VecEnv):
            env.env_method(_FOLLOW)
        else:
            env.get_wrapper_attr(_FOLLOW)()
    return MaskSource.INFO


def _masks_of_simulator(core: Simulator) -> np.ndarray | None:
    """Its observation must be its whole state."""
    observations = core.observations
    if not observations.finite or len(core.state) > observations.n_dimensions:
        return None
    if np.prod(observations.high - observations.low + 1) * core.actions.n > _MOST_TABLED_PAIRS:
        return None
    points = Grid(observations).all_points()
    masks = np.zeros((len(points), core.actions.n), dtype=bool)
    for mask, point in zip(masks, points, strict=True):
        # The function may fail in a state that never comes up.
        with suppress(ValueError, LookupError, ArithmeticError), replaced(core, "state", point.copy()):
            mask[:] = parse_masks(core.action_masks(), core.actions, 1)[0]
    return masks


def _has_same_masks(core: gym.Env, first: gym.Env) -> bool:
    if type(core) is TableEnv and type(first) is TableEnv:
        return core.P.table is first.P.table
    if type(core) is Simulator and type(first) is Simulator:
        return (core.program, core.parameters) == (first.program, first.parameters)
    return type(core) is TaxiEnv and type(first) is TaxiEnv


def tabled_masks(env: VecEnv) -> np.ndarray | None:
    """Every state's mask, if a table or a Simulator tells them. A model then knows even states that it never saw."""
    envs = local_envs(env)
    if not envs:
        return None
    core = envs[0].unwrapped
    if env.observation_space is not core.observation_space or env.action_space is not core.action_space:
        return None
    for each in envs:
        method = None
        if each.has_wrapper_attr("action_masks"):
            method = each.get_wrapper_attr("action_masks")
        is_cores_own = method is None or getattr(method, "__self__", None) is each.unwrapped
        if not (is_cores_own and _has_same_masks(each.unwrapped, core)):
            return None
    if isinstance(core, TableEnv):
        return core.P.table.legal()
    if isinstance(core, TaxiEnv):
        return np.array([core.action_mask(state) for state in core.P], dtype=bool)
    if isinstance(core, Simulator) and hasattr(core, "action_masks"):
        return _masks_of_simulator(core)
    return None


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
    if source is MaskSource.INFO:
        return mask_in(info)
    return observation[MASK_KEY]


class InfoMasks(gym.Wrapper):
    """Offers ``info["action_mask"]`` as ``action_masks()``, which is all that sb3-contrib's evaluation reads."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, self._info = reset_env(self.env, seed, options)
        return observation, self._info

    def step(self, action: object) -> Any:
        *result, self._info = self.env.step(action)
        return *result, self._info

    def action_masks(self) -> ArrayLike:
        return mask_in(self._info)
