import csv

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from matplotlib.figure import Figure
from scipy import stats
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from helpers import Scripted, assert_same_model, cliff, make, read_tensorboard, tabular
from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.compiled.playing import Player
from sb3_robust.planning import FiniteMDP, episode_return, solve
from sb3_robust.robustness import (
    ActionSlip,
    ObservationNoise,
    ParameterShift,
    RandomJump,
    RobustnessCallback,
    WorstJump,
    plot_curves,
    plot_maps,
    robustness_curve,
    robustness_grid,
)


def lake():
    return gym.make("FrozenLake-v1")


@pytest.mark.parametrize(
    ("make_env", "perturbation", "levels"),
    [
        (cliff, ActionSlip, [0, 0.1, 0.3]),
        (cliff, WorstJump, [0, 0.05]),
        (lake, RandomJump, [0, 0.2]),
        (lake, ParameterShift, [0.5, 2]),
        (lambda: gym.make("Taxi-v4"), ActionSlip, [0, 0.2]),
    ],
)
def test_curves_agree_with_exact_returns(make_env, perturbation, levels):
    model = tabular(make_env()).learn(300_000)
    curve = robustness_curve(model, make_env, perturbation, levels, 1000)
    exact = np.array([episode_return(FiniteMDP.from_env(perturbation(make_env(), level)), model) for level in levels])
    assert curve.means.tolist() == curve.lows.tolist() == exact.tolist() and "exact" in str(curve)
    played, margins = curve.returns.mean(axis=1), 4 * stats.sem(curve.returns, axis=1) + 1e-9
    assert (np.abs(played - exact) <= margins).all() and abs(played[0] - exact[-1]) > margins[0]


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_curves_of_sb3s_models_agree_with_evaluate_policy(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0, **{"n_steps": 256} if algorithm is PPO else {}).learn(256)
    curve = robustness_curve(model, "CartPole-v1", ActionSlip, [0, 1], 50, confidence=0.9999)
    assert curve.lows[0] < evaluate_policy(model, make_vec_env("CartPole-v1", 100, seed=0), 400)[0] < curve.highs[0]
    assert curve.lows[1] < 22.2 < curve.highs[1]  # That of random play.


def test_every_level_plays_the_same_episodes():
    model = tabular("Taxi-v4").learn(300_000)
    curve, reseeded = (robustness_curve(model, "Taxi-v4", ActionSlip, [0.2, 0.2], 30, seed) for seed in range(2))
    np.testing.assert_array_equal(curve.returns[0], curve.returns[1])
    assert (curve.returns != reseeded.returns).any()


