import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from commands import Command
from helpers import cliff, sb3_robust, tabular
from sb3_robust.cli.main import main
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.robustness import ActionSlip
from sb3_robust.robustness.workers import _attempt_pickled, perform_all

SWEEP = "sweep --env CliffWalking-v1 -n 30000 --seeds 0 1 2 --sets global action --shift action_slip=0,0.2"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    sb3_robust(f"{SWEEP} --n-jobs 2 -o", folder)
    assert (folder / "sweep.png").exists()
    return (folder / "sweep.csv").read_text()


def test_the_table_holds_what_training_in_a_script_gives(table):
    rows = {(row["set"], row["level"]): float(row["mean"]) for row in csv.DictReader(table.splitlines())}
    slipping = ActionSlip.on_mdp(FiniteMDP.from_env(cliff()), 0.2)
    models = [tabular(cliff(), uncertainty_set="action", contamination=0.1, seed=seed) for seed in range(3)]
    assert len(rows) == 8
    assert rows["action", "0.2"] == pytest.approx(sum(episode_return(slipping, m.learn(30_000)) for m in models) / 3)


def test_the_baseline_is_the_ordinary_learner_trained_under_the_shift(table):
    rows = {(row["set"], row["level"]): float(row["mean"]) for row in csv.DictReader(table.splitlines())}
    slipping = ActionSlip.on_mdp(FiniteMDP.from_env(cliff()), 0.2)
    models = [tabular(ActionSlip(cliff(), 0.2), contamination=0, seed=seed).learn(30_000) for seed in range(3)]
    expected = sum(episode_return(slipping, model) for model in models) / 3
    assert rows["trained_under_action_slip_0.2", "0.2"] == pytest.approx(expected)


def test_one_more_level_is_scored_on_the_kept_models_and_advice_is_given(capsys, monkeypatch):
    main(f"{SWEEP} -o out --n-jobs 1".split())
    _, confirmation = capsys.readouterr().out.split("on fresh seeds")
    assert "Use uncertainty_set=action, contamination=0.1." in confirmation and "global" not in confirmation
    earlier = Path("out/sweep.csv").read_text()
    monkeypatch.setattr("sb3_robust.RobustQLearning.learn", lambda *_, **__: pytest.fail("It trained again."))
    main(f"{SWEEP},0.1 -o out --n-jobs 1".split())
    assert "21 of the 21 runs had been trained before" in capsys.readouterr().out
    assert Path("out/earlier/1/sweep.csv").read_text() == earlier
    assert Path("out/sweep.csv").read_text().count(",action_slip,0.1,") == 4


