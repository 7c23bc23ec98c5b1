"""RobustPPO in the rest of the library: predicting, saving, scoring, choosing, exporting and bad input."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from worlds import DRONE, DRONE_RANGES, SEEING, SMALL, play, randomized, small, walk

from helpers import Recorder, Scripted, assert_same_model
from sb3_robust import RobustPPO, export_onnx
from sb3_robust.robustness import ActionSlip, choose, compiled_play, episodes, robustness_curve, robustness_grid


@pytest.fixture(scope="module")
def pilot():
    return small(randomized(), learning_rate=0.01, **SEEING).learn(4096)


def test_predict_sees_the_rows_that_training_saw():
    model = small(randomized(n_envs=2), normalize=False, **SEEING)  # A rollout would move the scales.
    model.train = lambda: None
    with th.no_grad():
        model.policy.action_net.weight.normal_()
        model.policy.log_std.fill_(-20)
    model.contamination, state = 0, None
    buffer = model.learn(1).rollout_buffer
    assert buffer.episode_starts[1:].any()
    for rows, starts, actions in zip(buffer.observations, buffer.episode_starts, buffer.actions, strict=True):
        found, state = model.predict(rows[:, :6], state, starts, deterministic=True)
        np.testing.assert_allclose(found, actions.clip(-1, 1), atol=1e-3)


@pytest.mark.parametrize(
    "memory", [{}, {"episode_start": [False]}, {"state": (np.zeros((3, 17)),)}, {"episode_start": [True, True]}]
)
def test_predict_refuses_to_forget_its_history(pilot, memory):
    with pytest.raises(ValueError, match="state"):
        pilot.predict(np.zeros(6), **memory)


def test_a_saved_model_is_whole_and_goes_on(pilot):
    pilot.save("model")
    alone = RobustPPO.load("model")
    assert_same_model(alone, pilot)
    th.testing.assert_close(alone.get_parameters(), pilot.get_parameters(), rtol=0, atol=0)
    assert alone.predict_values(np.ones(6)) == pilot.predict_values(np.ones(6))
    again = RobustPPO.load("model", randomized(n_envs=2), n_steps=64, contamination=0.3)
    np.testing.assert_array_equal(again.env.obs_rms.mean, pilot.env.obs_rms.mean)
    assert again.learn(128, reset_num_timesteps=False).num_timesteps == 4096 + 128
    assert np.isfinite(evaluate_policy(again, again.env, 2)[0])
    with pytest.raises(ValueError, match="history cannot change"):
        RobustPPO.load("model", history=3)


def test_a_model_of_sb3s_ppo_opens_and_is_made_robust():
    plain = PPO("MlpPolicy", "CartPole-v1", seed=0, **SMALL | {"batch_size": 32}).learn(64)
    plain.save("model")
    model = RobustPPO.load("model", gym.make("CartPole-v1"), contamination=0.2)
    th.testing.assert_close(model.policy.state_dict(), plain.policy.state_dict(), rtol=0, atol=0)
    assert model.learn(64, reset_num_timesteps=False)._by_adversary.any()


@pytest.mark.parametrize("algorithm", [PPO, RobustPPO])
def test_a_model_with_only_its_rewards_normalised_is_scored_on_raw_observations(algorithm):
    env = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0), norm_obs=False)
    model = algorithm("MlpPolicy", env, n_steps=32, seed=0).learn(64)
    model.save("model")
    loaded = algorithm.load("model", env=env if algorithm is PPO else None)
    policies = (model, loaded, lambda observation: model.predict(observation, deterministic=True)[0])
    first, *others = (robustness_curve(policy, "CartPole-v1", ActionSlip, [0], 2).means.tolist() for policy in policies)
    assert others == [first, first]


def test_it_logs_what_ppo_does_and_the_robust_values():
    models = PPO("MlpPolicy", randomized(), **SMALL), small(randomized(), learning_rate=0)
    theirs, ours = map(Recorder, models)
    for model in models:
        model.learn(384)
    assert ours.dumps[-1].keys() - theirs.dumps[-1].keys() == {"robust/start_value", "robust/worst_value"}
    assert ours.dumps[-1].keys() >= theirs.dumps[-1].keys()
    assert ours.dumps[-1]["robust/worst_value"] <= ours.dumps[-1]["robust/start_value"]


@pytest.mark.parametrize(
    ("make_model", "env", "ranges"),
    [
        (lambda: small(randomized(), **SEEING), DRONE, DRONE_RANGES | {"action_noise": (0, 0.2)}),
        (lambda: PPO("MlpPolicy", randomized(), seed=0, **SMALL), DRONE, {"mass": (0.9, 1.1)}),
        (lambda: small(make_vec_env(walk, 2), history=3), walk, {"luck": (0, 1)}),
    ],
)
def test_compiled_scoring_gives_the_returns_of_predict(make_model, env, ranges, monkeypatch):
    model, options = make_model().learn(256), {"n_eval_episodes": 3, "points": 2, "search": False}
    with monkeypatch.context() as patch:
        patch.delattr(episodes, "play_model")
        compiled = robustness_grid(model, env, ranges, **options)
    monkeypatch.setattr(compiled_play, "has_own_methods", lambda _: True)
    np.testing.assert_allclose(
        compiled.table["mean"], robustness_grid(model, env, ranges, **options).table["mean"], rtol=1e-3
    )


def test_on_a_table_a_history_is_played_and_not_tabulated():
    model = small("FrozenLake-v1", batch_size=32, history=1).learn(32)
    assert np.isnan(robustness_curve(model, "FrozenLake-v1", ActionSlip, [0, 0.5], 2).exact_means).all()


def test_choose_compares_ways_of_training_that_draw_nothing_too():
    options = {"candidates": {"action": [0.1]}, "n_seeds": 2, "n_eval_episodes": 2, "n_jobs": 1}
    settings = SMALL | SEEING | {"batch_size": 32}
    choice = choose(RobustPPO, DRONE, total_timesteps=64, ranges={"mass": (0.9, 1.1)}, **options, **settings)
    assert not choice.failures
    assert "action 0.1, with the adversary" in str(choice)


@pytest.mark.parametrize(
    ("make_model", "make_env"),
    [
        (lambda: small(randomized(), learning_rate=0.01, **SEEING), lambda: gym.make(DRONE)),
        (lambda: small(randomized(), privileged_critic=True), lambda: gym.make(DRONE)),
        (lambda: small(make_vec_env(walk, 2), history=3), walk),
        (lambda: small(make_vec_env("CartPole-v1", 2), history=1), lambda: gym.make("CartPole-v1")),
        (
            lambda: RecurrentPPO(
                "MlpLstmPolicy",
                VecNormalize(make_vec_env(DRONE, 2)),
                0.01,
                32,
                policy_kwargs={"lstm_hidden_size": 8, "n_lstm_layers": 2},
                seed=0,
                batch_size=64,
            ),
            lambda: gym.make(DRONE),
        ),
    ],
)
def test_an_exported_file_plays_whole_episodes_as_predict_does(make_model, make_env):
    model = make_model().learn(128)
    export_onnx(model, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    shapes = {each.name: each.shape for each in session.get_inputs()}
    normalizer, kept = model.get_vec_normalize_env(), [np.zeros((1, shapes.get("state", [0, 0])[1]), np.float32)]

    def from_file(observations, _state, starts):
        """The state is never cleared here: ``episode_start`` must do that."""
        given = {"observation": observations, "state": kept[0], "episode_start": starts}
        actions, *state = session.run(None, {name: given[name] for name in shapes})
        kept[: len(state)] = state
        return actions, None

    def from_model(observations, state, starts):
        return model.predict(
            normalizer.normalize_obs(observations) if normalizer else observations, state, starts, True
        )

    for seed in range(3):
        np.testing.assert_allclose(play(from_file, make_env(), seed), play(from_model, make_env(), seed), atol=1e-4)
    assert ("state" in shapes) == (getattr(model, "history", 1) > 0)


def with_actions(space):
    env = Scripted([])
    env.action_space = space
    return env


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (DRONE, {"privileged_critic": True}, "DomainRandomization"),
        (DRONE, {"history": -1}, "history"),
        (DRONE, {"history": 1.5}, "history"),
        (DRONE, {"history": 101}, "history"),
        (DRONE, {"rollout": "fast"}, "rollout"),
        (DRONE, {"uncertainty_set": "kl", "radius": 0.1}, "kl"),
        (DRONE, {"n_epochs": 0}, "n_epochs"),
        (DRONE, {"histroy": 2}, "Did you mean 'history'"),
        (DRONE, {"history": 1, "policy_kwargs": {"features_extractor_class": FlattenExtractor}}, "VecFrameStack"),
        (FakeImageEnv(), {"history": 1}, "images"),
        (with_actions(gym.spaces.Discrete(3, start=-1)), {}, "from 0"),
        (with_actions(gym.spaces.Box(-np.inf, np.inf)), {}, "finite bounds"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(env, settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        small(env, batch_size=32, **settings)


@pytest.mark.parametrize("rollout", ["auto", "stepwise"])
def test_target_kl_ends_the_epochs_of_a_rollout(rollout):
    def epochs(target_kl):
        settings = {"n_epochs": 8, "batch_size": 16, "learning_rate": 0.05, "clip_range_vf": 0.5, "rollout": rollout}
        return small("Pendulum-v1", target_kl=target_kl, contamination=0.3, **settings).learn(32)._n_updates

    assert (epochs(None), epochs(1e-6)) == (8, 1)


def test_a_policy_with_a_history_can_be_saved_alone(pilot):
    pilot.policy.save("policy.pth")
    loaded = type(pilot.policy).load("policy.pth", "cpu")
    found, expected = (each.predict(np.ones(6), None, True, deterministic=True) for each in (loaded, pilot))
    np.testing.assert_equal(found, expected)


def test_an_argument_of_the_policy_is_sent_to_policy_kwargs():
    with pytest.raises(TypeError, match="Put it into policy_kwargs"):
        RobustPPO("MlpPolicy", "CartPole-v1", net_arch=[64, 64])
