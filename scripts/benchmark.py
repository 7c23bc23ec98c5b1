"""Measure speed and memory, side by side in one run. docs/results/speed.md holds the results."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import yaml
from rl_zoo3.utils import SimpleLinearSchedule
from stable_baselines3 import DQN
from stable_baselines3.common.utils import ConstantSchedule

from bench import planners, ppo, sac
from bench.scenarios import print_scenarios
from bench.timing import Work, compare, textbook
from bench.workloads import curve, episodes, lake_solvers, learning, once, python_process, random_mdp, stepping, watched
from sb3_robust import RobustDQN, RobustQLearning, RobustTDC
from sb3_robust.kernels.sets import BALLS
from sb3_robust.planning import plan_from_log
from sb3_robust.robustness import DomainRandomization

Comparison = tuple[str, Work, str, Work, float | None]
"""A name and its work, the baseline's name and work, and the target."""
TABLES = ("FrozenLake8x8-v1", "Taxi-v4")
N_COMPILED = 20_000_000
N_STEPWISE = 50_000
N_DQN = 4000
N_STATES = (1000, 100_000, 1_000_000)
_FIRST_LEARN = """
import time
from sb3_robust import RobustPPO, RobustQLearning, RobustTDC
began = time.perf_counter()
{}.learn(5000)
print(time.perf_counter() - began)
"""


