"""Train a drone in three ways, and draw where each one fails."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch as th
from matplotlib.figure import Figure

from measure_ppo import DRONE, FIRST_SEED, WAYS, ranges_of, train
from sb3_robust.robustness import compare, robustness_grid

# Each title, and its way of training. With no adversary, RobustPPO is PPO, and only quicker.
DRONES = {"no randomization": "nominal", "PPO with randomization": "PPO, randomized", "RobustPPO": "all three"}
# The picture varies the mass and the wind. The rest is at its hardest: uneven motors, and the longest delay.
FIXED = {"left_gain": (0.85, 0.85), "right_gain": (1.1, 1.1), "delay": (2, 2, "int")}


def draw(models: dict[str, Any], n_eval_episodes: int, path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    axes = figure.subplots(1, len(models), sharey=True)
    for ax, (title, model) in zip(axes, models.items(), strict=True):
        grid = robustness_grid(model, DRONE, ranges_of(DRONE) | FIXED, 9, n_eval_episodes, search=False)
        means = grid.table.pivot_table("mean", "wind", "mass")
        cells = ax.pcolormesh(means.columns, means.index, means, vmin=0, vmax=200)
        ax.set_title(title)
    figure.supxlabel("mass, with uneven motors and commands two steps late", size="medium")
    axes[0].set_ylabel("wind")
    figure.colorbar(cells, ax=axes, label="return, of 200")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-steps", type=int, default=3_000_000)
    parser.add_argument("--n-eval-episodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    parser.add_argument("--picture", type=Path, default=Path("results/demo/drone.png"))
    arguments = parser.parse_args()
    th.set_num_threads(1)

    print(f"A drone must hover, with parameters anywhere in {ranges_of(DRONE)}.")
    print("This takes about five minutes. Most of that is SB3's PPO, and some is to compile the kernels once.\n")
    models = {}
    for title, name in DRONES.items():
        print(f"Training {title} for {arguments.n_steps:,} steps", end=": ", flush=True)
        began = time.perf_counter()
        models[title] = train(DRONE, WAYS[DRONE][name], arguments.seed, arguments.n_steps)
        print(f"{time.perf_counter() - began:.0f} s")

    print(f"\n{compare(models, DRONE, ranges_of(DRONE), n_eval_episodes=arguments.n_eval_episodes)}")
    draw(models, arguments.n_eval_episodes, arguments.picture)
    print(f"\nThe picture is {arguments.picture}.")


if __name__ == "__main__":
    main()
