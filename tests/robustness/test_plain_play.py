"""A grid gives what a plain loop on one environment gives, whatever the environment, the wrappers and the policy."""

import itertools
import random
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces, wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust import export_onnx
from sb3_robust.envs import Simulator
from sb3_robust.robustness import choose, compare, robustness_grid

DRAGS = {"drag": (0.0, 0.5)}
ENGINE = {}
N_STEPS = 4


class Sledge(gym.Env):
    """It is pulled along for four steps, and pays its speed."""

    observation_space = spaces.Box(-100, 100, (1,))
    action_space = spaces.Box(-10, 10, (1,))

    def __init__(self):
        self.drag = 0.1
        self._body = {}

    def first_speed(self):
        return self.np_random.uniform(-1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._body.update(speed=self.first_speed(), time=0)
        return np.float32([self._body["speed"]]), {}

    def kept_share(self):
        return 1 - self.drag

    def step(self, action):
        self._body["speed"] = self.kept_share() * self._body["speed"] + float(action[0])
        self._body["time"] += 1
        return np.float32([self._body["speed"]]), self._body["speed"], False, self._body["time"] >= N_STEPS, {}


class OnSharedEngine(Sledge):
    def __init__(self):
        super().__init__()
        self._body = ENGINE


class TakesTurns(Sledge):
    def __init__(self):
        super().__init__()
        self._speeds = itertools.cycle([0, 5, -3])

    def first_speed(self):
        return next(self._speeds)


class DerivesOnce(Sledge):
    def __init__(self, drag=0.1):
        super().__init__()
        self.drag = drag
        self._kept_share = 1 - drag

    def kept_share(self):
        return self._kept_share


class NegatedInPlace(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        np.negative(result[0], out=result[0])
        return result


WRAPPERS = {
    "negated": NegatedInPlace,
    "short": partial(wrappers.TimeLimit, max_episode_steps=3),
    "rescaled": partial(wrappers.RescaleAction, min_action=np.float32(-10), max_action=np.float32(10)),
    "normalized rewards": wrappers.NormalizeReward,
    "statistics": wrappers.RecordEpisodeStatistics,
}


def linear_model(env=None):
    model = A2C("MlpPolicy", env or Sledge(), policy_kwargs={"net_arch": []}, seed=0, device="cpu")
    th.nn.init.constant_(model.policy.action_net.weight, -0.5)
    return model


total_seen = 0.0


def with_global_memory(observation):
    global total_seen
    total_seen += float(observation[0])
    return -0.1 * total_seen


def with_closure():
    seen = []

    def act(observation):
        seen.append(float(observation[0]))
        return -0.1 * sum(seen)

    return act


def with_default(observation, seen=[]):  # noqa: B006
    seen.append(float(observation[0]))
    return -0.1 * sum(seen)


class WithClassMemory:
    total = 0.0

    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, observation):
        with self.lock:
            WithClassMemory.total += float(observation[0])
        return -0.1 * self.total


class PredictsWithMemory:
    total = 0.0

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        self.total = self.total + observation.sum()
        return np.full(np.shape(observation), -0.1 * self.total), state


POLICIES = {
    "model": linear_model,
    "global": lambda: with_global_memory,
    "closure": with_closure,
    "default": lambda: with_default,
    "class": WithClassMemory,
    "predict": PredictsWithMemory,
}


def plain_mean(kind, wrapper_names, policy_name, drag, n_episodes):
    """Every policy but the model is the same integrator."""
    env = kind(drag) if kind is DerivesOnce else kind()
    env.drag = drag
    for name in wrapper_names:
        env = env if name == "normalized rewards" else WRAPPERS[name](env)
    total = 0.0
    for seed in np.random.SeedSequence(0).generate_state(n_episodes).tolist():
        observation, _ = env.reset(seed=seed)
        integral = 0.0
        is_over = False
        while not is_over:
            integral += float(observation[0])
            action = -0.5 * observation if policy_name == "model" else np.float32([-0.1 * integral])
            observation, reward, terminated, truncated, _ = env.step(action)
            total += reward
            is_over = terminated or truncated
    return total / n_episodes


@settings(max_examples=50)
@given(
    st.sampled_from([Sledge, OnSharedEngine, TakesTurns, DerivesOnce]),
    st.lists(st.sampled_from(list(WRAPPERS)), max_size=3, unique=True),
    st.sampled_from(list(POLICIES)),
)
def test_a_grid_equals_a_plain_loop(kind, wrapper_names, policy_name):
    def make_env():
        env = kind()
        for name in wrapper_names:
            env = WRAPPERS[name](env)
        return env

    grid = robustness_grid(POLICIES[policy_name](), make_env, DRAGS, 2, 4, search=False)
    expected = [plain_mean(kind, wrapper_names, policy_name, drag, 4) for drag in DRAGS["drag"]]
    assert list(grid.table["mean"]) == pytest.approx(expected, abs=1e-5)
    assert (total_seen, WithClassMemory.total, with_default.__defaults__) == (0, 0, ([],))


class Coin(Sledge):
    """One step, which pays the action."""

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), True, False, {"success": self.drag < 0.3}


