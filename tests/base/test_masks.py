"""Legal actions in the learners, the perturbations and the curves. A table's environment raises on an illegal one."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from helpers import (
    ALGORITHMS,
    SETS,
    TINY,
    UNIFORM,
    OwnVecEnv,
    Scripted,
    assert_same_model,
    linear,
    make,
    masked_arrays,
    tabular,
    tiny,
)
from sb3_robust import RobustDQN
from sb3_robust.planning import FiniteMDP, episode_return, evaluate, solve
from sb3_robust.robustness import ActionSlip, DelayedAction, StuckAction, plot_maps, robustness_curve

both = pytest.mark.parametrize("algorithm", ALGORITHMS)
discrete = pytest.mark.parametrize("algorithm", [*ALGORITHMS, RobustDQN])
MDP = FiniteMDP.from_arrays(**masked_arrays(0, n_actions=4), max_episode_steps=3)
STATES = np.flatnonzero(MDP.live)


class StrictTaxi(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Taxi-v4"))

    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return self.env.step(action)


def assert_exact(model, exact, slack):
    np.testing.assert_allclose(model.predict_q_values(STATES), exact.q_values[STATES], rtol=0, atol=slack)


@pytest.mark.parametrize("uncertainty_set", SETS)
def test_the_table_reaches_the_masked_planners_values_with_episodes_cut_off_every_few_steps(uncertainty_set):
    settings = {"gamma": 0.7, "contamination": 0.3, "uncertainty_set": uncertainty_set}
    assert_exact(tabular(MDP.to_env(), **settings, **UNIFORM).learn(600_000), solve(MDP, **settings), 0.04)


@pytest.mark.parametrize("uncertainty_set", ["global", "action"])
def test_tdc_reaches_them_too(uncertainty_set):
    settings = {"gamma": 0.7, "contamination": 0.3, "uncertainty_set": uncertainty_set}
    model = linear(MDP.to_env(), learning_rate="lin_0.01", **settings, **UNIFORM).learn(600_000)
    assert_exact(model, solve(MDP, **settings), 0.04)


def test_a_critic_spreads_uniform_over_the_legal_actions_and_refuses_an_illegal_target():
    critic = linear(MDP.to_env(), gamma=0.7, contamination=0.3, target_policy="uniform", learning_rate="lin_0.005")
    expected = evaluate(MDP, "uniform", 0.7, 0.3).values[STATES]
    assert critic.learn(600_000).predict_values(STATES) == pytest.approx(expected, abs=0.04)
    with pytest.raises(ValueError, match="illegal action"):
        linear(MDP.to_env(), target_policy=np.full((6, 4), 0.25)).learn(100)


def as_users_env():
    """Masks only through ActionMasker, so that nothing is known of a state before it is seen."""
    env = gym.wrappers.TransformReward(MDP.to_env(), float)
    return ActionMasker(env, lambda env: MDP.action_mask[env.unwrapped.s])


@both
def test_masks_come_through_action_masker_wrappers_and_subprocesses_alike(algorithm):
    def learn(env):
        model = make(algorithm, env, uncertainty_set="action", contamination=0.3, rollout="stepwise").learn(1500)
        env.close()
        return model.predict_q_values(STATES)

    expected = learn(DummyVecEnv([MDP.to_env] * 2))
    np.testing.assert_array_equal(learn(VecMonitor(DummyVecEnv([as_users_env] * 2))), expected)
    # Subprocesses hand over float64 rewards.
    np.testing.assert_allclose(learn(SubprocVecEnv([as_users_env] * 2, "fork")), expected, atol=1e-5)


def test_where_the_last_mask_is_lost_the_remembered_one_is_used_or_the_update_is_skipped():
    settings = {"gamma": 0.7, "contamination": 0.3, "uncertainty_set": "action"}
    model = tabular(OwnVecEnv([as_users_env] * 4), **settings, **UNIFORM).learn(30_000)
    assert_exact(model, solve(MDP, **settings), 0.15)
    never_acted_from = ActionMasker(Scripted([(1, 5.0, False, True)] * 9, n_actions=2), lambda _: [True, False])
    assert tabular(OwnVecEnv([lambda: never_acted_from])).learn(9).policy.visits.sum() == 0


class Gate(gym.Env):
    """What is legal depends on the place within a bin. Going on from 0.1, where only action 1 is legal, pays 1."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.choice([0.1, 0.2])
        return np.float32([self.place]), {}

    def action_masks(self):
        return np.array([self.place == 0.2, self.place == 0.1])

    def step(self, action):
        assert self.action_masks()[action]
        self.place = 0.1
        return np.float32([0.1]), 1.0 if action else 9.0, False, True, {}


