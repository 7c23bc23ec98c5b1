"""DQN with legal actions: it picks among them, stores them beside its actions, and remembers them."""

from collections import deque

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.mixins import EpsilonGreedyMixin, LegalActionsMixin
from sb3_robust.base.off_policy import OffPolicyModel
from sb3_robust.base.vec_env_step import SteppedEnv
from sb3_robust.common.masks import (
    MASK_KEY,
    best_legal,
    draw_legal,
    has_mask_part,
    masks_or_unknown,
    parse_masks,
    refuse_without_masks,
    warn_of_unknown_mask,
)
from sb3_robust.common.spaces import Actions, Observation
from sb3_robust.dqn.legal_actions import recall_masks, remember_masks
from sb3_robust.dqn.replay_masks import has_room_for_masks, make_room_for_masks, packed
from sb3_robust.envs.legal_actions import MaskSource, mask_source, tabled_masks


class MaskedDQN(LegalActionsMixin, EpsilonGreedyMixin, OffPolicyModel, DQN):
    """With no masks, it draws and stores exactly what DQN does."""

    ordinary_algorithm = DQN
    action_space: spaces.Discrete
    replay_buffer: ReplayBuffer
    _is_masked = False

    def _init_robustness(self, **settings: object) -> None:
        super()._init_robustness(**settings)
        self._remembered: dict[str, str] = {}

    def _setup_model(self) -> None:
        super()._setup_model()
        self._actions = Actions(self.action_space)
        self._start_masks: deque[np.ndarray] = deque(maxlen=self._stats_window_size)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_actions", "_start_masks"]

    @property
    def is_masked(self) -> bool:
        """:return: Whether it has learned with legal actions, and keeps to them."""
        return self._is_masked and self.use_masking is not False

    def _prepare_collecting(self, env: VecEnv) -> None:
        source = mask_source(env, self.use_masking)
        if source is not None:
            make_room_for_masks(self.replay_buffer, self._actions.n)
        if source is MaskSource.INFO and not self._knows_last_masks():
            self._last_obs = None  # Only a reset gives the masks again.

    def _connect(self, env: VecEnv, is_fresh: bool) -> SteppedEnv:
        stepped = SteppedEnv(env, source := mask_source(env, self.use_masking))
        if is_fresh or source is not MaskSource.INFO:
            self._last_masks = stepped.stepper.first_masks(self._last_obs)
        stepped.masks = self._last_masks
        if source is not None:
            self._is_masked = True
            if (legal := tabled_masks(env)) is not None:
                remember_masks(self._remembered, self._observations, np.arange(len(legal)), legal)
        return stepped

    def _note_starts(self, started: np.ndarray) -> None:
        super()._note_starts(started)
        for index in started:
            self._start_masks.append(np.ones(self._actions.n) if self._last_masks is None else self._last_masks[index])

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        stepped = self._stepped
        if stepped is not None and stepped.stepper.source is MaskSource.METHOD:
            stepped.masks = stepped.stepper.first_masks(self._last_obs)  # A callback may have moved the environment.
        if stepped is None or stepped.masks is None or self._last_obs is None:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if self.num_timesteps < learning_starts:
            actions = draw_legal(stepped.masks, np.random.random(n_envs))
        else:
            actions, _ = self.predict(self._last_obs, action_masks=stepped.masks)
        return actions, actions

    def _to_store(self, actions: np.ndarray) -> np.ndarray:
        stepped = self._stepped
        assert stepped is not None and self._last_obs is not None
        self._last_masks = stepped.masks
        if stepped.masks is None or stepped.masks_before is None:
            everything = np.ones((self.n_envs, self._actions.n), dtype=bool)
            return packed(actions, everything, everything) if has_room_for_masks(self.replay_buffer) else actions
        if stepped.stepper.source is not MaskSource.OBSERVATION:
            remember_masks(self._remembered, self._observations, self._last_obs, stepped.masks_before)
        # A state reached whose mask cannot be known gets one that is all False, and is then not learned from.
        reached = stepped.masks.copy()
        for index, info in stepped.endings.items():
            if not info.get("TimeLimit.truncated", False):
                reached[index] = True
            elif (mask := stepped.stepper.last_mask(index, info)) is not None:
                reached[index] = mask
            else:
                reached[index] = False
                recall_masks(self._remembered, self._observations, info["terminal_observation"], reached[index, None])
        return packed(actions, stepped.masks_before, reached)

    @property
    def _reads_masks_from_observations(self) -> bool:
        return has_mask_part(self.observation_space, self.action_space) and MASK_KEY not in self._normalized_keys

    def _q_values(
        self, observation: Observation, action_masks: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray | None, bool]:
        """For a batch, with the legal actions and whether a batch was given."""
        tensor, batched = self._as_tensor(observation)
        with th.no_grad():
            q_values = self._reward_scale * self.q_net(tensor).cpu().numpy()
        if action_masks is not None:
            return q_values, parse_masks(action_masks, self._actions, len(q_values)), batched
        if not self.is_masked:
            return q_values, None, batched
        if self._reads_masks_from_observations:
            legal = masks_or_unknown(observation[MASK_KEY], self._actions)  # type: ignore[index,call-overload]
        elif not self._observations.finite:
            raise refuse_without_masks()
        else:
            legal = np.zeros(q_values.shape, dtype=bool)
            recall_masks(self._remembered, self._observations, observation, legal)
        if (unknown := ~legal.any(axis=1, keepdims=True)).any():
            warn_of_unknown_mask()
        return q_values, legal | unknown, batched

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Choose an action.

        :param observation: One observation, or a batch.
        :param state: Accepted for SB3's sake. Only recurrent policies have one.
        :param episode_start: Likewise.
        :param deterministic: If False, explore at the current ``exploration_rate``.
        :param action_masks: The legal actions. In a finite space the model remembers those that it has seen.
        :return: The action or the actions, and ``state``.
        """
        if action_masks is None and not self.is_masked:
            return super().predict(observation, state, episode_start, deterministic)
        q_values, legal, batched = self._q_values(observation, action_masks)
        assert legal is not None
        if not deterministic and np.random.rand() < self.exploration_rate:
            actions = draw_legal(legal, np.random.random(len(legal)))
        else:
            actions = best_legal(q_values, legal)
        return (actions if batched else actions[0]), state