@pytest.mark.parametrize("generator", [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), np.random])
def test_a_rule_draws_anew_in_each_episode_and_a_seed_repeats_it(generator):
    first, second = (
        robustness_grid(lambda _: generator.uniform(0, 1), Coin, DRAGS, 2, 100, search=False) for _ in "ab"
    )
    assert list(first.table["mean"]) == pytest.approx([0.5, 0.5], abs=0.1)
    assert first.table.equals(second.table)


def test_the_rewards_are_those_under_a_monitor():
    grid = robustness_grid(lambda _: 3, lambda: wrappers.ClipReward(Monitor(Coin()), 0, 1), DRAGS, 2, 2)
    assert (grid.worst_return, grid.mean_return) == (3, 3)


@pytest.mark.parametrize("success", [None, "success", lambda info: info["success"]])
def test_success_is_read_from_the_last_info(success):
    grid = robustness_grid(lambda _: 0, Coin, DRAGS, 3, 2, success=success)
    assert list(grid.table["success_rate"]) == [1, 1, 0]


def test_an_idle_range_is_told_from_noise_beyond_the_seed():
    noise = np.random.default_rng(0)

    class Noisy(Coin):
        colour = 1.0

        def step(self, action):
            return np.zeros(1, np.float32), self.drag + noise.normal(0, 0.05), True, False, {}

    assert robustness_grid(lambda _: 0, Noisy, DRAGS | {"colour": (0, 9)}, 2, search=False).idle == ["colour"]


def fill(state, parameters, rng):
    state[0] = 1


def leak(state, action, parameters, rng):
    state[0] = np.sqrt(state[0] - parameters[0])
    return state[0], True


@pytest.mark.parametrize("policy", [lambda _: 0, linear_model()])
def test_a_point_that_diverges_is_the_worst(policy):
    box = spaces.Box(-100, 100, (1,))
    make_env = partial(Simulator, fill, leak, box, Sledge.action_space, {"leak": 0.0})
    grid = robustness_grid(policy, make_env, {"leak": (0.0, 1.5)}, 3, 2)
    assert list(grid.table["mean"][:2]) == pytest.approx([1, 0.5])
    assert grid.worst_point == {"leak": 1.5} and np.isnan(grid.worst_return)


def test_a_network_of_nan_is_refused():
    model = linear_model()
    th.nn.init.constant_(model.policy.action_net.bias, np.nan)
    with pytest.raises(ValueError, match=r"action_net\.bias holds NaN"):
        robustness_grid(model, Sledge, DRAGS)


