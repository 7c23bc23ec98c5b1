import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from helpers import TINY, Recorder, assert_same_model, make, tiny
from sb3_robust import RobustSAC
from sb3_robust.sac.worst_action import worst_action


class Flat(gym.Env):
    """One state that never ends, and a reward that is linear in the action."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, slopes=(1.0,), low=-1.0, high=1.0):
        self.slopes, self.action_space, self.played = np.array(slopes), spaces.Box(low, high, np.shape(slopes)), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.played.append(action)
        return np.zeros(1, np.float32), float((self.slopes * action).sum()), False, False, {}


def set_linear_critics(critic, *rows):
    """Each row is a critic's weights for the observation and the action, and then its bias."""
    for network, row in zip(critic.q_networks, rows, strict=True):
        network.load_state_dict({"0.weight": th.tensor([row[:-1]]).float(), "0.bias": th.tensor(row[-1:]).float()})


def linear_sac(env, **settings):
    return tiny(RobustSAC, env, policy_kwargs={"net_arch": []}, **settings)


@pytest.mark.parametrize(
    ("n_envs", "settings", "robust"),
    [
        (1, {}, {}),
        (3, {"use_sde": True, "ent_coef": 0.1}, {"uncertainty_set": "global"}),
        (1, {"n_steps": 3, "gradient_steps": 2, "action_noise": NormalActionNoise(np.zeros(3), np.ones(3))}, {}),
    ],
)
def test_without_robustness_it_is_sac_bit_for_bit(n_envs, settings, robust):
    def learn(algorithm, **more):
        env = make_vec_env(lambda: gym.wrappers.TimeLimit(Flat([1, 2, 3]), 7), n_envs)
        return make(algorithm, env, policy_kwargs={"net_arch": [8]}, **TINY, **settings, **more).learn(
            90, log_interval=1
        )

    assert_same_model(learn(RobustSAC, contamination=0, **robust), learn(SAC))


@pytest.mark.parametrize(
    ("uncertainty_set", "any_terminated", "targets"),
    [
        # At s' = 4 the critics are 4 + 2 a + b and 5 - a + 2 b. The policy plays (0, 0), worth 4 by the lower one.
        # Their mean is lowest at (-1, -1), where they say 1 and 4. Yet the lowest single value would be elsewhere.
        ("action", True, [1 + 0.5 * (0.75 * 4 + 0.25 * 1), 3]),
        # W is the first state's 2: the terminal state's -9 does not count. Or else it is 0.
        ("global", False, [1 + 0.5 * (0.75 * 4 + 0.25 * 2), 3 + 0.5 * 0.25 * 2]),
        ("global", True, [1 + 0.5 * 0.75 * 4, 3]),
    ],
)
@pytest.mark.parametrize("ent_coef", [0.0, 0.5])
def test_the_target_of_a_batch_worked_out_on_paper(uncertainty_set, any_terminated, targets, ent_coef, monkeypatch):
    model = linear_sac(Flat([1, 1]), gamma=0.5, contamination=0.25, uncertainty_set=uncertainty_set, ent_coef=ent_coef)
    set_linear_critics(model.critic_target, [1, 2, 1, 0], [1, -1, 2, 1])
    model._any_terminated = any_terminated
    Recorder(model)
    # The policy plays (0, 0), with a log-probability of -2: an entropy bonus of 2 * ent_coef.
    model.actor.action_log_prob = lambda states: (0 * model.actor(states), th.full((len(states),), -2.0))
    states, rewards, reached, dones = th.tensor([[2.0, 6], [1, 3], [4, -9], [0, 1]]).unsqueeze(2)
    model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(states, th.zeros(2, 2), reached, dones, rewards)
    seen, loss = [], th.nn.functional.mse_loss
    monkeypatch.setattr(th.nn.functional, "mse_loss", lambda found, wanted: seen.append(wanted) or loss(found, wanted))
    model.train(1, 2)
    bonus = (
        2 * ent_coef * 0.5 * (np.array([0.75, 0]) + (0.25 if uncertainty_set == "global" and not any_terminated else 0))
    )
    assert seen[0].ravel().tolist() == (targets + bonus).tolist()


def test_the_adversary_picks_by_the_mean_of_the_critics_and_is_valued_by_the_lower():
    critic = linear_sac(Flat()).critic
    set_linear_critics(critic, [0, 3, 5], [0, -2, 0])
    assert [each.item() for each in worst_action(critic, th.zeros(1, 1))] == [-1, 2]


