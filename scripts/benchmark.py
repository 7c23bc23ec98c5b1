"""Measure speed and memory, side by side in one run. docs/speed.md holds the results."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rl_zoo3.utils import SimpleLinearSchedule
from stable_baselines3 import DQN
from stable_baselines3.common.utils import ConstantSchedule

from bench.timing import Work, compare, textbook
from bench.workloads import lake_solvers, learning, random_mdp, stepping
from sb3_robust import RobustQLearning, RobustTDC

TABLES = ("FrozenLake8x8-v1", "Taxi-v4")
N_COMPILED, N_STEPWISE, N_DQN, N_STATES = 20_000_000, 100_000, 10_000, (1000, 100_000, 1_000_000)
_FIRST_LEARN = """
import time, sb3_robust
began = time.perf_counter()
sb3_robust.{}.learn(1000)
print(time.perf_counter() - began)
"""


def _comparisons(shrink: int) -> Iterator[tuple[str, Work, str, Work, float | None]]:
    """A name and its work, the baseline's name and work, and the target."""
    n_compiled, n_stepwise = N_COMPILED // shrink, N_STEPWISE // shrink
    variants: list[tuple[str, dict[str, Any], float]] = [
        ("defaults", {}, 300),
        ("`action`", {"uncertainty_set": "action"}, 200),
        ("the zoo's constant schedule", {"learning_rate": ConstantSchedule(0.1)}, 200),
        ("the zoo's linear schedule", {"learning_rate": SimpleLinearSchedule(0.1)}, 200),
        ("`adjacent`", {"uncertainty_set": "adjacent"}, 100),
    ]
    for name, settings, target in variants:
        for env_id in TABLES:
            work = learning(RobustQLearning, env_id, n_compiled, **settings)
            yield f"{name}, {env_id}", work, "textbook", textbook(env_id, n_stepwise), target

    features = {"features": np.random.default_rng(0).uniform(size=(16, 5)), "initial_weights": 1.0}
    paper = {"learning_rate": 0.1, "secondary_learning_rate": 0.5, "gamma": 0.9, "contamination": 0.1, "smoothing": 100}
    work = learning(RobustTDC, "FrozenLake-v1", n_compiled, target_policy="uniform", policy_kwargs=features, **paper)
    yield "TDC evaluation, the paper's set-up", work, "textbook", textbook("FrozenLake-v1", n_stepwise), 50

    for algorithm, env_id, target in ((RobustQLearning, TABLES[0], 0.75), (RobustTDC, "MountainCar-v0", 0.6)):
        work = learning(algorithm, env_id, n_stepwise, rollout="stepwise")
        yield f"stepwise {algorithm.__name__}, {env_id}", work, "no learning", stepping(env_id, n_stepwise), target

    n_states = N_STATES[-1] // shrink
    for name, env in (("Taxi-v4", "Taxi-v4"), (f"{n_states:,} states", random_mdp(n_states))):
        robust, ordinary = (learning(RobustQLearning, env, n_compiled, contamination=level) for level in (0.1, 0.0))
        yield f"`global` at R = 0.1, {name}", robust, "R = 0", ordinary, 0.7

    ours, theirs = lake_solvers(100)
    yield "`solve`, 100x100 lake", ours, "scipy.sparse", theirs, 2
    for env_id in TABLES:
        yield f"DQN, {env_id}", learning(DQN, env_id, N_DQN // shrink), "textbook", textbook(env_id, n_stepwise), None


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _print_row(name: str, baseline: str, times: Any, target: float | None = None) -> None:
    ours, theirs, ratio = times
    verdict = "" if target is None else f"{target:g}" + ("" if ratio >= target else " (missed)")
    cells = (name, _digits(ours * 1e6), baseline, _digits(theirs * 1e6), _digits(ratio), verdict)
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_speeds(shrink: int, n_rounds: int, rivals_python: str) -> None:
    print("| work | µs a step | against | µs a step | times as fast | target |\n|---|--:|---|--:|--:|--:|")
    for name, work, baseline_name, baseline, target in _comparisons(shrink):
        _print_row(name, baseline_name, compare(work, baseline, n_rounds), target)
    command = [rivals_python, "-m", "bench.rivals", str(N_STEPWISE // shrink), str(n_rounds), *TABLES]
    printed = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = json.loads(printed.splitlines()[-1])
    for name, times in rows:
        _print_row(name, "textbook", times)
    if not rows:
        print("\nNeither bettermdptools nor MushroomRL is installed. See --rivals-python.")


def _print_growth(shrink: int) -> None:
    print("\n| states | µs a step | the MDP, MB | peak of model and `learn`, MB |\n|--:|--:|--:|--:|")
    for n_states in N_STATES:
        tracemalloc.start()
        mdp = random_mdp(n_states // shrink)
        table_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        work = learning(RobustQLearning, mdp, N_COMPILED // shrink)
        RobustQLearning("TabularPolicy", mdp.to_env(), seed=0).learn(N_COMPILED // shrink)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        run, began = work(), time.perf_counter()
        n_steps = run()
        figures = ((time.perf_counter() - began) / n_steps * 1e6, table_bytes / 1e6, (peak_bytes - table_bytes) / 1e6)
        print(f"| {mdp.n_states:,} | {' | '.join(map(_digits, figures))} |", flush=True)


def _print_compile_costs() -> None:
    print("\n| first `learn` | compiling, s | from the cache, s |\n|---|--:|--:|")
    for model in ('RobustQLearning("TabularPolicy", "Taxi-v4")', 'RobustTDC("LinearPolicy", "Taxi-v4")'):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", _FIRST_LEARN.format(model)]
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        print(f"| `{model}` | {cold:.1f} | {warm:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round: a look, not a result")
    parser.add_argument(
        "--rivals-python", type=os.path.abspath, default=sys.executable, help="one with bettermdptools or mushroom-rl"
    )
    arguments = parser.parse_args()
    shrink, n_rounds = (100, 1) if arguments.quick else (1, 5)
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    _print_speeds(shrink, n_rounds, arguments.rivals_python)
    _print_growth(shrink)
    if not arguments.quick:
        _print_compile_costs()


if __name__ == "__main__":
    main()
