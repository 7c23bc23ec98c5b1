"""Environments that we did not write: each is learned rightly, or refused by name."""

import io
import os
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor, VecNormalize

from helpers import ALGORITHMS, Scripted, linear, make, run, tabular
from sb3_robust import RobustQLearning
from sb3_robust.robustness import ActionSlip, robustness_curve

both = pytest.mark.parametrize("algorithm", ALGORITHMS)


class FarLine(gym.Env):
    """Reach 1004 from 1000 or from 1008, in four steps at best."""

    observation_space, action_space = spaces.Box(1000, 1008, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.choice([1000, 1008])
        return np.float32([self.place]), {}

    def step(self, action):
        self.place = np.clip(self.place + 2 * action - 1, 1000, 1008)
        return np.float32([self.place]), -1.0, bool(self.place == 1004), False, {}


def far_line():
    return gym.wrappers.TimeLimit(FarLine(), 30)


@both
def test_under_vecnormalize_bounds_fit_the_scores_and_are_saved(algorithm):
    env = VecNormalize(make_vec_env(far_line, seed=0), norm_reward=False)
    make(algorithm, env, contamination=0).learn(6000).save("model")
    assert robustness_curve(algorithm.load("model"), far_line, ActionSlip, [0], 20).means == [-4]
    with pytest.raises(ValueError, match="z-scores"):
        algorithm.load("model", env=far_line()).learn(1)


def test_a_part_that_vecnormalize_leaves_raw_keeps_its_own_bounds():
    space = spaces.Dict(scored=spaces.Box(0, 1, (1,)), raw=spaces.Box(0, 100, (1,)))
    near, far = ({"scored": np.float32([0]), "raw": np.float32([raw])} for raw in (60, 90))
    env = DummyVecEnv([lambda: Scripted([(far, 0.0, False, False), (near, 1.0, True, False)], space, start=near)])
    model = tabular(VecNormalize(env, norm_reward=False, norm_obs_keys=["scored"]), contamination=0).learn(2)
    assert [model.predict_values(each) for each in (near, far)] == [0, 1]


class Reusing(gym.Env):
    """Counts 0, 1, 2 in one array and one dict, pays 1 for a step from 2, and is cut off after three steps."""

    action_space = spaces.Discrete(1)

    def __init__(self, kind):
        self.count, self.info, part = np.zeros(1, np.int64), {}, spaces.MultiDiscrete([3])
        self.observation_space, self.observation = {
            "array": (part, self.count),
            "dict": (spaces.Dict(count=part), {"count": self.count}),
            "tuple": (spaces.Tuple([part]), (self.count,)),
        }[kind]

    def reset(self, *, seed=None, options=None):
        self.count[:], self.age = 0, 0
        self.info.clear()
        return self.observation, self.info

    def step(self, action):
        reward, self.age = float(self.count[0] == 2), self.age + 1
        self.count[:] = min(self.count[0] + 1, 2)
        return self.observation, reward, False, self.age == 3, self.info


@pytest.mark.parametrize("kind", ["array", "dict", "tuple"])
@pytest.mark.parametrize("callback", [None, lambda *_: True], ids=["unwatched", "watched"])
@pytest.mark.parametrize(
    "vectorize",
    [
        DummyVecEnv,
        lambda makers: SubprocVecEnv(makers, "fork"),
        lambda makers: VecNormalize(DummyVecEnv(makers), norm_obs=False, norm_reward=False),
    ],
    ids=["here", "subprocess", "wrapped"],
)
def test_a_reused_array_is_learned_rightly(kind, callback, vectorize):
    env = vectorize([lambda: Reusing(kind)])
    if isinstance(env, VecNormalize) and kind == "tuple":
        env = VecMonitor(env.venv)  # VecNormalize takes no tuples.
    model = tabular(env, gamma=0.5, contamination=0, learning_rate=1).learn(150, callback, log_interval=None)
    env.close()
    assert model.policy.q_table.ravel().tolist() == pytest.approx([0.5, 1, 2])


@pytest.mark.parametrize("name", ["total_steps", "_elapsed_steps", "s", "_max_episode_steps", "_depth", "P", "envs"])
def test_an_attribute_of_the_same_name_as_one_of_sb3s_means_nothing(name):
    class Own(gym.Wrapper):
        pass

    def count(*_scopes):
        setattr(env, name, getattr(env, name) + 1)
        return True

    env = Own(gym.make("CartPole-v1"))
    setattr(env, name, 0)
    expected = tabular(ActionSlip(Own(gym.make("CartPole-v1")), 0.5)).learn(200)._episode_num
    assert tabular(ActionSlip(env, 0.5)).learn(200, count)._episode_num == expected > 5


@both
def test_a_vec_env_without_the_last_observation_learns_endings_and_refuses_cuts(algorithm):
    class Forgetful(DummyVecEnv):
        def step_wait(self):
            *result, infos = super().step_wait()
            return *result, [{"TimeLimit.truncated": info["TimeLimit.truncated"]} for info in infos]

    env = Forgetful([lambda: Scripted([(1, 2.0, True, False), (1, 2.0, False, True)])])
    model = make(algorithm, env, learning_rate=1, contamination=0).learn(1)
    assert model.predict_values(0) == 2
    with pytest.raises(ValueError, match=r"Forgetful.*terminal_observation"):
        model.learn(1)


@both
@pytest.mark.parametrize(("space", "observation"), [(spaces.Discrete(3), 1.0), (spaces.Box(0, 1, (1,)), 0.5)])
def test_observations_that_train_can_be_played(algorithm, space, observation):
    def make_env():
        return Scripted([(observation, 1.0, True, False)] * 9, space, start=observation)

    assert robustness_curve(make(algorithm, make_env()).learn(5), make_env, ActionSlip, [0], 3).means == [1]


@both
def test_spaces_that_cannot_be_learned_are_named(algorithm):
    with pytest.raises(ValueError, match=r"Text, as in the part 'mission'.*FilterObservation"):
        make(algorithm, Scripted([], spaces.Dict(direction=spaces.Discrete(4), mission=spaces.Text(9))))
    old = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    with pytest.raises(ValueError, match="old gym package"):
        make(algorithm, Scripted([], old))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: linear("CartPole-v1", policy_kwargs={"features_kwargs": {"n_tiles": 10**19}}), "n_tiles"),
        (lambda: linear("CartPole-v1", policy_kwargs={"features_kwargs": {"n_tilings": 10**400}}), "n_tilings"),
        (lambda: robustness_curve(linear("CartPole-v1"), "CartPole-v1", ActionSlip, [0], 10**11), "n_eval_episodes"),
        (lambda: linear(Scripted([], spaces.Discrete(10**6), 1000), target_policy="uniform"), "too large"),
    ],
)
def test_sizes_past_a_limit_are_refused_by_name(use, cause):
    with pytest.raises(ValueError, match=cause):
        use()


