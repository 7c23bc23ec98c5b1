"""Fills PPO's rollout buffer: by real steps, and by compiled ones between those on which a callback has work."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_robust.base.vec_env_step import UNCLIPPED_REWARDS, SteppedEnv
from sb3_robust.common.classes import has_own_methods
from sb3_robust.compiled.callback_timing import quiet_span, skip_steps, why_unpredictable
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.compiled.why_stepwise import RolloutChoice
from sb3_robust.perturbations.draws import Draws
from sb3_robust.ppo.compiled import CompiledRollout
from sb3_robust.ppo.policy import HistoryPolicy, clipped
from sb3_robust.ppo.quick_update import rows_of, why_no_plain_mlp

# Handing the environments over and back costs about as much as this many real steps.
_HANDOVER_STEPS = 8


class Rollouts:
    """Those of one call of ``learn``. It must end with :meth:`release`."""

    def __init__(self, model: Any, env: VecEnv, callback: BaseCallback) -> None:
        self.env, self.callback, self._model = env, callback, model
        self._stepped = SteppedEnv(env, None, UNCLIPPED_REWARDS)
        self._stepped.stepper.is_watched = why_unpredictable(callback) is not None
        self._compiled: CompiledRollout | None = None
        self._can_compile, self._choice = True, RolloutChoice(model.rollout, model.verbose)
        self._draws: np.ndarray | None = None

    @property
    def loaded_draws(self) -> Draws | None:
        return self._compiled.envs.arrays.randomization.draws if self._compiled else None

    def release(self) -> None:
        """Give the environments back, if compiled code holds them."""
        compiled, self._compiled = self._compiled, None
        if compiled is not None:
            compiled.handover.release()
            self._draws = None

    def fill(self, buffer: RolloutBuffer, contamination: float) -> th.Tensor | None:
        """
        Return the values of the observations that follow, or None if a callback has stopped training.

        :param contamination: The probability that the action adversary plays a step.
        """
        model = self._model
        while not buffer.full:
            n_steps, n_episodes = quiet_span(self.callback, model.num_timesteps, model.n_envs)
            n_quiet = min(n_steps, n_episodes / model.n_envs)
            compiled = self._loaded(n_quiet)
            if compiled:
                n_steps = int(min(n_quiet, buffer.buffer_size - buffer.pos, compiled.max_steps))
                n_episodes = compiled.run(n_steps, contamination)
                skip_steps(self.callback, n_steps, n_episodes)
            elif not self._step(buffer, contamination):
                return None
        if self._compiled:
            return th.from_numpy(self._compiled.last_values())
        with th.no_grad():
            return model.policy.predict_values(self._inputs())

    def _loaded(self, n_quiet: float) -> CompiledRollout | None:
        """The compiled rollout, unless the next step must be a real one."""
        is_worthwhile = n_quiet >= _HANDOVER_STEPS or self._model.rollout == "compiled"
        if n_quiet < 1:
            self.release()
        elif is_worthwhile and self._can_compile and not self._compiled:
            self._compiled = self._load()
            self._can_compile = self._compiled is not None
        return self._compiled

    def _load(self) -> CompiledRollout | None:
        """Decided anew after each real step, on which a callback may have changed anything."""
        model, env = self._model, self.env
        inner = env.venv if type(env) is VecNormalize and not has_own_methods(env) else env
        obstacle = why_no_plain_mlp(model.policy) or why_no_plain_mlp(model.adversary)
        if type(model.rollout_buffer) is not RolloutBuffer:
            obstacle = obstacle or f"the rollout buffer is a {type(model.rollout_buffer).__name__}"
        handover = self._choice.hand_over(inner) if self._choice.allows(self.callback, obstacle) else None
        if handover is None:
            return None
        try:
            compiled = CompiledRollout(model, handover)
            compiled.load(rows_of(model.policy, self._inputs()))
        except StepwiseOnlyError as reason:
            self._choice.go_stepwise(reason)
            return None
        self._choice.go_compiled(compiled.envs.kind)
        return compiled

    def _read_draws(self, indices: list[int] | None = None) -> np.ndarray:
        if not self._model.privileged_critic:
            return np.zeros((self.env.num_envs if indices is None else len(indices), 0), np.float32)
        draws = self.env.env_method("_privileged_draw", indices=indices)
        return np.array([[position for _, position in draw] for draw in draws], np.float32)

    def _rows(self, observations: Any, indices: Any, starts: np.ndarray) -> Any:
        """What the networks take for the observations of some environments."""
        model = self._model
        if not isinstance(model.policy, HistoryPolicy):
            return observations
        if self._draws is None:
            self._draws = self._read_draws()
        past, is_start, draws = (
            th.as_tensor(each, device=model.device) for each in (model._past[indices], starts, self._draws[indices])
        )
        return th.cat([model.policy.recall(observations, past, is_start), draws], dim=1)

    def _inputs(self) -> Any:
        model: Any = self._model
        return self._rows(obs_as_tensor(model._last_obs, model.device), slice(None), model._last_episode_starts)

    @th.no_grad()
    def _act(self, inputs: Any, step: int, contamination: float) -> tuple[np.ndarray, th.Tensor, th.Tensor]:
        model = self._model
        if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
            model._reset_noise()
        actions, values, log_probs = model.policy(inputs)
        if isinstance(model.policy, HistoryPolicy):
            model._past = model.policy.remember(inputs, actions).cpu().numpy()
        if contamination > 0:
            model._by_adversary[step] = model._generator.random(model.n_envs) < contamination
        if model._by_adversary[step].any():
            taken = th.as_tensor(model._by_adversary[step], device=model.device)
            its_actions, _, its_log_probs = model.adversary(inputs)
            actions[taken], log_probs[taken] = its_actions[taken], its_log_probs[taken]
        return actions.cpu().numpy(), values, log_probs

    def _step(self, rollout_buffer: RolloutBuffer, contamination: float) -> bool:
        """One step of SB3's ``collect_rollouts``, whose names callbacks find in their ``locals``."""
        model, env, n_steps, n_rollout_steps = self._model, self.env, rollout_buffer.pos, rollout_buffer.buffer_size
        obs_tensor = self._inputs()
        actions, values, log_probs = self._act(obs_tensor, n_steps, contamination)
        clipped_actions = clipped(model.policy, actions)
        new_obs, rewards, dones, infos = self._stepped.step(clipped_actions)
        model.num_timesteps += env.num_envs
        self.callback.update_locals(locals() | {"self": model})
        goes_on = self.callback.on_step()
        model._update_info_buffer(infos, dones)

        ended = np.flatnonzero(dones).tolist()
        model._episode_num += len(ended)
        for index in ended:
            if infos[index].get("TimeLimit.truncated", False):
                last = model.policy.obs_to_tensor(infos[index]["terminal_observation"])[0]
                with th.no_grad():
                    last_value = model.policy.predict_values(self._rows(last, [index], np.zeros(1, bool)))[0]
                rewards[index] += (rollout_buffer.gamma * last_value).item()
            else:
                model._any_terminated = True
        seen: Any = obs_tensor.cpu().numpy() if isinstance(model.policy, HistoryPolicy) else model._last_obs
        rollout_buffer.add(seen, actions, rewards, model._last_episode_starts, values, log_probs)
        model._last_obs, model._last_episode_starts = new_obs, dones
        if ended and self._draws is not None:
            self._draws[ended] = self._read_draws(ended)
        return goes_on
