import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from helpers import UNIFORM, OwnVecEnv, Recorder, Scripted, make, masked_arrays
from sb3_robust import RobustDQN
from sb3_robust.base.migrations import FORMAT_VERSION
from sb3_robust.dqn import legal_actions
from sb3_robust.dqn.target import Batch, robust_targets
from sb3_robust.kernels.sets import make_set
from sb3_robust.planning import FiniteMDP, solve
from sb3_robust.robustness import ActionSlip, robustness_curve

SMALL = {"buffer_size": 2000, "learning_starts": 40, "target_update_interval": 50, "policy_kwargs": {"net_arch": [16]}}
MDP = FiniteMDP.from_arrays(**masked_arrays(0, n_actions=4), max_episode_steps=4)


def small(env, **settings):
    return make(RobustDQN, env, **SMALL | settings)


def assert_same_weights(left, right):
    np.testing.assert_equal(
        *({name: each.numpy() for name, each in model.policy.state_dict().items()} for model in (left, right))
    )


@pytest.mark.parametrize(
    ("uncertainty_set", "n_envs", "n_steps"), [("action", 1, 1), ("global", 3, 1), ("action", 1, 3)]
)
def test_without_robustness_it_is_dqn_bit_for_bit(uncertainty_set, n_envs, n_steps):
    def learn(algorithm, **settings):
        env = make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 15})
        return make(algorithm, env, n_steps=n_steps, learning_rate=0.01, **SMALL, **settings).learn(500)

    ordinary = learn(DQN)
    assert_same_weights(learn(RobustDQN, contamination=0, double=False, uncertainty_set=uncertainty_set), ordinary)


@pytest.mark.parametrize(
    ("uncertainty_set", "double", "masked", "any_terminated", "expected"),
    [
        ("action", False, False, True, [1 + 0.5 * (0.75 * 8 + 0.25 * 2), 3]),
        ("action", True, False, True, [1 + 0.5 * (0.75 * 4 + 0.25 * 8), 3]),
        ("action", False, True, True, [1 + 0.5 * (0.75 * 8 + 0.25 * 4), 3]),
        ("action", True, True, True, [1 + 0.5 * (0.75 * 4 + 0.25 * 8), 3]),
        # W is 7, the first state's value: the terminal state's -9 does not count. Or else it is 0.
        ("global", False, False, False, [1 + 0.5 * (0.75 * 8 + 0.25 * 7), 3 + 0.5 * 0.25 * 7]),
        ("global", False, True, False, [1 + 0.5 * (0.75 * 8 + 0.25 * 6), 3 + 0.5 * 0.25 * 6]),
        ("global", True, False, False, [1 + 0.5 * (0.75 * 4 + 0.25 * 4), 3 + 0.5 * 0.25 * 4]),
        ("global", False, False, True, [1 + 0.5 * 0.75 * 8, 3]),
    ],
)
def test_the_target_of_a_batch_worked_out_on_paper(uncertainty_set, double, masked, any_terminated, expected):
    target = th.tensor([[7.0, 6.0, 5.0], [2.0, 4.0, 8.0], [-9.0, -9.0, -9.0]])
    online = th.tensor([[0.0, 1.0, 0.0], [1.0, 2.0, 0.0], [0.0, 0.0, 0.0]])
    masks = th.tensor([[False, True, True]] * 2) if masked else None
    states = th.tensor([0, 1])
    batch = Batch(states, masks, th.tensor([[1.0], [3.0]]), states + 1, masks, th.tensor([[0.0], [1.0]]), 0.5)
    chooser = online.__getitem__ if double else None
    found, _ = robust_targets(target.__getitem__, chooser, batch, make_set(uncertainty_set, 0.25), any_terminated)
    assert found.ravel().tolist() == expected


def test_a_state_and_the_next_are_each_valued_under_their_own_mask():
    q_values, first, second = th.tensor([[1.0, 5.0], [4.0, 8.0]]), th.tensor([0]), th.tensor([1])
    zero, masks = th.zeros(1, 1), th.tensor([[True, False]])
    batch = Batch(first, masks, zero, second, ~masks, zero, 0.5)
    found, _ = robust_targets(q_values.__getitem__, None, batch, make_set("global", 0.25), False)
    assert found.item() == 0.5 * (0.75 * 8 + 0.25 * 1)


