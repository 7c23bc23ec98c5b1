"""Robust SAC."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, ReplayBufferSamples, Schedule
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.sac.policies import SACPolicy

from sb3_robust.base.off_policy import OffPolicyModel
from sb3_robust.base.robust_model import DEFAULT_CONTAMINATION, RobustModel, keyword_arguments
from sb3_robust.base.worst_value import lowest_value
from sb3_robust.common import validation
from sb3_robust.common.spaces import Observation, refuse_old_gym
from sb3_robust.kernels.sets.action import slip_value
from sb3_robust.sac.target import with_adversary
from sb3_robust.sac.worst_action import worst_action


def _is_learned(ent_coef: object) -> bool:
    return isinstance(ent_coef, str) and ent_coef.startswith("auto")


class _RobustBatches:
    """
    What ``SAC.train`` draws from. It has no hook for its target, but reads the rewards and discounts from its batches.

    A subclass of the replay buffer would not do: the user chooses that class, and saved buffers name it.
    """

    def __init__(self, draw_batch: Callable[[int], ReplayBufferSamples]) -> None:
        self._draw_batch = draw_batch

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        return self._draw_batch(batch_size)


class RobustSAC(OffPolicyModel, SAC):
    """
    SB3's SAC, learning for an environment in which an adversary decides a step with probability R.

    Only the critics' target differs and, with ``adversary_plays``, some of the actions played in training. The
    arguments up to ``device`` are SAC's.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a class.
    :param env: The environment, a VecEnv or a Gymnasium id. Its actions are a bounded Box.
    :param learning_rate: A number, a function of the share of the run that is left, or "lin_1e-3" to fall to 0.
    :param buffer_size: How many transitions the replay buffer holds.
    :param learning_starts: How many random steps come before the first update.
    :param batch_size: The number of transitions in an update.
    :param tau: The share by which the target critics move to the online ones.
    :param gamma: The discount.
    :param train_freq: Update after so many steps, or as a tuple such as ``(2, "episode")``.
    :param gradient_steps: The number of updates each time. -1 is one for each step collected.
    :param action_noise: Noise to add to the actions in training.
    :param replay_buffer_class: For example ``HerReplayBuffer``. None picks one for the observations.
    :param replay_buffer_kwargs: Its arguments.
    :param optimize_memory_usage: Whether the buffer stores each observation only once.
    :param n_steps: The length of the returns. Above 1, it needs ``contamination=0``.
    :param ent_coef: The weight of the entropy. "auto" learns it, and "auto_0.1" starts that from 0.1.
    :param target_update_interval: The number of updates between moves of the target critics.
    :param target_entropy: The entropy that a learned ``ent_coef`` aims at. "auto" is minus the action's dimension.
    :param use_sde: Whether to explore by generalized state-dependent exploration (gSDE).
    :param sde_sample_freq: With gSDE, draw new noise after so many steps. -1 is once a rollout.
    :param use_sde_at_warmup: Whether gSDE also acts before ``learning_starts``.
    :param stats_window_size: The number of episodes that logged means cover.
    :param tensorboard_log: The folder for TensorBoard's files.
    :param policy_kwargs: The policy's arguments, such as ``net_arch``.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the agent and the environment.
    :param device: Where the networks run. "auto" takes a GPU if there is one.
    :param contamination: R, in [0, 1]. At 0 this is SAC, bit for bit.
    :param uncertainty_set: What the adversary picks: the next action, among the corners of the action box ("action"),
        or the worst state of a batch ("global").
    :param adversary_plays: Under "action", whether the worst corner is also played in training, with probability R.
        The critics know nothing of actions that are never played. It puts real faults into the training environment.
    :param radius: Refused. The sets that have a radius need ``RobustQLearning`` or a ``FiniteMDP``.
    :param set_kwargs: Refused likewise.
    :param unknown: Refused, with the nearest name that is known.
    """

    algorithm_name = "RobustSAC"
    ordinary_algorithm = SAC
    uncertainty_sets = ("global", "action")
    hyperparameters = (*RobustModel.hyperparameters, "adversary_plays")
    _fixed_on_loading = ("use_sde",)
    action_space: spaces.Box
    adversary_plays: bool
    ent_coef: Any = validation.FixedOnceBuilt("Make a new model, or pass it to load().")

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | str = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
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
        adversary_plays: bool = True,
        radius: None = None,
        set_kwargs: None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(policy, env, keyword_arguments(RobustSAC, locals()), unknown)
        self._last_samples: ReplayBufferSamples | None = None
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
        refuse_old_gym(action_space)
        if not isinstance(action_space, spaces.Box):
            raise ValueError(
                f"RobustSAC takes a Box of actions, not {action_space}. For discrete actions use RobustDQN, "
                "RobustTDC or RobustQLearning."
            )
        if not (action_space.is_bounded() and (action_space.low < action_space.high).all()):
            raise ValueError(
                f"Each action needs finite bounds, the lower below the upper, unlike those of {action_space}."
            )

    @staticmethod
    def _is_ordinary_file(saved: dict[str, Any]) -> bool:
        is_tqc_or_crossq = "top_quantiles_to_drop_per_net" in saved or "policy_delay" in saved
        return "target_entropy" in saved and not is_tqc_or_crossq

    def _check_settings(self) -> None:
        super()._check_settings()
        self._check_flags("adversary_plays", "use_sde", "use_sde_at_warmup")
        if self.target_entropy == "auto":
            self.target_entropy = -int(np.prod(self.action_space.shape))
        self.target_entropy = validation.number('target_entropy, unless it is "auto",', self.target_entropy)
        if not _is_learned(self.ent_coef):
            validation.number('ent_coef, unless it is "auto",', self.ent_coef, 0.0)
        elif self.ent_coef != "auto":
            validation.positive_or_none('The start of ent_coef, after "auto_",', self.ent_coef.removeprefix("auto_"))

    @classmethod
    def _check_overrides(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> None:
        super()._check_overrides(saved, overrides)
        ent_coef = overrides.get("ent_coef", saved["ent_coef"])
        if _is_learned(ent_coef) != _is_learned(saved["ent_coef"]):
            raise ValueError("ent_coef cannot switch between learned and fixed on loading. Make a new model.")

    def _finish_loading(self, overrides: dict[str, Any]) -> None:
        if not _is_learned(self.ent_coef):  # SAC has put the saved one back.
            self.ent_coef_tensor = th.tensor(float(self.ent_coef), device=self.device)

    def check_same_policy_kwargs(self, given: Mapping[str, Any] | None) -> None:
        """
        Raise a ValueError if a loaded model is asked for another policy than the one that it has.

        :param given: The ``policy_kwargs`` asked for, to which SAC adds ``use_sde``. None always passes.
        """
        if given is not None:
            super().check_same_policy_kwargs({"use_sde": self.use_sde, **given})

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_samples"]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, stored = super()._sample_action(learning_starts, action_noise, n_envs)
        if not self.adversary_plays:
            return actions, stored
        slip = self.uncertainty.slip
        if not slip:
            return actions, stored
        taken_over = np.random.random(n_envs) < slip
        if taken_over.any():
            assert self._last_obs is not None
            observations, _ = self.policy.obs_to_tensor(self._last_obs)
            with th.no_grad():
                corners, _ = worst_action(self.critic_target, observations)
            stored[taken_over] = corners.cpu().numpy().reshape(stored.shape)[taken_over]
            actions[taken_over] = np.where(stored[taken_over] > 0, self.action_space.high, self.action_space.low)
        return actions, stored

    def _robust_batch(self, buffer: ReplayBuffer, batch_size: int) -> ReplayBufferSamples:
        samples = self._draw_batch(buffer, batch_size)
        self._last_samples = samples
        if not self.contamination:
            return samples
        if self.log_ent_coef is None:
            ent_coef = self.ent_coef_tensor
        else:
            ent_coef = self.log_ent_coef.exp()
        return with_adversary(samples, self.policy, self.uncertainty, self.gamma, ent_coef, self._any_terminated)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """
        Make SAC's updates, with the critics' target robust. ``learn`` calls this.

        :param gradient_steps: The number of updates.
        :param batch_size: The number of transitions in each.
        """
        self._check_one_step()
        buffer = self.replay_buffer
        assert buffer is not None
        self.replay_buffer = _RobustBatches(partial(self._robust_batch, buffer))  # type: ignore[assignment]
        try:
            super().train(gradient_steps, batch_size)
        finally:
            self.replay_buffer = buffer

    @th.no_grad()
    def _values(self, observations: PyTorchObs) -> th.Tensor:
        """V, as ``[n, 1]``. It draws from no stream that training uses."""
        self.policy.set_training_mode(False)
        actions = self.actor(observations, deterministic=True)
        q_values = th.cat(self.critic(observations, actions), dim=1)
        chosen = q_values.amin(dim=1, keepdim=True)
        slip = self.uncertainty.slip
        if not slip:
            return chosen
        generator = th.Generator(self.device).manual_seed(0)
        _, worst = worst_action(self.critic, observations, generator)
        return slip_value(slip, chosen, worst)

    def predict_values(self, observation: Observation) -> np.ndarray:
        """
        The robust value V: the discounted return that the model expects, with the adversary at work.

        It is the lower critic's value of the deterministic action, mixed with that of the worst corner under "action".
        As in SAC, the critics count the entropy bonus of later steps as reward.

        :param observation: One observation, or a batch.
        :return: A scalar for one observation, ``[n]`` for a batch.
        """
        observations, batched = self._as_tensor(observation)
        values = self._reward_scale * self._values(observations).cpu().numpy()[:, 0]
        if batched:
            return values
        return values[0]

    def dump_logs(self) -> None:
        """Write SAC's keys to the logger, and those under ``robust/``."""
        samples = self._last_samples
        if samples is not None:
            worst = lowest_value(self._values(samples.next_observations), samples.dones, self._any_terminated)
            self.logger.record("robust/worst_value", self._reward_scale * worst.item())
        super().dump_logs()