def test_an_exported_file_scores_as_its_model_and_is_not_wrapped_twice():
    def rescaled():
        return wrappers.RescaleAction(Sledge(), np.float32(-1), np.float32(1))

    model = linear_model(rescaled())
    export_onnx(model, "policy.onnx")
    table = compare({"model": model, "file": "policy.onnx"}, Sledge, DRAGS, points=2, n_eval_episodes=3).table
    assert list(table.loc["file"]) == pytest.approx(list(table.loc["model"]), abs=1e-3)
    with pytest.raises(ValueError, match="does the work of RescaleAction"):
        robustness_grid("policy.onnx", rescaled, DRAGS)


class Coins(VecEnv):
    """Three lanes with no Gymnasium environment inside. Each pays the action less the drag."""

    get_attr = set_attr = env_method = env_is_wrapped = None

    def __init__(self, drag=0.1):
        vars(self).update(num_envs=3, observation_space=Sledge.observation_space, action_space=Sledge.action_space)
        self._costs = np.full(3, drag)

    def reset(self):
        return np.zeros((3, 1), np.float32)

    def step_async(self, actions):
        self._rewards = actions[:, 0] - self._costs

    def step_wait(self):
        return self.reset(), self._rewards, np.ones(3, bool), [{}] * 3

    def close(self):
        pass


def test_a_batched_environment_is_scored():
    assert list(robustness_grid(lambda _: 2, Coins, DRAGS, 2, 4).table["mean"]) == [2, 1.5]


def test_a_worker_knows_the_scripts_ids(monkeypatch):
    monkeypatch.setitem(
        gym.registry,
        "Slope-v0",
        gym.envs.registration.EnvSpec("Slope-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=3),
    )
    here, elsewhere = (
        robustness_grid(lambda _: 0, lambda: gym.make("Slope-v0"), {"g": (5, 9.0)}, 2, 2, search=False, n_jobs=n_jobs)
        for n_jobs in (1, 2)
    )
    assert here.table.equals(elsewhere.table) and here.mean_return == elsewhere.mean_return


class Valley(Coin):
    def __init__(self):
        super().__init__()
        self.slopes = np.zeros(4)

    def step(self, action):
        return np.zeros(1, np.float32), self.slopes @ self.slopes + action[0] + self.np_random.normal(), True, False, {}


def test_the_mean_is_that_over_uniform_draws():
    grid = robustness_grid(lambda _: 0, Valley, {"slopes.*": (-3.0, 3.0)}, search=False)
    assert grid.mean_return == pytest.approx(4 * 3, abs=0.5)
    assert grid.mean_interval[0] < 4 * 3 < grid.mean_interval[1]


def test_gains_are_paired():
    result = compare({"old": lambda _: 0, "new": lambda _: 0.01}, Valley, {"slopes.0": (0.0, 1.0)}, search=False)
    assert list(result.gains.loc["new"]) == pytest.approx([0.01] * 6, abs=1e-6)
    assert result.best == "new" and result.is_lead_shown
    with pytest.raises(ValueError, match="print alike"):
        compare({1: lambda _: 0, "1": lambda _: 1}, Coin, DRAGS)


def test_the_advice_opens_with_a_baseline_that_has_won_and_kept_scores_follow_the_time_limit():
    def make_env():
        return wrappers.TimeLimit(Sledge(), int(np.loadtxt("limit.txt")))

    def build(make_env, seed):
        return A2C("MlpPolicy", make_env(), policy_kwargs={"net_arch": []}, seed=seed)

    options = {"points": 2, "n_seeds": 2, "n_eval_episodes": 2, "n_jobs": 1, "search": False, "folder": "runs"}
    means = []
    for n_steps in (1, 4):
        np.savetxt("limit.txt", [n_steps])
        choice = choose(
            build, make_env, None, None, 5, ranges=DRAGS, trainings=["nominal"], baseline=lambda _: 9, **options
        )
        assert choice.advice.startswith("Keep your baseline")
        means.append(list(choice.evidence["mean"]))
    assert means[0] != means[1]
