"""Measure the search for the worst point against a dense grid. docs/results/ranges.md holds the results."""

import argparse
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd

from measure_ranges import FRESH_EPISODES, PROBLEMS, zoo_settings
from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.envs import Simulator
from sb3_robust.robustness import DomainRandomization, robustness_grid
from sb3_robust.robustness.grids import grid_of
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Scoring
from sb3_robust.robustness.shifts import over_ranges, point_of
from sb3_robust.robustness.sources import env_maker

# The levels of each range in the dense grid.
DENSE_LEVELS = {"CartPole-v1": 12, "sb3_robust/Reservoir-v0": 41}
# Whether it trains under randomization, and R of the set "action".
AGENTS = {"nominal": (False, 0.0), "action 0.3": (False, 0.3), "randomized, action 0.1": (True, 0.1)}


def train(env_id: str, agent: str, n_steps: int, seed: int) -> RobustTDC:
    is_randomized, contamination = AGENTS[agent]
    env: gym.Env
    if is_randomized:
        env = DomainRandomization(gym.make(env_id), PROBLEMS[env_id])
    else:
        env = gym.make(env_id)
    settings = {"uncertainty_set": "action", "contamination": contamination, **zoo_settings(env_id)}
    return RobustTDC(env=env, seed=seed, **settings).learn(n_steps, log_interval=None)


def worst_returns(model: RobustTDC, env_id: str, n_levels: int, seed: int) -> dict[str, float]:
    """For each way of looking, the return of 1,000 new episodes at the point that it finds, and its cost."""
    usual = over_ranges(env_maker(env_id), PROBLEMS[env_id], False, None)
    rows = itertools.product(*(each.levels(n_levels) for each in usual.ranges))
    dense = replace(usual, points=[point_of(usual.ranges, row) for row in rows])
    found = {}
    with Scorer(model, usual, Scoring(1000, FRESH_EPISODES + seed)) as judge:
        for name, shifts, search in (("grid", usual, False), ("search", usual, True), ("dense", dense, False)):
            with Scorer(model, shifts, Scoring(20, seed, search=search)) as scorer:
                grid = grid_of(scorer)
            found[name] = judge.mean(tuple(grid.worst_point.items()))
            found[f"points of {name}"] = len(grid.table) + grid.n_searched
    return found


# Made-up problems with 100 ranges from 0 to 1. Each return is 0 at the best point, and -100 at the worst.
PLACES = np.random.default_rng(0).uniform(0.1, 0.9, 100)
SIDES = PLACES.round()


def _start(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    pass


def _corner(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    """Every range counts a little, and the worst point is a corner."""
    return -np.abs(parameters - SIDES).sum() + rng.normal(0, 5), True


def _inside(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    """Every range is worst at a place of its own between its ends."""
    return -np.exp(-10 * (parameters - PLACES) ** 2).sum() + rng.normal(0, 5), True


def _together(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    """Nothing happens unless ten ranges are all in their upper halves."""
    return -100.0 * (parameters[:10].min() > 0.5) + rng.normal(0, 5), True


def with_many_ranges(step: Callable[..., tuple[float, bool]], seed: int) -> dict[str, float]:
    def make_env() -> Simulator:
        parameters = {f"part{number}": 0.5 for number in range(100)}
        return Simulator(_start, step, gym.spaces.Discrete(1), gym.spaces.Discrete(1), parameters)

    model = RobustQLearning("TabularPolicy", make_env(), seed=seed)
    found = {}
    for name, search in (("grid", False), ("search", True)):
        began = time.process_time()
        grid = robustness_grid(model, make_env, {"part*": (0, 1)}, seed=seed, search=search)
        found[name] = grid.worst_return
        found[f"points of {name}"] = len(grid.table) + grid.n_searched
    return found | {"seconds": time.process_time() - began}


def show(title: str, rows: dict[tuple[str, int], dict[str, float]]) -> None:
    table = pd.DataFrame(rows).T
    means = table.groupby(level=0, sort=False).mean()
    print(f"\n{title}\n{table.round(1).to_string()}\n\nMeans\n{means.round(1).to_string()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="*", choices=DENSE_LEVELS, default=list(DENSE_LEVELS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--quick", action="store_true", help="short training and a coarse grid: a look, not a result")
    arguments = parser.parse_args()
    for env_id in arguments.envs:
        if arguments.quick:
            n_steps = 5000
            n_levels = 3
        else:
            n_steps = 1_000_000
            n_levels = DENSE_LEVELS[env_id]
        rows = {}
        for agent, seed in itertools.product(AGENTS, arguments.seeds):
            rows[agent, seed] = worst_returns(train(env_id, agent, n_steps, seed), env_id, n_levels, seed)
        show(env_id, rows)
    if not arguments.quick:
        problems = itertools.product((_corner, _inside, _together), arguments.seeds)
        show("100 ranges", {(step.__name__[1:], seed): with_many_ranges(step, seed) for step, seed in problems})


if __name__ == "__main__":
    main()