@pytest.mark.parametrize("n_dimensions", [3, 17, 100])
@pytest.mark.parametrize("has_own_forward", [False, True])
def test_in_many_dimensions_four_corners_are_tried_and_a_linear_critics_worst_is_found(n_dimensions, has_own_forward):
    class Flipped(ContinuousCritic):
        def forward(self, observations, actions):
            return super().forward(observations, -actions)

    slopes = np.random.default_rng(0).normal(size=n_dimensions)
    critic, n_rows = linear_sac(Flat(slopes)).critic, []
    set_linear_critics(critic, *[[0, *slopes, 0]] * 2)
    critic.__class__ = Flipped if has_own_forward else ContinuousCritic
    critic.qf1.register_forward_hook(lambda _, inputs, values: n_rows.append(len(values)))
    actions, values = worst_action(critic, th.zeros(5, 1))
    assert (actions.numpy() == np.sign(slopes) * (1 if has_own_forward else -1)).all()
    assert values.detach().numpy() == pytest.approx(-np.abs(slopes).sum(), rel=1e-5)
    assert sum(n_rows) == 5 * (9 if has_own_forward else 4)  # An own forward runs both critics each time.


def test_with_two_action_dimensions_the_critics_end_at_the_robust_value():
    """The best action pays 1.5 and the worst -1.5. So V = ((1 - R) 1.5 - R 1.5) / (1 - gamma), and Q = r + gamma V."""
    settings = {"gamma": 0.5, "contamination": 0.3, "ent_coef": 0.0, "tau": 0.2, "batch_size": 32, "train_freq": 1}
    model = linear_sac(make_vec_env(lambda: Flat([1, -0.5]), 2), learning_rate="lin_0.15", **settings).learn(800)
    robust, corners = (0.7 * 1.5 - 0.3 * 1.5) / 0.5, th.tensor(list(itertools.product((-1.0, 1.0), repeat=2)))
    for q_values in model.critic(th.zeros(4, 1), corners):
        assert q_values.detach().ravel() == pytest.approx(np.array([-0.5, -1.5, 1.5, 0.5]) + 0.5 * robust, abs=0.05)
    assert model.predict_values([0.0]) == pytest.approx(robust, abs=0.05)  # SAC's would be 3.


@pytest.mark.parametrize(
    ("settings", "share"), [({}, 0.3), ({"adversary_plays": False}, 0), ({"uncertainty_set": "global"}, 0)]
)
def test_the_adversary_plays_the_worst_corner_and_that_is_what_is_stored(settings, share):
    env = make_vec_env(lambda: Flat([1, -1], 0.1, 0.7), 5)
    model = linear_sac(env, contamination=0.3, gradient_steps=0, **settings)
    set_linear_critics(model.critic_target, *[[0, 1, -1, 0]] * 2)
    model.learn(500)
    played = np.stack([each.unwrapped.played for each in env.envs], axis=1)
    assert (played == np.float32([0.1, 0.7])).all(axis=2).mean() == pytest.approx(share, abs=0.06 if share else 0)
    assert model.policy.unscale_action(model.replay_buffer.actions) == pytest.approx(played, abs=1e-6)


def normalized():
    return VecNormalize(make_vec_env(lambda: gym.make("Hopper-v5", max_episode_steps=5), 2), norm_reward=False)


