"""What evaluation episodes score on average, without running any."""

from typing import Any

from sb3_robust.common import validation
from sb3_robust.planning.chains import chain_of, expected_visits
from sb3_robust.planning.mdp import FiniteMDP


def episode_return(mdp: FiniteMDP, policy: Any, max_episode_steps: int | None = None, gamma: float = 1.0) -> float:
    """
    The exact mean return of an episode, with no adversary.

    :param policy: As for :func:`evaluate`.
    :param max_episode_steps: By default, the MDP's own time limit.
    :param gamma: By default 1, as ``evaluate_policy`` scores.
    """
    limit = mdp.max_episode_steps if max_episode_steps is None else max_episode_steps
    if limit is None:
        raise ValueError("This MDP has no time limit. Pass max_episode_steps, or use evaluate for a discounted value.")
    chain = chain_of(mdp, mdp._policy_table(policy))
    n_steps, gamma = validation.whole_number("max_episode_steps", limit), validation.fraction("gamma", gamma)
    return float(expected_visits(chain, mdp.start_distribution, n_steps, gamma) @ chain.rewards)
