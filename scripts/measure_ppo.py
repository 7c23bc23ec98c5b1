"""Measure which part of RobustPPO earns what, beside SB3's PPO. docs/results/ppo.md holds the results."""

import argparse
import time
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import pandas as pd
import torch as th
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from measure_ranges import PROBLEMS
from sb3_robust import RobustPPO
from sb3_robust.robustness import DomainRandomization, SharedAdversaryCallback, robustness_grid

DRONE, POLE, HOPPER = "sb3_robust/Drone-v0", "CartPole-v1", "Hopper-v5"
CONFIGS = yaml.safe_load((files("sb3_robust.zoo_configs") / "robust_ppo.yml").read_text())
# The settings were chosen on the seeds before this one.
FIRST_SEED = 10


class Way(NamedTuple):
    """A way of training. An ``adversary`` of None leaves the parameters at their nominal values."""

    algorithm: type[PPO]
    adversary: float | None
    settings: dict[str, Any]


def _ours(adversary: float | None, contamination: float = 0.0, **settings: Any) -> Way:
    return Way(RobustPPO, adversary, {"contamination": contamination, **settings})


WAYS = {
    DRONE: {
        "PPO, randomized": Way(PPO, 0.0, {}),
        "PPO, parameter adversary": Way(PPO, 0.5, {}),
        "nominal": _ours(None),
        "nominal, action 0.1": _ours(None, 0.1),
        "randomized": _ours(0.0),
        "parameter adversary": _ours(0.5),
        "adversary and history": _ours(0.5, history=4),
        "history and critic": _ours(0.0, history=4, privileged_critic=True),
        "all three": _ours(0.5, history=4, privileged_critic=True),
        "all three, action 0.03": _ours(0.5, 0.03, history=4, privileged_critic=True),
    },
    POLE: {
        "nominal": _ours(None),
        "nominal, action 0.2": _ours(None, 0.2),
        "nominal, global 0.2": _ours(None, 0.2, uncertainty_set="global"),
        "randomized": _ours(0.0),
        "all three": _ours(0.5, history=4, privileged_critic=True),
    },
    HOPPER: {"randomized": _ours(0.0), "all three": _ours(0.5, history=2, privileged_critic=True)},
}


def ranges_of(env_id: str) -> dict[str, Any]:
    if env_id == POLE:
        return PROBLEMS[POLE]
    [wrapper] = CONFIGS[env_id]["env_wrapper"]
    return wrapper["sb3_robust.robustness.DomainRandomization"]["ranges"]


def build(env_id: str, way: Way, seed: int) -> PPO:
    """An untrained model. Every way has the sizes and the step of the zoo's config."""
    config = CONFIGS[env_id]

    def make_env() -> gym.Env:
        env = gym.make(env_id)
        return env if way.adversary is None else DomainRandomization(env, ranges_of(env_id), adversary=way.adversary)

    env = VecNormalize(make_vec_env(make_env, config["n_envs"], seed))
    sizes = {name: config[name] for name in ("n_steps", "batch_size", "n_epochs")}
    falling = LinearSchedule(float(config["learning_rate"].removeprefix("lin_")), 0.0, 1.0)
    return way.algorithm("MlpPolicy", env, falling, seed=seed, device="cpu", **sizes, **way.settings)


def train(env_id: str, way: Way, seed: int, n_steps: int | None = None) -> PPO:
    callback = SharedAdversaryCallback() if way.algorithm is PPO and way.adversary else None
    return build(env_id, way, seed).learn(n_steps or int(CONFIGS[env_id]["n_timesteps"]), callback)


def measure(env_id: str, name: str, seed: int, n_steps: int | None) -> dict[str, Any]:
    began = time.process_time()
    model = train(env_id, WAYS[env_id][name], seed, n_steps)
    seconds = time.process_time() - began
    # MuJoCo's episodes are long and are not compiled.
    size: dict[str, Any] = {"points": 5, "n_eval_episodes": 5, "search": False} if env_id == HOPPER else {}
    grid = robustness_grid(model, env_id, ranges_of(env_id), seed=seed, **size)
    scores = {"worst": grid.worst_return, "mean": grid.mean_return, "seconds": seconds}
    return {"env": env_id, "way": name, "seed": seed, **scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--ways", nargs="+", help="by default all")
    parser.add_argument("--n-seeds", type=int, default=5)
    parser.add_argument("--n-steps", type=int, help="by default those of the zoo's config")
    parser.add_argument("-o", "--output", type=Path, default=Path("results/ppo.csv"), help="runs in it are kept")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    rows = pd.read_csv(arguments.output).to_dict("records") if arguments.output.exists() else []
    finished = {(row["env"], row["way"], row["seed"]) for row in rows}
    for env_id in arguments.envs:
        for seed in range(FIRST_SEED, FIRST_SEED + arguments.n_seeds):
            for name in WAYS[env_id]:
                if (env_id, name, seed) not in finished and name in (arguments.ways or WAYS[env_id]):
                    rows.append(measure(env_id, name, seed, arguments.n_steps))
                    pd.DataFrame(rows).to_csv(arguments.output, index=False)
                    print(rows[-1], flush=True)
    runs = pd.DataFrame(rows).groupby(["env", "way"], sort=False)
    table = runs[["worst", "mean", "seconds"]].mean().round()
    table["each worst"] = runs["worst"].agg(lambda worst: ", ".join(f"{each:.0f}" for each in worst))
    print(table.to_string())


if __name__ == "__main__":
    main()
