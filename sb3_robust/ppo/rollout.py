"""How RobustPPO fills its rollout buffer: by real steps, and by compiled ones while no callback has work."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_robust.base.parallel_envs import ParallelEnvs
from sb3_robust.base.robust_model import RobustModel
from sb3_robust.base.shared_adversary import STEPS_BETWEEN_HARD_POINTS, SharedAdversary
from sb3_robust.base.statistics import checkpoint_of
from sb3_robust.base.vec_env_step import UNCLIPPED_REWARDS, SteppedEnv
from sb3_robust.common.classes import has_own_methods
from sb3_robust.compiled.callback_timing import quiet_span, skip_steps, why_unpredictable
from sb3_robust.compiled.exchange import GOES_ON, TERMINATED, TRUNCATED
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.compiled.why_stepwise import RolloutChoice
from sb3_robust.ppo.compiled_rollout import CompiledRollout, ParallelRollout, Start, most_steps
from sb3_robust.ppo.loop import Players, Record
from sb3_robust.ppo.own_envs import draws_in
from sb3_robust.ppo.plain_mlp import actor_of, layout_of, rows_of, why_no_plain_mlp
from sb3_robust.ppo.policy import HistoryPolicy, actions_for_env
from sb3_robust.ppo.returns import (
    Cuts,
    RunningReturns,
    estimate_returns,
    find_values,
    learn_input_scales,
    scale_rewards,
)
from sb3_robust.ppo.rows import Layout

# Handing the environments over and back costs about as much as this many real steps.
_HANDOVER_STEPS = 8


@dataclass
class _Run:
    """
    What lasts for one call of ``learn``.

    :ivar start: While ``compiled`` holds the environments, where they stand.
    :ivar draws: The critic's view of each environment's draw, for real steps.
    """

    stepped: SteppedEnv
    choice: RolloutChoice
    compiled: CompiledRollout | ParallelRollout | None = None
    can_compile: bool = True
    draws: np.ndarray | None = None
    layout: Layout = field(init=False)
    start: Start = field(init=False)


class RobustRollouts(RobustModel, PPO):
    """The ``collect_rollouts`` of :class:`RobustPPO`."""

    adversary: ActorCriticPolicy
    contamination: float
    rollout: str
    _run: _Run | None
    _generator: np.random.Generator
    _shared_adversary: SharedAdversary | None
    _range_names: list[str]
    _past: np.ndarray
    _running_returns: RunningReturns
    _start_values: deque[float]
    _any_terminated: bool
    _is_learning: bool
    _last_episode_starts: np.ndarray

    _was_loaded_trained = False
    """A model that is fine-tuned in other worlds must not lose its actor to their statistics."""

    def _finish_loading(self, overrides: dict[str, Any]) -> None:
        super()._finish_loading(overrides)
        self._was_loaded_trained = self.num_timesteps > 0

    @property
    def _adversarys_share(self) -> float:
        """Of the steps played in training."""
        return self.uncertainty.slip

    @property
    def _policy_of_rows(self) -> HistoryPolicy | None:
        """The policy, if the buffer holds its rows in place of observations."""
        policy = self.policy
        if isinstance(policy, HistoryPolicy) and policy.takes_rows:
            return policy
        return None

    def _follow_ranges(self) -> None:
        """Let the critic see the ranges that the environments now have."""

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """
        Step the environments, and fill the buffer with the steps and their robust advantages.

        :param env: The environments to step.
        :param callback: May stop training.
        :param rollout_buffer: The model's buffer.
        :param n_rollout_steps: Its length.
        :return: Whether training goes on.
        """
        self.policy.set_training_mode(False)
        self.adversary.set_training_mode(False)
        if self._run is None:
            self._run = _Run(SteppedEnv(env, None, UNCLIPPED_REWARDS), RolloutChoice(self.rollout, self.verbose))
            self._run.stepped.stepper.is_watched = why_unpredictable(callback) is not None
        run = self._run
        if run.compiled is None or (self._range_names and run.compiled.range_names != self._range_names):
            self._release_envs()
            self._follow_ranges()
        rollout_buffer.reset()
        self._by_adversary = np.zeros((n_rollout_steps, env.num_envs), dtype=bool)
        if self.use_sde:
            self._reset_noise()
        callback.on_rollout_start()
        self._check_settings()
        # Under "global":  target = r + gamma * R * W + gamma * (1 - R) * V(s')
        weight_of_worst = self.gamma * (self.contamination - self._adversarys_share)
        rollout_buffer.gamma = self.gamma - weight_of_worst
        rollout_buffer.gae_lambda = self.gae_lambda

        # Values wait for the end where the scales must be learned first, or compiled steps will find none.
        normalizes = isinstance(self.policy, HistoryPolicy) and self.policy.normalize
        is_quick = self.rollout != "stepwise" and why_no_plain_mlp(self.policy) is None
        cuts = Cuts() if normalizes or is_quick else None
        with self._new_episode_after_an_error():
            while not rollout_buffer.full:
                if self._run_compiled(run, callback, rollout_buffer, cuts):
                    continue
                if not self._step(run, callback, rollout_buffer, cuts):
                    return False

        if cuts is None:
            with th.no_grad():
                last_values = self.policy.predict_values(self._inputs(run)).cpu().numpy().ravel()
        else:
            last_values = self._scale_and_value(run, rollout_buffer, cuts, is_quick)
        worst = min(rollout_buffer.values.min(), last_values.min(), 0.0 if self._any_terminated else np.inf)
        if weight_of_worst:
            rollout_buffer.rewards += weight_of_worst * worst
        estimate_returns(rollout_buffer, last_values, self._last_episode_starts, is_quick)

        has_passed_mark = self.num_timesteps % STEPS_BETWEEN_HARD_POINTS < n_rollout_steps * env.num_envs
        if self._shared_adversary and has_passed_mark:
            self._shared_adversary.update(env, self.logger, run.compiled.draws if run.compiled else None)
        self._record_values(rollout_buffer, worst)
        if not self._is_learning:
            self._end_run()
        callback.update_locals({"rollout_buffer": rollout_buffer, "values": th.from_numpy(last_values)})
        callback.on_rollout_end()
        return True

    def _scale_and_value(self, run: _Run, buffer: RolloutBuffer, cuts: Cuts, is_quick: bool) -> np.ndarray:
        """Return the values of the observations that follow the rollout."""
        if isinstance(self.policy, HistoryPolicy) and isinstance(self.adversary, HistoryPolicy):
            normalizer = self.get_vec_normalize_env()
            are_rewards_scaled = normalizer is not None and normalizer.norm_reward
            learn_input_scales(self.policy, self.adversary, buffer, keeps_outputs=self._was_loaded_trained)
            if self.policy.reward_scaling is not None and not are_rewards_scaled:
                returns = self._running_returns.through(buffer, self._last_episode_starts, self.gamma)
                scale_rewards(self.policy.reward_scaling, self.policy.value_net, buffer, returns)
        if run.compiled:
            last_rows = run.start.rows
        else:
            last_rows = self._as_rows(self._inputs(run))
        return find_values(self.policy, buffer, cuts, last_rows, is_quick)

    @property
    def _value_scale(self) -> float:
        """What turns the critic's outputs into the environment's units."""
        scaling = getattr(self.policy, "reward_scaling", None)
        return self._reward_scale * (1.0 if scaling is None else scaling.deviation)

    def _record_values(self, buffer: RolloutBuffer, worst: float) -> None:
        normalizer = self.get_vec_normalize_env()
        if normalizer is None:
            self._reward_scale = 1.0
        else:
            self._reward_scale = normalizer.unnormalize_reward(np.ones(1)).item()
        scale = self._value_scale
        self._start_values.extend((scale * buffer.values[buffer.episode_starts > 0]).tolist())
        if self._start_values:
            self.logger.record("robust/start_value", sum(self._start_values) / len(self._start_values))
        self.logger.record("robust/worst_value", scale * float(worst))

    # Real steps

    def _reset_noise(self) -> None:
        self.policy.reset_noise(self.n_envs)
        if self._adversarys_share:
            self.adversary.reset_noise(self.n_envs)

    def _draws(self, run: _Run) -> th.Tensor:
        if run.draws is None:
            run.draws = draws_in(run.stepped.venv, self._range_names)
        return th.as_tensor(run.draws, device=self.device)

    def _inputs(self, run: _Run) -> PyTorchObs:
        """What the networks take now."""
        observations = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
        policy = self._policy_of_rows
        if policy is None:
            return observations
        features = policy.features_of(observations)
        is_start = th.as_tensor(self._last_episode_starts, device=self.device)
        past = th.as_tensor(self._past, device=self.device)
        memory = th.where(is_start[:, None], policy.memory.at_start(features), past)
        return policy.with_privileged(th.cat([features, memory], dim=1), observations, self._draws(run))

    def _as_rows(self, inputs: PyTorchObs) -> np.ndarray:
        if isinstance(inputs, dict):
            return rows_of(self.policy, {key: part.cpu().numpy() for key, part in inputs.items()})
        return rows_of(self.policy, inputs.cpu().numpy())

    @th.no_grad()
    def _step(self, run: _Run, callback: BaseCallback, rollout_buffer: RolloutBuffer, cuts: Cuts | None) -> bool:
        """One step of SB3's ``collect_rollouts``, whose names callbacks find in their ``locals``."""
        env = run.stepped.venv
        n_steps = rollout_buffer.pos
        n_rollout_steps = rollout_buffer.buffer_size
        if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
            self._reset_noise()

        obs_tensor = self._inputs(run)
        chosen, values, log_probs = self.policy(obs_tensor)
        policy = self._policy_of_rows
        past = None
        if policy is not None and isinstance(obs_tensor, th.Tensor):
            past = policy.remember(obs_tensor, chosen)
        if self._adversarys_share:
            self._by_adversary[n_steps] = self._generator.random(self.n_envs) < self._adversarys_share
        if self._by_adversary[n_steps].any():
            is_taken = th.as_tensor(self._by_adversary[n_steps], device=self.device)
            its_actions, _, its_log_probs = self.adversary(obs_tensor)
            chosen[is_taken] = its_actions[is_taken]
            log_probs[is_taken] = its_log_probs[is_taken]
        actions = chosen.cpu().numpy()
        clipped_actions = actions_for_env(self.policy, chosen)

        with th.enable_grad():  # The environment and the callbacks may have networks of their own.
            new_obs, rewards, dones, infos = run.stepped.step(clipped_actions)
            self.num_timesteps += env.num_envs
            draws = self._draws(run) if policy else None
            callback.update_locals(locals())
            goes_on = callback.on_step()
        self._update_info_buffer(infos, dones)

        ended = np.flatnonzero(dones).tolist()
        self._episode_num += len(ended)
        for index in ended:
            if not infos[index].get("TimeLimit.truncated", False):
                self._any_terminated = True
                continue
            last = self.policy.obs_to_tensor(infos[index]["terminal_observation"])[0]
            if policy is not None and past is not None and draws is not None:
                row = policy.recall(last, past[[index]], th.zeros(1, dtype=th.bool, device=self.device))
                last = policy.with_privileged(row, last, draws[[index]])
            if cuts is None:
                rewards[index] += (rollout_buffer.gamma * self.policy.predict_values(last)[0]).item()
            else:
                cuts.add(np.array([[n_steps, index]]), self._as_rows(last))

        seen: Any = self._as_rows(obs_tensor) if policy else self._last_obs
        rollout_buffer.add(seen, actions, rewards, self._last_episode_starts, values, log_probs)
        self._last_obs = new_obs  # type: ignore[assignment]
        self._last_episode_starts = dones
        if policy is not None and past is not None:
            features = policy.features_of(obs_as_tensor(new_obs, self.device))  # type: ignore[arg-type]
            self._past = policy.memory.after_observation(features, past).cpu().numpy()
        if ended and run.draws is not None:
            run.draws[ended] = draws_in(env, self._range_names, ended)
        return goes_on

    # Compiled steps

    def _release_envs(self) -> None:
        """Give the environments back, if compiled code holds them."""
        run = self._run
        if run is not None and run.compiled is not None:
            compiled = run.compiled
            run.compiled = None
            run.draws = None
            compiled.release()

    def _end_run(self) -> None:
        try:
            self._release_envs()
        finally:
            self._run = None

    def _hand_over(self, run: _Run, callback: BaseCallback, buffer: RolloutBuffer) -> None:
        """Decided anew after each real step, on which a callback may have changed anything. A refusal lasts."""
        obstacle = why_no_plain_mlp(self.policy) or why_no_plain_mlp(self.adversary)
        if type(buffer) is not RolloutBuffer:
            obstacle = obstacle or f"the rollout buffer is a {type(buffer).__name__}"
        run.can_compile = False
        if not run.choice.allows(callback, obstacle):
            return
        env = run.stepped.venv
        normalizer = None
        if type(env) is VecNormalize and not has_own_methods(env):
            normalizer = env
        compiled: CompiledRollout | ParallelRollout
        try:
            layout_of(self.policy)
            if isinstance(env, ParallelEnvs):
                compiled = ParallelRollout(env)
            else:
                handover = run.choice.hand_over(normalizer.venv if normalizer else env, for_network=True)
                if handover is None:
                    return
                compiled = CompiledRollout(handover, normalizer)
        except StepwiseOnlyError as reason:
            run.choice.go_stepwise(reason)
            return
        names = compiled.range_names
        run.layout = layout_of(self.policy, [names.index(each) if each in names else -1 for each in self._range_names])
        run.start = Start(self._as_rows(self._inputs(run)), self._observations.flatten(self._last_obs))
        run.compiled = compiled
        run.can_compile = True
        run.choice.go_compiled(compiled.kind)

    def _players(self, n_steps: int) -> Players:
        agent = actor_of(self.policy, self.n_envs)
        shape = (n_steps, self.n_envs, self.rollout_buffer.action_dim)
        is_gaussian = isinstance(self.action_space, spaces.Box)
        draw_noise: Callable[[tuple[int, ...]], np.ndarray]
        if is_gaussian:
            draw_noise = self._generator.standard_normal
        else:
            draw_noise = self._generator.random
        noise = draw_noise(shape)
        if not self._adversarys_share:
            return Players(agent, agent, np.zeros(shape[:2], dtype=bool), noise, noise)
        by_adversary = self._generator.random(shape[:2]) < self._adversarys_share
        return Players(agent, actor_of(self.adversary, 1), by_adversary, noise, draw_noise(shape))

    def _run_compiled(self, run: _Run, callback: BaseCallback, buffer: RolloutBuffer, cuts: Cuts | None) -> bool:
        """Make some steps in compiled code. Return False if the next step must be a real one."""
        quiet_steps, quiet_episodes = quiet_span(callback, self.num_timesteps, self.n_envs)
        n_quiet = min(quiet_steps, quiet_episodes / self.n_envs)
        if n_quiet < 1:
            self._release_envs()
        elif run.compiled is None and run.can_compile and (n_quiet >= _HANDOVER_STEPS or self.rollout == "compiled"):
            self._hand_over(run, callback, buffer)
        if run.compiled is None or cuts is None:
            self._release_envs()
            return False

        checkpoint = checkpoint_of(run.stepped.venv)
        if checkpoint is not None:
            checkpoint.take()
        players = self._players(int(min(n_quiet, buffer.buffer_size - buffer.pos, most_steps(run.layout, self.n_envs))))
        record, infos, error = run.compiled.run(players, run.layout, run.start, self._stats_window_size)
        n_steps = len(record.rewards)
        n_episodes = int(np.count_nonzero(record.endings))
        self.num_timesteps += n_steps * self.n_envs
        self._episode_num += n_episodes
        self._update_info_buffer(infos, np.ones(len(infos), dtype=bool))
        if error is not None:
            raise error
        self._by_adversary[buffer.pos : buffer.pos + n_steps] = players.by_adversary
        self._add_to_buffer(record, run.layout, buffer, cuts)
        self._move_to_end_of(record, run)
        skip_steps(callback, n_steps, n_episodes)
        return True

    def _add_to_buffer(self, record: Record, layout: Layout, buffer: RolloutBuffer, cuts: Cuts) -> None:
        """All but the values."""
        steps = slice(buffer.pos, buffer.pos + len(record.rewards))
        holds_discrete_observations = self._policy_of_rows is None and len(layout.n_values) > 0
        if holds_discrete_observations:
            seen = record.observations
        else:
            seen = record.rows
        buffer.observations[steps] = seen[:-1].reshape(buffer.observations[steps].shape)
        buffer.actions[steps] = record.actions
        buffer.rewards[steps] = record.rewards
        buffer.log_probs[steps] = record.log_probs
        buffer.episode_starts[steps.start] = self._last_episode_starts
        buffer.episode_starts[steps.start + 1 : steps.stop] = record.endings[:-1] != GOES_ON
        is_cut = record.endings == TRUNCATED
        cuts.add(np.argwhere(is_cut) + np.array([buffer.pos, 0]), record.cut_rows[is_cut])
        buffer.pos = steps.stop
        buffer.full = buffer.pos == buffer.buffer_size

    def _move_to_end_of(self, record: Record, run: _Run) -> None:
        layout = run.layout
        run.start = Start(record.rows[-1].copy(), record.observations[-1].copy())
        self._past = run.start.rows[:, layout.n_features : layout.width - len(layout.range_places)]
        self._last_episode_starts = record.endings[-1] != GOES_ON
        self._any_terminated |= bool((record.endings == TERMINATED).any())
        self._last_obs = self._observations.restore(run.start.observations)
        normalizer = self.get_vec_normalize_env()
        if normalizer is not None:
            normalizer.old_obs = self._last_obs
            normalizer.old_reward = record.raw_rewards[-1].astype(np.float32)
            self._last_obs = normalizer.normalize_obs(self._last_obs)