def test_endless_episodes_are_capped_and_shown_and_long_ones_are_played_out():
    curve = robustness_curve(tabular(cliff()), "CliffWalking-v1", ActionSlip, [0], 3)
    assert (curve.means.tolist(), curve.n_capped.tolist()) == ([-50_000], [3])
    assert "3 episodes were cut short" in str(curve)
    year = robustness_curve(
        lambda _: 0, lambda: Scripted([(0, 1, False, False)] * 8759 + [(0, 1, True, False)]), ActionSlip, [0], 1
    )
    assert (year.means.tolist(), year.n_capped.tolist()) == ([8760], [0])


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"model": "model.zip"}, "Load a saved model"),
        ({"env": lambda: make_vec_env(cliff)}, "not a VecEnv"),
        ({"levels": 0.1}, "list of one or more"),
    ],
)
def test_a_wrong_argument_is_named(wrong, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        robustness_curve(**{"model": tabular(cliff()), "env": cliff, "perturbation": ActionSlip, "levels": [0]} | wrong)


def test_the_csv_holds_students_intervals_and_the_bar_counts_episodes(capsys):
    curve = robustness_curve(lambda _: 0, "CartPole-v1", ActionSlip, [0.5], 30, progress_bar=True)
    curve.to_csv("curve.csv")
    with open("curve.csv") as file:
        [row] = csv.DictReader(file)
    interval = stats.ttest_1samp(curve.returns[0], 0).confidence_interval()
    assert [float(row[key]) for key in ("level", "low", "high", "n_episodes")] == pytest.approx([0.5, *interval, 30])
    assert f"0.5: {curve.means[0]:.4g} ({interval.low:.4g} to {interval.high:.4g})" in str(curve)
    assert "30/30" in capsys.readouterr().err


def test_a_plot_compares_models_under_their_names_as_typed():
    curve, names = robustness_curve(tabular(cliff()), cliff, ActionSlip, [0.5, 0], 5), ["_first", r"$\broken{$"]
    ax = plot_curves(dict.fromkeys(names, curve), Figure().subplots())
    ax.figure.savefig("curves.png")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == names
    assert ax.lines[0].get_ydata().tolist() == curve.means[::-1].tolist()


@pytest.mark.parametrize(("env_id", "n_live"), [("CliffWalking-v1", 37), ("FrozenLake-v1", 11), ("Taxi-v4", 25)])
def test_maps_show_a_value_and_an_action_for_each_live_cell(env_id, n_live):
    solution = solve(FiniteMDP.from_env(env_id))
    figure = plot_maps({"exact": solution, "learned": tabular(env_id), "DQN": DQN("MlpPolicy", env_id)}, env_id)
    shown = [ax.images[0].get_array() for ax in figure.axes[:3]]
    assert [each.count() for each in shown] == [n_live] * 3
    assert np.isin(shown[0].compressed(), solution.values).all()
    assert sum(text.get_text() in set("←↓→↑PD") for text in figure.axes[0].texts) == n_live


def test_the_callback_logs_draws_and_keeps_the_best_worst_case():
    callback = RobustnessCallback(cliff, ActionSlip, [0, 0.2], 10, 10_000, best_model_save_path="best")
    model = tabular(cliff(), uncertainty_set="action", contamination=0.1, tensorboard_log="tb").learn(60_000, callback)
    events = read_tensorboard("tb")
    worst = [event.value for event in events.Scalars("robustness/worst_return")]
    assert len(worst) == len(events.Scalars("robustness/return_at_0.2")) == len(events.Images("robustness/curve")) == 6
    best = RobustQLearning.load("best/best_robust_model")
    assert best.num_timesteps == 10_000 * (np.argmax(worst) + 1)
    assert robustness_curve(best, cliff, ActionSlip, [0, 0.2], 10).means.min() == pytest.approx(max(worst))
    assert_same_model(model, tabular(cliff(), uncertainty_set="action", contamination=0.1).learn(60_000))


class Wrapped:
    """Hides what a model is, so that it is played step by step."""

    def __init__(self, model):
        self.predict, self.use_masking = model.predict, getattr(model, "use_masking", None)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "perturbation", "options"),
    [
        (RobustQLearning, "CliffWalking-v1", ActionSlip, {}),
        (RobustQLearning, "Taxi-v4", ActionSlip, {"use_masking": True}),
        (RobustQLearning, "sb3_robust/Inventory-v0", ActionSlip, {}),
        (RobustQLearning, "CartPole-v1", ObservationNoise, {}),
        (RobustTDC, "FrozenLake-v1", ActionSlip, {"projection_radius": 0.1}),
        (RobustTDC, "Acrobot-v1", ParameterShift, {}),
        (RobustTDC, "sb3_robust/Reservoir-v0", ObservationNoise, {}),
        (None, "FrozenLake-v1", ActionSlip, {}),
    ],
)
def test_compiled_evaluation_gives_the_returns_of_playing_stepwise(
    algorithm, env_id, perturbation, options, monkeypatch
):
    if algorithm is None:
        model = solve(FiniteMDP.from_env(env_id))
    else:
        model = make(algorithm, env_id, uncertainty_set="action", **options).learn(30_000)
    n_played, play = [], Player.play
    monkeypatch.setattr(Player, "play", lambda *arguments: n_played.append(1) or play(*arguments))
    monkeypatch.setattr("sb3_robust.compiled.playing._BATCH_STEPS", 37)
    compiled, stepwise = (
        robustness_curve(each, env_id, perturbation, [0.1, 0.4], 23, max_episode_steps=120)
        for each in (model, Wrapped(model))
    )
    assert len(n_played) == 46
    np.testing.assert_equal([compiled.returns, compiled.n_capped], [stepwise.returns, stepwise.n_capped])