@pytest.mark.parametrize(("terminated", "worst"), [(True, 0), (False, 5)])
def test_an_ending_in_a_loaded_buffer_is_open_to_the_adversary(terminated, worst):
    small(Scripted([(1, 0.0, terminated, True)]), train_freq=1).learn(1).save_replay_buffer("buffer")
    model = small(Scripted([]), uncertainty_set="global", policy_kwargs={"net_arch": []})
    model.q_net_target.load_state_dict({"q_net.0.weight": th.zeros(1, 3), "q_net.0.bias": th.tensor([5.0])})
    recorder = Recorder(model)
    model.load_replay_buffer("buffer")
    model.learn(0).train(1)
    model.dump_logs()
    assert recorder.dumps[-1]["robust/worst_value"] == worst


@pytest.mark.parametrize("uncertainty_set", ["action", "global"])
def test_it_ends_far_nearer_the_robust_values_than_the_ordinary_ones(uncertainty_set):
    settings = {"gamma": 0.8, "contamination": 0.4, "uncertainty_set": uncertainty_set}
    options = {"buffer_size": 20_000, "batch_size": 256, "train_freq": 1, "target_update_interval": 200, **UNIFORM}
    env = make_vec_env(MDP.to_env, 10)
    model = small(env, learning_rate="lin_0.05", **settings, **options, policy_kwargs={"net_arch": []}).learn(12_000)
    counted = MDP.action_mask & MDP.live[:, np.newaxis]
    learned = model.predict_q_values(np.arange(6))
    robust, ordinary = (
        np.abs(learned[counted] - each.q_values[counted]).mean()
        for each in (solve(MDP, **settings), solve(MDP, 0.8, 0))
    )
    assert robust < ordinary / 4
    assert np.isneginf(learned[~MDP.action_mask]).all()


