"""From a rollout's steps to its scales, its values and its advantages."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_robust.ppo.losses import discount_rewards, estimate_advantages
from sb3_robust.ppo.network import Network, evaluate
from sb3_robust.ppo.plain_mlp import critic_of, rows_of
from sb3_robust.ppo.policy import HistoryPolicy
from sb3_robust.ppo.scaling import RewardScaling, undo_change_of_scale

# Values are found for so many rows at a time, which stay in the processor's cache.
_VALUE_ROWS = 128
# The one-hot codes of a whole rollout can be huge.
_MOST_ENTRIES = 1 << 21


class Cuts:
    """The truncations of a rollout. The future goes on after one, so its value is added to that step's reward."""

    def __init__(self) -> None:
        self.places: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []

    def add(self, places: np.ndarray, rows: np.ndarray) -> None:
        """:param places: For each row, its step and its environment."""
        self.places.append(places)
        self.rows.append(rows)


def _dones_in(buffer: RolloutBuffer, last_dones: np.ndarray) -> np.ndarray:
    return np.vstack([buffer.episode_starts[1:] > 0, last_dones > 0])


class RunningReturns:
    """Each episode's discounted sum of rewards so far. Rewards are scaled by the deviation of these."""

    def __init__(self, n_envs: int) -> None:
        self._latest = np.zeros(n_envs)

    def through(self, buffer: RolloutBuffer, last_dones: np.ndarray, gamma: float) -> np.ndarray:
        """One for each step of the buffer, as a column."""
        returns = np.empty(buffer.rewards.shape)
        self._latest[buffer.episode_starts[0] > 0] = 0
        discount_rewards(buffer.rewards, _dones_in(buffer, last_dones), gamma, self._latest, returns)
        return returns.reshape(-1, 1)


def _rows_in(policy: ActorCriticPolicy, buffer: RolloutBuffer) -> Iterator[np.ndarray]:
    """The rows of all steps in their order, some at a time."""
    n_steps = max(_MOST_ENTRIES // (buffer.n_envs * getattr(policy, "row_width", policy.features_dim)), 1)

    def flat(array: np.ndarray, first: int) -> np.ndarray:
        return array[first : first + n_steps].reshape(-1, *array.shape[2:])

    seen = buffer.observations
    for first in range(0, buffer.buffer_size, n_steps):
        if isinstance(seen, dict):
            yield rows_of(policy, {key: flat(part, first) for key, part in seen.items()})
        else:
            yield rows_of(policy, flat(seen, first))


def scale_rewards(scaling: RewardScaling, value_net: nn.Linear, buffer: RolloutBuffer, returns: np.ndarray) -> None:
    """The critic's last layer is scaled too, so that its values stay the same in the environment's units (PopArt)."""
    has_learned = scaling.count.item() > 0 and scaling.mean.item() != 0
    old_deviation = scaling.deviation
    scaling.update(returns)
    buffer.rewards /= scaling.deviation
    if has_learned and all(tensor.requires_grad for tensor in value_net.parameters()):
        for tensor in value_net.parameters():
            tensor.detach().mul_(old_deviation / scaling.deviation)


def learn_input_scales(
    policy: HistoryPolicy, adversary: HistoryPolicy, buffer: RolloutBuffer, keeps_outputs: bool
) -> None:
    """
    Count a rollout in the statistics of the inputs. They then stay as they are until the next.

    :param keeps_outputs: Whether the networks make up for the change, so that only their updates move them.
    """
    scaling = policy.input_scaling
    if scaling is None or adversary.input_scaling is None or not scaling.is_scaled.any():
        return
    has_learned = scaling.count.item() > 0
    if has_learned and not all(layer.weight.requires_grad for layer in policy.first_layers()):
        return  # A frozen layer must keep its inputs too.
    old = scaling.terms()
    for rows in _rows_in(policy, buffer):
        scaling.update(rows)
    adversary.input_scaling.copy_from(scaling)
    if has_learned and keeps_outputs:
        for layer in policy.first_layers() + adversary.first_layers():
            undo_change_of_scale(layer, old, scaling.terms())


def _values_by_kernel(critic: Network, rows: np.ndarray) -> np.ndarray:
    values = np.empty(len(rows), np.float32)
    evaluate(critic, rows, values)
    return values


@th.no_grad()
def _values_by_torch(policy: HistoryPolicy, rows: np.ndarray) -> np.ndarray:
    return policy.values_of(th.as_tensor(rows, device=policy.device)).cpu().numpy().ravel()


def find_values(
    policy: ActorCriticPolicy, buffer: RolloutBuffer, cuts: Cuts, last_rows: np.ndarray, is_quick: bool
) -> np.ndarray:
    """Fill in the buffer's values, and bootstrap its truncations. Return the values of ``last_rows``."""
    if is_quick:
        values_of = partial(_values_by_kernel, critic_of(policy, _VALUE_ROWS))
    else:
        assert isinstance(policy, HistoryPolicy)
        values_of = partial(_values_by_torch, policy)
    values = [values_of(rows) for rows in _rows_in(policy, buffer)]
    buffer.values[:] = np.concatenate(values).reshape(buffer.values.shape)
    if cuts.rows:
        steps, envs = np.concatenate(cuts.places).T
        buffer.rewards[steps, envs] += buffer.gamma * values_of(np.concatenate(cuts.rows))
    return values_of(last_rows)


def estimate_returns(buffer: RolloutBuffer, last_values: np.ndarray, last_dones: np.ndarray, is_quick: bool) -> None:
    """Fill in the buffer's advantages and returns."""
    if not is_quick or type(buffer) not in (RolloutBuffer, DictRolloutBuffer):
        buffer.compute_returns_and_advantage(th.from_numpy(last_values), last_dones)
        return
    dones = _dones_in(buffer, last_dones)
    gamma = float(buffer.gamma)
    estimate_advantages(buffer.rewards, buffer.values, last_values, dones, gamma, buffer.gae_lambda, buffer.advantages)
    buffer.returns = buffer.advantages + buffer.values