def _on_tables(shrink: int) -> Iterator[Comparison]:
    n_compiled = N_COMPILED // shrink
    n_stepwise = N_STEPWISE // shrink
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

    for name in BALLS:
        work = learning(RobustQLearning, TABLES[0], n_compiled // 8, uncertainty_set=name, radius=0.1)
        yield f"`{name}`, {TABLES[0]}", work, "textbook", textbook(TABLES[0], n_stepwise), 30

    for name, shape in (
        ("200 environments", (max(200 // shrink, 2), 1, n_stepwise // 2, None)),
        ("`learn(100)` in a loop", (1, n_stepwise // 500, 100, None)),
        ("`EveryNTimesteps(1)`", (1, 1, n_stepwise // 4, 1)),
    ):
        yield f"auto, {name}", watched("auto", *shape), "stepwise", watched("stepwise", *shape), 0.8


def _randomized(env_id: str, ranges: dict[str, Any], adversary: float) -> gym.Env:
    return DomainRandomization(gym.make(env_id), ranges, adversary=adversary)


def _zoo_settings(algo: str, env_id: str) -> dict[str, Any]:
    entry = yaml.safe_load((files("sb3_robust.zoo_configs") / f"{algo}.yml").read_text())[env_id]
    return {name: value for name, value in entry.items() if name not in ("policy", "n_timesteps")}


def _starting_up() -> Iterator[Comparison]:
    name = "importing stable_baselines3"
    importing = python_process("-c", "import stable_baselines3")
    yield "`sb3-robust --help`", python_process("-m", "sb3_robust", "--help"), name, importing, 4
    yield "importing `sb3_robust.planning`", python_process("-c", "import sb3_robust.planning"), name, importing, None
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table.csv")).write_text("state,action,next_state,probability,reward\na,go,a,1,1\n")
        plan = python_process("-m", "sb3_robust", "plan", str(path))
        plan()()  # It compiles.
        yield "`sb3-robust plan`, one row", plan, name, importing, None


def _with_continuous_states(shrink: int) -> Iterator[Comparison]:
    n_stepwise = N_STEPWISE // 2 // shrink
    pole = "CartPole-v1"
    work = learning(RobustQLearning, pole, N_COMPILED // 2 // shrink, **_zoo_settings("robust_q", pole))
    yield f"RobustQLearning, {pole}", work, "no learning", stepping(pole, n_stepwise), 150
    for env_id in (pole, "MountainCar-v0", "Acrobot-v1", "sb3_robust/Reservoir-v0", "sb3_robust/Inventory-v0"):
        work = learning(RobustTDC, env_id, N_COMPILED // 8 // shrink, **_zoo_settings("robust_tdc", env_id))
        yield f"RobustTDC, {env_id}", work, "no learning", stepping(env_id, n_stepwise), 50 if env_id == pole else 40
    for env_id, target in ((pole, 25), ("MountainCar-v0", 25), ("Acrobot-v1", None)):
        work = learning(RobustTDC, env_id, N_COMPILED // 8 // shrink)
        yield f"RobustTDC's defaults, `global`, {env_id}", work, "no learning", stepping(env_id, n_stepwise), target
    ranges: dict[str, tuple[float, float]] = {"length": (0.125, 4), "force_mag": (2, 20), "masspole": (0.1, 1)}
    for adversary in (0, 0.5):
        randomized = partial(_randomized, pole, ranges, adversary)
        work = learning(RobustTDC, randomized, N_COMPILED // 8 // shrink, **_zoo_settings("robust_tdc", pole))
        yield (
            f"RobustTDC, randomized {pole}, adversary {adversary}",
            work,
            "no learning",
            stepping(pole, n_stepwise),
            40,
        )
    work = learning(RobustTDC, partial(_randomized, pole, ranges, 0), N_COMPILED // 8 // shrink)
    yield f"RobustTDC's defaults, `global`, randomized {pole}", work, "no learning", stepping(pole, n_stepwise), 25
    model = RobustTDC(env=pole, policy="LinearPolicy", seed=0, **_zoo_settings("robust_tdc", pole)).learn(
        500_000 // shrink
    )
    yield f"a curve of RobustTDC, {pole}", curve(model, pole, 100), "no learning", stepping(pole, n_stepwise), 20


def _under_randomization(shrink: int) -> Iterator[Comparison]:
    pole = "CartPole-v1"
    n_steps = N_COMPILED // 8 // shrink
    ranges = {"length": (0.125, 4), "force_mag": (2, 20), "masspole": (0.1, 1)}
    for algorithm, algo in ((RobustQLearning, "robust_q"), (RobustTDC, "robust_tdc")):
        settings = _zoo_settings(algo, pole)
        nominal = learning(algorithm, pole, n_steps, **settings)
        for adversary in (0, 0.5):
            work = learning(algorithm, partial(_randomized, pole, ranges, adversary), n_steps, **settings)
            name = f"{algorithm.__name__}, randomized {pole}, adversary {adversary}"
            yield name, work, "not randomized", nominal, None
    if find_spec("mujoco"):
        # The ant has 13 bodies, 8 joints with damping and 8 motors.
        groups = dict.fromkeys(("body_mass.*", "dof_damping.*", "actuator_gear.*", "gravity"), (0.8, 1.2, "relative"))
        n_episodes = max(50 // shrink, 1)
        work = episodes(partial(_randomized, "Ant-v5", groups, 0.5), n_episodes)
        plain = episodes(partial(gym.make, "Ant-v5"), n_episodes)
        yield "stepping Ant-v5, 30 parameters randomized", work, "not randomized", plain, round(1 / 1.1, 3)


def _with_networks(shrink: int) -> Iterator[Comparison]:
    n_steps = N_DQN // shrink
    for env_id in TABLES:
        yield (
            f"DQN, {env_id}",
            learning(DQN, env_id, n_steps, 200),
            "textbook",
            textbook(env_id, N_STEPWISE // shrink),
            None,
        )
    for name in ("action", "global"):
        work = learning(RobustDQN, "CartPole-v1", n_steps, 200, uncertainty_set=name, double=False)
        yield (
            f"RobustDQN, `{name}`, CartPole-v1",
            work,
            "DQN",
            learning(DQN, "CartPole-v1", n_steps, 200),
            round(1 / 1.2, 3),
        )


def _agreeing(ours: planners.Solver, theirs: planners.Solver) -> tuple[Work, Work]:
    np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=5 * planners.TOLERANCE)
    return once(ours), once(theirs)


def _in_planning(shrink: int) -> Iterator[Comparison]:
    ours, theirs = lake_solvers(100)
    yield "`solve`, 100x100 lake", ours, "scipy.sparse", theirs, 2
    for kind, target in (("random", 20), ("ring", 10)):
        arrays = planners.large_mdp(kind, 20_000 // shrink)
        ordinary = planners.ours(arrays, contamination=0)
        if find_spec("quantecon"):
            ours, theirs = _agreeing(ordinary, planners.quantecon(arrays))
            yield f"`solve`, {kind}", ours, f"QuantEcon {version('quantecon')}", theirs, 1
        if find_spec("stormpy"):
            ours, theirs = _agreeing(planners.ours_between_bounds(arrays), planners.storm(arrays))
            yield f"an interval MDP, {kind}", ours, f"stormpy {version('stormpy')}", theirs, target
        for name in BALLS:
            solver = planners.ours(
                arrays, uncertainty_set=name, radius=0.1 * (2000 if name == "wasserstein" and kind == "random" else 1)
            )
            yield f"`{name}`, {kind}", once(solver), "no ball", once(ordinary), None


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _print_row(name: str, baseline: str, times: Any, target: float | None = None, scale: float = 1e6) -> None:
    ours, theirs, ratio = times
    if target is None:
        verdict = ""
    else:
        verdict = f"{target:g}" + ("" if ratio >= target else " (missed)")
    cells = (name, _digits(ours * scale), baseline, _digits(theirs * scale), _digits(ratio), verdict)
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_speeds(comparisons: Iterator[Comparison], n_rounds: int, unit: str = "µs a step") -> None:
    print(f"\n| work | {unit} | against | {unit} | times as fast | target |\n|---|--:|---|--:|--:|--:|")
    for name, work, baseline_name, baseline, target in comparisons:
        _print_row(name, baseline_name, compare(work, baseline, n_rounds), target, 1e3 if unit == "ms" else 1e6)


def _print_libraries(shrink: int, n_rounds: int, libraries_python: str) -> None:
    command = [libraries_python, "-m", "bench.libraries", str(N_STEPWISE // 2 // shrink), str(n_rounds), *TABLES]
    printed = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows, stepped = json.loads(printed.splitlines()[-1])
    _print_speeds(iter(()), n_rounds)
    for name, times in rows:
        _print_row(name, "textbook", times)
    for name, seconds in stepped.items():
        baseline = stepping("CartPole-v1", N_STEPWISE // 2 // shrink)
        theirs = compare(baseline, baseline, 1)[0]
        _print_row(f"{name} with no learning, CartPole-v1", "no learning", (seconds, theirs, theirs / seconds))
    if not (rows or stepped):
        print("\nNone of bettermdptools, MushroomRL and gymnax is installed. See --libraries-python.")


def _print_ppo(shrink: int, n_rounds: int, libraries_python: str) -> None:
    _print_speeds(ppo.comparisons(shrink), n_rounds)
    if find_spec("mujoco") and shrink == 1:  # In a short round, starting the processes would be all.
        _print_row("the one call, hopper, `n_jobs=2`", "`n_jobs=1`", ppo.with_two_jobs(shrink, n_rounds), 1.5)
    times = ppo.against_rejax(libraries_python, shrink, n_rounds)
    if times is not None:
        _print_row("CartPole-v1, 128 environments", "rejax", times, 1)


def _print_logs(shrink: int) -> None:
    print("\n| rows of a log | from arrays, s | peak, MB | from a CSV file, s |\n|--:|--:|--:|--:|")
    for n_rows in (10_000, 1_000_000 // shrink, 10_000_000 // shrink):
        generator = np.random.default_rng(0)
        walk = np.cumsum(generator.integers(-5, 6, n_rows + 1)) % 1000
        columns = {"action": generator.integers(4, size=n_rows), "reward": generator.integers(10, size=n_rows)}
        log = pd.DataFrame({"state": walk[:-1], **columns, "next_state": walk[1:]})
        with tempfile.TemporaryDirectory() as folder:
            log.to_csv(path := Path(folder, "log.csv"), index=False)
            seconds = [timeit.timeit(partial(plan_from_log, each, 0.95), number=1) for each in (log, path)]
        tracemalloc.start()
        plan_from_log(log, 0.95)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        if n_rows != 10_000:  # That one loads the kernels.
            print(
                f"| {n_rows:,} | {_digits(seconds[0])} | {_digits(peak_bytes / 1e6)} | {_digits(seconds[1])} |",
                flush=True,
            )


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
        run = work()
        began = time.perf_counter()
        n_steps = run()
        figures = ((time.perf_counter() - began) / n_steps * 1e6, table_bytes / 1e6, (peak_bytes - table_bytes) / 1e6)
        print(f"| {mdp.n_states:,} | {' | '.join(map(_digits, figures))} |", flush=True)


def _print_compile_costs() -> None:
    print("\n| first `learn` | compiling, s | from the cache, s |\n|---|--:|--:|")
    for model in (
        'RobustQLearning("TabularPolicy", "Taxi-v4")',
        'RobustTDC("LinearPolicy", "Taxi-v4")',
        'RobustPPO("MlpPolicy", "CartPole-v1", ranges={"length": (0.25, 1)})',
    ):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", _FIRST_LEARN.format(model)]
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        print(f"| `{model}` | {cold:.1f} | {warm:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round: a look, not a result")
    parser.add_argument(
        "--only", nargs="+", metavar="PART", help="tables, continuous, networks, planning, libraries, and so on"
    )
    parser.add_argument(
        "--libraries-python",
        type=os.path.abspath,
        default=sys.executable,
        help="one with bettermdptools, mushroom-rl, gymnax or rejax",
    )
    arguments = parser.parse_args()
    shrink, n_rounds = (50, 1) if arguments.quick else (1, 3)
    parts = {
        "tables": lambda: _print_speeds(_on_tables(shrink), n_rounds),
        "continuous": lambda: _print_speeds(_with_continuous_states(shrink), n_rounds),
        "randomization": lambda: _print_speeds(_under_randomization(shrink), n_rounds),
        "start-up": lambda: _print_speeds(_starting_up(), n_rounds, "ms"),
        "networks": lambda: _print_speeds(_with_networks(shrink), n_rounds),
        "sac": lambda: _print_speeds(sac.comparisons(shrink), n_rounds, "ms"),
        "ppo": lambda: _print_ppo(shrink, n_rounds, arguments.libraries_python),
        "ppo-memory": lambda: ppo.print_memory(shrink),
        "planning": lambda: _print_speeds(_in_planning(shrink), n_rounds, "ms"),
        "libraries": lambda: _print_libraries(shrink, n_rounds, arguments.libraries_python),
        "scenarios": lambda: print_scenarios(arguments.quick),
        "logs": lambda: _print_logs(shrink),
        "growth": lambda: _print_growth(shrink),
        "compiling": _print_compile_costs,
    }
    if unknown := set(arguments.only or ()) - parts.keys():
        parser.error(f"there is no part {min(unknown)}. There are: {', '.join(parts)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in arguments.only or [
        name for name in parts if not (arguments.quick and name in ("compiling", "start-up"))
    ]:
        parts[name]()


if __name__ == "__main__":
    main()
