"""
Steps a VecEnv, and sees each episode's end before the reset hides it.

SB3's VecEnvs reset at once. That loses the last state's mask, and overwrites the last observation of an environment
that reuses its array. So their step is done here, which is the one place that knows their insides.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_robust.base.statistics import checkpoint_of
from sb3_robust.base.worker_layers import note_of, take_note
from sb3_robust.common.classes import has_own_methods
from sb3_robust.common.masks import MASK_KEY, parse_masks
from sb3_robust.common.spaces import Actions, Observation, Observations, refuse_rewards
from sb3_robust.envs.legal_actions import MaskSource, mask_in

_STEPS_BETWEEN_NOTES = 64
Settings = dict[str, float]
RAW_REWARDS: Settings = {"norm_reward": False}
UNCLIPPED_REWARDS: Settings = {"clip_reward": np.inf}


def _steps_as(inner: VecEnv, kind: type[VecEnv]) -> bool:
    names = ("step", "step_async", "step_wait")
    return all(getattr(type(inner), name, None) is getattr(kind, name) for name in names) and not has_own_methods(inner)


def stacked(observations: Sequence[Any], space: spaces.Space) -> Any:
    """Single observations as a batch, in the form that a VecEnv gives."""
    if isinstance(space, spaces.Dict):
        return {key: np.stack([each[key] for each in observations]) for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple(np.stack(parts) for parts in zip(*observations, strict=True))
    return np.stack(observations)


class Stepper:
    """
    Steps a VecEnv as its own ``step`` would, and reads the masks of legal actions from ``source``.

    :param normalizer_settings: Attributes that a VecNormalize has while it steps.
    :ivar is_watched: Whether a callback may read, and keep, every step's infos. Copying them takes as long as a step.
    """

    def __init__(self, env: VecEnv, source: MaskSource | None, normalizer_settings: Settings | None = None) -> None:
        self.env = env
        self.source = source
        self.is_watched = True
        normalizer = unwrap_vec_normalize(env)
        self._normalizer_attributes = {} if normalizer is None else vars(normalizer)
        self._normalizer_settings = {} if normalizer is None else normalizer_settings or {}
        self._n_steps = 0
        self._actions = None if source is None else Actions(env.action_space)
        self._inner: Any = env.unwrapped
        self._last_masks: dict[int, ArrayLike] = {}
        self._stand_ins: dict[str, Callable[..., object]] = {}
        if _steps_as(self._inner, DummyVecEnv):
            self._stand_ins = {"step_wait": self._step_here}
        elif _steps_as(self._inner, SubprocVecEnv):
            self._stand_ins = {"step_async": self._send_steps, "step_wait": self._receive_steps}
        self._is_bare = env is self._inner and isinstance(env, DummyVecEnv) and bool(self._stand_ins)

    def step(self, actions: np.ndarray) -> Any:
        self._last_masks.clear()
        checkpoint = checkpoint_of(self.env)
        if checkpoint is not None:
            checkpoint.take()
        if self._is_bare:
            self._inner.actions = actions
            return self._step_here()
        vars(self._inner).update(self._stand_ins)
        own_settings = {name: self._normalizer_attributes[name] for name in self._normalizer_settings}
        self._normalizer_attributes.update(self._normalizer_settings)
        try:
            return self.env.step(actions)
        finally:
            self._normalizer_attributes.update(own_settings)
            for name in self._stand_ins:
                delattr(self._inner, name)

    def _step_here(self) -> VecEnvStepReturn:
        inner = self._inner
        rewards = inner.buf_rews
        dones = inner.buf_dones
        infos = inner.buf_infos
        is_plain = inner.keys == [None]
        for index, env in enumerate(inner.envs):
            observation, rewards[index], terminated, truncated, info = env.step(inner.actions[index])
            dones[index] = terminated or truncated
            infos[index] = info
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                infos[index] = {**info, "terminal_observation": deepcopy(observation)}
                if self.source is MaskSource.INFO and MASK_KEY in info:
                    infos[index][MASK_KEY] = np.array(info[MASK_KEY])
                elif self.source is MaskSource.METHOD and not terminated:
                    self._last_masks[index] = np.array(env.get_wrapper_attr("action_masks")())
                observation, inner.reset_infos[index] = env.reset()
            if is_plain:
                inner.buf_obs[None][index] = observation
            else:
                inner._save_obs(index, observation)
        if is_plain:
            observations = inner.buf_obs[None].copy()
        else:
            observations = inner._obs_from_buf()
        return observations, rewards.copy(), dones.copy(), deepcopy(infos) if self.is_watched else infos.copy()

    def _send_steps(self, actions: np.ndarray) -> None:
        self._n_steps += 1
        if self._n_steps % _STEPS_BETWEEN_NOTES == 0 and note_of(self._inner).layers:
            take_note(self._inner)  # After Ctrl-C the workers are gone, and their statistics with them.
        for remote, action in zip(self._inner.remotes, actions, strict=True):
            remote.send(("env_method", ("step", (action,), {})))
        self._inner.waiting = True

    def _receive_steps(self) -> VecEnvStepReturn:
        inner = self._inner
        results = [remote.recv() for remote in inner.remotes]
        inner.waiting = False
        observations, rewards, terminated, truncated, infos = map(list, zip(*results, strict=True))
        dones = np.logical_or(terminated, truncated)
        for index, info in enumerate(infos):
            info["TimeLimit.truncated"] = truncated[index] and not terminated[index]
        ended = np.flatnonzero(dones).tolist()
        if ended:
            if self.source is MaskSource.METHOD:
                cut = [index for index in ended if not terminated[index]]
                self._last_masks.update(zip(cut, inner.env_method("action_masks", indices=cut), strict=True))
            inner.reset_infos = list(inner.reset_infos)
            for index, started in zip(ended, inner.env_method("reset", indices=ended), strict=True):
                infos[index]["terminal_observation"] = observations[index]
                observations[index], inner.reset_infos[index] = started
        return stacked(observations, inner.observation_space), np.stack(rewards), dones, infos

    def _parsed(self, masks: list[Any]) -> np.ndarray:
        assert self._actions is not None
        return parse_masks(masks[0] if len(masks) == 1 else masks, self._actions, len(masks))

    def first_masks(self, observations: object) -> np.ndarray | None:
        """The masks now. If they come from the infos, the environments must just have been reset."""
        return self.next_masks(observations, np.ones(self.env.num_envs, dtype=bool), [{}] * self.env.num_envs)

    def next_masks(self, observations: Any, dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        """Those of the observations that the last step returned."""
        if self.source is MaskSource.OBSERVATION:
            return self._parsed(list(observations[MASK_KEY]))
        if self.source is MaskSource.INFO:
            sources = zip(dones, self._inner.reset_infos, infos, strict=True)
            return self._parsed([mask_in(fresh if done else info) for done, fresh, info in sources])
        return None if self.source is None else self.read_masks()

    def read_masks(self) -> np.ndarray:
        return self._parsed(self.env.env_method("action_masks"))

    def last_mask(self, index: int, info: dict[str, Any]) -> np.ndarray | None:
        """
        That of the state in which the last step cut an episode off, or None if it is not known.

        The VecEnv may have lost it. Or it allows nothing, as some environments say of an episode that is over.
        """
        if self.source is MaskSource.OBSERVATION:
            mask = info["terminal_observation"][MASK_KEY]
        else:
            if self.source is MaskSource.INFO:
                mask = mask_in(info)
            else:
                mask = self._last_masks.get(index)
        if mask is None or not np.any(mask):
            return None
        return self._parsed([mask])[0]


class SteppedEnv(VecEnvWrapper):
    """
    Hands SB3's loop a :class:`Stepper` in the shape of a VecEnv, and refuses a step that must not be learned from.

    :ivar masks: Those of the observations that the last step returned, or None.
    :ivar masks_before: Those of the observations that it was made from.
    :ivar endings: The info of each environment whose episode it ended, by index.
    """

    def __init__(self, env: VecEnv, source: MaskSource | None, normalizer_settings: Settings | None = None) -> None:
        super().__init__(env)
        self.stepper = Stepper(env, source, normalizer_settings)
        self._observations = Observations(env.observation_space)
        self.masks: np.ndarray | None = None

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        result = observations, rewards, dones, infos = self.stepper.step(self._actions)
        if not np.isfinite(rewards).all():
            raise refuse_rewards(rewards)
        self._observations.check(observations)
        self.endings = {index: infos[index] for index in np.flatnonzero(dones).tolist()}
        for info in self.endings.values():
            if info.get("TimeLimit.truncated", False) or info.get("terminal_observation") is not None:
                self._observations.check(last_observation(info, self))
        self.masks_before = self.masks
        self.masks = self.stepper.next_masks(observations, dones, infos)
        return result


def last_observation(info: dict[str, Any], env: VecEnv) -> Observation:
    """That of an episode that was cut off."""
    if info.get("terminal_observation") is None:
        raise ValueError(
            f'{type(env.unwrapped).__name__} cut an episode off without info["terminal_observation"], which the '
            "target needs. Make it give that, as SB3's VecEnvs do."
        )
    return info["terminal_observation"]
