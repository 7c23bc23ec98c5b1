"""Measure each way of training by its worst and mean return over ranges. docs/results/ranges.md holds the results."""

import argparse
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch as th
import yaml

from sb3_robust import RobustTDC
from sb3_robust.robustness import choose, robustness_grid

PROBLEMS: dict[str, dict[str, tuple[float, float]]] = {
    "CartPole-v1": {"length": (0.125, 4), "force_mag": (2, 20), "masspole": (0.1, 1)},
    "sb3_robust/Reservoir-v0": {"inflow": (0.03, 0.06), "volatility": (0.2, 0.45)},
    "sb3_robust/Inventory-v0": {"demand": (3, 7)},
}
# The seed of episodes that have chosen nothing: choose scores each model on those of its own seed.
FRESH_EPISODES = 1000
N_STEPS = 1_000_000


def zoo_settings(env_id: str) -> dict[str, Any]:
    entry = yaml.safe_load((files("sb3_robust.zoo_configs") / "robust_tdc.yml").read_text())[env_id]
    return {
        name: value for name, value in entry.items() if name not in ("n_timesteps", "uncertainty_set", "contamination")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seed", type=int, default=0, help="the first of ten")
    parser.add_argument("--n-jobs", type=int, default=-1)
    parser.add_argument("-o", "--output", type=Path, default=Path("results/ranges"))
    arguments = parser.parse_args()
    th.set_num_threads(1)
    for env_id in arguments.envs:
        options: dict[str, Any] = {"ranges": PROBLEMS[env_id], "seed": arguments.seed, "n_jobs": arguments.n_jobs}
        options["folder"] = arguments.output / "runs"
        choice = choose(RobustTDC, env_id, total_timesteps=N_STEPS, **options, **zoo_settings(env_id))
        grid = robustness_grid(choice.model, env_id, PROBLEMS[env_id], seed=FRESH_EPISODES)
        print(f"\n{env_id}\n{choice}\n\nThe chosen model, on fresh episodes:\n{grid}\n", flush=True)
        name = arguments.output / env_id.rpartition("/")[2]
        choice.to_csv(name.with_suffix(".csv"))
        choice.plot().savefig(name.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()
