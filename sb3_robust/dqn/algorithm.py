"""Robust DQN."""

import math
from collections import deque
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, ReplayBufferSamples, Schedule
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional

from sb3_robust.base.off_policy import OffPolicyModel
from sb3_robust.base.robust_model import DEFAULT_CONTAMINATION, keyword_arguments
from sb3_robust.base.schedules import EXPLORATION_SETTINGS, check_exploration
from sb3_robust.base.vec_env_step import SteppedEnv
from sb3_robust.base.worst_value import lowest_value
from sb3_robust.common import validation
from sb3_robust.common.masks import MASK_KEY, best_legal, draw_legal, has_mask_part, parse_masks, without_illegal
from sb3_robust.common.spaces import Actions, Observation
from sb3_robust.dqn.legal_actions import LegalActions
from sb3_robust.dqn.replay_masks import has_room_for_masks, make_room_for_masks, packed, unpacked
from sb3_robust.dqn.target import Batch, robust_targets
from sb3_robust.envs.legal_actions import MaskSource, mask_source, tabled_masks
from sb3_robust.kernels.sets.action import slip_values


class RobustDQN(OffPolicyModel, DQN):
    """
    SB3's DQN, learning for an environment in which an adversary decides a step with probability R.

    The arguments up to ``device`` are DQN's.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a class.
    :param env: The environment, a VecEnv or a Gymnasium id. Its actions are Discrete.
    :param learning_rate: A number, a function of the share of the run that is left, or "lin_1e-3" to fall to 0.
    :param buffer_size: How many transitions the replay buffer holds.
    :param learning_starts: How many random steps come before the first update.
    :param batch_size: The number of transitions in an update.
    :param tau: The share by which the target network moves to the online one. 1 copies it.
    :param gamma: The discount.
    :param train_freq: Update after so many steps, or as a tuple such as ``(2, "episode")``.
    :param gradient_steps: The number of updates each time. -1 is one for each step collected.
    :param replay_buffer_class: For example ``HerReplayBuffer``. None picks one for the observations.
    :param replay_buffer_kwargs: Its arguments.
    :param optimize_memory_usage: Whether the buffer stores each observation only once.
    :param n_steps: The length of the returns. Above 1, it needs ``contamination=0``.
    :param target_update_interval: The number of steps between moves of the target network.
    :param exploration_fraction: The share of the run over which epsilon falls.
    :param exploration_initial_eps: The first probability of a random action.
    :param exploration_final_eps: The last one.
    :param max_grad_norm: The norm to which gradients are clipped.
    :param stats_window_size: The number of episodes that logged means cover.
    :param tensorboard_log: The folder for TensorBoard's files.
    :param policy_kwargs: The policy's arguments, such as ``net_arch``.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the agent and the environment.
    :param device: Where the networks run. "auto" takes a GPU if there is one.
    :param contamination: R, in [0, 1]. At 0, and with ``double=False``, this is DQN bit for bit.
    :param uncertainty_set: What the adversary picks: the next action ("action"), or the worst state of a batch
        ("global").
    :param double: Whether the online network picks the best and the worst action, for the target network to value.
    :param use_masking: None reads ``env.action_masks()`` if there is one. True also reads ``info["action_mask"]``, and
        False reads neither.
    :param radius: Refused. The sets that have a radius need ``RobustQLearning`` or a ``FiniteMDP``.
    :param set_kwargs: Refused likewise.
    :param unknown: Refused, with the nearest name that is known.
    """

    algorithm_name = "RobustDQN"
    uncertainty_sets = ("global", "action")
    ordinary_algorithm = DQN
    hyperparameters = (*OffPolicyModel.hyperparameters, *EXPLORATION_SETTINGS, "double")
    action_space: spaces.Discrete
    replay_buffer: ReplayBuffer
    double: bool
    use_masking: bool | None

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | str = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        contamination: float | None = DEFAULT_CONTAMINATION,
        uncertainty_set: str = "action",
        double: bool = True,
        use_masking: bool | None = None,
        radius: None = None,
        set_kwargs: None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(policy, env, keyword_arguments(RobustDQN, locals()), unknown)
        self._is_masked = False
        self._remembered: dict[str, str] = {}
        self._last_masks: np.ndarray | None = None  # Saved, since a mask from an info cannot be asked for again.
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_exploration(self)
        self._check_flags("double")
        self.use_masking = validation.flag_or_none("use_masking", self.use_masking)

    @staticmethod
    def _check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
        Actions(action_space)
        if not isinstance(action_space, spaces.Discrete):
            raise ValueError(
                f"RobustDQN takes Discrete actions, not {action_space}. RobustQLearning and RobustTDC take those."
            )
        if action_space.start != 0:
            raise ValueError(f"DQN numbers its actions from 0, so it cannot take {action_space}. Shift them.")

    @staticmethod
    def _is_ordinary_file(saved: dict[str, Any]) -> bool:
        return "exploration_fraction" in saved and "n_quantiles" not in saved

    def _setup_model(self) -> None:
        super()._setup_model()
        self._legal = LegalActions(self._observations, Actions(self.action_space), self._remembered)
        self._start_masks: deque[np.ndarray] = deque(maxlen=self._stats_window_size)
        self._scheduled_exploration = self._exploration_settings()

    def _exploration_settings(self) -> list[float]:
        return [getattr(self, name) for name in EXPLORATION_SETTINGS]

    def _on_step(self) -> None:
        if self._exploration_settings() != self._scheduled_exploration:  # DQN reads them only once.
            check_exploration(self)
            self._scheduled_exploration = self._exploration_settings()
            self.exploration_schedule = LinearSchedule(*self._scheduled_exploration)
        super()._on_step()

    @property
    def is_masked(self) -> bool:
        """:return: Whether it has learned with legal actions, and keeps to them."""
        return self._is_masked and self.use_masking is not False

    def _setup_learn(self, *arguments: Any, **named: Any) -> tuple[int, BaseCallback]:
        assert self.env is not None
        source = mask_source(self.env, self.use_masking)
        if source is not None:
            make_room_for_masks(self.replay_buffer, self._legal.actions.n)
        if source is MaskSource.INFO and (self._last_masks is None or len(self._last_masks) != self.n_envs):
            self._last_obs = None  # Only a reset gives the masks again.
        return super()._setup_learn(*arguments, **named)

    def _connect(self, env: VecEnv, is_fresh: bool) -> SteppedEnv:
        source = mask_source(env, self.use_masking)
        stepped = SteppedEnv(env, source)
        if is_fresh or source is not MaskSource.INFO:
            self._last_masks = stepped.stepper.first_masks(self._last_obs)
        stepped.masks = self._last_masks
        if source is not None:
            self._is_masked = True
            legal = tabled_masks(env)
            if legal is not None:
                self._legal.remember_table(legal)
        return stepped

    def _note_starts(self, started: np.ndarray) -> None:
        super()._note_starts(started)
        if self._last_masks is None:
            masks = np.ones((self.n_envs, self._legal.actions.n))
        else:
            masks = self._last_masks
        self._start_masks.extend(masks[started])

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        stepped = self._stepped
        if stepped is None or stepped.masks is None or self._last_obs is None:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        masks = stepped.masks
        if stepped.stepper.source is MaskSource.METHOD:  # A callback may have moved the environment.
            masks = stepped.masks = stepped.stepper.read_masks()
        if self.num_timesteps < learning_starts:
            actions = draw_legal(masks, np.random.random(n_envs))
        else:
            actions, _ = self.predict(self._last_obs, action_masks=masks)
        return actions, actions

    def _store_transition(self, replay_buffer: ReplayBuffer, buffer_action: Any, *rest: Any, **named: Any) -> None:
        stepped = self._stepped
        assert stepped is not None and self._last_obs is not None
        self._last_masks = stepped.masks
        if stepped.masks_before is not None:
            if stepped.stepper.source is not MaskSource.OBSERVATION:
                self._legal.remember(self._last_obs, stepped.masks_before)
            buffer_action = packed(buffer_action, stepped.masks_before, self._legal.reached_in(stepped))
        elif has_room_for_masks(replay_buffer):
            everything = np.ones((self.n_envs, self._legal.actions.n), dtype=bool)
            buffer_action = packed(buffer_action, everything, everything)
        super()._store_transition(replay_buffer, buffer_action, *rest, **named)

    def _choosing_q_values(self, observations: PyTorchObs) -> th.Tensor:
        """The online network's as it acts: with no dropout, and no change to its batch statistics."""
        self.q_net.set_training_mode(False)
        q_values = self.q_net(observations)
        self.q_net.set_training_mode(True)
        return q_values

    def _loss(self, samples: ReplayBufferSamples) -> tuple[th.Tensor, Batch, tuple[th.Tensor, ...]]:
        actions, masks, next_masks = unpacked(samples.actions)
        terminated = samples.dones
        is_known = None
        if next_masks is not None:
            # Where the next mask is not known, nothing is learned, and the next state must not decide W either.
            is_known = next_masks.any(dim=1, keepdim=True)
            next_masks = next_masks | ~is_known
            terminated = terminated.masked_fill(~is_known, 1.0)
        discounts = self.gamma if samples.discounts is None else samples.discounts
        batch = Batch(
            samples.observations, masks, samples.rewards, samples.next_observations, next_masks, terminated, discounts
        )
        with th.no_grad():
            chooser = self._choosing_q_values if self.double else None
            targets, values = robust_targets(self.q_net_target, chooser, batch, self.uncertainty, self._any_terminated)
        q_values = self.q_net(samples.observations).gather(1, actions)
        if is_known is not None:
            targets = th.where(is_known, targets, q_values.detach())
        return functional.smooth_l1_loss(q_values, targets), batch, values

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """
        Make DQN's updates, toward the robust target. ``learn`` calls this.

        :param gradient_steps: The number of updates.
        :param batch_size: The number of transitions in each.
        """
        self._check_one_step()
        self.policy.set_training_mode(True)
        optimizer = self.policy.optimizer
        losses = []
        self._update_learning_rate(optimizer)
        for _ in range(gradient_steps):
            loss, batch, values = self._loss(self._draw_batch(self.replay_buffer, batch_size))
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise ValueError(
                    f"RobustDQN's loss is {losses[-1]} after {self.num_timesteps:,} steps, so the update was not made. "
                    "Lower learning_rate, scale the observations and rewards, or check a replay buffer that was loaded."
                )
            optimizer.zero_grad()
            loss.backward()
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            self._last_values = (batch.terminated, values)
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))

    def _start_values(self, observations: Observation) -> np.ndarray:
        masks = np.array(self._start_masks)[-len(self._recent_starts) :]
        return self.predict_values(observations, action_masks=masks)

    def dump_logs(self) -> None:
        """Write DQN's keys to the logger, and those under ``robust/``."""
        if hasattr(self, "_last_values"):
            terminated, (next_values, *others) = self._last_values
            worst = lowest_value(next_values, terminated, self._any_terminated, *others)
            self.logger.record("robust/worst_value", self._reward_scale * worst.item())
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_values", "_scheduled_exploration", "_legal", "_start_masks"]

    def _q_values(
        self, observation: Observation, action_masks: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray | None, bool]:
        """For a batch, with the legal actions and whether a batch was given."""
        tensor, batched = self._as_tensor(observation)
        with th.no_grad():
            q_values = self._reward_scale * self.q_net(tensor).cpu().numpy()
        if action_masks is not None:
            return q_values, parse_masks(action_masks, self._legal.actions, len(q_values)), batched
        if not self.is_masked:
            return q_values, None, batched
        shows_masks = has_mask_part(self.observation_space, self.action_space) and MASK_KEY not in self._normalized_keys
        return q_values, self._legal.to_predict_with(observation, shows_masks), batched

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

    def predict_values(self, observation: Observation, *, action_masks: ArrayLike | None = None) -> np.ndarray:
        """
        The robust value V: the discounted return that the model expects, with the adversary at work.

        :param observation: One observation, or a batch.
        :param action_masks: The legal actions, as for :meth:`predict`.
        :return: A scalar for one observation, ``[n]`` for a batch.
        """
        q_values, legal, batched = self._q_values(observation, action_masks)
        values = slip_values(self.uncertainty.slip, q_values, legal)
        return values if batched else values[0]

    def predict_q_values(self, observation: Observation, *, action_masks: ArrayLike | None = None) -> np.ndarray:
        """
        The robust value Q of each action.

        :param observation: One observation, or a batch.
        :param action_masks: The legal actions, as for :meth:`predict`.
        :return: ``[n_actions]`` for one observation, ``[n, n_actions]`` for a batch. An illegal action has -inf.
        """
        q_values, legal, batched = self._q_values(observation, action_masks)
        q_values = without_illegal(q_values, legal)
        return q_values if batched else q_values[0]
