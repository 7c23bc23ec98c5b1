"""Times ``solve_scenarios`` on random scenarios, beside solving each of them once."""

import time

import numpy as np

from sb3_robust.planning import FiniteMDP, solve, solve_scenarios

_GAMMA = 0.9
_N_ACTIONS = 3


def _draw(n_states: int, n_scenarios: int, own_rewards: bool, seed: int) -> list[FiniteMDP]:
    """Each has its own Dirichlet(0.2) transitions. The rewards are uniform, and so is the start."""
    generator = np.random.default_rng(seed)
    rewards = generator.uniform(size=(n_scenarios if own_rewards else 1, n_states, _N_ACTIONS))
    return [
        FiniteMDP.from_arrays(
            generator.dirichlet(np.full(n_states, 0.2), (n_states, _N_ACTIONS)), each, action_first=False
        )
        for each in np.broadcast_to(rewards, (n_scenarios, n_states, _N_ACTIONS))
    ]


def _measure(scenarios: list[FiniteMDP], criterion: str) -> list[float]:
    began = time.process_time()
    for mdp in scenarios:
        solve(mdp, _GAMMA, 0)
    each_once = time.process_time() - began
    best = solve_scenarios(scenarios, _GAMMA, criterion)
    seconds = time.process_time() - began - each_once
    for_mean = best.mean_model_by_scenario
    if criterion == "regret":
        baseline = for_mean.regret.max()
    else:
        baseline = for_mean.value.min()
    return [best.is_optimal, seconds, seconds / each_once, best.n_nodes, baseline, best.objective, best.bound]


def print_scenarios(quick: bool) -> None:
    print(
        "\n| states, scenarios, rewards | criterion | proven optimal | longest, CPU s | times solving each once | "
        "nodes | planned for the mean | objective | bound | gap |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    _measure(_draw(3, 2, False, 0), "worst")  # Loads the kernels.
    if quick:
        sizes = [(20, 8, False, 1)]
    else:
        sizes = [(20, 8, False, 10), (20, 8, True, 1), (200, 100, True, 1)]
    for n_states, n_scenarios, own_rewards, n_seeds in sizes:
        for criterion in ("worst", "regret"):
            rows = np.array(
                [_measure(_draw(n_states, n_scenarios, own_rewards, seed), criterion) for seed in range(n_seeds)]
            )
            share, _, ratio, n_nodes, baseline, objective, bound = rows.mean(axis=0)
            print(
                f"| {n_states}, {n_scenarios}, {'own' if own_rewards else 'shared'} | {criterion} | "
                f"{share * n_seeds:.0f} of {n_seeds} | {rows[:, 1].max():.2g} | {ratio:.0f} | {n_nodes:.0f} | "
                f"{baseline:.4g} | {objective:.4g} | {bound:.4g} | {abs(bound - objective):.3f} |",
                flush=True,
            )
