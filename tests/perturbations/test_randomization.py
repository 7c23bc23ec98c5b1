import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from helpers import Recorder
from sb3_robust.envs import Simulator
from sb3_robust.robustness import DomainRandomization, SharedAdversaryCallback, list_parameters


class Dial(gym.Env):
    """One step, which pays ``depth``."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-9, 9, (1,))
    depth, gears = 0.5, 3

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, dtype=np.float32), {"own": 1}

    def step(self, action):
        return action, self.depth + 1e-9 * len(range(self.gears)), True, False, {}


def draws(env, count, seed=0):
    rows = []
    for episode in range(count):
        rows.append(env.reset(seed=None if episode else seed)[1]["parameters"])
        env.step(env.action_space.sample())
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def test_draws_are_uniform_in_their_scales_and_independent():
    ranges = {"length": (0.125, 4, "log"), "force_mag": [2, 20], "delayed_action": (0, 2), "tau": (0.03, 0.03)}
    drawn = draws(DomainRandomization(gym.make("CartPole-v1"), ranges), 3000)
    assert stats.kstest(drawn["length"], stats.loguniform(0.125, 4).cdf).pvalue > 1e-3
    assert stats.kstest(drawn["force_mag"], stats.uniform(2, 18).cdf).pvalue > 1e-3
    assert len(counts := np.bincount(drawn["delayed_action"])) == 3 and stats.chisquare(counts).pvalue > 1e-3
    assert set(drawn["tau"]) == {0.03}
    assert stats.spearmanr(drawn["length"], drawn["force_mag"]).pvalue > 1e-3


def test_a_draw_takes_effect_and_never_compounds():
    env = DomainRandomization(gym.make("CartPole-v1"), {"length": (2, 3), "masspole": (2, 2)}, relative=True)
    factor, core = draws(env, 50)["length"][-1], env.unwrapped
    assert (core.length, core.total_mass, core.polemass_length) == (0.5 * factor, 1.2, 0.2 * 0.5 * factor)


def test_a_perturbations_level_is_drawn_and_is_never_relative():
    env = DomainRandomization(Dial(), {"action_gain": (1, 2), "observation_bias": (-1, 0)}, relative=True)
    for seed in range(3):
        _, info = env.reset(seed=seed)
        expected = info["parameters"]["action_gain"] + info["parameters"]["observation_bias"]
        assert (env.step(np.ones(1, dtype=np.float32))[0][0], info["own"]) == (pytest.approx(expected), 1)


def test_a_parameter_of_the_environment_keeps_its_name():
    def step(state, action, parameters, rng):
        return parameters[0], True

    def reset(state, parameters, rng):
        state[0] = 0

    env = Simulator(reset, step, spaces.Discrete(1), spaces.Discrete(1), {"action_noise": 0})
    env = DomainRandomization(env, {"action_noise": (7, 7)})
    env.reset()
    assert env.step(0)[1] == 7


def test_it_is_seeded_by_reset_and_leaves_the_environments_stream_alone():
    env, plain = DomainRandomization(Dial(), {"depth": (0, 1)}, adversary=0.5), gym.make("CartPole-v1")
    first, again, other = (draws(env, 60, seed)["depth"] for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    env = DomainRandomization(gym.make("CartPole-v1"), {"length": (1, 2), "action_slip": (0, 1)})
    for seed in (0, None, None):
        np.testing.assert_array_equal(env.reset(seed=seed)[0], plain.reset(seed=seed)[0])
    assert str(gym.make(env.spec)) == str(env)


def test_a_lone_adversary_starts_after_five_episodes_and_aims_low_with_its_probability():
    uniform, hostile, mixed = (
        draws(DomainRandomization(Dial(), {"depth": (10, 20)}, adversary=share), 1000)["depth"] for share in (0, 1, 0.5)
    )
    assert hostile[:5].tolist() == uniform[:5].tolist() and hostile[5:20].mean() < 12
    assert hostile[100:].max() < 10.5 and (mixed[100:] > 15).mean() == pytest.approx(0.25, abs=0.04)


class Corner(Dial):
    """A noisy return, which is lowest where ``depth`` is low and ``width`` is high."""

    width = 0.5

    def step(self, action):
        return action, self.depth - self.width + self.np_random.normal(0, 0.3), True, False, {}

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset()


def test_a_shared_adversary_reaches_the_corner_alike_in_any_process_and_logs_its_aim(monkeypatch):
    monkeypatch.setattr("sb3_robust.base.shared_adversary.STEPS_BETWEEN_HARD_POINTS", 100)
    keywords, found = {"ranges": {"depth": (0, 1), "width": (0, 1)}, "adversary": 0.5}, []
    for kind in (DummyVecEnv, SubprocVecEnv):
        env = make_vec_env(Corner, 2, vec_env_cls=kind, wrapper_class=DomainRandomization, wrapper_kwargs=keywords)
        recorder = Recorder(model := PPO("MlpPolicy", env, n_steps=256, n_epochs=1, seed=0))
        model.learn(1024, SharedAdversaryCallback())
        actions = np.zeros((2, 1), dtype=np.float32)
        found.append([tuple(env.reset_infos[0]["parameters"].values()) for _ in range(200) if env.step(actions)])
        env.close()
    assert found[0] == found[1]
    assert np.mean([depth < 0.1 and width > 0.9 for depth, width in found[0]]) > 0.3
    logged = recorder.dumps[-1]
    assert (
        logged["adversary/aim/depth"] < 0.1 < 0.9 < logged["adversary/aim/width"] and logged["adversary/return"] < -0.8
    )
    with pytest.raises(ValueError, match="adversary above 0"):
        PPO("MlpPolicy", Dial()).learn(1, SharedAdversaryCallback())


class Logbook(gym.Wrapper):
    """It shows the action that it was last given."""

    def step(self, action):
        self.arrived, *rest = self.env.step(action)
        return action, *rest


def test_faults_act_beneath_the_users_own_wrappers():
    frames = DomainRandomization(gym.wrappers.FrameStackObservation(Dial(), 3), {"observation_noise": (1, 1)})
    frames.reset(seed=0)
    before, after = (frames.step(np.float32([0]))[0] for _ in range(2))
    assert after[:2].tolist() == before[1:].tolist() and after[2] != before[2]
    env = DomainRandomization(logbook := Logbook(Dial()), {"action_gain": (2, 2)})
    env.reset(seed=0)
    assert (env.step(np.float32([1]))[0], logbook.arrived) == (1, 2)
    one_hot = DomainRandomization(gym.wrappers.FlattenObservation(gym.make("Taxi-v4")), {"action_slip": (0, 1)})
    assert one_hot.reset(seed=0)[0].sum() == 1


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_each_environment_of_a_vec_env_draws_its_own(kind):
    wrapper = {"wrapper_class": DomainRandomization, "wrapper_kwargs": {"ranges": {"body_mass.pole": (1, 31)}}}
    env = make_vec_env("InvertedPendulum-v5", 2, seed=0, vec_env_cls=kind, **wrapper)
    env.reset()
    alone = DomainRandomization(gym.make("InvertedPendulum-v5"), **wrapper["wrapper_kwargs"])
    assert [info["parameters"] for info in env.reset_infos] == [
        alone.reset(seed=each)[1]["parameters"] for each in (0, 1)
    ]
    assert list_parameters(alone)["body_mass.pole"] == env.reset_infos[1]["parameters"]["body_mass.pole"]
    assert PPO("MlpPolicy", env, n_steps=32).learn(64).num_timesteps == 64
    env.close()


@pytest.mark.parametrize(
    ("ranges", "cause"),
    [
        ({"length": (2, 1)}, "length is reversed"),
        ({"length": (1, np.inf)}, "length must be a finite"),
        ({"force_mag": (-1e308, 1e308)}, "force_mag is too wide"),
        ({"length": (0, 1)}, "length must stay above 0"),
        ({"force_mag": (0, 1, "log")}, "force_mag is .log."),
        ({"length": (1, 2, "normal")}, "word after the range of length"),
        ({"length": (0.5, 2, "int")}, "length holds whole numbers"),
        ({"length": 2}, r"length must be \(low, high\)"),
        ({"action_slip": (0, 1.5)}, "action_slip is impossible"),
        ({"action_noise": (0, 1)}, "action_noise is impossible.*Box"),
        ({"action_slpi": (0, 1)}, "no parameter 'action_slpi'.*action_slip"),
        ({}, "must be a dict"),
    ],
)
def test_a_bad_range_is_refused_by_name_and_changes_nothing(ranges, cause):
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match=cause):
        DomainRandomization(env, ranges and {"gravity": (1, 2), **ranges})
    assert list_parameters(env) == list_parameters("CartPole-v1")


@pytest.mark.parametrize(("words", "share_of_ones"), [((), 0.25), (("log",), np.log(2) / np.log(5))])
def test_a_count_needs_a_range_of_whole_numbers(words, share_of_ones):
    with pytest.raises(ValueError, match=r'gears is a whole number.*"int".*"float"'):
        DomainRandomization(Dial(), {"gears": (1, 4, *words)})
    whole = np.array(draws(DomainRandomization(Dial(), {"gears": (1, 4, "int", *words)}), 1000)["gears"])
    assert set(whole) == {1, 2, 3, 4} and np.mean(whole == 1) == pytest.approx(share_of_ones, abs=0.05)
    assert DomainRandomization(Dial(), {"gears": (1, 4, "float", *words)}).reset(seed=0)[1]["parameters"]["gears"] % 1


def test_a_pattern_reaches_into_a_large_dict_of_names():
    dial = Dial()
    dial.loads = {f"leg{number}": 0.5 for number in range(300)}
    DomainRandomization(dial, {"loads.*": (2, 3)}).reset(seed=0)
    assert min(dial.loads.values()) >= 2
