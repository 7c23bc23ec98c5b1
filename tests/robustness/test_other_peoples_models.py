"""Every algorithm of SB3 and sb3-contrib, in curves, exact scores, ``target_policy``, ``report`` and ``sweep``."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from helpers import linear
from sb3_robust import RobustDQN
from sb3_robust.cli.main import main
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.robustness import ActionSlip, robustness_curve

DISCRETE, CONTINUOUS = [A2C, PPO, DQN, QRDQN, TRPO, ARS, RobustDQN], [DDPG, SAC, TD3, TQC, CrossQ]
POINTS = 0.3 * np.random.default_rng(1).normal(size=(500, 4)).astype(np.float32)


def played_in_a_vec_env(model, make_env, wrap=lambda env: env):
    """The first episodes of a curve, by SB3's own means."""
    returns = []
    for seed in np.random.SeedSequence(0).generate_state(3).tolist():
        env = wrap(DummyVecEnv([make_env]))
        env.seed(seed)
        observation, memory, done, total = env.reset(), None, np.ones(1, dtype=bool), 0.0
        while True:
            action, memory = model.predict(observation, memory, done, deterministic=True)
            observation, reward, done, _ = env.step(action)
            total += reward[0]
            if done[0]:
                break
        returns.append(total)
    return returns


@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS, RecurrentPPO])
def test_a_curve_plays_any_model_as_sb3_does(algorithm):
    def make_env():
        return gym.make("Pendulum-v1" if algorithm in CONTINUOUS else "CartPole-v1", max_episode_steps=25)

    model = algorithm("MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", make_env(), seed=0)
    curve = robustness_curve(model, make_env, ActionSlip, [0, 0.5], 3)
    assert curve.returns[0] == pytest.approx(played_in_a_vec_env(model, make_env), rel=1e-4)


@pytest.mark.parametrize("algorithm", [*DISCRETE, MaskablePPO])
def test_any_model_is_copied_as_a_target(algorithm):
    options = {"zero_policy": False} if algorithm is ARS else {}
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0, policy_kwargs={"activation_fn": th.nn.ELU}, **options)
    critic = linear("CartPole-v1", target_policy=model, policy_kwargs={"features": "fourier"}).learn(20)
    critic.save("critic")
    chosen = [each.predict(POINTS, deterministic=True)[0] for each in (type(critic).load("critic"), model)]
    np.testing.assert_array_equal(*chosen)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = th.nn.Linear(4, 8)

    def forward(self, observations):
        return self.layer(observations)


def test_unshared_extractors_are_copied_whole():
    layout = {"features_extractor_class": Extractor, "share_features_extractor": False}
    model = PPO("MlpPolicy", "CartPole-v1", seed=0, policy_kwargs=layout)
    for target in (model, model.policy):
        critic = linear("CartPole-v1", target_policy=target)
        np.testing.assert_array_equal(*(each.predict(POINTS, deterministic=True)[0] for each in (critic, model)))


def test_a_recurrent_policy_has_no_exact_score_and_is_no_target():
    lake, pole = (
        RecurrentPPO("MlpLstmPolicy", name, policy_kwargs={"lstm_hidden_size": 4})
        for name in ("FrozenLake-v1", "CartPole-v1")
    )
    for use in (
        lambda: episode_return(FiniteMDP.from_env("FrozenLake-v1"), lake),
        lambda: linear("FrozenLake-v1", target_policy=lake.policy),
        lambda: linear("CartPole-v1", target_policy=pole),
    ):
        with pytest.raises(ValueError, match="recurrent"):
            use()


def masked_taxi():
    return ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))


def test_maskable_ppo_keeps_its_masks():
    model = MaskablePPO("MlpPolicy", masked_taxi(), seed=0)
    for env in (masked_taxi, "Taxi-v4"):  # An illegal pick-up would cost 10.
        assert robustness_curve(model, env, ActionSlip, [0, 0.3], 5).returns.min() == -200
    assert episode_return(FiniteMDP.from_env(masked_taxi()), model) == pytest.approx(-200)
    assert episode_return(FiniteMDP.from_env("Taxi-v4", use_masking=False), model) < -200
    assert linear(masked_taxi(), target_policy=model).learn(200).ep_info_buffer[0]["r"] == -200


