"""Finite problems that the measurements share."""

from importlib.metadata import distribution

import gymnasium as gym
import numpy as np
from scipy import stats

from sb3_robust.planning import FiniteMDP
from sb3_robust.planning.mdp.finite_mdp import table_of


def inventory(demand: float = 5.0, capacity: int = 20) -> FiniteMDP:
    """The table of ``sb3_robust/Inventory-v0``, with an outcome for each demand up to 20."""
    wanted = np.arange(21)
    shares = stats.poisson.pmf(wanted, demand) / stats.poisson.cdf(wanted[-1], demand)

    def outcomes(stock: int, order: int) -> list[tuple[float, int, float, bool]]:
        sold = np.minimum(stock + order, wanted)
        left = stock + order - sold
        profits = 5 * sold - 2 * order - 3 * (order > 0) - left - 2 * (wanted - sold)
        return [(*outcome, False) for outcome in zip(shares, left, profits, strict=True)]

    levels = range(capacity + 1)
    table = {stock: {order: outcomes(stock, order) for order in levels[: capacity - stock + 1]} for stock in levels}
    return FiniteMDP.from_table(table, np.eye(capacity + 1)[0], max_episode_steps=100)


def machine(n_levels: int = 8) -> FiniteMDP:
    """It earns less as it wears, and breaks down rarely at a high cost. It can be run, run gently or replaced."""
    table = {}
    for wear in range(n_levels):
        worse = min(wear + 1, n_levels - 1)
        pay = 10.0 - wear
        table[wear] = {
            action: [(risk, 0, -150.0, False), (ageing, worse, earned, False), (1 - risk - ageing, wear, earned, False)]
            for action, (risk, ageing, earned) in enumerate(
                [(0.004 * (1 + wear), 0.3, pay), (0.001 * (1 + wear), 0.1, pay - 2)]
            )
        } | {2: [(1.0, 0, -8.0, False)]}
    return FiniteMDP.from_table(table, np.eye(n_levels)[0], max_episode_steps=100)


def random_problem(n_states: int = 30, n_actions: int = 4, n_outcomes: int = 5) -> FiniteMDP:
    generator = np.random.default_rng(7)
    transitions = np.zeros((n_states, n_actions, n_states))
    for pair in np.ndindex(n_states, n_actions):
        transitions[pair][generator.choice(n_states, n_outcomes, replace=False)] = generator.dirichlet(
            np.ones(n_outcomes)
        )
    rewards = generator.uniform(size=transitions.shape)
    return FiniteMDP.from_arrays(transitions, rewards, np.eye(n_states)[0], max_episode_steps=100)


def icu_sepsis(for_survival: float, for_death: float) -> tuple[FiniteMDP, np.ndarray]:
    """The MDP of the package icu-sepsis (MIT licence), and the clinicians' policy. Only its arrays are read."""
    arrays = np.load(str(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")))
    transitions = arrays["tx_mat"]
    death = 713
    survival = 714
    terminal = np.arange(len(transitions)) >= death
    pay = np.zeros(len(transitions))
    pay[[survival, death]] = for_survival, for_death
    mdp = FiniteMDP.from_arrays(transitions, np.broadcast_to(pay, transitions.shape), arrays["d_0"], terminal)
    return mdp, np.where(terminal[:, np.newaxis], 1 / mdp.n_actions, arrays["expert_policy"])


def draw_log(mdp: FiniteMDP, policy: np.ndarray, n_episodes: int, max_steps: int, seed: int) -> dict[str, np.ndarray]:
    """Episodes of a policy, which is ``[S, A]`` probabilities. They are played side by side."""
    table = table_of(mdp)
    generator = np.random.default_rng(seed)
    entries = table.entries()
    # The entries of state s cover the stretch from s to s + 1.
    sums = np.cumsum(policy.ravel()[entries.pairs] * entries.probabilities)
    episodes = np.arange(n_episodes)
    states = generator.choice(mdp.n_states, n_episodes, p=mdp.start_distribution)
    steps = []
    for step in range(max_steps):
        drawn = sums.searchsorted(states + generator.uniform(1e-9, 1 - 1e-9, len(states)))
        steps.append((episodes, drawn, np.full(len(drawn), step == max_steps - 1)))
        goes_on = ~entries.terminated[drawn]
        episodes = episodes[goes_on]
        states = entries.next_states[drawn][goes_on]
        if not len(episodes):
            break
    episodes, drawn, truncated = map(np.concatenate, zip(*steps, strict=True))
    rows = entries.where(drawn)
    columns = (
        *np.divmod(rows.pairs, mdp.n_actions),
        rows.rewards,
        rows.next_states,
        rows.terminated,
        truncated,
        episodes,
    )
    return dict(
        zip(("state", "action", "reward", "next_state", "terminated", "truncated", "episode"), columns, strict=True)
    )


def lake(success_rate: float) -> FiniteMDP:
    return FiniteMDP.from_env(gym.make("FrozenLake8x8-v1", success_rate=success_rate))
