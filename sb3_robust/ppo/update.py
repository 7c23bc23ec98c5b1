"""PPO's epochs for an agent and an action adversary, with the gradient from autograd or from kernels."""

from typing import NamedTuple, Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor

from sb3_robust.common.spaces import Batch
from sb3_robust.ppo.losses import APPROX_KL, CLIP_FRACTION, ENTROPY_LOSS, POLICY_LOSS, VALUE_LOSS, standardise

LOGGED = {
    "policy_gradient_loss": POLICY_LOSS,
    "entropy_loss": ENTROPY_LOSS,
    "approx_kl": APPROX_KL,
    "clip_fraction": CLIP_FRACTION,
    "value_loss": VALUE_LOSS,
}


class Steps(NamedTuple):
    """A rollout with a row for each step."""

    observations: Batch
    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray
    returns: np.ndarray
    advantages: np.ndarray

    @staticmethod
    def of(buffer: RolloutBuffer) -> "Steps":
        def flat(array: np.ndarray) -> np.ndarray:
            if buffer.generator_ready:  # A callback's RolloutBuffer.get has put the rows in the environments' order.
                array = array.reshape(buffer.n_envs, -1, *array.shape[1:]).swapaxes(0, 1)
            return np.ascontiguousarray(array.reshape(-1, *array.shape[2:]))

        seen = buffer.observations
        return Steps(
            {key: flat(part) for key, part in seen.items()} if isinstance(seen, dict) else flat(seen),
            flat(buffer.actions).astype(np.float32),
            flat(buffer.log_probs).ravel(),
            flat(buffer.values).ravel(),
            flat(buffer.returns).ravel(),
            flat(buffer.advantages).ravel(),
        )

    def observations_at(self, batch: np.ndarray | slice) -> Batch:
        if isinstance(self.observations, dict):
            return {key: part[batch] for key, part in self.observations.items()}
        return self.observations[batch]


class Losses(NamedTuple):
    """The settings of the losses, for one update."""

    clip_range: float
    clip_range_vf: float
    """Infinite if there is none."""
    ent_coef: float
    vf_coef: float
    max_grad_norm: float


class Epochs(NamedTuple):
    n_epochs: int
    batch_size: int
    normalize_advantage: bool
    target_kl: float | None


class GradientStepper(Protocol):
    def backward(self, batch: np.ndarray, is_own: np.ndarray, advantages: np.ndarray) -> np.ndarray:
        """
        Find the gradient, and return the losses.

        :param batch: The rows of the steps. A critic learns from all of them.
        :param is_own: For each, whether this actor played it. It learns only from those.
        """

    def step(self) -> None:
        """Move along that gradient."""

    def finish(self) -> None:
        """Leave what was learned in the policy."""


class AutogradLearner:
    """Finds the gradient of any policy, and steps along it."""

    def __init__(
        self, policy: ActorCriticPolicy, steps: Steps, losses: Losses, batch_size: int, has_critic: bool
    ) -> None:
        self._policy = policy
        self._steps = steps
        self._losses = losses
        self._has_critic = has_critic
        policy.set_training_mode(True)

    def backward(self, batch: np.ndarray, is_own: np.ndarray, advantages: np.ndarray) -> np.ndarray:
        policy = self._policy
        steps = self._steps
        settings = self._losses

        def tensor(array: np.ndarray) -> th.Tensor:
            return th.tensor(array, device=policy.device)

        actions = tensor(steps.actions[batch])
        if isinstance(policy.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        observations = obs_as_tensor(steps.observations_at(batch), policy.device)
        values, log_probs, entropies = policy.evaluate_actions(observations, actions)
        if entropies is None:
            entropies = -log_probs

        own = tensor(is_own)
        n_own = max(int(is_own.sum()), 1)
        gains = tensor(advantages)[own]
        log_ratios = (log_probs - tensor(steps.log_probs[batch]))[own]
        ratios = log_ratios.exp()
        clipped = ratios.clamp(1 - settings.clip_range, 1 + settings.clip_range)
        losses = th.zeros(len(LOGGED), device=policy.device)
        losses[POLICY_LOSS] = -th.min(gains * ratios, gains * clipped).sum() / n_own
        losses[ENTROPY_LOSS] = -entropies[own].sum() / n_own
        losses[APPROX_KL] = (ratios - 1 - log_ratios).sum().detach() / n_own
        losses[CLIP_FRACTION] = (ratios != clipped).sum() / n_own
        if self._has_critic:
            old_values = tensor(steps.values[batch])
            changes = (values.flatten() - old_values).clamp(-settings.clip_range_vf, settings.clip_range_vf)
            losses[VALUE_LOSS] = (old_values + changes - tensor(steps.returns[batch])).square().mean()

        policy.optimizer.zero_grad()
        total = losses[POLICY_LOSS] + settings.ent_coef * losses[ENTROPY_LOSS] + settings.vf_coef * losses[VALUE_LOSS]
        if total.requires_grad:  # All that it depends on may be frozen.
            total.backward()
        return losses.detach().cpu().numpy()

    def step(self) -> None:
        th.nn.utils.clip_grad_norm_(self._policy.parameters(), self._losses.max_grad_norm)
        self._policy.optimizer.step()

    def finish(self) -> None:
        pass


def run_epochs(
    agent: GradientStepper,
    adversary: GradientStepper | None,
    all_advantages: np.ndarray,
    by_adversary: np.ndarray,
    settings: Epochs,
    generator: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """
    Return the agent's losses in each batch, and the number of epochs that were begun.

    :param by_adversary: For each step, whether the action adversary played it.
    """
    n_steps = len(all_advantages)
    losses = []
    for epoch in range(1, settings.n_epochs + 1):
        order = generator.permutation(n_steps)
        for first in range(0, n_steps, settings.batch_size):
            batch = order[first : first + settings.batch_size]
            advantages = all_advantages[batch]
            is_adversarys = by_adversary[batch]
            if settings.normalize_advantage and len(batch) > 1:
                standardise(advantages)
            losses.append(agent.backward(batch, ~is_adversarys, advantages))
            if settings.target_kl is not None and losses[-1][APPROX_KL] > 1.5 * settings.target_kl:
                return np.array(losses), epoch
            agent.step()
            # The adversary gains what the agent loses.
            if adversary is not None and is_adversarys.any():
                adversary.backward(batch, is_adversarys, -advantages)
                adversary.step()
    return np.array(losses), settings.n_epochs