@pytest.mark.parametrize("horizon", [None, 100])
def test_a_policys_file_or_dict_is_played_as_its_solution_is(horizon):
    lake = FiniteMDP.from_env("FrozenLake-v1")
    solution = solve(lake, 0.99, 0) if horizon is None else solve(lake, 1.0, 0, horizon=horizon)
    solution.to_csv("policy.csv")
    expected = robustness_curve(solution, "FrozenLake-v1", ActionSlip, [0.2], 30).returns
    assert 0 < expected.mean() < 1
    for policy in ["policy.csv"] if horizon else ["policy.csv", solution.policy, solution.actions]:
        np.testing.assert_array_equal(
            robustness_curve(policy, "FrozenLake-v1", ActionSlip, [0.2], 30).returns, expected
        )
    grid = robustness_grid("policy.csv", "FrozenLake-v1", {"action_slip": (0, 0.2)}, 2)
    assert grid.worst_return == pytest.approx(episode_return(ActionSlip.on_mdp(lake, 0.2), solution))


def test_a_solution_is_played_by_its_labels_and_refused_where_they_are_not_the_environments():
    rows = FiniteMDP.from_env("FrozenLake-v1").to_rows()
    with_labels = solve(FiniteMDP.from_rows(rows[::-1].astype({"state": float}), start=0), contamination=0)
    expected = episode_return(FiniteMDP.from_env("FrozenLake-v1"), with_labels)
    assert robustness_curve(with_labels, "FrozenLake-v1", ActionSlip, [0], 2).means[0] == expected > 0.7
    from_one = solve(FiniteMDP.from_rows(rows.assign(state=rows.state + 1, next_state=rows.next_state + 1), start=1))
    for use in (lambda: plot_maps({"": from_one}, lake()), lambda: robustness_curve(from_one, lake, ActionSlip, [0])):
        with pytest.raises(ValueError, match="no action for the state 0"):
            use()

    def untabled():
        return Scripted([(2, 0.0, True, False)], n_actions=6, start=2)

    rows = {"state": [2, 2], "action": [3, 5], "next_state": [7, 7], "probability": [1, 1], "reward": [0, 1]}
    env = []
    robustness_curve(solve(FiniteMDP.from_rows(rows)), lambda: env.append(untabled()) or env[-1], ActionSlip, [0], 1)
    assert env[-1].actions == [5]


def test_a_policy_that_mixes_its_actions_is_played_and_scored_as_that():
    curve = robustness_curve("uniform", cliff, ActionSlip, [0], 300)
    assert curve.means[0] == episode_return(FiniteMDP.from_env(cliff()), "uniform")
    assert curve.returns.mean() == pytest.approx(curve.means[0], abs=4 * stats.sem(curve.returns[0]))


@pytest.mark.parametrize(
    ("policy", "cause"), [({0: 1}, "no transition table"), (lambda _: 0.5, r"gave 0\.5.*Discrete\(2\)")]
)
def test_a_policy_that_cannot_be_played_is_refused(policy, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        robustness_curve(policy, "CartPole-v1", ActionSlip, [0])


def test_a_rule_with_a_memory_starts_each_episode_afresh():
    steps_so_far = 0

    def left_then_right(observation):
        nonlocal steps_so_far
        steps_so_far += 1
        return int(steps_so_far > 3)

    def by_hand(seed):
        env, total = gym.make("CartPole-v1"), 1
        env.reset(seed=seed)
        while not env.step(int(total > 3))[2]:
            total += 1
        return total

    curve = robustness_curve(left_then_right, "CartPole-v1", ActionSlip, [0], 5)
    assert curve.returns[0].tolist() == [by_hand(seed) for seed in np.random.SeedSequence(0).generate_state(5).tolist()]


@pytest.mark.parametrize(
    "make_policy",
    [
        lambda: PPO("MlpPolicy", "CartPole-v1"),
        lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=1, exploration_final_eps=1).learn(2),
        lambda: tabular("CartPole-v1", exploration_final_eps=1).learn(2),
        lambda: lambda _: np.random.randint(2),
    ],
)
def test_the_seed_covers_a_policy_that_acts_at_random_and_no_stream_is_moved(make_policy):
    policy, before = make_policy(), (np.random.get_state(), th.get_rng_state().numpy())
    first, again = (robustness_curve(policy, "CartPole-v1", ActionSlip, [0], 30, deterministic=False) for _ in range(2))
    assert first.returns.tolist() == again.returns.tolist() and first.returns.std() > 5
    np.testing.assert_equal((np.random.get_state(), th.get_rng_state().numpy()), before)


