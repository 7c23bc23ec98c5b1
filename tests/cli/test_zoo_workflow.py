"""rl-zoo's commands, run as users run them."""

import os
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
from matplotlib import pyplot

from commands import Command
from helpers import read_tensorboard, run, sb3_robust
from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.cli.main import main

CLASSES = {"robust_q": RobustQLearning, "robust_tdc": RobustTDC}


def trained(algo, env_id, number=1):
    return CLASSES[algo].load(f"logs/{algo}/{env_id}_{number}/{env_id}.zip")


def mean_reward(result):
    return float(result.stdout.partition("Mean reward: ")[2].split()[0])


@pytest.mark.parametrize("algo", CLASSES)
def test_a_week_with_the_zoo(algo, monkeypatch):
    taxi, folder = f"--algo {algo} --env Taxi-v4", Path(f"logs/{algo}/Taxi-v4_1")
    result = sb3_robust(f"train {taxi} --seed 0 -tb tb -P --save-freq 400000 --eval-freq 250000 --n-eval-envs 2")
    assert "Using the compiled rollout" in result.stdout
    assert read_tensorboard("tb").Scalars("eval/mean_reward")[-1].value > 4
    assert CLASSES[algo].load(folder / "rl_model_800000_steps.zip").num_timesteps == 800_000
    assert mean_reward(sb3_robust(f"enjoy {taxi} --load-best --no-render -n 1000")) > 6

    sb3_robust(f"record_video {taxi} -n 10 -o videos")
    [video] = Path("videos").glob("*.mp4")
    assert video.stat().st_size > 1000

    report = sb3_robust(f"report {folder} --eval-episodes 10").stdout
    certified, best = (float(report.partition(label)[2].split()[0]) for label in ("of this policy:", "of any policy:"))
    assert best - 0.1 < certified <= best
    assert {"curves.png", "maps.png", "action_slip.csv", "random_jump.csv"} < set(os.listdir(folder / "report"))

    sb3_robust(f"train {taxi} -i {folder}/Taxi-v4.zip -n 5000 -params contamination:0.03")
    resumed = trained(algo, "Taxi-v4", 2)
    assert (resumed.contamination, resumed.num_timesteps) == (0.03, 5000)
    assert (
        resumed.predict_values(np.arange(500)).sum()
        > 0.8 * trained(algo, "Taxi-v4").predict_values(np.arange(500)).sum()
    )

    monkeypatch.setattr(sys, "argv", [])
    main(f"plot_train -a {algo} -e Taxi-v4 -w 5".split())
    assert len(pyplot.gca().lines) == 2
    pyplot.close("all")


def test_subprocesses_schedules_and_a_perturbation_from_a_config():
    Path("own.yml").write_text(
        "CartPole-v1:\n  n_timesteps: 2e3\n  n_envs: 2\n  contamination: 1e-2\n  learning_rate: lin_0.2\n"
        "  secondary_learning_rate: lin_1e-2\n"
        "  env_wrapper:\n    - sb3_robust.robustness.ActionSlip:\n        probability: 1e-1\n"
    )
    sb3_robust("train --algo robust_tdc --env CartPole-v1 -conf own.yml --vec-env subproc --eval-freq 1000")
    model = trained("robust_tdc", "CartPole-v1")
    assert (model.contamination, model.n_envs, model.learning_rate(0.5)) == (0.01, 2, 0.1)
    assert model.secondary_learning_rate(0.5) == 0.005
    assert "length scale" in sb3_robust("report logs/robust_tdc/CartPole-v1_1 --eval-episodes 2").stdout


def test_env_kwargs_reach_evaluation_enjoy_and_video_so_the_cliff_never_hangs():
    sb3_robust("train --env CliffWalking-v1 -n 100 --eval-freq 50 -params learning_rate:0")
    assert (np.load("logs/robust_q/CliffWalking-v1_1/evaluations.npz")["ep_lengths"] == 200).all()
    assert mean_reward(sb3_robust("enjoy --env CliffWalking-v1 --no-render -n 400")) == -200

    Path("own.yml").write_text("FrozenLake-v1:\n  n_timesteps: 100\n  env_kwargs:\n    map_name: 8x8\n")
    sb3_robust("train --env FrozenLake-v1 -conf own.yml --eval-freq 50")
    assert trained("robust_q", "FrozenLake-v1").observation_space.n == 64
    assert "Saving video" in sb3_robust("record_video --env FrozenLake-v1 -n 3").stdout


def test_two_workers_share_a_study_and_a_chosen_trial_trains():
    optuna.create_study(storage="sqlite:///study.db", study_name="study", direction="maximize")
    flags = "train --env FrozenLake-v1 -n 20000 --seed 0 --storage sqlite:///study.db --study-name study"
    tuning = f"{flags} -optimize --n-trials 3 --n-evaluations 2 --no-optim-plots"
    with Command(tuning) as first, Command(tuning) as second:
        assert [first.wait().returncode, second.wait().returncode] == [0, 0]
    trials = optuna.load_study(storage="sqlite:///study.db", study_name="study").trials
    assert len({trial.params["exploration_fraction"] for trial in trials if trial.value is not None}) == 6
    assert not {"contamination", "uncertainty_set", "gamma"} & {name for trial in trials for name in trial.params}

    sb3_robust(f"{flags} --trial-id 0")
    [path] = Path("logs/robust_q").glob("*/FrozenLake-v1.zip")
    model = RobustQLearning.load(path)
    assert (model.exploration_fraction, model.contamination) == (trials[0].params["exploration_fraction"], 0.1)


def test_a_diverging_trial_is_pruned_and_the_study_goes_on():
    study = optuna.create_study(storage="sqlite:///study.db", study_name="study", direction="maximize")
    Path("own.yml").write_text(f"FrozenLake-v1:\n  n_timesteps: 5000\n  policy_kwargs:\n    features: {[[3.0]] * 16}\n")
    # A shared study's sampler is not seeded, so nothing is left to it.
    fixed = {"step_rule": "constant", "secondary_learning_rate": 1e-4, "regularization": 1.0}
    fixed |= {"exploration_fraction": 0.9, "exploration_final_eps": 0.3}
    for step_size in (1.0, 0.01):
        study.enqueue_trial(fixed | {"learning_rate": step_size})
    sb3_robust(
        "train --algo robust_tdc --env FrozenLake-v1 -conf own.yml --seed 0 -optimize --n-trials 2 --no-optim-plots "
        "--storage sqlite:///study.db --study-name study"
    )
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE"]


def test_a_users_own_zoo_script():
    Path("train.py").write_text(
        "import rl_zoo3.train, sb3_robust.zoo\nsb3_robust.zoo.register()\nrl_zoo3.train.train()\n"
    )
    run(sys.executable, "train.py", "--algo", "robust_tdc", "--env", "Acrobot-v1", "-n", "300")
    assert trained("robust_tdc", "Acrobot-v1").policy.features.width == 32
