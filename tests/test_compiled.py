"""The compiled rollout gives what the stepwise one gives, bit for bit."""

import os
import signal
import tempfile
import threading
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from rl_zoo3.gym_patches import PatchedTimeLimit
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from helpers import ALGORITHMS, SETS, Recorder, assert_same_model, learned_state, make, random_mdp, tabular
from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.envs.table import pick
from sb3_robust.robustness import ExactErrorCallback, RobustnessCallback

LEARNERS = [
    *((RobustQLearning, {"uncertainty_set": name}) for name in SETS),
    (RobustTDC, {"uncertainty_set": "action"}),
    (RobustTDC, {"projection_radius": 1.5}),
    (RobustTDC, {"smoothing": 2.0, "n_anchors": 3}),
    (RobustTDC, {"target_policy": "uniform", "smoothing": 2.0, "policy_kwargs": {"features": "fourier"}}),
]
STEP_SIZES = [None, 0.1, LinearSchedule(0.2, 0.01, 0.7), lambda progress: 0.1 * progress**2]
CALLBACKS = ["eval", "checkpoint", "every_n", "log_every_n", "max_episodes", "exact", "robustness"]


def make_callback(name, period, make_env, folder, seen):
    def note(*_scopes):
        seen.append(learned_state(watcher.model))
        return True

    watcher = sb3.ConvertCallback(note)
    if name == "eval":
        evaluation = make_vec_env(lambda: gym.wrappers.TimeLimit(make_env(), 5), seed=0)
        return sb3.EvalCallback(evaluation, None, watcher, n_eval_episodes=1, eval_freq=period, verbose=0)
    if name == "robustness":
        return RobustnessCallback(
            lambda: gym.wrappers.TimeLimit(make_env(), 5), n_eval_episodes=1, eval_freq=9 * period
        )
    return {
        "checkpoint": lambda: sb3.CheckpointCallback(5 * period, folder),
        "every_n": lambda: sb3.EveryNTimesteps(period, watcher),
        "log_every_n": lambda: sb3.LogEveryNTimesteps(period),
        "max_episodes": lambda: sb3.StopTrainingOnMaxEpisodes(period),
        "exact": lambda: ExactErrorCallback(period),
    }[name]()


def trace(rollout, make_env, learner, n_envs=1, calls=((5000, True),), callbacks=(), log_interval="auto", **options):
    """All that a user could observe of some calls of ``learn``, apart from times."""
    with tempfile.TemporaryDirectory() as folder:
        env = DummyVecEnv([lambda rank=rank: Monitor(make_env(), f"{folder}/{rank}") for rank in range(n_envs)])
        model = make(learner[0], env, rollout=rollout, contamination=0.2, gamma=0.9, **learner[1], **options)
        recorder, seen = Recorder(model), []
        listed = [make_callback(name, period, make_env, folder, seen) for name, period in callbacks]
        for n_steps, reset in calls:
            model.learn(n_steps, listed, log_interval, reset_num_timesteps=reset)
        env.close()
        rows = [Path(folder, f"{rank}.monitor.csv").read_text().splitlines()[2:] for rank in range(n_envs)]
        checkpoints = sorted(path.name for path in Path(folder).glob("*.zip"))
    untimed = ("time/fps", "time/time_elapsed", "hparams", "robustness/curve")
    return {
        "model": learned_state(model),
        "observations": (model._last_obs, model._last_episode_starts),
        "episodes": [(episode["r"], episode["l"]) for episode in model.ep_info_buffer],
        "logs": [{key: value for key, value in dump.items() if key not in untimed} for dump in recorder.dumps],
        "callbacks": (seen, checkpoints, [(each.n_calls, each.num_timesteps) for each in listed]),
        "monitor files": [[row.rpartition(",")[0] for row in each] for each in rows],
        "monitors": [(each.episode_returns, each.episode_lengths, each.rewards, each.total_steps) for each in env.envs],
        "environments": [
            (each.unwrapped.s, each.unwrapped.lastaction, each.np_random.bit_generator.state) for each in env.envs
        ],
        "what follows": [env.envs[0].env.step(0)[:4] for _ in range(30)],
    }


def assert_paths_agree(*arguments, **options):
    np.testing.assert_equal(trace("compiled", *arguments, **options), trace("stepwise", *arguments, **options))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    n_states=st.integers(2, 30),
    episodic=st.booleans(),
    time_limit=st.sampled_from([None, 1, 4, 37]),
    learner=st.sampled_from(LEARNERS),
    n_envs=st.integers(1, 3),
    learning_rate=st.sampled_from(STEP_SIZES),
    calls=st.lists(st.tuples(st.integers(700, 4000), st.booleans()), min_size=1, max_size=3),
    callbacks=st.lists(st.tuples(st.sampled_from(CALLBACKS), st.integers(100, 700)), max_size=3),
    log_interval=st.sampled_from(["auto", None, 3, 50]),
)
def test_on_random_problems(seed, n_states, episodic, time_limit, **options):
    mdp = random_mdp(seed, time_limit, n_states=n_states, episodic=episodic)
    assert_paths_agree(mdp.to_env, seed=seed, stats_window_size=7, **options)


