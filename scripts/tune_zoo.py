"""
Search the settings of the zoo's entries with continuous states or a simulator, alike with robustness and without.

Each draw is scored by its mean return over the shift's levels, and the best three again on more seeds. The winners
with robustness go into zoo_configs, and those without into scripts/ordinary_configs.
"""

import argparse
from functools import partial
from importlib.resources import files
from typing import Any

import joblib
import numpy as np
import yaml

from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.kernels.sets import overridden, sized
from sb3_robust.robustness import ActionSlip, ParameterShift, robustness_curve

STOCK = "sb3_robust/Inventory-v0"
DAM = "sb3_robust/Reservoir-v0"
SHIFTS: dict[str, Any] = {
    STOCK: (ParameterShift, [1, 0.8, 0.6]),
    DAM: (partial(ParameterShift, parameter="inflow"), [1, 1.25, 1.5]),
}
_TILES = {
    "CartPole-v1": [{"n_tilings": each, "n_tiles": count} for each in (8, 16) for count in (3, 4, 6)],
    "MountainCar-v0": [{"n_tilings": each, "n_tiles": count} for each in (8, 16) for count in (8, 12, 16)],
    "Acrobot-v1": [
        {"n_tilings": each, "n_tiles": [2, 2, 2, 2, count, count]} for each in (8, 16) for count in (6, 9, 12)
    ],
    DAM: [{"n_tilings": 8, "n_tiles": count} for count in (4, 8)],
}
_BINS = {
    "CartPole-v1": [[6, 8, 16, 16], [8, 12, 16, 16], [10, 12, 24, 24]],
    "MountainCar-v0": [[30, 60], [50, 80], [80, 120]],
    DAM: [[15, 6], [25, 10], [50, 10]],
}
ENTRIES = [
    *(("robust_tdc", env_id) for env_id in (*_TILES, STOCK)),
    *(("robust_q", env_id) for env_id in (*_BINS, STOCK)),
]


def _draw(algo: str, env_id: str, entry: dict[str, Any], generator: np.random.Generator) -> dict[str, Any]:
    def pick(options: Any) -> Any:
        return options[generator.integers(len(options))]

    rates: tuple[float, ...]
    if env_id in SHIFTS:
        rates = (0.01, 0.03, 0.1, 0.2)
    else:
        rates = (0.1, 0.2, 0.3, 0.5, 0.7)
    drawn = {"learning_rate": f"lin_{pick(rates)}", "exploration_final_eps": pick((0.0, 0.05, 0.1, 0.2))}
    if env_id == STOCK:
        balls = [sized(name, radius) for name in ("kl", "chi_square", "cvar") for radius in (0.1, 0.2, 0.3)]
        drawn |= pick(balls) if algo == "robust_q" else {"contamination": pick((0.02, 0.1, 0.2))}
    else:
        drawn["contamination"] = pick((0.1, 0.2, 0.3) if env_id in ("CartPole-v1", DAM) else (0.02, 0.05, 0.1))
        if algo == "robust_tdc":
            layout = {"features_kwargs": pick(_TILES[env_id])}
        else:
            layout = {"bins": pick(_BINS[env_id])}
        drawn["policy_kwargs"] = entry.get("policy_kwargs", {}) | layout
    return overridden(entry, drawn)


def _returns(algo: str, env_id: str, entry: dict[str, Any], seed: int) -> np.ndarray:
    settings = dict(entry)
    algorithm = RobustTDC if algo == "robust_tdc" else RobustQLearning
    n_timesteps = settings.pop("n_timesteps")
    (perturbation, levels) = SHIFTS.get(env_id, (ActionSlip, [0, 0.2, 0.4]))
    model = algorithm(env=env_id, seed=seed, **settings).learn(n_timesteps, log_interval=None)
    return robustness_curve(model, env_id, perturbation, levels, 60, seed).means


def _tune(algo: str, env_id: str, is_robust: bool, n_draws: int) -> str:
    entry = yaml.safe_load((files("sb3_robust.zoo_configs") / f"{algo}.yml").read_text())[env_id]
    generator = np.random.default_rng(0)
    entries = [entry, *(_draw(algo, env_id, entry, generator) for _ in range(n_draws - 1))]
    if not is_robust:
        entries = [overridden(each, sized("action", 0)) for each in entries]
    # The docs' tables use the seeds below 100.
    results = [[_returns(algo, env_id, each, seed) for seed in (100, 101)] for each in entries]
    finalists = np.argsort([-np.mean(each) for each in results])[:3]
    for index in finalists:
        results[index] += [_returns(algo, env_id, entries[index], seed) for seed in (102, 103, 104)]
    best = max(finalists, key=lambda index: np.mean(results[index]))
    scores = np.mean(results[best], axis=0).round(1).tolist()
    text = yaml.safe_dump({env_id: entries[best]}, sort_keys=False, default_flow_style=None)
    return f"# {algo}, {'robust' if is_robust else 'R = 0'}: {scores}\n{text}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-draws", type=int, default=12)
    parser.add_argument("--n-jobs", type=int, default=-1)
    arguments = parser.parse_args()
    jobs = (
        joblib.delayed(_tune)(*entry, is_robust, arguments.n_draws) for entry in ENTRIES for is_robust in (True, False)
    )
    for text in joblib.Parallel(arguments.n_jobs, return_as="generator")(jobs):
        print(text, flush=True)


if __name__ == "__main__":
    main()
