"""
Compares RobustSAC with SAC, for docs/results/sac.md. Each is trained from RobustSAC's zoo entry.

    python scripts/measure_sac.py InvertedPendulum-v5

Models and scores are kept in --folder, so a run that was stopped goes on where it was.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from scipy import stats
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_robust import RobustSAC, robustness
from sb3_robust.base.schedules import step_size

Wrapper = Callable[[gym.Env], gym.Env]
# Factors of the masses, for randomization and for the worst case.
MASSES = {
    "Pendulum-v1": {"m": (0.5, 2.0, "log")},
    "InvertedPendulum-v5": {"body_mass.pole": (0.25, 4.0, "log"), "body_mass.cart": (0.25, 4.0, "log")},
    "Hopper-v5": {"body_mass.torso": (0.5, 2.0, "log")},
}
NOISE = {"Pendulum-v1": 0.3, "InvertedPendulum-v5": 0.05, "Hopper-v5": 0.02}


class Training(NamedTuple):
    title: str
    settings: dict[str, Any] | None
    """RobustSAC's, over those of the zoo entry. None is SB3's SAC."""
    slip: float = 0.0
    is_randomized: bool = False


TRAININGS = {
    "sac": Training("SAC", None),
    "sac_slip": Training("SAC under slip 0.2", None, slip=0.2),
    "sac_randomized": Training("SAC, randomized", None, is_randomized=True),
    "robust": Training("RobustSAC, R = 0.1", {"contamination": 0.1}),
    "robust_randomized": Training("RobustSAC, R = 0.1, randomized", {"contamination": 0.1}, is_randomized=True),
}


def train(env_id: str, training: Training, seed: int) -> SAC:
    entry = yaml.safe_load((files("sb3_robust.zoo_configs") / "robust_sac.yml").read_text())[env_id]
    n_steps = int(entry.pop("n_timesteps"))
    n_envs = entry.pop("n_envs")
    entry["policy_kwargs"] = eval(entry["policy_kwargs"])  # As the zoo reads it.
    entry["learning_rate"] = step_size("learning_rate", entry["learning_rate"])
    wrapper: Wrapper | None = None
    if training.slip:
        wrapper = lambda env: robustness.ActionSlip(env, training.slip)  # noqa: E731
    elif training.is_randomized:
        wrapper = partial(robustness.DomainRandomization, ranges=MASSES[env_id], relative=True)
    env = make_vec_env(env_id, n_envs, seed=seed, wrapper_class=wrapper)
    if training.settings is None:
        del entry["contamination"]
        return SAC(env=env, seed=seed, device="cpu", **entry).learn(n_steps)
    return RobustSAC(env=env, seed=seed, device="cpu", **entry | training.settings).learn(n_steps)


def score(model: SAC, env_id: str, n_episodes: int) -> dict[str, float]:
    """Mean returns, on episodes whose seeds no training has used."""
    shifts: dict[str, tuple[Any, float]] = {
        "unshifted": (robustness.ActionSlip, 0.0),
        "slip 0.1": (robustness.ActionSlip, 0.1),
        f"noise {NOISE[env_id]}": (robustness.ObservationNoise, NOISE[env_id]),
        "one step late": (robustness.DelayedAction, 1),
    }
    scores = {
        name: float(robustness.robustness_curve(model, env_id, shift, [level], n_episodes, seed=1000).means[0])
        for name, (shift, level) in shifts.items()
    }
    grid = robustness.robustness_grid(
        model, env_id, MASSES[env_id], 3, max(n_episodes // 5, 2), relative=True, seed=1000
    )
    return scores | {"worst mass": grid.worst_return}


def cell(values: list[float]) -> str:
    """The mean over the seeds with its 95% t interval, and the median."""
    if len(values) > 1:
        margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    else:
        margin = np.nan
    return f"{np.mean(values):.0f} ± {margin:.0f} ({np.median(values):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env", choices=MASSES)
    parser.add_argument("--seeds", type=int, default=3, help="how many, from 0")
    parser.add_argument("--trainings", nargs="+", choices=TRAININGS, default=list(TRAININGS))
    parser.add_argument("--episodes", type=int, default=10, help="for each score. 0 only trains")
    parser.add_argument("--folder", type=Path, default=Path("logs/measure_sac"))
    arguments = parser.parse_args()
    th.set_num_threads(1)
    warnings.filterwarnings("ignore", "The interval may be too narrow")  # The intervals here are over the seeds.
    rows = {}
    for name in arguments.trainings:
        training = TRAININGS[name]
        scores = []
        for seed in range(arguments.seeds):
            path = arguments.folder / arguments.env / f"{name}_{seed}.zip"
            if not path.exists():
                start = time.process_time()
                train(arguments.env, training, seed).save(path)
                print(f"Trained {path} in {time.process_time() - start:.0f} s", flush=True)
            if arguments.episodes:
                kept = path.with_name(f"{path.stem}_{arguments.episodes}_episodes.json")
                if not kept.exists():
                    if training.settings is None:
                        model = SAC.load(path, device="cpu")
                    else:
                        model = RobustSAC.load(path, device="cpu")
                    kept.write_text(json.dumps(score(model, arguments.env, arguments.episodes)))
                scores.append(json.loads(kept.read_text()))
        if scores:
            rows[training.title] = {shift: cell([each[shift] for each in scores]) for shift in scores[0]}
    for index, (title, cells) in enumerate(rows.items()):
        if index == 0:
            print("| trained |", " | ".join(cells), "|\n|---|" + "--:|" * len(cells))
        print(f"| {title} |", " | ".join(cells.values()), "|")


if __name__ == "__main__":
    main()