@pytest.mark.parametrize(
    ("policy", "make_env", "options"),
    [
        (
            "CnnPolicy",
            lambda: FakeImageEnv(screen_height=36, screen_width=36, discrete=True),
            {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        ),
        (
            "MultiInputPolicy",
            lambda: SimpleMultiObsEnv(random_start=False),
            {"uncertainty_set": "global", "buffer_size": 100},
        ),
        ("MultiInputPolicy", lambda: BitFlippingEnv(3), {"replay_buffer_class": HerReplayBuffer}),
    ],
    ids=["cnn", "dict", "her"],
)
def test_every_policy_trains_saves_and_loads(policy, make_env, options):
    model = RobustDQN(policy, make_env(), seed=0, **SMALL | options)
    observation, recorder = make_env().reset(seed=0)[0], Recorder(model)
    before = model.predict_q_values(observation)
    model.learn(60, log_interval=1).dump_logs()
    assert {"robust/start_value", "robust/worst_value"} <= {key for dump in recorder.dumps for key in dump}
    model.save("model")
    loaded = RobustDQN.load("model", env=make_env())
    assert_same_weights(loaded, model)
    q_values = loaded.predict_q_values(observation)
    assert (q_values != before).any()
    slip = 0.1 * (loaded.uncertainty_set == "action")
    assert loaded.predict_values(observation) == pytest.approx(
        (1 - slip) * q_values.max() + slip * q_values.min(), abs=1e-6
    )


def test_every_tensor_is_made_on_the_models_device():
    """The meta device computes nothing, but refuses to mix with a tensor that was left on the CPU."""
    for uncertainty_set in ("action", "global"):
        model = small(MDP.to_env(), uncertainty_set=uncertainty_set).learn(30)
        model.policy.to("meta")
        model.replay_buffer.device = th.device("meta")
        assert model._loss(model.replay_buffer.sample(8))[0].device.type == "meta"


def test_masks_are_kept_in_the_replay_buffer_and_remembered():
    model = small(MDP.to_env()).learn(200)
    model.save("model")
    model.save_replay_buffer("buffer")
    loaded = RobustDQN.load("model", env=MDP.to_env())
    loaded.load_replay_buffer("buffer")
    buffer = loaded.learn(50, reset_num_timesteps=False).replay_buffer
    stored, goes_on = buffer.actions[:250, 0], (buffer.dones == buffer.timeouts)[:250, 0]
    assert buffer.timeouts.any()
    assert (stored[:, 1:5] == MDP.action_mask[buffer.observations[:250].ravel()]).all()
    assert (stored[:, 5:] == MDP.action_mask[buffer.next_observations[:250].ravel()])[goes_on].all()
    for deterministic in (True, False):
        evaluate_policy(RobustDQN.load("model"), make_vec_env(MDP.to_env), 20, deterministic)
    assert np.isfinite(robustness_curve(loaded, MDP.to_env, ActionSlip, [0.5], 20).means).all()


def test_nothing_is_learned_from_a_step_whose_last_mask_is_lost():
    def never_acted_from():
        return ActionMasker(Scripted([(1, 5.0, False, True)] * 60, n_actions=2), lambda _: [True, False])

    model = small(OwnVecEnv([never_acted_from])).learn(60)
    assert model._n_updates == 5
    assert_same_weights(model, small(OwnVecEnv([never_acted_from])))


def test_it_reads_masks_from_the_infos_when_asked():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    model = small(Strict(gym.make("Taxi-v4", max_episode_steps=9)), use_masking=True)
    model.learn(100, lambda *_: model.num_timesteps < 77).learn(60, reset_num_timesteps=False)
    assert model.num_timesteps == 137


def test_it_starts_from_a_trained_dqn():
    ordinary = make(DQN, "CartPole-v1", **SMALL).learn(100)
    ordinary.save("dqn")
    model = small("CartPole-v1", seed=1)
    model.set_parameters("dqn")
    loaded = RobustDQN.load("dqn", env="CartPole-v1", contamination=0.3)
    for each in (model, loaded):
        assert_same_weights(each, ordinary)
    loaded.learn(60).save("robust")
    saved = json.loads(zipfile.ZipFile("robust.zip").read("data"))
    assert [saved[key] for key in ("algorithm", "format_version", "contamination")] == [
        "RobustDQN",
        FORMAT_VERSION,
        0.3,
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_steps": 3}, "adversary's turns"),
        ({"uncertainty_set": "adjacent"}, "RobustQLearning"),
        ({"contamination": 2}, "contamination"),
        ({"contamnation": 0.2}, "Did you mean 'contamination'"),
        ({"double": "yes"}, "double"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_settings_and_overrides_are_named(options, cause):
    small("CartPole-v1").save("model")
    for use in (lambda: small("CartPole-v1", **options), lambda: RobustDQN.load("model", **options)):
        with pytest.raises((ValueError, TypeError), match=cause):
            use()


def test_actions_that_do_not_start_at_zero_are_refused():
    env = gym.make("CartPole-v1")
    env.action_space = spaces.Discrete(2, start=1)
    with pytest.raises(ValueError, match="from 0"):
        small(env)


class NoisyExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = th.nn.Sequential(th.nn.BatchNorm1d(4), th.nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("uncertainty_set", ["action", "global"])
def test_picking_the_targets_actions_leaves_the_batch_statistics_alone(uncertainty_set):
    layout = {"features_extractor_class": NoisyExtractor}
    model = small("CartPole-v1", uncertainty_set=uncertainty_set, policy_kwargs=layout).learn(80)
    assert model.q_net.features_extractor.layers[0].num_batches_tracked == model._n_updates == 10


@pytest.mark.parametrize(("saved", "asked"), [(3, 1), (1, 3), (3, 5), (3, 3)])
def test_n_steps_and_gamma_reach_the_buffer_on_loading(saved, asked):
    make(DQN, "CartPole-v1", n_steps=saved, **SMALL).save("dqn")
    model = RobustDQN.load("dqn", "CartPole-v1", n_steps=asked, gamma=0.5, contamination=0.1 * (asked == 1))
    assert (getattr(model.replay_buffer, "n_steps", 1), getattr(model.replay_buffer, "gamma", 0.5)) == (asked, 0.5)


def test_frames_stacked_outside_vec_normalize_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="outer wrapper"):
        small(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1"), norm_reward=False), 2)).learn(1)


def test_in_a_vast_space_only_the_latest_masks_are_remembered(monkeypatch):
    monkeypatch.setattr(legal_actions, "N_RECENT_STATES", 5)
    for n_values, n_remembered in ((30, 20), (1000, 5)):
        steps = [(np.array([each, 0]), 0.0, False, False) for each in range(1, 21)]
        env = Scripted(steps, spaces.MultiDiscrete([n_values] * 2), n_actions=2, start=np.array([0, 0]))
        model = small(ActionMasker(env, lambda _: [False, True])).learn(20)
        assert len(model._remembered) == n_remembered
        assert np.isneginf(model.predict_q_values([19, 0])[0])
    with pytest.raises(ValueError, match="knows no mask"):
        model.predict([0, 0])


def test_assigned_exploration_and_train_freq_take_effect():
    settings = {"exploration_final_eps": 0.5, "exploration_fraction": 0.8, "train_freq": 8}
    expected, model = small("CartPole-v1", **settings).learn(80), small("CartPole-v1")
    vars(model).update(settings)
    assert_same_weights(model.learn(80), expected)
    assert model.exploration_rate == 0.5


def test_a_loss_of_nan_stops_training_before_the_weights_are_spoiled():
    model = small("CartPole-v1").learn(40)
    model.replay_buffer.rewards[:] = np.nan
    with pytest.raises(ValueError, match="loss is nan"):
        model.train(1)
    assert_same_weights(model, small("CartPole-v1"))