def test_a_later_callback_keeps_a_better_model_and_refuses_one_that_it_cannot_score():
    def train(model, n_steps):
        model.learn(n_steps, RobustnessCallback(cliff, ActionSlip, [0], 1, n_steps, best_model_save_path="best"))
        return RobustQLearning.load("best/best_robust_model").num_timesteps

    assert [train(tabular(cliff()), n_steps) for n_steps in (10, 50_000, 20)] == [10, 50_000, 50_000]
    with pytest.raises(ValueError, match="another folder"):
        train(make(RobustTDC, cliff()), 10)


class Alternating:
    """Takes the two actions in turn."""

    def reset(self):
        self.n_calls = 0

    def __call__(self, state):
        self.n_calls += 1
        return self.n_calls % 2


def test_a_rule_with_a_memory_is_played_and_not_read_as_a_table():
    columns = ["state", "action", "next_state", "probability", "reward"]
    mdp = FiniteMDP.from_rows(pd.DataFrame([(0, 0, 0, 1, 0), (0, 1, 0, 1, 1)], columns=columns))
    curve = robustness_curve(Alternating(), mdp, ActionSlip, [0], 2, max_episode_steps=10)
    assert curve.means.tolist() == [5]
    labelled = FiniteMDP.from_rows(pd.DataFrame([("a", 0, "a", 1, 0), ("a", 1, "a", 1, 1)], columns=columns))
    with pytest.raises(ValueError, match="different actions in the same state"):
        robustness_curve(Alternating(), labelled, ActionSlip, [0], 2, max_episode_steps=10)


def test_without_a_table_a_dict_is_looked_up_by_the_observation():
    def score(policy):
        return robustness_curve(policy, "Blackjack-v1", ActionSlip, [0], 30).returns

    hands = list(np.ndindex(32, 11, 2))
    np.testing.assert_equal(score({hand: int(hand[0] < 17) for hand in hands}), score(lambda hand: int(hand[0] < 17)))
    np.testing.assert_equal(score({hand: {0: 1.0, 1: 0.0} for hand in hands}), score(lambda hand: 0))
    with pytest.raises(ValueError, match="no state with the label"):
        score({(21, 1, 1): 0})


def test_a_fault_that_fits_only_beneath_a_wrapper_is_put_there():
    def binned():
        return gym.wrappers.DiscretizeObservation(gym.make("MountainCar-v0"), bins=20)

    def pump(cell):
        return 2 * int(cell % 20 >= 10)

    beneath = robustness_curve(pump, binned, ObservationNoise, [0, 0.1], 5)
    grid = robustness_grid(pump, binned, {"observation_noise": (0, 0.1)}, 2, 5, search=False)
    assert beneath.means.tolist() == grid.table["mean"].tolist()
    assert beneath.means[1] < beneath.means[0]


def test_a_function_gives_the_actions_of_a_wrapper_around_a_table():
    def down_or_right():
        return gym.wrappers.TransformAction(lake(), lambda action: action + 1, gym.spaces.Discrete(2))

    wrapped = robustness_curve(lambda state: 0, down_or_right, ActionSlip, [0], 200)
    np.testing.assert_equal(wrapped.returns, robustness_curve(lambda state: 1, lake, ActionSlip, [0], 200).returns)