def test_a_curve_stacks_frames_after_normalising_them_as_training_did():
    def wrap(env):
        normalizer = VecNormalize(env, training=False, norm_reward=False)
        normalizer.obs_rms.var[:] = 0.01
        return VecFrameStack(normalizer, 3)

    model = PPO("MlpPolicy", wrap(make_vec_env("Pendulum-v1")), seed=0)
    th.nn.init.normal_(model.policy.action_net.weight)
    expected = played_in_a_vec_env(model, lambda: gym.make("Pendulum-v1"), wrap)
    assert robustness_curve(model, "Pendulum-v1", ActionSlip, [0], 3).returns[0] == pytest.approx(expected, rel=1e-3)
    model.save("model")
    with pytest.raises(ValueError, match="VecFrameStack"):
        robustness_curve(PPO.load("model"), "Pendulum-v1", ActionSlip, [0], 3)


def test_a_curve_notices_a_training_wrapper_that_is_left_out():
    def rescaled(env, bound=1):
        return gym.wrappers.RescaleAction(env, np.float32(-bound), np.float32(bound))

    model = PPO("MlpPolicy", rescaled(gym.make("Pendulum-v1")), seed=0)
    with pytest.raises(ValueError, match="takes actions from"):
        robustness_curve(model, lambda: rescaled(gym.make("Pendulum-v1"), 3), ActionSlip, [0], 1)
    as_a_shift = robustness_curve(model, lambda: rescaled(gym.make("Pendulum-v1")), rescaled, [2, 1], 1)
    assert as_a_shift.means[1] == pytest.approx(robustness_curve(model, "Pendulum-v1", rescaled, [1], 1).means[0])


SHORT = "n_steps: 8, batch_size: 8"
STACK = "vec_env_wrapper: {stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 2}}"


@pytest.mark.parametrize(
    ("algo", "env_id", "entry", "said"),
    [
        ("ars", "FrozenLake-v1", "policy: LinearPolicy, n_delta: 1", "certified"),
        ("ppo_lstm", "FrozenLake-v1", f"policy: MlpLstmPolicy, {SHORT}, n_epochs: 1", "recurrent"),
        ("trpo", "FrozenLake-v1", f"policy: MlpPolicy, {SHORT}", "certified"),
        ("qrdqn", "FrozenLake-v1", "policy: MlpPolicy", "certified"),
        ("a2c", "CartPole-v1", "policy: MlpPolicy, frame_stack: 2, normalize: true", "No certificate"),
        ("robust_dqn", "CartPole-v1", f"normalize: true, buffer_size: 1e2, {STACK}", "No certificate"),
        ("sac", "Pendulum-v1", "policy: MlpPolicy", "No certificate"),
        ("robust_tdc", "MountainCar-v0", "frame_stack: 2", "No certificate"),
        ("robust_q", "FrozenLake-v1", "uncertainty_set: kl, radius: 1e-1", "set kl, radius 0.1"),
        ("robust_dqn", "sb3_robust/Inventory-v0", "buffer_size: 1e2", "No certificate"),
    ],
)
def test_report_and_sweep_take_any_algorithm(algo, env_id, entry, said, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    Path("own.yml").write_text(f"{env_id}: {{n_timesteps: 16, {entry}}}")
    shared, shift = f"--algo {algo} --env {env_id} -conf own.yml", "--shift action_slip=0,0.2 --eval-episodes 2"
    main(f"train {shared} --eval-freq -1".split())
    main(f"report {next(Path('logs', algo).iterdir())} {shift}".split())
    assert said in capsys.readouterr().out
    main(f"sweep {shared} {shift} --seeds 0 --n-jobs 1 -o out".split())
    assert ",action_slip,0.2," in Path("out/sweep.csv").read_text()
