import runpy
import sys
from pathlib import Path

import pytest

from helpers import ROOT, read_tensorboard


@pytest.fixture
def script(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *flags])
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_short_demo_scores_its_three_drones_and_draws_them(script):
    printed = script("demo.py", "--n-steps", "8000", "--n-eval-episodes", "2")
    assert printed.count("does worst at") == 3 and Path("results/demo/drone.png").exists()


def test_the_measurement_of_ppo_keeps_the_runs_that_it_has(script):
    flags = ("--problems", "heater", "--ways", "stack", "--n-steps", "4000", "--n-seeds")
    first, second = script("measure_ppo.py", *flags, "1"), script("measure_ppo.py", *flags, "2")
    assert "'seed': 10" in first and "'seed': 10" not in second and "'seed': 11" in second
    assert len(Path("results/ppo.csv").read_text().splitlines()) == 3


def test_the_robust_agents_keep_away_from_the_cliff(script):
    printed = script("draw_cliff.py").partition("\nTo see")[0]
    returns = {row[0]: float(row[3]) for row in map(str.split, printed.splitlines()[-4:])}
    assert max(returns["ordinary"], returns["global"]) < -80 < -30 < min(returns["adjacent"], returns["action"])
    assert read_tensorboard("tb/adjacent_1").Scalars("robust/start_value")


def test_the_quick_paper_run_covers_every_experiment(script):
    script("reproduce_paper.py", "--quick", "--n-jobs", "1", "-o", "out")
    report = Path("out/paper.md").read_text(encoding="utf-8")
    assert [report.count(f"| {env_id} |") for env_id in ("FrozenLake-v1", "Taxi-v4", "CartPole-v1")] == [3, 3, 3]
    assert "|grad J|^2, robust" in report
    assert len(list(Path("out").glob("*.png"))) == 2


def test_the_quick_benchmark_prints_every_table(script):
    printed = script("benchmark.py", "--quick")
    assert all(
        name in printed
        for name in ("defaults, Taxi-v4", "`solve`", "DQN, Taxi-v4", "| 20,000 |", "a curve of", "`kl`, ring")
    )


def test_the_quick_search_finds_no_higher_a_point_than_the_grid_that_it_starts_from(script):
    printed = script("measure_search.py", "--quick", "--seeds", "0", "--envs", "CartPole-v1")
    grid, _, search, *_ = map(float, printed.partition("Means")[2].partition("nominal")[2].split()[:4])
    assert search <= 1.05 * grid
