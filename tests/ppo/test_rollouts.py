"""The stepwise rollout against SB3's PPO, and the compiled one against the stepwise."""

import copy
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, IdentityEnvMultiBinary
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize
from worlds import DRONE, DRONE_RANGES, SEEING, SMALL, randomized, small, walk

from helpers import Recorder, assert_same_model
from sb3_robust import RobustPPO
from sb3_robust.envs import Simulator
from sb3_robust.ppo.rollout import RobustRollouts
from sb3_robust.robustness import DomainRandomization, SharedAdversaryCallback


def pendulums():
    return VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 9}), clip_reward=np.inf)


@pytest.mark.parametrize(
    ("policy", "make_env", "settings"),
    [
        ("MlpPolicy", lambda: make_vec_env("CartPole-v1", 2), {"target_kl": 1e-5, "clip_range_vf": 0.1}),
        ("MlpPolicy", pendulums, {"ent_coef": 0.01}),
        ("MlpPolicy", pendulums, {"use_sde": True, "sde_sample_freq": 4}),
        ("MultiInputPolicy", lambda: make_vec_env(lambda: BitFlippingEnv(4), 2), {}),
    ],
)
@pytest.mark.parametrize("uncertainty_set", ["action", "global"])
def test_stepwise_at_zero_it_is_ppo_bit_for_bit(policy, make_env, settings, uncertainty_set):
    theirs = PPO(policy, make_env(), seed=3, **SMALL | settings).learn(256)
    own = {"contamination": 0, "uncertainty_set": uncertainty_set, "rollout": "stepwise", "normalize": False}
    ours = RobustPPO(policy, make_env(), seed=3, **SMALL | settings | own).learn(256)
    th.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=0)


FAULTS = {
    **dict.fromkeys(["action_noise", "stuck_action", "action_slip", "observation_noise", "observation_bias"], (0, 0.2)),
    **dict.fromkeys(["delayed_action", "delayed_observation"], (0, 3, "int")),
    "action_gain": (0.8, 1.1),
    "action_lag": (0, 3),
}
SHORT = {"max_episode_steps": 25}
WORLDS = {
    "drone": lambda: randomized(env_kwargs={"max_episode_steps": 25}),
    "faults": lambda: randomized(ranges=DRONE_RANGES | FAULTS),
    "cart_pole": lambda: randomized("CartPole-v1", {"length": (0.2, 2, "log"), "action_slip": (0, 0.3)}),
    "python": lambda: randomized("Pendulum-v1", {"m": (0.5, 2)} | FAULTS, normalizes=False, env_kwargs=SHORT),
    "walk": lambda: randomized(walk, {"luck": (0.1, 0.9)}, normalizes=False),
}


def everything(model):
    """Of a rollout, and of what it left behind."""
    buffer, env = model.rollout_buffer, model.env
    names = ("observations", "rewards", "values", "log_probs", "episode_starts", "advantages")
    found = {name: getattr(buffer, name) for name in names}
    found |= {"last": model._last_obs, "past": model._past[~model._last_episode_starts]}
    found |= {"episodes": [(each["r"], each["l"]) for each in model.ep_info_buffer]}
    found |= {"states": [each.unwrapped.state for each in env.unwrapped.envs]}
    if isinstance(env, VecNormalize):
        found |= {f"{name} of observations": value for name, value in vars(env.obs_rms).items()}
        found |= {f"{name} of returns": value for name, value in vars(env.ret_rms).items()}
    return copy.deepcopy(found | {"what follows": env.step(np.array([env.action_space.sample()] * 4) * 0)[0]})


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(
    "settings", [{"contamination": 0}, SEEING | {"uncertainty_set": "global"}], ids=["plain", "seeing"]
)
def test_given_the_same_actions_the_two_rollouts_agree(world, settings, monkeypatch):
    def collect(rollout):
        model = small(WORLDS[world](), n_steps=192, rollout=rollout, **settings)
        model.train = lambda: None
        # Real steps fall between the compiled ones, so that each goes on from the other.
        return model.learn(1, sb3.EveryNTimesteps(4 * 50, sb3.ConvertCallback(None)))

    compiled = collect("compiled")
    actions = iter(th.tensor(compiled.rollout_buffer.actions))

    def replay(distribution, deterministic=False):
        action = next(actions)
        return action.squeeze(1) if world == "cart_pole" else action

    monkeypatch.setattr(type(compiled.policy.action_dist), "get_actions", replay)
    expected = everything(collect("stepwise"))
    for name, found in everything(compiled).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-3, atol=2e-4, err_msg=name)
    assert len(expected["episodes"]) > 8


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
def test_the_adversary_plays_its_share_and_the_history_holds_the_agents_own_actions(rollout):
    model = small(randomized(n_envs=16), contamination=0.25, rollout=rollout, **SEEING)
    model.train = lambda: None
    with th.no_grad():
        for policy, push in ((model.policy, 0.5), (model.adversary, -3.0)):
            policy.action_net.weight.zero_()
            policy.action_net.bias.fill_(push)
            policy.log_std.fill_(-9)
    buffer = model.learn(1).rollout_buffer
    np.testing.assert_allclose(buffer.actions[:, :, 0], np.where(model._by_adversary, -3, 0.5), atol=1e-3)
    assert model._by_adversary.mean() == pytest.approx(0.25, abs=0.06)
    np.testing.assert_allclose(buffer.observations[:, :, 18], np.where(buffer.episode_starts, 0, 0.5), atol=1e-3)


