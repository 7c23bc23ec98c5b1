"""Opens the folder of a finished zoo run."""

import pickle
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import yaml
from rl_zoo3 import ALGOS, get_saved_hyperparams
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_robust.base.layers import normalized_keys
from sb3_robust.base.saving import load_for_playing
from sb3_robust.robustness.selection.fingerprint import digest
from sb3_robust.zoo.environments import as_trained, unshifted_env_maker, unshifted_wrappers


class Run(NamedTuple):
    folder: Path
    model: BaseAlgorithm
    make_env: Callable[[], gym.Env]
    """Without the perturbations that it was trained under."""
    algo: str
    env_id: str
    entry: dict[str, Any]


def check_has_own_statistics(model: BaseAlgorithm, path: Path, last: VecNormalize | None) -> None:
    """The statistics that the zoo keeps are those of the end of training, and do not fit an earlier model."""
    is_earlier = path.name.startswith(("best_model", "rl_model_"))
    if is_earlier and normalized_keys(last) and getattr(model, "_wrapping", None) is None:
        raise ValueError(
            f"{path} needs the VecNormalize statistics of its moment, and this run kept only the last ones. Use the "
            "final model, or train again."
        )


def load_run(run: Path, best: bool) -> Run:
    found = [path for path in run.glob("*/args.yml") if path.with_name("config.yml").exists()]
    if len(found) != 1:
        raise ValueError(f"{run} is not the folder of one zoo run. Pass one like logs/robust_q/Taxi-v4_1.")
    folder = found[0].parent
    # The zoo writes Python objects into this file. Like the model beside it, it must be trusted.
    arguments = yaml.unsafe_load(found[0].read_text())
    for package in arguments.get("gym_packages") or ():
        import_module(package)
    entry, _ = get_saved_hyperparams(str(folder))
    entry["env_kwargs"] = arguments.get("env_kwargs") or entry.get("env_kwargs") or {}
    make_env = unshifted_env_maker(arguments["env"], entry)
    path = run / ("best_model.zip" if best else f"{folder.name}.zip")
    if not path.exists():
        raise ValueError(f"{path} does not exist. Has training finished{', with evaluation on' if best else ''}?")
    normalizer = None
    if entry["normalize"]:
        normalizer = pickle.loads((folder / "vecnormalize.pkl").read_bytes())
    model = load_for_playing(ALGOS[arguments["algo"]], path, as_trained(make_env, entry, normalizer))
    check_has_own_statistics(model, path, normalizer)
    if arguments["n_timesteps"] > 0:
        entry["n_timesteps"] = arguments["n_timesteps"]
    else:
        entry["n_timesteps"] = entry.get("n_timesteps")
    return Run(run, model, make_env, arguments["algo"], arguments["env"], entry)


def by_method(runs: list[Run]) -> dict[str, list[Run]]:
    """The runs of one algorithm and config share a name. It is that of the algorithm and, if need be, the first run."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        settings = [(each.env_id, each.entry["env_kwargs"], unshifted_wrappers(each.entry)) for each in (runs[0], run)]
        if settings[0] != settings[1]:
            raise ValueError(
                f"{runs[0].folder} and {run.folder} differ in their environment, its keywords or its wrappers, so "
                "they cannot meet the same episodes. Report on each alone."
            )
        groups.setdefault(digest(run.algo, run.entry), []).append(run)
    algos = [group[0].algo for group in groups.values()]
    methods = {}
    for first, *others in groups.values():
        if algos.count(first.algo) == 1:
            name = first.algo
        else:
            name = f"{first.algo} {first.folder.name}"
        methods[str(first.folder) if name in methods else name] = [first, *others]
    return methods
