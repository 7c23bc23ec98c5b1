import re

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from helpers import ALGORITHMS, ROOT, UNIFORM, Recorder, Scripted, linear, make, random_mdp, read_tensorboard, tabular
from sb3_robust.planning import solve
from sb3_robust.robustness import DomainRandomization, ExactErrorCallback, RobustnessCallback, SharedAdversaryCallback


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_run_has_a_hundred_even_dumps_with_the_last_at_its_end(algorithm):
    make(algorithm, "Taxi-v4", tensorboard_log="tb").learn(50_000)
    steps = [event.step for event in read_tensorboard("tb").Scalars("rollout/ep_rew_mean")]
    assert steps == list(range(500, 50_001, 500))


@pytest.mark.parametrize(("log_interval", "episodes"), [(4, [4, 8]), (None, [])])
def test_an_integer_log_interval_counts_episodes(log_interval, episodes):
    model = tabular("Taxi-v4", learning_rate=0)
    recorder = Recorder(model)
    model.learn(2100, log_interval=log_interval)
    assert [dump["time/episodes"] for dump in recorder.dumps] == episodes


def test_logged_values_worked_out_on_paper():
    model = tabular(Scripted([(1, -4.0, False, False), (2, 2.0, True, False)]), learning_rate=0.5, contamination=0)
    recorder = Recorder(model)
    model.learn(2, log_interval=1)
    expected = {
        "rollout/ep_rew_mean": -2,
        "rollout/ep_len_mean": 2,
        "train/td_error": 3,
        "train/loss": 10,
        "train/learning_rate": 0.5,
        "train/pairs_tried": 2 / 3,
        "robust/start_value": -2,
        "robust/worst_value": -2,
    }
    assert {key: recorder.dumps[0][key] for key in expected} == expected


def test_logged_values_approach_the_exact_ones():
    mdp = random_mdp(0, 10, episodic=False, lowest_reward=0.5, n_unreachable=2)
    model, callback = tabular(mdp.to_env(), gamma=0.8, contamination=0.3, **UNIFORM), ExactErrorCallback(250_000)
    recorder, exact = Recorder(model), solve(mdp, 0.8, 0.3)
    model.learn(1_000_000, callback)
    assert recorder.dumps[-1]["robust/worst_value"] == pytest.approx(exact.values[mdp.live].min(), abs=0.03)
    assert recorder.dumps[-1]["robust/start_value"] == pytest.approx(exact.start_value, abs=0.1)
    assert callback.history["q_error"][0] == np.abs(exact.q_values[mdp.live]).max()
    assert callback.history["q_error"][-1] < 0.03
    assert callback.history["certified_value"][-1] == pytest.approx(exact.start_value)


def test_tdc_logs_its_norms_step_sizes_and_soft_minimum():
    settings = {"learning_rate": 1, "secondary_learning_rate": 0.1, "contamination": 0, "smoothing": 2}
    model = linear(Scripted([(1, 3.0, True, False)]), target_policy="uniform", **settings)
    recorder = Recorder(model)
    model.learn(1)
    keys = ("weight_norm", "secondary_weight_norm", "learning_rate", "secondary_learning_rate")
    assert [recorder.dumps[0][f"train/{key}"] for key in keys] == pytest.approx([3, 0.3, 1, 0.1])
    assert recorder.dumps[0]["robust/worst_value"] == pytest.approx(-np.log(1 + np.exp(-6)) / 2)


def test_the_manual_lists_exactly_the_logged_keys():
    class Succeeding(Scripted):
        def step(self, action):
            return 0, 0.0, True, False, {"is_success": True, "KEY": 1}

    logged = set()
    randomized = DomainRandomization(gym.make("FrozenLake-v1"), {"action_slip": (0, 0.5)}, adversary=0.5)
    for model, n_steps, callbacks in (
        (tabular("FrozenLake-v1"), 500, [ExactErrorCallback(), RobustnessCallback("FrozenLake-v1", eval_freq=500)]),
        (linear("FrozenLake-v1", target_policy="uniform"), 500, [ExactErrorCallback()]),
        (
            tabular(make_vec_env(lambda: Succeeding([]))),
            500,
            [RobustnessCallback(lambda: Succeeding([]), eval_freq=500, costs="KEY")],
        ),
        (tabular(randomized), 40_000, [SharedAdversaryCallback()]),
    ):
        recorder = Recorder(model)
        model.learn(n_steps, callbacks)
        logged |= {re.sub(r"_at_.*", "_at_LEVEL", key) for dump in recorder.dumps for key in dump if "/" in key}
    logged = {key.replace("action_slip", "NAME") if key.startswith("adversary/") else key for key in logged}
    manual = (ROOT / "docs/guides/logging.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`(?!eval/)(\w+/[\w/]+)`", manual)) == logged
