"""
The critics' robust target, in a form that SAC's own update takes.

SAC's target is ``reward + discount * V(s')``, with V its soft value of the next state, or 0 after termination. Each
set's target is linear in that V. So it is SAC's target for a smaller discount, and a reward that includes the
adversary's share:

    action:  (reward + gamma * R * Q(s', worst action)) + gamma * (1 - R) * V(s')
    global:  (reward + gamma * R * W)                   + gamma * (1 - R) * V(s')
"""

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs, ReplayBufferSamples
from stable_baselines3.sac.policies import SACPolicy

from sb3_robust.base.worst_value import lowest_value
from sb3_robust.kernels.sets.action import slip_value
from sb3_robust.kernels.sets.global_ import jump_target
from sb3_robust.kernels.sets.interface import UncertaintySet
from sb3_robust.sac.worst_action import worst_action


def _soft_values(policy: SACPolicy, observations: PyTorchObs, ent_coef: th.Tensor) -> th.Tensor:
    policy.actor.set_training_mode(False)  # So that its batch statistics see only what SAC shows it.
    actions, log_probabilities = policy.actor.action_log_prob(observations)
    policy.actor.set_training_mode(True)
    q_values = th.cat(policy.critic_target(observations, actions), dim=1).amin(dim=1, keepdim=True)
    return q_values - ent_coef * log_probabilities.reshape(-1, 1)


@th.no_grad()
def with_adversary(
    samples: ReplayBufferSamples,
    policy: SACPolicy,
    uncertainty: UncertaintySet,
    gamma: float,
    ent_coef: th.Tensor,
    any_terminated: bool,
) -> ReplayBufferSamples:
    """The samples, with the rewards and discounts for which SAC's target is the robust one."""
    # Q(s', worst action), or 0 after termination
    worst_action_values = th.zeros_like(samples.rewards)
    if uncertainty.slip:
        _, q_values = worst_action(policy.critic_target, samples.next_observations)
        worst_action_values = (1 - samples.dones) * q_values

    # W = the lowest V in the batch
    worst_state_value = th.zeros_like(samples.rewards)
    if uncertainty.jump:
        next_values = _soft_values(policy, samples.next_observations, ent_coef)
        values = _soft_values(policy, samples.observations, ent_coef)
        worst_state_value = lowest_value(next_values, samples.dones, any_terminated, values)

    # The set's target with 0 in place of the agent's V(s'), which SAC adds itself.
    adversarys_share = slip_value(uncertainty.slip, 0.0, worst_action_values)
    rewards = jump_target(gamma, uncertainty.jump, samples.rewards, adversarys_share, worst_state_value)
    discounts = th.full_like(rewards, gamma * (1 - uncertainty.size))
    return samples._replace(rewards=rewards, discounts=discounts)
