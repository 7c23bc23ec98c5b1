"""Train a drone in three ways, and draw where each one fails."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from matplotlib.figure import Figure
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from measure_ppo import FIRST_SEED
from plants import PLANTS
from sb3_robust import RobustPPO
from sb3_robust.robustness import DomainRandomization, compare, robustness_grid, robustness_margin

DRONE = "sb3_robust/Drone-v0"
RANGES = dict(PLANTS["drone"].ranges)
# The picture varies the mass and the wind. The rest is at its hardest: uneven motors, and the longest delay.
FIXED = {"left_gain": (0.85, 0.85), "right_gain": (1.1, 1.1), "delay": (2, 2, "int")}
_SUCCESS = 100


def usual_ppo(n_frames: int, seed: int) -> PPO:
    """SB3's PPO with domain randomization, and with the sizes and the step that RobustPPO chooses."""
    env: VecEnv = VecNormalize(make_vec_env(lambda: DomainRandomization(gym.make(DRONE), RANGES), 128, seed))
    if n_frames > 1:
        env = VecFrameStack(env, n_frames)
    sizes: dict[str, Any] = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "policy_kwargs": {"log_std_init": -0.5}}
    return PPO("MlpPolicy", env, LinearSchedule(3e-3, 0.0, 1.0), seed=seed, device="cpu", **sizes)


def one_call(seed: int) -> RobustPPO:
    return RobustPPO("MlpPolicy", DRONE, ranges=RANGES, seed=seed)


DRONES: dict[str, Callable[[int], PPO]] = {
    "randomized PPO": partial(usual_ppo, 1),
    "frame-stacked PPO": partial(usual_ppo, 4),
    "RobustPPO": one_call,
}


def draw(models: dict[str, PPO], n_eval_episodes: int, path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    axes = figure.subplots(1, len(models), sharey=True)
    for ax, (title, model) in zip(axes, models.items(), strict=True):
        grid = robustness_grid(model, DRONE, RANGES | FIXED, 9, n_eval_episodes, search=False)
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
    parser.add_argument("--n-steps", type=int, default=1_000_000)
    parser.add_argument("--n-eval-episodes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    parser.add_argument("--picture", type=Path, default=Path("results/demo/drone.png"))
    arguments = parser.parse_args()
    th.set_num_threads(1)

    print(f"A drone must hover, with parameters anywhere in {RANGES}.")
    print("This takes about three minutes. Most of that is SB3's PPO, and some is to compile the kernels once.\n")
    models = {}
    for title, make_model in DRONES.items():
        print(f"Training {title} for {arguments.n_steps:,} steps", end=": ", flush=True)
        began = time.perf_counter()
        models[title] = make_model(arguments.seed).learn(arguments.n_steps)
        print(f"{time.perf_counter() - began:.0f} s")

    judging: dict[str, Any] = {"success": _SUCCESS, "n_eval_episodes": arguments.n_eval_episodes}
    print(f"\nAn episode succeeds if it earns {_SUCCESS} of 200.\n\n{compare(models, DRONE, RANGES, **judging)}")
    print(f"\nRobustPPO's margin. {robustness_margin(models['RobustPPO'], DRONE, RANGES, **judging)}")
    draw(models, arguments.n_eval_episodes, arguments.picture)
    print(f"\nThe picture is {arguments.picture}.")


if __name__ == "__main__":
    main()
