"""Measure how often the bounds from a log hold, and what its plan gains. docs/results/planning.md holds the results."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import problems
from sb3_robust.planning import FiniteMDP, evaluate, plan_from_log, solve

GAMMA = 0.95
PROBLEMS = {
    "FrozenLake": lambda: FiniteMDP.from_env("FrozenLake-v1"),
    "slippery cliff": lambda: FiniteMDP.from_env(gym.make("CliffWalkingSlippery-v1", max_episode_steps=100)),
    "inventory": lambda: problems.inventory(capacity=12),
    "machine": problems.machine,
    "random": problems.random_problem,
}


class Case(NamedTuple):
    name: str
    mdp: FiniteMDP
    logger: np.ndarray
    n_episodes: int
    max_steps: int = 100
    gamma: float = GAMMA
    worst_reward: float | None = None


def _uniform(mdp: FiniteMDP) -> np.ndarray:
    return mdp.action_mask / mdp.action_mask.sum(axis=1, keepdims=True)


def _mostly_best(mdp: FiniteMDP, share: float) -> np.ndarray:
    return (1 - share) * _uniform(mdp) + share * np.eye(mdp.n_actions)[solve(mdp, GAMMA, 0).actions]


def _with_no_gain(n_states: int = 10, n_actions: int = 4) -> FiniteMDP:
    """All of a state's actions are the same."""
    generator = np.random.default_rng(7)
    shape = (n_states, n_actions, n_states)
    transitions = np.broadcast_to(generator.dirichlet(np.ones(n_states), (n_states, 1)), shape)
    rewards = np.broadcast_to(generator.uniform(size=(n_states, 1, n_states)), shape)
    return FiniteMDP.from_arrays(transitions, rewards, np.eye(n_states)[0])


def _small_cases() -> Iterator[Case]:
    for name, make in PROBLEMS.items():
        # Its episodes are short.
        mdp = make()
        scale = 10 if name == "FrozenLake" else 1
        for n_episodes in (10, 100):
            yield Case(f"{name}, uniform", mdp, _uniform(mdp), scale * n_episodes)
    alike = _with_no_gain()
    yield Case("no gain to be had", alike, _uniform(alike), 100)
    yield Case("no gain to be had, one long episode", alike, _uniform(alike), 1, 5000)


def _nearly_optimal_cases() -> Iterator[Case]:
    for name, make in PROBLEMS.items():
        mdp = make()
        yield Case(f"{name}, 95% optimal", mdp, _mostly_best(mdp, 0.95), 200 if name == "FrozenLake" else 50)


def _rare_loss_cases() -> Iterator[Case]:
    """In each, a risky action mostly pays more than a safe one, and its rare loss makes the two worth the same."""
    # It wears a machine out for good, which loses 0.9 / (1 - 0.9) = 9. Some machines start worn.
    wear = {
        0: {0: [(1.0, 0, 1.0, False)], 1: [(0.98, 0, 1.18, False), (0.02, 1, 1.18, False)]},
        1: {0: [(1.0, 1, 0.0, False)]},
    }
    crash = {0: {0: [(1.0, 0, 1.0, False)], 1: [(0.99, 0, 1.09, False), (0.01, 0, 1.09, True)]}}
    fine = {0: {0: [(1.0, 0, 0.0, True)], 1: [(0.98, 0, 1.0, True), (0.02, 0, -49.0, True)]}}
    wearing = FiniteMDP.from_table(wear, [0.8, 0.2])
    crashing = FiniteMDP.from_table(crash, [1])
    fined = FiniteMDP.from_table(fine, [1])
    for n_episodes in (25, 200):
        yield Case("rare wear", wearing, _uniform(wearing), n_episodes, 5, 0.9)
        yield Case("rare crash", crashing, _uniform(crashing), n_episodes, 5, 0.9)
        yield Case("rare fine, `worst_reward` given", fined, _uniform(fined), 5 * n_episodes, 1, 0.9, -49)
        yield Case("rare fine, not given", fined, _uniform(fined), 5 * n_episodes, 1, 0.9)


def _sepsis_cases() -> Iterator[Case]:
    for name, rewards in (("1 for survival", (1, 0)), ("-1 for death", (0, -1))):
        yield Case(f"ICU-Sepsis, {name}", *problems.icu_sepsis(*rewards), 17_000, 500, 0.99)


def _measure(case: Case, seeds: range) -> str:
    logged = evaluate(case.mdp, case.logger, case.gamma, 0).start_value
    results: dict[str | None, list[list[float]]] = {None: [], "auto": []}
    n_rows = []
    value_holds = []
    for seed in seeds:
        log = problems.draw_log(case.mdp, case.logger, case.n_episodes, case.max_steps, seed)
        n_rows.append(len(log["state"]))
        for caution, rows in results.items():
            plan = plan_from_log(log, case.gamma, caution=caution, worst_reward=case.worst_reward)
            # The bound is about the candidate, even where the logged policy is returned in its place.
            of_candidate = evaluate(case.mdp, replace(plan, policy=plan.candidate)).start_value - logged
            truth = evaluate(case.mdp, plan).start_value - logged
            value_holds.append(plan.lower_bound <= truth + logged + 1e-9)
            rows.append([plan.gain_lower_bound <= of_candidate + 1e-9, plan.gain_lower_bound > 0, truth])
    cells = [case.name, f"{np.mean(n_rows):,.0f}"]
    for rows in results.values():
        holds, is_shown, truth = np.mean(rows, axis=0)
        cells += [f"{holds:.0%}", f"{is_shown:.0%}", f"{round(truth, 9) + 0.0:.3g}"]
    return f"| {' | '.join(cells)} | {np.mean(value_holds):.0%} |"


def main() -> None:
    groups = {
        "small": _small_cases,
        "nearly-optimal": _nearly_optimal_cases,
        "rare-losses": _rare_loss_cases,
        "sepsis": _sepsis_cases,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-logs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=4000, help="of the first log. The method was tried on those below")
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    arguments = parser.parse_args()
    if "sepsis" in arguments.only and find_spec("icu_sepsis") is None:
        parser.error("The group sepsis needs: pip install --no-deps icu-sepsis")
    figures = "bound holds | shown better | true gain"
    print(f'| problem, logged by | rows | {figures} | `"auto"`: {figures} | `lower_bound` holds |')
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for group in arguments.only:
        for case in groups[group]():
            print(_measure(case, range(arguments.seed, arguments.seed + arguments.n_logs)), flush=True)


if __name__ == "__main__":
    main()