def test_the_usual_callbacks_fire_on_time_and_few_steps_are_real(monkeypatch, capsys):
    real, step = [], RobustRollouts._step
    monkeypatch.setattr(RobustRollouts, "_step", lambda *arguments: real.append(1) or step(*arguments))
    evaluation = sb3.EvalCallback(randomized(n_envs=1), n_eval_episodes=1, eval_freq=100, log_path=".", verbose=0)
    callbacks = [evaluation, sb3.CheckpointCallback(250, "."), SharedAdversaryCallback()]
    model = small(randomized(), verbose=1, **SEEING).learn(2048, callbacks, log_interval=None)
    assert evaluation.evaluations_timesteps == [400, 800, 1200, 1600, 2000]
    assert RobustPPO.load("rl_model_1000_steps").num_timesteps == 1000
    assert (len(real), model.num_timesteps) == (6, 2048)
    assert capsys.readouterr().out.count("Using the compiled rollout") == 1


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
def test_a_seed_repeats_a_run_and_two_calls_are_one(rollout):
    whole = small(randomized(), rollout=rollout, **SEEING).learn(512)
    halves = small(randomized(), rollout=rollout, **SEEING).learn(256).learn(256, reset_num_timesteps=False)
    assert_same_model(small(randomized(), rollout=rollout, **SEEING).learn(512), whole)
    th.testing.assert_close(halves.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=1e-5)


def test_subprocesses_learn_what_one_process_does():
    models = []
    for kind in (DummyVecEnv, SubprocVecEnv):
        options = {"vec_env_kwargs": {"start_method": "fork"}} if kind is SubprocVecEnv else {}
        env = randomized(n_envs=2, vec_env_cls=kind, **options)
        models.append(small(env, rollout="stepwise", **SEEING).learn(256))
        env.close()
    th.testing.assert_close(*(model.policy.state_dict() for model in models), rtol=0, atol=1e-4)


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
def test_the_parameter_adversary_is_shared_with_no_callback(rollout):
    ranges = {"mass": (1, 8)}  # The heavier, the sooner it falls.
    model = small(randomized(ranges=ranges, n_envs=64, adversary=1.0), rollout=rollout, learning_rate=0)
    recorder = Recorder(model)
    model.learn(8192)
    assert recorder.dumps[-1]["adversary/aim/mass"] > 5
    assert np.mean([info["parameters"]["mass"] for info in model.env.unwrapped.reset_infos]) > 5


@pytest.mark.parametrize(
    ("make_env", "settings", "reason"),
    [
        (lambda: VecMonitor(DummyVecEnv([lambda: gym.make(DRONE)])), {}, "VecMonitor"),
        (lambda: DRONE, {"use_sde": True}, "gSDE"),
        (lambda: DRONE, {"policy_kwargs": {"activation_fn": th.nn.ELU}}, "Tanh or ReLU"),
    ],
)
def test_what_is_not_compiled_goes_stepwise_and_says_why(make_env, settings, reason):
    with pytest.raises(ValueError, match=reason):
        small(make_env(), batch_size=32, rollout="compiled", **settings).learn(1)
    model = small(make_env(), batch_size=32, history=1, **settings)
    before = [copy.deepcopy(each.action_net.weight) for each in (model.policy, model.adversary)]
    model.learn(64)
    assert not any(map(th.equal, before, (model.policy.action_net.weight, model.adversary.action_net.weight)))


@pytest.mark.parametrize(
    ("policy", "make_env", "history"),
    [
        ("MultiInputPolicy", lambda: BitFlippingEnv(4), 2),
        ("MlpPolicy", lambda: IdentityEnvMultiBinary(3), 2),
        ("CnnPolicy", lambda: FakeImageEnv(screen_height=36, screen_width=36), 0),
    ],
)
def test_other_spaces_train_and_predict(policy, make_env, history):
    env = make_env()
    model = RobustPPO(policy, env, 1e-3, 16, 16, 1, history=history, contamination=0.5, seed=0).learn(32)
    assert env.action_space.contains(
        model.predict(env.reset()[0], episode_start=True)[0].astype(env.action_space.dtype)
    )


def _still(state, parameters, rng):
    pass


def _fails_late(state, action, parameters, rng):
    state[0] += 1
    return (np.nan if state[0] == parameters[0] else 1.0), False


def test_an_error_in_a_simulator_is_explained_and_training_goes_on_from_a_new_episode():
    env = Simulator(_still, _fails_late, spaces.Box(0, 1e3), spaces.Box(-1, 1), {"when": 40}, 60)
    model = small(env, batch_size=32, rollout="compiled")
    with pytest.raises(ValueError, match="reward"):
        model.learn(64)
    assert model.num_timesteps == 39
    assert model.learn(32, reset_num_timesteps=False).num_timesteps == 71


def test_nothing_is_kept_for_each_step():
    env = DummyVecEnv([lambda: DomainRandomization(gym.make(DRONE), DRONE_RANGES, adversary=0.5)] * 16)
    model = small(VecNormalize(env), batch_size=512, **SEEING).learn(40_000)
    peaks = []
    for n_steps in (10_000, 60_000):
        tracemalloc.start()
        model.learn(n_steps, reset_num_timesteps=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 100_000
