import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv

from helpers import EVERY_SET, SETS, UNIFORM, Scripted, assert_same_model, cliff, random_mdp, set_name, tabular
from sb3_robust.kernels.min_tree import empty_tree, lowest_leaf, set_leaf
from sb3_robust.planning import FiniteMDP, episode_return, solve
from sb3_robust.robustness import ActionSlip


def table_of(model):
    return model.policy.view("q_table")


def test_global_updates_worked_out_on_paper():
    steps = [(1, -4.0, False, False), (0, 2.0, False, False), (1, 1.0, True, False)]
    model = tabular(Scripted(steps), learning_rate=0.5, gamma=0.5, contamination=0.25).learn(3)
    # Q(0) = -2. Then Q(1) = (2 + (0.75 * -2 + 0.25 * -2) / 2) / 2. The end still meets W = -2: the target is 0.75.
    assert table_of(model)[:, 0].tolist() == [-0.625, 0.5, 0.0]


def test_adjacent_updates_worked_out_on_paper():
    steps = [(1, -8.0, True, False), (2, 4.0, True, False)]
    model = tabular(Scripted(steps), learning_rate=1.0, contamination=0.25, uncertainty_set="adjacent").learn(2)
    assert table_of(model)[0, 0] == 0.75 * 4 + 0.25 * -8


def test_action_update_worked_out_on_paper():
    env = Scripted([(1, 1.0, False, False)], n_actions=2)
    model = tabular(env, learning_rate=1.0, gamma=0.5, contamination=0.25, uncertainty_set="action")
    table_of(model)[1] = [8.0, -8.0]
    assert table_of(model.learn(1))[0, env.actions[0]] == 1 + 0.5 * (0.75 * 8 + 0.25 * -8)


@pytest.mark.parametrize(("terminated", "truncated", "expected"), [(True, False, 1), (False, True, 6), (True, True, 1)])
def test_only_truncation_bootstraps_and_from_the_last_observation(terminated, truncated, expected):
    model = tabular(Scripted([(2, 1.0, terminated, truncated)]), gamma=0.5, contamination=0)
    table_of(model)[:, 0] = [-100, 0, 10]
    assert table_of(model.learn(1))[0, 0] == expected


@pytest.mark.parametrize("settings", EVERY_SET, ids=set_name)
def test_an_ending_is_worth_nothing_to_the_adversary_though_its_observation_has_a_value(settings):
    model = tabular(Scripted([(2, 1.0, True, False)]), gamma=0.5, **settings)
    table_of(model)[2] = -100
    assert table_of(model.learn(1))[0, 0] == pytest.approx(1)


def test_one_state_with_a_time_limit_of_one_is_worth_ten():
    env = FiniteMDP.from_arrays([[[1.0]]], [[1.0]], max_episode_steps=1).to_env()
    assert tabular(env, gamma=0.9, contamination=0).learn(100_000).predict_values(0) == pytest.approx(10, abs=1e-6)


@pytest.mark.parametrize("uncertainty_set", SETS)
def test_without_contamination_it_is_ordinary_q_learning(uncertainty_set):
    expected, visits = np.zeros((6, 3)), np.zeros((6, 3))

    def textbook_update(scope, _globals):
        pair, info = (scope["obs"][0], scope["actions"][0]), scope["infos"][0]
        terminated = scope["dones"][0] and not info["TimeLimit.truncated"]
        future = 0 if terminated else expected[info.get("terminal_observation", scope["new_obs"][0])].max()
        step = (1 + (1 - 0.99) * visits[pair]) ** -model.visit_decay
        expected[pair] += step * (float(scope["rewards"][0]) + 0.99 * future - expected[pair])
        visits[pair] += 1
        return True

    model = tabular(random_mdp(0, 7).to_env(), contamination=0, uncertainty_set=uncertainty_set)
    np.testing.assert_allclose(table_of(model.learn(3000, textbook_update)), expected, rtol=1e-12)


@pytest.mark.parametrize("uncertainty_set", SETS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [{}, {"max_episode_steps": 3}, {"episodic": False, "lowest_reward": 0.5, "n_unreachable": 3}],
    ids=["episodic", "truncated", "continuing with positive rewards and unreachable states"],
)
def test_it_reaches_the_exact_table(uncertainty_set, seed, options):
    mdp = random_mdp(seed, **options)
    model = tabular(mdp.to_env(), gamma=0.8, contamination=0.3, uncertainty_set=uncertainty_set, seed=seed, **UNIFORM)
    exact, ordinary = (solve(mdp, 0.8, level, uncertainty_set) for level in (0.3, 0.0))
    tolerance = np.abs(ordinary.q_values - exact.q_values)[mdp.live].max() / 5
    model.learn(1_000_000, log_interval=None)
    assert np.abs(table_of(model) - exact.q_values)[mdp.live].max() < min(tolerance, 0.06)
    assert np.abs(model.predict_values(np.arange(mdp.n_states)) - exact.values)[mdp.live].max() < 0.06


