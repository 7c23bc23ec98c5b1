"""Policies that remember, with their memory as one row of numbers: a RobustPPO's history, or RecurrentPPO's LSTM."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import BaseModel, BasePolicy

from sb3_robust.common.classes import class_path
from sb3_robust.ppo.policy import HistoryPolicy

STATE = "state"
EPISODE_START = "episode_start"
NEXT_STATE = "next_state"


def state_size(policy: BasePolicy) -> int:
    """0 for a policy with no memory, or with one of an unknown kind."""
    if isinstance(policy, HistoryPolicy):
        return 1 + policy.past_width if policy.past_width else 0
    if class_path(policy).startswith("sb3_contrib.common.recurrent.policies."):
        lstm = policy.get_submodule("lstm_actor")
        assert isinstance(lstm, th.nn.LSTM)
        return 2 * lstm.num_layers * lstm.hidden_size
    return 0


def _step_lstm(lstm: th.nn.LSTM, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """By its equations, since torch exports an LSTM for one size of batch only."""
    before = state.split(lstm.hidden_size, dim=1)
    after = []
    for layer, (input_weights, hidden_weights, *biases) in enumerate(lstm.all_weights):
        hidden = before[2 * layer]
        cell = before[2 * layer + 1]
        gates = inputs @ input_weights.T + hidden @ hidden_weights.T + sum(biases)
        entering, kept, candidate, leaving = gates.split(lstm.hidden_size, dim=1)
        cell = kept.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
        inputs = leaving.sigmoid() * cell.tanh()
        after += [inputs, cell]
    return inputs, th.cat(after, dim=1)


def act_with_lstm(
    policy: Any, observations: Any, state: th.Tensor, episode_start: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """The most likely actions, before clipping, and the next state."""
    features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
    outputs, next_state = _step_lstm(policy.lstm_actor, features, state.masked_fill(episode_start[:, None], 0.0))
    distribution = policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(outputs))
    return distribution.get_actions(deterministic=True), next_state