@pytest.mark.parametrize("learner", [LEARNERS[1], LEARNERS[3]], ids=["q_learning", "tdc"])
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("FrozenLake8x8-v1", {}),
        ("FrozenLake-v1", {"success_rate": 0.7, "reward_schedule": (1, -0.3, -0.01)}),
        ("CliffWalking-v1", {}),
        ("CliffWalkingSlippery-v1", {"max_episode_steps": 50}),
        ("Taxi-v4", {}),
        ("Taxi-v4", {"is_rainy": True}),
    ],
)
def test_on_gymnasiums_tables(learner, env_id, options):
    assert_paths_agree(lambda: gym.make(env_id, **options), learner, n_envs=2, calls=[(12_000, True)])


def test_under_the_zoos_time_limit():
    assert_paths_agree(lambda: PatchedTimeLimit(FrozenLakeEnv(), 9), LEARNERS[0])


def test_with_a_different_table_in_each_environment():
    def learn(rollout):
        env = DummyVecEnv([lambda seed=seed: Monitor(random_mdp(seed, 9).to_env()) for seed in (0, 1, 0)])
        return tabular(env, rollout=rollout).learn(9000)

    assert_same_model(learn("compiled"), learn("stepwise"))


def test_a_callback_may_change_the_table_and_the_settings():
    def learn(rollout, changes=True):
        def change(*_scopes):
            if changes:
                model.contamination /= 2
                model.get_env().envs[0].unwrapped.P[0][0] = [(1.0, 4, model.num_timesteps / 1e4, False)]
            return True

        model = tabular("FrozenLake-v1", rollout=rollout)
        return model.learn(20_000, sb3.EveryNTimesteps(3333, sb3.ConvertCallback(change)))

    compiled = learn("compiled")
    assert_same_model(compiled, learn("stepwise"))
    assert compiled.predict_values(0) > 2 * learn("compiled", changes=False).predict_values(0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_nearly_no_step_goes_through_the_environment(algorithm, monkeypatch, capsys):
    steps, original = [], FrozenLakeEnv.step
    monkeypatch.setattr(FrozenLakeEnv, "step", lambda *arguments: steps.append(1) or original(*arguments))
    callbacks = [sb3.CheckpointCallback(50_000, "."), sb3.StopTrainingOnMaxEpisodes(10**9)]
    model = make(algorithm, "FrozenLake-v1", verbose=1).learn(200_000, callbacks, progress_bar=True)
    assert model.num_timesteps == 200_000
    assert len(steps) < 200
    assert "Using the compiled rollout" in capsys.readouterr().out


class OwnLake(FrozenLakeEnv):
    pass


class OwnCheckpoints(sb3.CheckpointCallback):
    pass


@pytest.mark.parametrize(
    ("make_env", "callback", "reason"),
    [
        (lambda: "CartPole-v1", None, "no transition table"),
        (lambda: gym.wrappers.TransformReward(FrozenLakeEnv(), abs), None, "TransformReward"),
        (OwnLake, None, "OwnLake is a subclass"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), None, "fickle_passenger"),
        (lambda: VecMonitor(DummyVecEnv([FrozenLakeEnv])), None, "VecMonitor"),
        (FrozenLakeEnv, OwnCheckpoints(1000, "."), "OwnCheckpoints"),
        (FrozenLakeEnv, lambda *_scopes: True, "every step"),
    ],
)
def test_what_cannot_be_replayed_goes_stepwise_and_says_why(make_env, callback, reason, capsys):
    assert tabular(make_env(), verbose=1).learn(50, callback, log_interval=None).num_timesteps == 50
    [line] = [line for line in capsys.readouterr().out.splitlines() if "stepwise rollout" in line]
    assert reason in line
    with pytest.raises(ValueError, match=reason):
        tabular(make_env(), rollout="compiled").learn(50, callback)


@pytest.fixture
def ctrl_c_is_heard():
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c_is_heard")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("rollout", "n_steps"), [("compiled", 10**9), ("stepwise", 10**6)])
def test_ctrl_c_leaves_a_model_that_saves_and_trains_on(algorithm, rollout, n_steps):
    model = make(algorithm, "Taxi-v4", rollout=rollout).learn(1000)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.learn(n_steps)
    assert 0 < model.num_timesteps < n_steps
    model.save("model")
    loaded = algorithm.load("model", env="Taxi-v4")
    assert_same_model(loaded, model)
    reached = model.num_timesteps
    for each in (model, loaded):
        assert each.learn(1000, reset_num_timesteps=False).num_timesteps == reached + 1000


def test_nothing_is_kept_for_each_step():
    def peak(n_steps):
        model = tabular(DummyVecEnv([random_mdp(0, 10).to_env])).learn(1000)
        tracemalloc.start()
        model.learn(n_steps, log_interval=None)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(60_000_000) < 1.1 * peak(30_000_000)


@given(st.lists(st.sampled_from([0.0, 0.01, 0.1, 1 / 3]), min_size=1, max_size=70), st.floats(0, 1), st.booleans())
def test_outcomes_are_picked_as_gymnasium_picks_them(weights, draw, on_an_edge):
    sums = np.cumsum(weights)
    draw = sums[int(draw * (len(sums) - 1))] if on_an_edge else draw * 1.1 * sums[-1]
    assert pick(np.concatenate([[9.0], sums, [-9.0]]), 1, 1 + len(sums), draw) == 1 + np.argmax(sums > draw)