@pytest.mark.parametrize(("env_id", "n_steps", "least"), [("FrozenLake-v1", 200_000, 0.72), ("Taxi-v4", 300_000, 7.8)])
def test_the_defaults_solve_the_toy_problems(env_id, n_steps, least):
    mdp = FiniteMDP.from_env(env_id)
    models = [tabular(env_id, seed=seed).learn(n_steps, log_interval=None) for seed in range(5)]
    assert np.median([episode_return(mdp, model) for model in models]) >= least


@pytest.mark.parametrize(
    ("uncertainty_set", "contamination", "keeps_away"),
    [("global", 0.0, False), ("global", 0.1, False), ("adjacent", 0.1, True), ("action", 0.1, True)],
)
def test_which_sets_keep_away_from_the_cliff(uncertainty_set, contamination, keeps_away):
    slipping = ActionSlip.on_mdp(FiniteMDP.from_env(cliff()), 0.2)
    settings = {"uncertainty_set": uncertainty_set, "contamination": contamination}
    models = [tabular(cliff(), seed=seed, **settings).learn(200_000, log_interval=None) for seed in range(5)]
    scores = [episode_return(slipping, model) for model in models]
    assert np.median(scores) >= -30 if keeps_away else np.median(scores) < -80


@pytest.mark.parametrize("gamma", [0.9, 0.99, 0.999])
def test_the_default_step_forgets_the_starting_value_at_any_horizon(gamma):
    ring = FiniteMDP.from_arrays(np.roll(np.eye(4), 1, axis=1)[:, np.newaxis], np.full((4, 1), 2.0))
    model = tabular(ring.to_env(50), gamma=gamma).learn(round(200 / (1 - gamma)))
    assert model.predict_values(0) == pytest.approx(2 / (1 - gamma), rel=0.02)


def test_a_zero_table_with_epsilon_zero_tries_every_action():
    env = Scripted([(0, 0.0, False, False)] * 200, spaces.Discrete(1), n_actions=5)
    model = tabular(env, exploration_initial_eps=0, exploration_final_eps=0).learn(200)
    assert set(env.actions) == set(range(5))
    assert {int(model.predict(0, deterministic=True)[0]) for _ in range(20)} == {0}


def test_subprocesses_give_what_a_dummy_vec_env_gives():
    # A forked worker need not import torch again.
    workers = make_vec_env("FrozenLake-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    subprocesses = tabular(workers).learn(3000)
    dummy = tabular(make_vec_env("FrozenLake-v1", 2)).learn(3000)
    for model in (dummy, subprocesses):
        model.get_env().reset()
        model.learn(1000, reset_num_timesteps=False).get_env().close()
    assert_same_model(dummy, subprocesses)


def test_gamma_one_learns_an_episodic_problem():
    assert tabular(cliff(), gamma=1, contamination=0).learn(300_000).predict_values(36) == pytest.approx(-13, abs=0.01)


@given(st.integers(1, 600), st.integers(0, 1000))
def test_the_tree_tracks_the_minimum(n_leaves, seed):
    generator, tree, leaves = np.random.default_rng(seed), empty_tree(n_leaves), np.full(n_leaves, np.inf)
    for _ in range(200):
        leaf = leaves.argmin() if generator.random() < 0.5 else generator.integers(n_leaves)
        leaves[leaf] = value = float(generator.integers(20))
        set_leaf(tree, leaf, value)
        assert tree[0] == leaves.min() == leaves[lowest_leaf(tree)]


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
@pytest.mark.parametrize("monitored", [False, True])
def test_evaluating_on_the_training_environment_teaches_nothing_false(rollout, monitored):
    env = Monitor(cliff()) if monitored else cliff()
    model = tabular(env, uncertainty_set="adjacent", rollout=rollout, **UNIFORM)
    for _ in range(5):
        model.learn(2000, EvalCallback(env, n_eval_episodes=1, eval_freq=700, warn=False), reset_num_timesteps=False)
        evaluate_policy(model, model.get_env(), 1)
    outcomes = model.policy.outcomes()
    for state, action, reached, _ in outcomes.keys[outcomes.rewards[:, 1] > 0]:
        assert env.unwrapped.P[state][action][0][1] == reached


def test_adjacent_keeps_the_mean_of_an_outcomes_rewards():
    env = Scripted([(1, reward, True, False) for reward in (6.0, 0.0, -3.0)])
    model = tabular(env, uncertainty_set="adjacent", contamination=1, learning_rate=1).learn(3)
    assert model.predict_values(0) == 1