@both
def test_in_a_box_the_target_uses_the_last_states_own_mask_and_none_is_remembered(algorithm):
    options = {"bins": 2} if algorithm is ALGORITHMS[0] else {"features": "one_hot", "features_kwargs": {"bins": 2}}
    settings = {"gamma": 0.5, "contamination": 0.5, "uncertainty_set": "action", "learning_rate": 0.2}
    model = make(algorithm, Gate(), policy_kwargs=options, **settings).learn(1500)
    assert model.predict_q_values([0.1], action_masks=[1, 1]) == pytest.approx([10, 2], abs=0.01)
    assert evaluate_masked(model, make_vec_env(Gate, seed=0), 20)[0] > 1
    assert robustness_curve(model, Gate, ActionSlip, [1.0], 20).means[0] > 1
    with pytest.raises(ValueError, match="Pass action_masks"):
        model.predict([0.1])


@both
def test_remembered_masks_are_saved_so_sb3s_evaluation_works_unchanged(algorithm):
    model = make(algorithm, as_users_env(), **UNIFORM).learn(600, EvalCallback(make_vec_env(MDP.to_env), eval_freq=300))
    model.save("model")
    loaded = algorithm.load("model")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for deterministic in (True, False):
            evaluate_policy(loaded, make_vec_env(MDP.to_env, seed=0), 50, deterministic)
    assert (np.isfinite(loaded.predict_q_values(STATES)) == MDP.action_mask[STATES]).all()
    assert np.isfinite(algorithm.load("model", use_masking=False).predict_q_values(STATES)).all()


@both
def test_the_masks_of_an_mdp_are_known_before_their_states_are_seen(algorithm):
    model = make(algorithm, MDP.to_env()).learn(1)
    assert (np.isfinite(model.predict_q_values(np.arange(6))) == MDP.action_mask).all()


def test_taxis_masks_are_read_only_when_asked_and_then_slips_keep_to_them():
    assert_same_model(tabular("Taxi-v4").learn(2000), tabular("Taxi-v4", use_masking=False).learn(2000))
    tabular(ActionSlip(StrictTaxi(), 0.5), use_masking=True).learn(500).learn(500, reset_num_timesteps=False)
    model = tabular("Taxi-v4", use_masking=True, uncertainty_set="action").learn(500_000)
    slipping = ActionSlip.on_mdp(FiniteMDP.from_env("Taxi-v4", use_masking=True), 0.3)
    curve = robustness_curve(model, StrictTaxi, ActionSlip, [0.3], 200)
    assert abs(curve.means[0] - episode_return(slipping, model)) < 2 * (curve.highs - curve.means)[0]
    assert len(plot_maps({"masked": model}, "Taxi-v4").axes) == 2


@pytest.mark.parametrize(("perturbation", "level"), [(ActionSlip, 1.0), (StuckAction, 1.0), (DelayedAction, 1)])
def test_no_perturbation_plays_an_illegal_action(perturbation, level):
    assert tabular(perturbation(MDP.to_env(), level), rollout="stepwise").learn(300).num_timesteps == 300
    with pytest.raises(ValueError, match="Wrap the other way round"):
        tabular(ActionMasker(perturbation(gym.make("Taxi-v4"), level), lambda _: np.ones(6))).learn(1)


def test_slips_on_a_masked_table_are_uniform_over_the_legal_actions():
    slipping = ActionSlip.on_mdp(MDP, 1.0)
    assert (slipping.action_mask == MDP.action_mask).all()
    assert solve(slipping, 0.9, 0).start_value == pytest.approx(evaluate(MDP, "uniform", 0.9, 0).start_value)
    assert (
        FiniteMDP.from_env(ActionMasker(MDP.to_env(), lambda env: MDP.action_mask[env.unwrapped.s])).action_mask
        == MDP.action_mask
    ).all()


def test_the_components_of_a_multi_discrete_mask_are_read_end_to_end():
    env = Scripted([])
    env.action_space = spaces.MultiDiscrete([2, 3])
    model = tabular(env)
    assert model.predict(0, action_masks=[0, 1, 0, 1, 1], deterministic=True)[0].tolist() == [1, 1]


