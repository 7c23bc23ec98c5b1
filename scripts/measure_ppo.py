"""Measure the one call against PPO with randomization and a tuned rule. docs/results/ppo.md holds the results."""

import argparse
import time
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd
import torch as th
import yaml

import tuned_rule
from measure_ranges import PROBLEMS as RANGES_BY_ID
from plants import PLANTS, Plant
from sb3_robust import RobustPPO
from sb3_robust.robustness import robustness_grid
from trials import TRIALS

CONFIGS = yaml.safe_load((files("sb3_robust.zoo_configs") / "robust_ppo.yml").read_text())
# The settings were chosen on the seeds before this one.
FIRST_SEED = 10
_NO_PARTS: dict[str, Any] = {"parameter_adversary": 0.0, "history": 0, "traces": (), "privileged_critic": False}
# With no part, RobustPPO is PPO with randomization. It has the same sizes, step and scaling, and is only quicker.
WAYS: dict[str, dict[str, Any]] = {
    "randomized": _NO_PARTS,
    "stack": _NO_PARTS | {"history": 4},
    "one call": {},
    "no adversary": {"parameter_adversary": 0.0},
    "no memory": {"history": 0, "traces": ()},
    "no privileged critic": {"privileged_critic": False},
}
_MAIN_WAYS = ["randomized", "stack", "one call"]
_WITHOUT_RANGES = {"nominal": 0.0, "action 0.2": 0.2, "action 0.3": 0.3}
WAYS_BY_PROBLEM = {name: [*WAYS, *["rule"] * (name in tuned_rule.NAMES)] for name in PLANTS}
WAYS_BY_PROBLEM |= dict.fromkeys([*TRIALS, "quadrotor"], _MAIN_WAYS)
WAYS_BY_PROBLEM |= {"hopper": ["standing", "one call"], "pole": [*_WITHOUT_RANGES, "one call"]}


class StackingPPO(RobustPPO):
    """Its history holds whole past observations and actions, as a frame stack does."""

    _keeps_changes = False


def problem_named(name: str) -> Plant:
    if name == "quadrotor":
        import quadrotor  # It needs MuJoCo.

        return Plant(quadrotor.Quadrotor, quadrotor.RANGES, 1_500_000)
    if name == "hopper":
        config = CONFIGS["Hopper-v5"]
        return Plant(partial(gym.make, "Hopper-v5"), config["ranges"], int(config["n_timesteps"]))
    if name == "pole":
        return Plant(partial(gym.make, "CartPole-v1"), RANGES_BY_ID["CartPole-v1"])
    return (PLANTS | TRIALS)[name]


def zoo_settings(env_id: str) -> dict[str, Any]:
    return {name: value for name, value in CONFIGS[env_id].items() if name not in ("n_timesteps", "ranges")}


def policy_for(name: str, way: str, seed: int, n_steps: int | None) -> object:
    problem = problem_named(name)
    n_steps = n_steps or problem.n_steps
    if way == "rule":
        return tuned_rule.tuned_rule(name, seed)
    if way == "standing":  # It is paid for staying up, and for nothing else.
        unpaid = partial(gym.make, "Hopper-v5", forward_reward_weight=0.0)
        return RobustPPO("MlpPolicy", unpaid, ranges=problem.ranges, seed=seed).learn(n_steps // 10)
    settings: dict[str, Any]
    if way in _WITHOUT_RANGES:
        settings = zoo_settings("CartPole-v1") | {"contamination": _WITHOUT_RANGES[way]}
    else:
        settings = (zoo_settings("Hopper-v5") if name == "hopper" else {}) | WAYS[way] | {"ranges": problem.ranges}
    algorithm = StackingPPO if way == "stack" else RobustPPO
    return algorithm("MlpPolicy", problem.make, seed=seed, **settings).learn(n_steps)


def measure(name: str, way: str, seed: int, n_steps: int | None) -> dict[str, object]:
    began = time.process_time()
    policy = policy_for(name, way, seed, n_steps)
    seconds = time.process_time() - began
    size: dict[str, Any] = {"n_eval_episodes": 10}
    if name == "hopper":  # Its episodes are long.
        size = {"points": 5, "n_eval_episodes": 5, "search": False}
    problem = problem_named(name)
    grid = robustness_grid(policy, problem.make, problem.ranges, seed=seed, **size)
    scores = {"worst": grid.worst_return, "mean": grid.mean_return, "seconds": seconds}
    if name == "quadrotor":  # With ten ranges, the search goes far below the grid.
        coarse = robustness_grid(policy, problem.make, problem.ranges, seed=seed, search=False, **size)
        scores["worst with no search"] = coarse.worst_return
    if name == "hopper":
        scores["points above 3,000"] = int((grid.table["mean"] > 3000).sum())
    return {"problem": name, "way": way, "seed": seed, **scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=WAYS_BY_PROBLEM, default=list(WAYS_BY_PROBLEM))
    parser.add_argument("--ways", nargs="+", help="by default all")
    parser.add_argument("--n-seeds", type=int, help="by default 5 where all is compiled, and else 3")
    parser.add_argument("--n-steps", type=int, help="by default the problem's own")
    parser.add_argument("-o", "--output", type=Path, default=Path("results/ppo.csv"), help="runs in it are kept")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    if arguments.output.exists():
        rows = pd.read_csv(arguments.output).to_dict("records")
    else:
        rows = []
    finished = {(row["problem"], row["way"], row["seed"]) for row in rows}
    for name in arguments.problems:
        for way in WAYS_BY_PROBLEM[name]:
            n_seeds = arguments.n_seeds or (5 if name in (*PLANTS, "pole") else 3)
            for seed in range(FIRST_SEED, FIRST_SEED + (1 if way in ("rule", "standing") else n_seeds)):
                if (name, way, seed) not in finished and way in (arguments.ways or [way]):
                    rows.append(measure(name, way, seed, arguments.n_steps))
                    pd.DataFrame(rows).to_csv(arguments.output, index=False)
                    print(rows[-1], flush=True)
    runs = pd.DataFrame(rows).groupby(["problem", "way"], sort=False)
    table = runs[["worst", "mean", "seconds"]].mean().round(1)
    table["each worst"] = runs["worst"].agg(lambda worst: ", ".join(f"{each:.0f}" for each in worst))
    print(table.to_string())


if __name__ == "__main__":
    main()
