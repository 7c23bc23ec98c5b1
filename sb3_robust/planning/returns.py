"""What evaluation episodes score on average, without running any."""

import numpy as np

from sb3_robust.common import validation
from sb3_robust.planning.mdp.chains import chain_of, expected_visits
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP, checked_mdp, state_columns_of, table_of
from sb3_robust.planning.mdp.policies import probabilities_of, steps_of
from sb3_robust.planning.mdp.policy_files import loaded
from sb3_robust.planning.solvers.solution import past_the_horizon


def episode_return(mdp: FiniteMDP, policy: object, max_episode_steps: int | None = None, gamma: float = 1.0) -> float:
    """
    The exact mean return of an episode, with no adversary.

    :param mdp: The problem.
    :param policy: In any form that :func:`evaluate` takes.
    :param max_episode_steps: By default, the MDP's own time limit, or else the policy's horizon.
    :param gamma: By default 1, as ``evaluate_policy`` scores.
    :return: The mean over the start states.
    """
    policy = loaded(policy, state_columns_of(checked_mdp(mdp)))
    steps = steps_of(policy, mdp)
    if max_episode_steps is None:
        limit = mdp.max_episode_steps
    else:
        limit = max_episode_steps
    if limit is not None:
        n_steps = validation.whole_number("max_episode_steps", limit)
    elif steps is not None:
        n_steps = len(steps)
    else:
        raise ValueError("This MDP has no time limit. Pass max_episode_steps, or use evaluate for a discounted value.")
    gamma = validation.fraction("gamma", gamma)
    if steps is None:
        chain = chain_of(table_of(mdp), probabilities_of(policy, mdp))
        visits = expected_visits(chain, mdp.start_distribution, n_steps, gamma)
        return float(visits @ chain.rewards)
    return _return_by_step(mdp, steps, n_steps, gamma)


def _return_by_step(mdp: FiniteMDP, steps: np.ndarray, n_steps: int, gamma: float) -> float:
    entries = table_of(mdp).entries()
    distribution = mdp.start_distribution
    total = 0.0
    states, actions = np.divmod(entries.pairs, mdp.n_actions)
    for step, chosen in enumerate(steps[:n_steps]):
        flows = distribution[states] * (actions == chosen[states]) * entries.probabilities
        total += gamma**step * float(flows @ entries.rewards)
        distribution = np.bincount(entries.next_states, flows * ~entries.terminated, mdp.n_states)
    if n_steps > len(steps) and distribution.any():
        raise past_the_horizon(len(steps))
    return total