def test_a_sweep_switches_to_a_ball_and_drops_the_old_size():
    flags = "--sets kl action --radii 0.05 0.2 --seeds 0 --shift action_slip=0 --n-jobs 1 -o out"
    main(f"sweep --env FrozenLake-v1 -n 3000 {flags}".split())
    with open("out/sweep.csv") as file:
        sizes = [(row["set"], row["contamination"], row["radius"]) for row in csv.DictReader(file)]
    assert sizes == [("none", "0.0", ""), ("kl", "", "0.05"), ("kl", "", "0.2"), ("action", "0.1", "")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--sets kl --contaminations 0.1", "takes --radii"), ("--sets action --radii 0.1", "for balls")],
)
def test_a_size_that_no_set_of_a_sweep_takes_is_refused(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(f"sweep --env FrozenLake-v1 {flags}".split())


def test_a_killed_sweep_takes_its_workers_along():
    Path("endless.py").write_text(
        "import os, pathlib, time, gymnasium\n"
        "class Endless(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        "        pathlib.Path(f'{os.getpid()}.pid').touch()\n"
        "        time.sleep(10**6)\n"
    )
    flags = "sweep --env Taxi-v4 --shift action_slip=0 --n-jobs 2 -params env_wrapper:'endless.Endless'"
    with Command(flags) as sweep:
        while sweep.process.is_alive() and len(list(Path().glob("*.pid"))) < 2:
            time.sleep(0.05)
        workers = [psutil.Process(int(path.stem)) for path in Path().glob("*.pid")]
    assert len(workers) == 2
    # Without the watch they would sleep for days, so this limit is no measure of speed.
    for _ in range(6000):
        if not (workers := [each for each in workers if is_alive(each)]):
            break
        time.sleep(0.1)
    assert not workers


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def cluster_of_one_worker():
    from distributed import Client

    with ExitStack() as stack:
        for flags in (["scheduler", "--port", "0"], ["worker", "--nthreads", "2", "--no-nanny"]):
            shared = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            process = subprocess.Popen([sys.executable, "-m", "dask", *flags, *shared, "--scheduler-file", "at.json"])
            stack.callback(process.wait)
            stack.callback(process.kill)
        stack.enter_context(Client(scheduler_file="at.json", timeout=3600)).wait_for_workers(1)
        yield json.loads(Path("at.json").read_text())["address"], process.pid


def test_a_dask_cluster_gives_the_same_tables_and_its_death_is_an_error(table, monkeypatch):
    ranges = "sweep --env CliffWalking-v1 -n 3000 --seeds 0 --range action_slip=0:0.2 --points 2 --eval-episodes 1"
    main(f"{ranges} --n-jobs 1 -o here".split())
    with cluster_of_one_worker() as (address, worker):
        assert [outcome.result for outcome in perform_all([os.getpid], -1, address)] == [worker]
        main(f"{SWEEP} -o out --scheduler {address}".split())
        main(f"{ranges} -o there --scheduler {address}".split())
        monkeypatch.setattr("sb3_robust.robustness.workers._PATIENCE_SECONDS", 2)
        outcomes = list(perform_all([partial(os._exit, 1)] * 2, -1, address))
    assert ["process" in outcome.error for outcome in outcomes] == [True, True]
    assert Path("out/sweep.csv").read_text() == table
    assert Path("there/sweep.csv").read_text() == Path("here/sweep.csv").read_text()
    assert Path("here/sweep.csv").read_text().count("\n") == 1 + 4 * 2


def test_a_killed_sweep_goes_on_where_it_stopped(table):
    flags = f"{SWEEP} -o out --n-jobs 1"
    with Command(flags) as sweep:
        while sweep.process.is_alive() and not list(Path("out").glob("runs/*.json")):
            time.sleep(0.01)
    kept = {path: path.stat().st_mtime_ns for path in Path("out").glob("runs/*.json")}
    assert len(kept) > 0
    assert f"{len(list(Path('out').glob('runs/*.zip')))} of the 21 runs had been trained" in sb3_robust(flags).stdout
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    assert Path("out/sweep.csv").read_text() == table


def test_a_job_that_kills_its_process_is_found_and_the_other_finishes():
    fine, deadly = sorted(perform_all([partial(abs, -1), partial(os._exit, 1)], 2, None))
    assert (fine.result, fine.error) == (1, None)
    assert "death of its process" in deadly.error


def test_a_job_may_write_to_its_large_array():
    jobs = [partial(np.ndarray.fill, np.zeros(200_000), 1)] * 2
    assert [outcome.error for outcome in perform_all(jobs, 2, None)] == [None, None]


def test_jobs_on_the_threads_of_one_worker_do_not_disturb_each_others_seeds():
    def draw(seed):
        np.random.seed(seed)
        time.sleep(0.05)
        return np.random.random()

    jobs = [cloudpickle.dumps(partial(draw, seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        outcomes = threads.map(_attempt_pickled, range(4), jobs, [{}] * 4)
    assert [outcome.result for outcome in outcomes] == [draw(seed) for seed in range(4)]


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_job_that_a_worker_cannot_unpickle_is_reported_as_that():
    outcomes = sorted(perform_all([partial(abs, -1), partial(repr, Unreadable())], 2, None))
    assert outcomes[0].result == 1 and "cannot unpickle (ValueError" in outcomes[1].error


def test_a_failed_run_is_reported_and_the_others_are_kept():
    Path("fragile.py").write_text(
        "import gymnasium\n"
        "class Fragile(gymnasium.Wrapper):\n"
        "    def reset(self, seed=None, options=None):\n"
        "        if seed == 1: raise RuntimeError('bad luck')\n"
        "        return self.env.reset(seed=seed)\n"
    )
    flags = "sweep --env Taxi-v4 -n 500 --seeds 0 1 2 3 --contaminations 0.1 --shift action_slip=0 --eval-episodes 1"
    result = sb3_robust(f"{flags} -o out --n-jobs 1 -params env_wrapper:'fragile.Fragile'", succeeds=False)
    [failed] = [line for line in result.stdout.splitlines() if "failed with" in line]
    assert "seed 1" in failed
    assert "1 of 4 runs failed" in result.stderr
    with open("out/sweep.csv") as file:
        assert [row["n_seeds"] for row in csv.DictReader(file)] == ["3"]


def sweep_here(entry, capsys, flags="--env FrozenLake-v1"):
    """The score of a sweep of one run from a Python config, and whether it was trained now."""
    Path("own.py").write_text(f"import numpy as np\nhyperparams = dict(default=dict(n_timesteps=100, {entry}))")
    shared = "-conf own.py --seeds 0 --contaminations 0.1 --shift action_slip=0 --n-jobs 1 -o out"
    main(f"sweep --algo robust_tdc {shared} {flags}".split())
    with open("out/sweep.csv") as file:
        return float(next(csv.DictReader(file))["mean"]), "0 of the 1 runs" in capsys.readouterr().out


def test_a_critic_is_scored_by_its_target(capsys):
    exact = episode_return(FiniteMDP.from_env("FrozenLake-v1"), "uniform")
    assert sweep_here("target_policy='uniform'", capsys) == (exact, True)
    hand = sweep_here("target_policy='uniform'", capsys, "--env Blackjack-v1 --eval-episodes 3000")[0]
    assert hand == pytest.approx(-0.39, abs=0.07)  # Always sticking gets -0.18.


def test_a_kept_run_is_known_by_the_arrays_and_functions_of_its_config(capsys):
    entry = "policy_kwargs=dict(features=lambda state: [{}] * 999), target_policy=np.eye(6)[np.arange(500) // {} % 2]"
    changes = [(0.01, 250), (0.01, 250), (0.01, 251), (0.02, 250)]
    trained = [sweep_here(entry.format(*each), capsys, "--env Taxi-v4")[1] for each in changes]
    assert trained == [True, False, True, True]


def test_scores_are_the_bare_environments_and_a_normalizer_is_kept(capsys):
    entry = "normalize=True, env_wrapper={'gymnasium.wrappers.ClipReward': dict(min_reward=0)}"
    assert sweep_here(entry, capsys, "--env MountainCar-v0 --eval-episodes 2")[0] == -200
    [path] = Path("out").glob("runs/*.vecnormalize.pkl")
    assert VecNormalize.load(path, make_vec_env("MountainCar-v0")).obs_rms.count > 100


def test_a_kept_run_does_not_outlive_a_change_to_the_environments_code_or_data(capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("toll_env.py").write_text(
        "import pathlib, gymnasium as gym\nfrom toll_rules import late_fee\n"
        "class Toll(gym.Env):\n"
        "    observation_space = action_space = gym.spaces.Discrete(1)\n"
        "    def reset(self, seed=None, options=None): return 0, {}\n"
        "    def step(self, action): return 0, float(pathlib.Path('toll.txt').read_text()), True, False, {}\n"
        "gym.register('Toll-v0', 'toll_env:Toll')\n"
    )
    found = []
    for fee, toll in ((1, 1), (1, 1), (2, 1), (2, 3)):
        Path("toll_rules.py").write_text(f"def late_fee(): return {fee}")
        Path("toll.txt").write_text(str(toll))
        found.append(sweep_here("", capsys, "--env Toll-v0 --gym-packages toll_env --eval-episodes 1"))
    assert found == [(1, True), (1, False), (1, True), (3, True)]


def test_with_ranges_a_configs_own_shifts_are_left_off():
    flags = "sweep --env CliffWalking-v1 -n 2000 --seeds 0 --range action_slip=0:0.2 --points 2 --eval-episodes 1"
    shift = "env_wrapper:{'sb3_robust.robustness.ActionSlip':dict(probability=0.9)}"
    for folder, more in (("plain", ""), ("shifted", f"-params {shift}")):
        main(f"{flags} --trainings nominal --n-jobs 1 -o {folder} {more}".split())
    assert Path("plain/sweep.csv").read_text() == Path("shifted/sweep.csv").read_text()


def test_a_kept_run_does_not_outlive_a_change_to_a_callback(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    source = (
        "from stable_baselines3.common.callbacks import BaseCallback\nclass Idle(BaseCallback):\n    _on_step = bool\n"
    )
    trained = []
    for comment in ("", "", "# changed"):
        Path("own_callbacks.py").write_text(source.replace("bool", "lambda self: True") + comment)
        trained.append(sweep_here("callback='own_callbacks.Idle'", capsys)[1])
    assert trained == [True, False, True]