@both
@pytest.mark.parametrize(
    ("mask", "cause"), [([1, 1, 1], "shape"), ([0, 0], "no legal action"), ([0.5, 1], "True or False")]
)
def test_a_bad_mask_is_refused(algorithm, mask, cause):
    env = Scripted([], n_actions=2)
    with pytest.raises(ValueError, match=cause):
        make(algorithm, ActionMasker(env, lambda _: mask)).learn(1)
    with pytest.raises(ValueError, match=cause):
        make(algorithm, env).predict(0, action_masks=mask)
    with pytest.raises(ValueError, match="gives neither"):
        make(algorithm, env, use_masking=True).learn(1)


@both
def test_a_mask_that_changes_in_a_state_is_warned_of(algorithm):
    env = ActionMasker(Scripted([(0, 0.0, False, False)] * 9, n_actions=2), lambda env: [True, len(env.actions) < 4])
    with pytest.warns(UserWarning, match="mask of a state has changed"):
        make(algorithm, env).learn(9)


def test_the_worst_state_follows_a_mask_that_changes():
    steps = [(state, 0.0, False, False) for state in (1, 0, 1)]
    env = ActionMasker(Scripted(steps, n_actions=2), lambda env: [len(env.actions) < 3, len(env.actions) == 3])
    model = tabular(env, learning_rate=1.0, gamma=0.5, contamination=1.0)
    model.policy.view("q_table")[1] = [0, -8]
    with pytest.warns(UserWarning, match="mask of a state has changed"):
        assert model.learn(3).policy.view("q_table")[0, 0] == 0.5 * -8


class Board(gym.Env):
    """As PettingZoo shows a game: the mask is part of the observation. Nothing is legal once the episode is over."""

    action_space = spaces.Discrete(3)

    def __init__(self, seen=None, ends="truncated"):
        self.ends, self.seen = ends, seen or spaces.Discrete(1)
        self.observation_space = spaces.Dict(observation=self.seen, action_mask=spaces.Box(0, 1, (3,), np.int8))

    def observe(self):
        self.mask = np.int8(np.arange(3) != self.np_random.integers(3)) * np.int8(self.age < 4)
        return {"observation": np.zeros(self.seen.shape, self.seen.dtype)[()], "action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        assert self.mask[action]
        self.age += 1
        is_over = self.age == 4
        return self.observe(), float(action), is_over and self.ends == "terminated", is_over, {}


def on_board(algorithm, env, **settings):
    if algorithm is RobustDQN:
        return RobustDQN("MultiInputPolicy", env, seed=0, **TINY | settings)
    return make(algorithm, env, **settings)


@discrete
@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_a_mask_in_a_dict_observation_is_kept_to_in_learning_predicting_and_slipping(algorithm, ends):
    on_board(algorithm, make_vec_env(lambda: ActionSlip(Board(ends=ends), 0.5), 2)).learn(200).save("model")
    model = algorithm.load("model")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for deterministic in (True, False):
            evaluate_policy(model, make_vec_env(Board, seed=0), 10, deterministic)
        never_seen = {"observation": 0, "action_mask": np.int8([1, 0, 0])}
        assert np.isfinite(model.predict_q_values(never_seen)).tolist() == [True, False, False]
    assert robustness_curve(model, Board, ActionSlip, [1.0], 10, max_episode_steps=9).means[0] > 0
    with pytest.raises(AssertionError):
        on_board(algorithm, Board(), use_masking=False).learn(200)


@discrete
def test_a_mask_that_vec_normalize_changes_is_refused(algorithm):
    def normalized(keys):
        return VecNormalize(make_vec_env(lambda: Board(spaces.Box(0, 1))), norm_reward=False, norm_obs_keys=keys)

    on_board(algorithm, normalized(["observation"])).learn(50)
    with pytest.raises(ValueError, match="norm_obs_keys"):
        on_board(algorithm, normalized(None)).learn(0)


@discrete
def test_a_mask_that_allows_nothing_is_no_error_where_the_episode_is_cut_off(algorithm):
    class Closing(Scripted):
        def reset(self, **named):
            self.is_over = False
            return super().reset(**named)

        def step(self, action):
            *_, self.is_over, _ = result = super().step(action)
            return result

        def action_masks(self):
            return [not self.is_over, False]

    env = Closing([(1, 0.0, False, False), (0, 1.0, False, True)] * 30, n_actions=2)
    assert tiny(algorithm, env).learn(60).predict_values(1) > tiny(algorithm, env).predict_q_values(1)[0]