def test_a_long_file_name_is_saved():
    tabular("FrozenLake-v1").save("m" * 240)
    assert RobustQLearning.load("m" * 240).num_timesteps == 0


def test_numba_switched_off_is_refused_by_name():
    switched_off = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    result = run(sys.executable, "-c", "import sb3_robust.planning", env=switched_off, succeeds=False)
    assert "NUMBA_DISABLE_JIT" in result.stderr.splitlines()[-1]


def shrink(model):
    next(model.policy.parameters()).data = th.zeros(1, 1, dtype=th.float64)


@both
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: setattr(model, "env", make_vec_env("FrozenLake8x8-v1")), "spaces"),
        (lambda model: setattr(model, "env", make_vec_env("FrozenLake-v1", 2)), "count"),
        (lambda model: setattr(model, "policy", make(type(model), "CliffWalking-v1").policy), "spaces"),
        (lambda model: setattr(model, "_tally", np.zeros(1)), "_tally"),
        (lambda model: setattr(model, "_stream", np.zeros(4)), "_stream"),
        (lambda model: model.policy.float(), "another shape, type"),
        (shrink, "another shape"),
    ],
)
def test_nothing_of_a_wrong_size_reaches_a_kernel(algorithm, damage, cause):
    model = make(algorithm, "FrozenLake-v1").learn(10)
    damage(model)
    with pytest.raises(ValueError, match=cause):
        model.learn(5000)


@both
def test_a_damaged_tally_in_a_file_is_refused(algorithm):
    make(algorithm, "FrozenLake-v1").save(file := io.BytesIO())
    with pytest.raises(ValueError, match="_tally"):
        algorithm.load(file, custom_objects={"_tally": np.zeros(2)})


@both
def test_a_trace_of_the_policy_is_refused(algorithm):
    with pytest.raises(ValueError, match="trace or an export"):
        th.jit.trace(make(algorithm, "FrozenLake-v1").policy, th.zeros(4, dtype=th.int64), check_trace=False)


class Bandit(VecEnv):
    """A VecEnv written from nothing, with the usual stubs."""

    def __init__(self):
        super().__init__(2, spaces.Discrete(1), spaces.Discrete(2))

    def reset(self):
        return np.zeros(2, dtype=int)

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        return self.reset(), 1.0 + self.actions, np.ones(2, dtype=bool), [{}, {}]

    def get_attr(self, *_):
        return [None, None]

    close = set_attr = env_method = env_is_wrapped = get_attr


@both
def test_a_vec_env_that_answers_every_question_with_none_has_no_masks(algorithm):
    model = make(algorithm, Bandit(), contamination=0, learning_rate=1).learn(60)
    assert model.predict_q_values(0) == pytest.approx([1, 2])
