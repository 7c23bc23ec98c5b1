"""PPO's epochs for an agent and an action adversary, with the gradient from autograd or from ``network``."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import explained_variance, obs_as_tensor

from sb3_robust.ppo.network import APPROX_KL, CLIP_FRACTION, ENTROPY_LOSS, POLICY_LOSS, VALUE_LOSS

_LOGGED = {
    "policy_gradient_loss": POLICY_LOSS,
    "entropy_loss": ENTROPY_LOSS,
    "approx_kl": APPROX_KL,
    "clip_fraction": CLIP_FRACTION,
    "value_loss": VALUE_LOSS,
}


class Steps(NamedTuple):
    """A rollout with a row for each step, and the settings of its update."""

    observations: Any
    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray
    returns: np.ndarray
    advantages: np.ndarray
    clip_range: float
    clip_range_vf: float
    """Infinite if there is none."""
    ent_coef: float
    vf_coef: float
    max_grad_norm: float

    @staticmethod
    def of(model: Any) -> "Steps":
        buffer, progress = model.rollout_buffer, model._current_progress_remaining
        seen = buffer.observations

        def flat(array: np.ndarray, is_swapped: bool = buffer.generator_ready) -> np.ndarray:
            return _by_step(array, buffer.n_envs) if is_swapped else array.reshape(-1, *array.shape[2:])

        return Steps(
            {key: flat(part) for key, part in seen.items()} if isinstance(seen, dict) else flat(seen),
            flat(buffer.actions).astype(np.float32),
            flat(buffer.log_probs).ravel(),
            flat(buffer.values).ravel(),
            flat(buffer.returns).ravel(),
            flat(buffer.advantages).ravel(),
            clip_range=float(model.clip_range(progress)),
            clip_range_vf=np.inf if model.clip_range_vf is None else float(model.clip_range_vf(progress)),
            ent_coef=model.ent_coef,
            vf_coef=model.vf_coef,
            max_grad_norm=model.max_grad_norm,
        )


def _by_step(array: np.ndarray, n_envs: int) -> np.ndarray:
    """A callback's ``RolloutBuffer.get`` has put the rows in the order of the environments."""
    return array.reshape(n_envs, -1, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)


class AutogradLearner:
    """Finds the gradient of any policy, and steps along it."""

    def __init__(self, policy: ActorCriticPolicy, steps: Steps, batch_size: int) -> None:
        self._policy, self._steps = policy, steps
        policy.set_training_mode(True)

    def backward(self, batch: np.ndarray, is_own: np.ndarray, advantages: np.ndarray, has_critic: bool) -> np.ndarray:
        """
        Find the gradient, and return the losses.

        :param batch: The rows of the steps. The critic learns from all of them.
        :param is_own: For each, whether this actor played it. It learns only from those.
        """
        policy, steps = self._policy, self._steps
        seen = steps.observations
        seen = {key: part[batch] for key, part in seen.items()} if isinstance(seen, dict) else seen[batch]
        arrays = (steps.actions[batch], steps.log_probs[batch], steps.values[batch], steps.returns[batch], advantages)
        actions, old_log_probs, old_values, returns, gains = (th.tensor(each, device=policy.device) for each in arrays)
        own = th.tensor(is_own, device=policy.device)
        if isinstance(policy.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        values, log_probs, entropies = policy.evaluate_actions(obs_as_tensor(seen, policy.device), actions)

        log_ratios = (log_probs - old_log_probs)[own]
        ratios = log_ratios.exp()
        clipped = ratios.clamp(1 - steps.clip_range, 1 + steps.clip_range)
        n_own = max(len(ratios), 1)
        losses = th.zeros(len(_LOGGED), device=policy.device)
        losses[POLICY_LOSS] = -th.min(gains[own] * ratios, gains[own] * clipped).sum() / n_own
        losses[ENTROPY_LOSS] = -(-log_probs if entropies is None else entropies)[own].sum() / n_own
        losses[APPROX_KL] = (ratios - 1 - log_ratios).sum().detach() / n_own
        losses[CLIP_FRACTION] = (ratios != clipped).sum() / n_own
        if has_critic:
            changes = (values.flatten() - old_values).clamp(-steps.clip_range_vf, steps.clip_range_vf)
            losses[VALUE_LOSS] = (old_values + changes - returns).square().mean()
        policy.optimizer.zero_grad()
        total = _total(losses, steps)
        if total.requires_grad:  # All that this loss depends on may be frozen.
            total.backward()
        return losses.detach().cpu().numpy()

    def step(self) -> None:
        th.nn.utils.clip_grad_norm_(self._policy.parameters(), self._steps.max_grad_norm)
        self._policy.optimizer.step()


def _total(losses: Any, steps: Steps) -> Any:
    return losses[POLICY_LOSS] + steps.ent_coef * losses[ENTROPY_LOSS] + steps.vf_coef * losses[VALUE_LOSS]


def update(model: Any, learner_class: Any, by_adversary: np.ndarray) -> None:
    """
    Learn from the rollout buffer, and log as PPO does.

    :param learner_class: :class:`AutogradLearner`, or one that does the same.
    :param by_adversary: For each step, whether the action adversary played it.
    """
    steps = Steps.of(model)
    all_advantages = steps.advantages
    n_steps = len(all_advantages)
    batch_size = min(model.batch_size, n_steps)
    agent = learner_class(model.policy, steps, batch_size)
    adversary = learner_class(model.adversary, steps, batch_size) if by_adversary.any() else None
    losses, has_gone_far = [], False
    for _ in range(model.n_epochs):
        model._n_updates += 1
        for batch in np.split(model._generator.permutation(n_steps), range(batch_size, n_steps, batch_size)):
            advantages, is_adversarys = all_advantages[batch], by_adversary[batch]
            if model.normalize_advantage and len(batch) > 1:
                advantages -= advantages.mean()
                advantages /= np.sqrt(advantages @ advantages / (len(batch) - 1)) + 1e-8
            losses.append(agent.backward(batch, ~is_adversarys, advantages, has_critic=True))
            has_gone_far = model.target_kl is not None and losses[-1][APPROX_KL] > 1.5 * model.target_kl
            if has_gone_far:
                break
            agent.step()
            if adversary is not None and is_adversarys.any():
                adversary.backward(batch, is_adversarys, -advantages, has_critic=False)
                adversary.step()
        if has_gone_far:
            break
    _log(model, steps, np.array(losses))


def _log(model: Any, steps: Steps, losses: np.ndarray) -> None:
    record = model.logger.record
    for name, column in _LOGGED.items():
        record(f"train/{name}", float(losses[:, column].mean()))
    record("train/loss", float(_total(losses[-1], steps)))
    record("train/explained_variance", explained_variance(steps.values, steps.returns))
    if hasattr(model.policy, "log_std"):
        record("train/std", model.policy.log_std.detach().exp().mean().item())
    record("train/n_updates", model._n_updates, exclude="tensorboard")
    record("train/clip_range", steps.clip_range)
    if model.clip_range_vf is not None:
        record("train/clip_range_vf", steps.clip_range_vf)
