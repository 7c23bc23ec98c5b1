import os
from pathlib import Path

import pandas as pd
import pytest

from helpers import read_tensorboard
from sb3_robust import RobustPPO, RobustQLearning
from sb3_robust.cli.main import main
from sb3_robust.robustness import robustness_grid

CONFIG = """
sb3_robust/Reservoir-v0:
  n_timesteps: 2e4
  env_wrapper:
    - sb3_robust.robustness.DomainRandomization:
        ranges:
          inflow: [3e-2, 0.06, log]
          flood_cost: [1000, 1000]
"""


@pytest.fixture
def run():
    Path("own.yml").write_text(CONFIG)
    main(["train", "--env", "sb3_robust/Reservoir-v0", "-conf", "own.yml", "--seed", "0", "--eval-freq", "-1"])
    return next(Path("logs/robust_q").iterdir())


def test_a_range_is_absolute_and_the_runs_own_randomization_is_left_off(run):
    main(f"report {run} --range inflow=0.04:0.16:log --range action_slip=0:0.2 --points 3 -o out".split())
    ranges = {"inflow": (0.04, 0.16, "log"), "action_slip": (0, 0.2)}
    grid = robustness_grid(RobustQLearning.load(next(run.glob("*.zip"))), "sb3_robust/Reservoir-v0", ranges, 3)
    pd.testing.assert_frame_equal(pd.read_csv("out/grid.csv"), grid.table)
    assert f"{grid.worst_return:.4g}" in Path("out/report.txt").read_text()
    main(f"report {run} --range inflow=1:4:log action_slip=0:0.2 --relative --points 3 -o out".split())
    assert pd.read_csv("out/grid.csv")["mean"].tolist() == pytest.approx(grid.table["mean"].tolist())


def test_a_new_report_keeps_all_that_was_measured_before(run):
    main(
        f"report {run} --range inflow=0.04:0.05 --shift inflow=1 observation_bias=0.1 --eval-episodes 2 -o out".split()
    )
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    for flags, cause in (("--range inflow=2:1", "reversed"), ("--relative", "go with --range"), ("--shift x=1", "'x'")):
        with pytest.raises(SystemExit, match=cause):
            main(f"report {run} {flags} -o out".split())
    assert set(os.listdir("out")) == before.keys() > {"grid.csv", "grid.png", "observation_bias.csv"}
    main(f"report {run} --shift inflow=2 --eval-episodes 2 -o out".split())
    earlier = {path.name: path.read_bytes() for path in Path("out/earlier/1").iterdir()}
    assert earlier == {name: before[name] for name in ("inflow.csv", "curves.png", "report.txt")}
    assert Path("out/grid.csv").read_bytes() == before["grid.csv"]


def test_several_runs_are_compared_with_one_name_for_each_config(run):
    train = "train --env sb3_robust/Reservoir-v0 -conf own.yml --eval-freq -1"
    for flags in ("--seed 1", "--seed 1 -n 100", "--seed 1 --env-kwargs inflow:0.05"):
        main(f"{train} {flags}".split())
    *runs, other = map(str, sorted(run.parent.iterdir()))
    main(["report", *runs, "--range", "inflow=0.04:0.05", "--points", "2", "--eval-episodes", "3"])
    table = pd.read_csv("results/comparison/ranges.csv")
    assert table["n_models"].tolist() == [2, 1] and table["name"][1].endswith("_3")
    assert "has the highest worst return" in Path("results/comparison/report.txt").read_text()
    with pytest.raises(SystemExit, match="differ in their environment"):
        main(["report", runs[0], other])


GROUPS = """
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 4608
  n_envs: 16
  n_steps: 32
  n_epochs: 1
  batch_size: 512
  env_wrapper:
    - sb3_robust.robustness.DomainRandomization:
        adversary: 0.5
        ranges:
          mass*: [0.5, 2, relative, shared]
          length: [0.25, 2]
"""


def test_groups_work_in_a_config_and_in_flags_and_the_zoo_shares_the_adversary():
    Path("groups.yml").write_text(GROUPS)
    flags = "--algo ppo --env CartPole-v1 -conf groups.yml --seed 0 --eval-freq -1 -tb tb"
    main(["train", *flags.split()])
    logged = read_tensorboard("tb/CartPole-v1/PPO_1")
    assert 0.5 <= logged.Scalars("adversary/aim/mass*")[-1].value <= 2
    assert logged.Scalars("adversary/return")[-1].value < logged.Scalars("rollout/ep_rew_mean")[-1].value
    flags = "--range mass*=0.5:2:relative --points 2 --eval-episodes 1 --no-search -o out"
    main(f"report logs/ppo/CartPole-v1_1 {flags}".split())
    points = pd.read_csv("out/grid.csv")[["masspole", "masscart"]]
    assert points.to_numpy().tolist() == [[0.5, 0.5], [0.5, 2], [2, 0.5], [2, 2]]


def test_ranges_need_no_config_and_the_report_has_the_whole_verdict():
    ranges = "--range length=0.25:1 masspole=0.05:0.5 action_slip=0:0.1"
    main(f"train --algo robust_ppo --env CartPole-v1 {ranges} -n 4096 -params gamma:0.9 --eval-freq -1".split())
    run = Path("logs/robust_ppo/CartPole-v1_1")
    model = RobustPPO.load(run / "CartPole-v1")
    assert (model.n_envs, model.traces, model.contamination, model.gamma) == (128, (6, 30), 0, 0.9)
    assert model.ranges["length"] == (0.25, 1)
    main(["report", str(run), "--success", "12", "--eval-episodes", "1", "--points", "2"])
    names = {"grid.csv", "grid.png", "effects.csv", "outcomes.csv", "worst.csv", "worst.png", "report.txt"}
    assert {path.name for path in (run / "report").iterdir()} == names
    assert set(pd.read_csv(run / "report/effects.csv")["range"]) == set(model.ranges)
    text = (run / "report/report.txt").read_text()
    assert "success rate" in text and ("of the ranges" in text or "no margin" in text)


def test_a_sweep_of_robust_ppo_passes_the_ranges_to_the_model():
    flags = "--range length=0.25:1 -n 256 -params n_steps:2 batch_size:256 --eval-episodes 1 --points 2"
    main(f"sweep --algo robust_ppo --env CartPole-v1 --seeds 0 --n-jobs 1 {flags} -o out".split())
    assert pd.read_csv("out/sweep.csv")["training"].tolist() == ["nominal", "randomized", "adversary"]
    model = RobustPPO.load(next(Path("out/runs").glob("*adversary*.zip")))
    assert (model.ranges, model.parameter_adversary, model.n_envs) == ({"length": (0.25, 1)}, 0.5, 128)
