"""Train ordinary and robust agents, and draw the routes that they take past a cliff, for the manual."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from sb3_robust import RobustQLearning
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.robustness import ActionSlip, plot_curves, plot_maps, robustness_curve

AGENTS = {
    "ordinary": ("global", 0.0),
    "global": ("global", 0.1),
    "adjacent": ("adjacent", 0.1),
    "action": ("action", 0.1),
}
SLIPS = (0.0, 0.1, 0.2, 0.3)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorboard-log", default="tb", metavar="FOLDER")
    parser.add_argument("--pictures", type=Path, default=Path("results/cliff"), metavar="FOLDER")
    arguments = parser.parse_args()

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
    print(f"\nTo see the learning curves: .venv/bin/tensorboard --logdir {arguments.tensorboard_log}")


if __name__ == "__main__":
    main()
