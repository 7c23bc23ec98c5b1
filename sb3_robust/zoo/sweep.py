"""``sb3-robust sweep``: train over seeds, sets and values of R."""

import argparse
import inspect
import io
import itertools
import json
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import joblib
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import StoreDict

from sb3_robust.common import validation
from sb3_robust.common.saving import replacing
from sb3_robust.sets import SETS
from sb3_robust.zoo.extra import require
from sb3_robust.zoo.registration import ALGORITHMS
from sb3_robust.zoo.shifts import add_shift_flags, choose_shifts, unshifted_env_maker
from sb3_robust.zoo.sweep_run import Outcome, Run, build, perform
from sb3_robust.zoo.sweep_summary import summarise


def _parse(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sb3-robust sweep", description="Train over seeds, sets and values of R.")
    add = parser.add_argument
    add("--algo", choices=ALGOS, default="robust_q", help="the zoo's own algorithms are swept over seeds alone")
    add("--env", required=True, help="environment id")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4], help="default: 0 1 2 3 4")
    add("--sets", choices=SETS, nargs="+", help="default: the config's")
    add("--contaminations", type=float, nargs="+", metavar="R", help="default: 0 and the config's")
    add_shift_flags(parser)
    add("-o", "--output", type=Path, help="default: results/ALGO/ENV")
    add("--n-jobs", type=int, default=-1, help="processes on this machine (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, such as tcp://127.0.0.1:8786")
    add("-n", "--n-timesteps", type=int, default=-1, help="as for train, like the flags below")
    add("-conf", "--conf-file")
    add("-params", "--hyperparams", nargs="+", action=StoreDict)
    add("--env-kwargs", nargs="+", action=StoreDict)
    add("--gym-packages", nargs="+", default=[])
    return parser.parse_args(flags)


def _read_entry(arguments: argparse.Namespace) -> dict[str, Any]:
    for package in arguments.gym_packages:
        import_module(package)
    env_id = gym.spec(arguments.env).id
    options = {name: getattr(arguments, name) for name in ("n_timesteps", "hyperparams", "env_kwargs")}
    manager = ExperimentManager(arguments, arguments.algo, env_id, "", config=arguments.conf_file, **options)
    with redirect_stdout(io.StringIO()):
        entry, _ = manager.read_hyperparameters()
    if manager.env_kwargs:
        entry["env_kwargs"] = manager.env_kwargs
    if arguments.n_timesteps > 0:
        entry["n_timesteps"] = arguments.n_timesteps
    return entry


def _variants(arguments: argparse.Namespace, entry: dict[str, Any]) -> list[dict[str, Any]]:
    if arguments.algo not in ALGORITHMS:
        if arguments.sets or arguments.contaminations:
            raise ValueError(f"{arguments.algo} has no uncertainty set. Leave out --sets and --contaminations.")
        return [entry]
    defaults = inspect.signature(ALGORITHMS[arguments.algo]).parameters
    own_set, own_level = (entry.get(name, defaults[name].default) for name in ("uncertainty_set", "contamination"))
    levels = [validation.fraction("contamination", level) for level in arguments.contaminations or (0, own_level)]
    pairs = [(name if level else "global", level) for name in arguments.sets or [own_set] for level in sorted(levels)]
    return [{**entry, "uncertainty_set": name, "contamination": level} for name, level in dict.fromkeys(pairs)]


def _plan(arguments: argparse.Namespace) -> list[Run]:
    entry = _read_entry(arguments)
    shifts = choose_shifts(arguments.shift, unshifted_env_maker(arguments.env, entry))
    n_episodes = validation.whole_number("--eval-episodes", arguments.eval_episodes)
    seeds = [validation.whole_number("A seed", seed, 0) for seed in dict.fromkeys(arguments.seeds)]
    runs = [
        Run(arguments.algo, arguments.env, variant, seed, shifts, n_episodes, arguments.gym_packages)
        for variant, seed in itertools.product(_variants(arguments, entry), seeds)
    ]
    for run in runs[:: len(seeds)]:  # A bad setting is reported once, before anything trains.
        build(run)[0].get_env().close()
    return runs


def _perform_in_workers(runs: list[Run], n_jobs: int, death: type[Exception]) -> Iterator[Outcome]:
    """A dying worker stops the whole pool and does not say which run killed it. Halving what is left finds out."""
    left = {run.name: run for run in runs}
    try:
        parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
        for outcome in parallel(joblib.delayed(perform)(run) for run in runs):
            del left[outcome.name]
            yield outcome
    except death:
        if len(runs) == 1:
            yield Outcome(runs[0].name, "the death of its process. Did it run out of memory?", {})
        else:
            for half in range(2):
                yield from _perform_in_workers(list(left.values())[half::2], n_jobs, death)


def _perform_all(runs: list[Run], n_jobs: int, scheduler: str | None) -> Iterator[Outcome]:
    if scheduler is None:
        yield from _perform_in_workers(runs, n_jobs, BrokenExecutor)
        return
    require("distributed", "dask")
    from distributed import Client, KilledWorker

    with Client(scheduler, timeout=10), joblib.parallel_config(backend="dask"):
        yield from _perform_in_workers(runs, -1, KilledWorker)


def main(flags: list[str]) -> None:
    arguments = _parse(flags)
    runs = _plan(arguments)
    output = arguments.output or Path("results", arguments.algo, arguments.env.replace("/", "-"))
    kept = output / "runs"
    kept.mkdir(parents=True, exist_ok=True)
    waiting = [run for run in runs if not (kept / f"{run.name}.json").exists()]
    print(f"{len(runs)} runs, of which {len(runs) - len(waiting)} are already finished.", flush=True)

    for count, outcome in enumerate(_perform_all(waiting, arguments.n_jobs, arguments.scheduler), 1):
        for suffix, content in outcome.files.items():
            with replacing(kept / f"{outcome.name}.{suffix}") as file:
                file.write(content)
        result = "finished" if outcome.error is None else f"FAILED with {outcome.error}"
        print(f"[{count}/{len(waiting)}] {outcome.name} {result}", flush=True)

    paths = [kept / f"{run.name}.json" for run in runs]
    finished = [(run, json.loads(path.read_bytes())) for run, path in zip(runs, paths, strict=True) if path.exists()]
    if finished:
        summarise(finished, output)
    if len(finished) < len(runs):
        sys.exit(
            f"sb3-robust: {len(runs) - len(finished)} of {len(runs)} runs failed. The same command tries them again."
        )