@pytest.mark.parametrize("uncertainty_set", ["action", "global"])
@pytest.mark.parametrize(
    ("policy", "make_env", "options"),
    [
        (
            "CnnPolicy",
            lambda: FakeImageEnv(screen_height=36, screen_width=36, discrete=False),
            {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        ),
        ("MultiInputPolicy", lambda: SimpleMultiObsEnv(random_start=False, discrete_actions=False), {}),
        ("MultiInputPolicy", lambda: BitFlippingEnv(3, continuous=True), {"replay_buffer_class": HerReplayBuffer}),
        ("MlpPolicy", normalized, {"use_sde": True, "use_sde_at_warmup": True, "ent_coef": "auto_0.1"}),
    ],
    ids=["cnn", "dict", "her", "gsde"],
)
def test_every_kind_trains_saves_loads_and_goes_on(policy, make_env, options, uncertainty_set):
    layout = {"net_arch": [8], "share_features_extractor": policy == "CnnPolicy"}
    settings = TINY | options | {"uncertainty_set": uncertainty_set, "contamination": 0.4, "buffer_size": 60}
    model = RobustSAC(policy, make_env(), seed=0, policy_kwargs=dict(layout), **settings)
    observation = model.env.reset()
    before = model.predict_values(observation)
    model.learn(40, log_interval=1).save("model")
    model.save_replay_buffer("buffer")
    loaded = RobustSAC.load("model", make_env(), policy_kwargs=layout)
    assert (loaded.predict_values(observation) == model.predict_values(observation)).all()
    assert (loaded.predict_values(observation) != before).all() and loaded.log_ent_coef == model.log_ent_coef
    loaded.load_replay_buffer("buffer")
    assert loaded.learn(20, reset_num_timesteps=False)._n_updates > model._n_updates


@pytest.mark.parametrize(("uncertainty_set", "n_dimensions"), [("action", 1), ("action", 3), ("global", 1)])
def test_every_tensor_is_made_on_the_models_device(uncertainty_set, n_dimensions, monkeypatch):
    """The meta device computes nothing, but refuses to mix with a tensor that was left on the CPU."""
    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", False)
    model = tiny(RobustSAC, Flat([1] * n_dimensions), uncertainty_set=uncertainty_set, device="meta")
    model.replay_buffer.pos = 5
    samples = model._robust_batch(model.replay_buffer, 8)
    assert {each.device.type for each in samples} == {"meta"}


class Normalizing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.layer = th.nn.BatchNorm1d(3)

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.parametrize("uncertainty_set", ["action", "global"])
def test_the_adversary_leaves_the_batch_statistics_alone(uncertainty_set):
    def counts(**settings):
        model = tiny(RobustSAC, policy_kwargs={"features_extractor_class": Normalizing}, **settings).learn(30)
        return [each.features_extractor.layer.num_batches_tracked for each in (model.actor, model.critic)]

    assert counts(uncertainty_set=uncertainty_set) == counts(contamination=0) == [4, 4]


def test_it_starts_from_a_trained_sac():
    ordinary = make(SAC, "Pendulum-v1", policy_kwargs={"net_arch": [8]}, **TINY).learn(30)
    ordinary.save("sac")
    model = RobustSAC.load("sac", "Pendulum-v1", contamination=0.3)
    assert_same_model(model, ordinary)
    assert model.log_ent_coef == ordinary.log_ent_coef != 0
    model.learn(30).save("robust")
    assert (RobustSAC.load("robust").contamination, RobustSAC.load("sac").contamination) == (0.3, 0)


def test_a_fixed_entropy_weight_can_be_overridden_but_not_assigned_or_set_free():
    model = tiny(RobustSAC, ent_coef=0.5)
    model.save("model")
    assert RobustSAC.load("model", ent_coef=0.25, target_entropy="auto").ent_coef_tensor == 0.25
    for overrides in ({"ent_coef": "auto"}, {"use_sde": True}):
        with pytest.raises(ValueError, match="on loading"):
            RobustSAC.load("model", **overrides)
    with pytest.raises(ValueError, match="ent_coef cannot change"):
        model.ent_coef = 0.1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_steps": 3}, "adversary's turns"),
        ({"uncertainty_set": "kl", "radius": 0.1}, "outcomes"),
        ({"uncertainty_set": "adjacent"}, "RobustQLearning"),
        ({"radius": 0.1}, "not a radius"),
        ({"use_masking": True}, "does not take 'use_masking'"),
        ({"adversary_plays": "no"}, "adversary_plays"),
        ({"ent_coef": "auto_-1"}, "ent_coef"),
        ({"ent_coef": "Auto"}, "ent_coef"),
        ({"target_entropy": np.nan}, "target_entropy"),
    ],
)
def test_bad_settings_and_overrides_are_named(options, cause):
    tiny(RobustSAC).save("model")
    for use in (lambda: tiny(RobustSAC, **options), lambda: RobustSAC.load("model", **options)):
        with pytest.raises((ValueError, TypeError), match=cause):
            use()


@pytest.mark.parametrize("high", [np.inf, -1.0])
def test_a_box_with_no_corners_to_tell_apart_is_refused(high):
    with pytest.raises(ValueError, match="finite bounds"):
        tiny(RobustSAC, Flat(high=high))
