"""What all the algorithms promise."""

import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from helpers import ALGORITHMS, EVERY_ALGORITHM, OFF_POLICY, Recorder, Scripted, assert_same_model, run, short_env, tiny
from sb3_robust import RobustPPO, RobustSAC
from sb3_robust.base import endless_evaluation

every = pytest.mark.parametrize("algorithm", EVERY_ALGORITHM)
LINE = spaces.Box(-np.inf, np.inf)


def short_envs(algorithm, n_envs=1):
    return make_vec_env(lambda: short_env(algorithm), n_envs, seed=0)


def scripted(algorithm, *arguments, **options):
    env = Scripted(*arguments, **options)
    env.action_space = spaces.Box(-1, 1) if algorithm is RobustSAC else env.action_space
    return env


def tensors(model):
    """Those that learning changes. The readings are of the observations acted from, whatever follows."""
    return {name: tensor.numpy().copy() for name, tensor in model.policy.state_dict().items() if name != "readings"}


@every
def test_a_seed_repeats_a_run(algorithm):
    first = tiny(algorithm).learn(60)
    assert_same_model(tiny(algorithm).learn(60), first)
    with pytest.raises(AssertionError):
        assert_same_model(tiny(algorithm, seed=1).learn(60), first)


@every
def test_checkpoints_evaluation_and_the_episode_limit(algorithm):
    evaluation = sb3.EvalCallback(short_envs(algorithm), n_eval_episodes=1, eval_freq=10, best_model_save_path="best")
    model = tiny(algorithm).learn(1000, [sb3.CheckpointCallback(10, "."), sb3.StopTrainingOnMaxEpisodes(5), evaluation])
    assert (model._episode_num, len(model.ep_info_buffer), model.num_timesteps) == (5, 5, 25)
    assert sorted(algorithm.load(path).num_timesteps for path in Path().glob("*.zip")) == [10, 20]
    assert np.isfinite(evaluate_policy(algorithm.load("best/best_model"), short_envs(algorithm), 1)[0])


@every
def test_after_a_callback_has_stopped_it_the_last_step_counts_and_training_goes_on_from_there(algorithm):
    steps = [(np.float32([place]), 1.0, False, False) for place in range(1, 9)]
    model = tiny(algorithm, scripted(algorithm, steps, LINE, start=np.float32([0])))
    model.learn(10, lambda *_: model.num_timesteps < 3)
    assert model._last_obs.item() == 3
    model.learn(5, lambda *_: model.num_timesteps < 6, reset_num_timesteps=False)
    if algorithm in OFF_POLICY:
        buffer = model.replay_buffer
        assert (buffer.observations[: buffer.pos].ravel() == np.arange(6)).all()
        assert (buffer.next_observations[: buffer.pos].ravel() == np.arange(1, 7)).all()


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_after_an_error_in_a_callback_a_new_episode_starts(algorithm):
    steps = [(np.float32([place]), 1.0, False, False) for place in range(1, 9)]
    model = tiny(algorithm, scripted(algorithm, steps, LINE, start=np.float32([0])), train_freq=1)
    with pytest.raises(ZeroDivisionError):
        model.learn(10, lambda *_: 1 / (3 - model.num_timesteps))
    buffer = model.learn(1, reset_num_timesteps=False).replay_buffer
    assert buffer.observations[: buffer.pos].ravel().tolist() == [0, 1, 0]


def paying(algorithm, rewards, ends):
    """One state. It pays the rewards in turn, whatever the action."""
    steps = [(np.float32([0]), reward, ends, False) for reward in rewards]
    return scripted(algorithm, itertools.cycle(steps), LINE, start=np.float32([0]))


@every
def test_an_evaluation_that_would_hang_is_stopped_and_one_that_ends_is_not(algorithm, monkeypatch):
    monkeypatch.setattr(endless_evaluation, "_LEAST_CAP", 50)

    def normalized(ends):
        return VecNormalize(make_vec_env(lambda: paying(algorithm, [1.0], ends)))

    model = tiny(algorithm, normalized(ends=True))
    ending, endless = (sb3.EvalCallback(normalized(ends), n_eval_episodes=60, eval_freq=10) for ends in (True, False))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.learn(10, ending).learn(10, ending)
    assert ending.last_mean_reward > 0
    with pytest.raises(ValueError, match="max_episode_steps"):
        model.learn(10, [endless])
    assert endless.eval_env.venv is endless.eval_env.unwrapped


# The lone reward is one that VecNormalize clips. RobustPPO, like PPO, learns from rewards as they are clipped.
@pytest.mark.parametrize(
    ("algorithm", "rewards"),
    [*((each, [300.0, 500.0]) for each in EVERY_ALGORITHM), *((each, [400.0]) for each in ALGORITHMS + OFF_POLICY)],
)
def test_values_and_returns_are_in_the_environments_units_under_norm_reward(algorithm, rewards):
    env = VecNormalize(make_vec_env(lambda: paying(algorithm, rewards, ends=True)), norm_obs=False)
    settings = {"train_freq": 2, "learning_rate": "lin_0.3", "batch_size": 64} if algorithm in OFF_POLICY else {}
    if algorithm is RobustPPO:
        settings = {"learning_rate": "lin_0.3", "n_epochs": 10}
    tiny(algorithm, env, **settings).learn(300).save("model")
    model = algorithm.load("model")
    assert model.predict_values([0.0]) == pytest.approx(400, rel=0.1)
    assert {episode["r"] for episode in model.ep_info_buffer} == set(rewards)
    assert env.norm_reward


