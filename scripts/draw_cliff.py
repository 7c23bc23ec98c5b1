"""Train ordinary and robust agents. Show the routes that they take past a cliff, and their worst case on CartPole."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from measure_ranges import PROBLEMS, zoo_settings
from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.robustness import (
    ActionSlip,
    DomainRandomization,
    plot_curves,
    plot_maps,
    robustness_curve,
    robustness_grid,
)

AGENTS = {
    "ordinary": ("global", 0.0),
    "global": ("global", 0.1),
    "adjacent": ("adjacent", 0.1),
    "action": ("action", 0.1),
}
SLIPS = (0.0, 0.1, 0.2, 0.3)
POLE = "CartPole-v1"
# R, and whether the parameters are randomized. choose picked this R on the seeds before the first one here.
POLE_AGENTS = {"ordinary": (0.0, False), "ordinary, randomized": (0.0, True), "robust": (0.3, False)}
FIRST_SEED = 5


def make_cliff() -> gym.Env:
    return gym.make("CliffWalking-v1", max_episode_steps=200)


def draw_route(model: RobustQLearning) -> str:
    cells = list("." * 37 + "C" * 10 + "G")
    env = make_cliff()
    state, _ = env.reset(seed=0)
    terminated = truncated = False
    while not (terminated or truncated):
        action, _ = model.predict(state, deterministic=True)
        cells[state] = "^>v<"[action]
        state, _, terminated, truncated, _ = env.step(action)
    return "\n".join("  " + " ".join(row) for row in np.reshape(cells, (4, 12)))


def save_pictures(models: dict[str, RobustQLearning], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    titled = {"ordinary": models["ordinary"], "robust": models["action"]}
    plot_maps(titled, make_cliff()).savefig(folder / "cliff_maps.png", dpi=90)
    curves = {name: robustness_curve(model, make_cliff, ActionSlip, SLIPS, 1000) for name, model in models.items()}
    figure = Figure(figsize=(6, 4), layout="constrained")
    plot_curves(curves, figure.subplots())
    figure.savefig(folder / "cliff_curves.png", dpi=90)


def train_on_pole(contamination: float, is_randomized: bool, seed: int) -> RobustTDC:
    env = DomainRandomization(gym.make(POLE), PROBLEMS[POLE]) if is_randomized else POLE
    model = RobustTDC(env=env, uncertainty_set="action", contamination=contamination, seed=seed, **zoo_settings(POLE))
    return model.learn(1_000_000, log_interval=None)


def draw_pole(models: dict[str, list[RobustTDC]], path: Path) -> None:
    """The mean over the seeds, for the heaviest pole."""
    figure, ranges = Figure(figsize=(11, 3.8), layout="constrained"), PROBLEMS[POLE] | {"masspole": (1, 1)}
    axes = figure.subplots(1, len(models), sharey=True)
    for ax, (name, seeds) in zip(axes, models.items(), strict=True):
        tables = pd.concat(robustness_grid(model, POLE, ranges, 7, 10).table for model in seeds)
        means = tables.pivot_table("mean", "force_mag", "length")
        cells = ax.pcolormesh(means.columns, means.index, means, vmin=0, vmax=500)
        ax.plot(0.5, 10, "o", color="white", markeredgecolor="black", markersize=10)
        ax.set_title(name)
    figure.supxlabel("length of the pole (the dot is the standard CartPole)", size="medium")
    axes[0].set_ylabel("force of the motor")
    figure.colorbar(cells, ax=axes, label="steps balanced, of 500")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def show_pole(n_seeds: int, picture: Path) -> None:
    print(f"\nCartPole, with parameters anywhere in {PROBLEMS[POLE]}")
    print(f"Steps balanced, of 500, as the mean of {n_seeds} seeds\n{'':22}{'worst case':>12}{'mean':>8}", flush=True)
    models = {}
    for name, settings in POLE_AGENTS.items():
        seeds = range(FIRST_SEED, FIRST_SEED + n_seeds)
        models[name] = [train_on_pole(*settings, seed) for seed in seeds]
        grids = [
            robustness_grid(model, POLE, PROBLEMS[POLE], seed=seed)
            for model, seed in zip(models[name], seeds, strict=True)
        ]
        worst, mean = np.mean([(grid.worst_return, grid.mean_return) for grid in grids], axis=0)
        print(f"{name:22}{worst:12.0f}{mean:8.0f}", flush=True)
    draw_pole(models, picture)
    print(f"The picture is {picture}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorboard-log", default="tb", metavar="FOLDER")
    parser.add_argument("--pictures", type=Path, default=Path("results/demo"), metavar="FOLDER")
    parser.add_argument("--n-seeds", type=int, default=5, help="on CartPole")
    arguments = parser.parse_args()

    print("This takes about two minutes, part of it to compile the kernels once.", flush=True)
    models = {}
    for name, (uncertainty_set, contamination) in AGENTS.items():
        models[name] = RobustQLearning(
            "TabularPolicy",
            make_cliff(),
            uncertainty_set=uncertainty_set,
            contamination=contamination,
            tensorboard_log=arguments.tensorboard_log,
            seed=0,
        ).learn(200_000, tb_log_name=name)
        print(f"\n{name}, R = {contamination:g}\n{draw_route(models[name])}", flush=True)

    slipping = [ActionSlip.on_mdp(FiniteMDP.from_env(make_cliff()), slip) for slip in SLIPS]
    print("\nExact mean return when the action is replaced by a random one with probability")
    print(" " * 10 + "".join(f"{slip:>9g}" for slip in SLIPS))
    for name, model in models.items():
        print(f"{name:10}" + "".join(f"{episode_return(mdp, model):9.1f}" for mdp in slipping))
    save_pictures(models, arguments.pictures)
    show_pole(arguments.n_seeds, arguments.pictures / "pole_ranges.png")
    print(f"\nTo see the learning curves: .venv/bin/tensorboard --logdir {arguments.tensorboard_log}")


if __name__ == "__main__":
    main()