@every
def test_learning_does_not_go_on_in_other_units(algorithm):
    raw, normalized = short_envs(algorithm), VecNormalize(short_envs(algorithm))
    for first, second, remedy in ((raw, normalized, "norm_obs=False"), (normalized, raw, "Wrap it in VecNormalize")):
        tiny(algorithm, first).learn(20).save("model")
        with pytest.raises(ValueError, match=remedy):
            algorithm.load("model", second).learn(20)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, *OFF_POLICY])
def test_the_robust_values_are_logged_and_predicted(algorithm):
    model = tiny(algorithm)
    recorder = Recorder(model)
    model.learn(40, log_interval=8).dump_logs()
    starts = np.array(model._recent_starts, dtype=np.float32)
    values = model.predict_values(starts)
    assert recorder.dumps[-1]["robust/start_value"] == pytest.approx(values.mean())
    assert np.isfinite(recorder.dumps[-1]["robust/worst_value"])
    assert (values.shape, model.predict_values(starts[0])) == ((9,), pytest.approx(values[0], abs=1e-5))


@every
def test_parameters_move_between_models_and_nan_is_refused(algorithm):
    source, other = tiny(algorithm).learn(40), tiny(algorithm, seed=1)
    source.save("model")
    for parameters in (source.get_parameters(), "model"):
        other.learn(20).set_parameters(parameters)
        np.testing.assert_equal(tensors(other), tensors(source))
    spoiled = source.get_parameters()
    next(iter(spoiled["policy"].values())).view(-1)[0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        other.set_parameters(spoiled)


@every
@pytest.mark.parametrize(
    ("name", "value"),
    [("learning_rate", 0.25), ("lr_schedule", lambda _: 0.25), ("contamination", 0.5), ("gamma", 0.5)],
)
def test_an_assignment_and_an_override_take_effect(algorithm, name, value):
    settings = {"learning_rate": 0.25} if name == "lr_schedule" else {name: value}
    expected = tiny(algorithm, **settings).learn(40)
    model = tiny(algorithm)
    model.save("model")
    setattr(model, name, value)
    assert_same_model(model.learn(40), expected)
    assert_same_model(algorithm.load("model", short_env(algorithm), **settings).learn(40), expected)


@every
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("contamination", value) for value in (-0.1, 1.1, np.nan, "much", True)),
        *(("gamma", value) for value in (-0.1, 1.01, np.nan)),
        *(("learning_rate", value) for value in (-1, np.inf, np.nan, "exp_0.1", lambda _: -1)),
        ("uncertainty_set", "Global"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_lost(algorithm, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        tiny(algorithm, **{name: value})
    model = tiny(algorithm).learn(10)
    before = tensors(model)
    setattr(model, name, value)
    with pytest.raises((ValueError, TypeError), match=name):
        model.learn(10)
    np.testing.assert_equal((tensors(model), model.num_timesteps), (before, 10))


@every
@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize(
    ("space", "observation", "reward", "cause"),
    [
        (None, 3, 1.0, "outside"),
        (None, -1, 1.0, "outside"),
        (None, 1, np.nan, "reward"),
        (None, 1, -np.inf, "reward"),
        (LINE, np.float32([np.nan]), 1.0, "not finite"),
        (LINE, np.float32([np.inf]), 1.0, "not finite"),
    ],
)
def test_a_bad_transition_is_not_learned_from(algorithm, ends, space, observation, reward, cause):
    good = np.float32([0]) if space else 0
    steps = [(good, 1.0, False, False), (observation, reward, ends, False), (good, 1.0, False, False)]
    each_step = {"train_freq": 1, "learning_starts": 0} if algorithm in OFF_POLICY else {}
    if algorithm is RobustPPO:
        each_step = {"n_steps": 1, "batch_size": 1, "normalize_advantage": False}
    model = tiny(algorithm, scripted(algorithm, steps, space, start=good), **each_step).learn(1)
    before = tensors(model)
    with pytest.raises(ValueError, match=cause):
        model.learn(1, reset_num_timesteps=False)
    np.testing.assert_equal(tensors(model), before)
    assert model.learn(1, reset_num_timesteps=False).num_timesteps == 2
    assert np.isfinite(model.predict_values(good))


@every
def test_a_first_observation_of_nan_is_refused(algorithm):
    with pytest.raises(ValueError, match="not finite"):
        tiny(algorithm, scripted(algorithm, [], LINE, start=np.float32([np.nan]))).learn(1)


@every
@pytest.mark.parametrize("observation", [16, -1, 0.5, np.nan, [[1, 2]], "start", (0, {})])
def test_predict_refuses_what_is_no_observation(algorithm, observation):
    model = tiny(algorithm, scripted(algorithm, [], spaces.Discrete(16)))
    for predict in (model.predict, model.predict_values, getattr(model, "predict_q_values", model.predict)):
        with pytest.raises(ValueError, match="observation"):
            predict(observation)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, *OFF_POLICY])
def test_actions_of_the_other_kind_are_answered_with_the_algorithm_to_use(algorithm):
    env, other = ("CartPole-v1", "RobustDQN") if algorithm is RobustSAC else ("Pendulum-v1", "RobustSAC")
    with pytest.raises(ValueError, match=f"use {other}"):
        tiny(algorithm, env)


def test_the_library_loads_neither_the_zoo_nor_pyplot_nor_onnx():
    # SB3's logger imports pyplot itself in some releases, which is not ours to prevent.
    script = (
        "import sys, stable_baselines3; before = set(sys.modules)\n"
        "from sb3_robust import *\n"
        "print({'rl_zoo3', 'matplotlib.pyplot', 'onnx', 'onnxruntime'} & (set(sys.modules) - before))"
    )
    assert run(sys.executable, "-c", script).stdout.strip() == "set()"
