import csv
import multiprocessing
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import cliff, tabular
from sb3_robust import RobustDQN, RobustPPO, RobustQLearning
from sb3_robust.envs import Simulator
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.robustness import ActionSlip, DomainRandomization, ParameterShift, StuckAction, choose
from sb3_robust.robustness.exact import exact_return

QUICK = {"n_seeds": 3, "n_jobs": 1}


def test_on_the_cliff_it_picks_a_careful_policy_from_lambdas_on_all_cores():
    candidates = {"global": [0.1], "action": [0.1]}
    choice = choose(
        RobustQLearning,
        lambda: gym.make("CliffWalking-v1", max_episode_steps=200),
        lambda env, level: ActionSlip(env, level),
        levels=[0, 0.2],
        total_timesteps=50_000,
        candidates=candidates,
        n_seeds=3,
        n_jobs=2,
    )
    assert choice.settings == {"uncertainty_set": "action", "contamination": 0.1}
    assert choice.model.seed in (3, 4, 5)
    assert episode_return(ActionSlip.on_mdp(FiniteMDP.from_env(cliff()), 0.2), choice.model) > -30
    assert "R = 0 under perturbation 0.2" in str(choice)
    choice.to_csv("choice.csv")
    with open("choice.csv") as file:
        assert len(list(csv.DictReader(file))) == 8
    assert len(choice.plot().axes[0].get_legend().get_texts()) == 4 and len(choice.evidence) == 4 * 3


def test_a_cap_on_the_cost_is_kept():
    options = {"total_timesteps": 50_000, "candidates": {"action": [0.02, 0.3]}, **QUICK}
    chosen = [choose(RobustQLearning, cliff, ActionSlip, [0.4], max_cost=cap, **options) for cap in (None, 2.5, 0)]
    assert [each.settings["contamination"] for each in chosen] == [0.3, 0.02, 0]


def test_on_taxi_it_says_that_robustness_buys_nothing():
    choice = choose(
        RobustQLearning, "Taxi-v4", ActionSlip, [0, 0.2], candidates={"action": [0.1], "kl": [0.1]}, **QUICK
    )
    assert (choice.settings["contamination"], choice.model.contamination) == (0, 0)
    assert "buys nothing" in " ".join(choice.advice.split())


def test_it_takes_several_shifts_and_the_network():
    shifts, settings = {ActionSlip: [0.1], StuckAction: [0.5]}, {"learning_starts": 10, "buffer_size": 100}
    choice = choose(
        RobustDQN,
        "CartPole-v1",
        shifts,
        total_timesteps=20,
        candidates={"action": [0.1]},
        n_eval_episodes=2,
        **QUICK,
        **settings,
    )
    assert isinstance(choice.model, RobustDQN)
    assert {"ActionSlip 0.1", "StuckAction 0.5"} < set(choice.evidence)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gama": 0.9}, "Did you mean"),
        ({"contamination": 0.1}, "candidates"),
        ({"n_seeds": 1}, "n_seeds"),
        ({"levels": [2]}, "probability"),
        ({"ranges": {"success_rate": (0.5, 1)}}, "not both"),
        ({"trainings": ["nominal"]}, "go with ranges"),
        ({"criterion": "best"}, "criterion"),
        ({"n_eval_episodes": 5 * 10**6}, "where the limit is"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"baseline": {0: 1}}, "no action for the state"),
        ({"folder": __file__}, "cannot be written"),
    ],
)
def test_bad_arguments_are_named_before_anything_trains(options, cause):
    with pytest.raises((ValueError, TypeError, OSError), match=cause):
        choose(RobustQLearning, cliff, ActionSlip, total_timesteps=10**12, **{"levels": [0.1], **options})


def start(state, parameters, rng):
    pass


def bet(state, action, parameters, rng):
    """The first action pays 4 times the strength, the second always 1.5, and the third falls as the strength grows."""
    strength = parameters[0]
    return (4 * strength, 1.5, 2.4 - 2 * strength)[action], True


def betting():
    return Simulator(start, bet, spaces.Discrete(1), spaces.Discrete(3), {"strength": 1.0})


BETS = {"total_timesteps": 3000, "candidates": {"action": [0.1]}, "n_eval_episodes": 2, "gamma": 0, **QUICK}


def test_the_baseline_trains_at_the_level_that_hurts():
    assert "under ParameterShift 0.25" in str(choose(RobustQLearning, betting, ParameterShift, [1, 0.25, 9], **BETS))
    assert "under" not in str(choose(RobustQLearning, betting, ParameterShift, [1, 9], **BETS))


def test_with_ranges_the_worst_case_decides_and_the_price_is_given(capsys):
    # Plain training and randomization take the first action. At its worst point, 0.1, the third is the best.
    options = {"ranges": {"strength": (0.1, 0.9)}, "relative": True, "points": 3, **BETS, "candidates": {}}
    choice = choose(RobustQLearning, betting, trainings=["randomized", "worst_point"], **options)
    assert "at most 18 runs" in capsys.readouterr().out
    assert choice.randomization == {"ranges": {"strength": (0.1, 0.1, "relative")}}
    advice = " ".join(choice.advice.split())
    assert "it has a worst return of 0.6 and a mean of 1.4" in advice
    assert all(f"{name} has a worst return of 0.4 and a mean of 2." in advice for name in ("training", "alone"))
    again = tabular(
        DomainRandomization(betting(), **choice.randomization), seed=choice.model.seed, gamma=0, **choice.settings
    )
    np.testing.assert_array_equal(again.learn(3000).policy.q_table, choice.model.policy.q_table)
    assert choose(RobustQLearning, betting, criterion="mean", **options).randomization is None


def test_a_leader_that_does_not_beat_randomization_alone_gives_way_to_it():
    choice = choose(RobustQLearning, betting, ranges={"strength": (0, 0.2)}, points=2, **BETS)
    assert (choice.settings["contamination"], choice.randomization) == (0, {"ranges": {"strength": (0, 0.2)}})
    choice.to_csv("choice.csv")
    with open("choice.csv") as file:
        trainings = [row["training"] for row in csv.DictReader(file) if row["set"] == "action"]
    assert trainings == ["nominal", "randomized", "adversary", "worst_point"]
    assert len(choice.plot().axes[0].get_yticks()) == 8


def test_the_worst_level_can_decide():
    # At the two levels, plain training earns 3.6 and 0.2. Training at the lower earns 0.6 and 2.3.
    def build(make_env, seed):
        return tabular(make_env(), seed=seed, contamination=0)

    options = {"total_timesteps": 3000, "n_eval_episodes": 1, **QUICK}
    by_mean, by_worst = (
        choose(build, betting, ParameterShift, [0.9, 0.05], criterion=each, **options) for each in ("mean", "worst")
    )
    assert [each.model.predict(0, deterministic=True)[0] for each in (by_mean, by_worst)] == [0, 2]


def test_it_says_by_how_much_the_choice_beats_the_users_own_rule():
    options = {"ranges": {"strength": (0.5, 1)}, "points": 2, "trainings": ["nominal"], **BETS}
    for rule, gain, words in ((lambda _: 1, 0.5, "gain of 0.5 .* is shown"), (lambda _: 0, 0, "buys nothing")):
        choice = choose(RobustQLearning, betting, baseline=rule, **options)
        assert choice.gain_over_baseline == pytest.approx((gain, gain), abs=0.05)
        assert re.search(f"Your baseline.*{words}", " ".join(choice.advice.split()))


def test_a_range_that_changes_nothing_is_named():
    def with_a_spare():
        return Simulator(start, bet, spaces.Discrete(1), spaces.Discrete(3), {"strength": 1, "spare": 1})

    ranges = {"strength": (0.5, 1), "spare": (0.5, 1)}
    choice = choose(RobustQLearning, with_a_spare, ranges=ranges, points=2, trainings=["nominal"], **BETS)
    assert "changed nothing in any episode: spare." in str(choice)


def counted(gamma=0.5, stop_at=None, error=KeyboardInterrupt):
    """A builder whose models note each run in a file. One of the runs may be stopped."""

    class Counted(RobustQLearning):
        def learn(self, *arguments, **named):
            with open("runs.txt", "a") as file:
                file.write("x")
            if len(Path("runs.txt").read_text()) == stop_at:
                raise error("The plug was pulled.")
            return super().learn(*arguments, **named)

    return lambda make_env, seed: Counted("TabularPolicy", make_env(), gamma=gamma, seed=seed)


SMALL = {"ranges": {"strength": (0, 0.2)}, "points": 2, "trainings": ["nominal", "randomized"], "total_timesteps": 500}
SMALL |= {"n_eval_episodes": 1, **QUICK}


def test_an_interrupted_study_goes_on_from_the_folder_that_the_message_names(capsys):
    with pytest.raises(KeyboardInterrupt) as stop:
        choose(counted(stop_at=5), betting, **SMALL)
    shutil.move(re.search(r"kept in (\S+)\.", str(stop.value))[1], "study")
    resumed = choose(counted(stop_at=5), betting, folder="study", **SMALL)
    assert len(Path("runs.txt").read_text()) == 1 + 12 and "8/8" in capsys.readouterr().err
    assert resumed.evidence.equals(choose(counted(), betting, **SMALL).evidence)


def test_a_kept_run_is_rescored_for_other_points_and_trained_again_for_other_settings():
    def weaker():
        env = betting()
        env.parameters["strength"] = 0.9
        return env

    n_runs = []
    for gamma, env, changes in (
        (0.5, betting, {}),
        (0.5, betting, {"points": 3}),
        (0.6, betting, {}),
        (0.5, weaker, {}),
    ):
        choose(counted(gamma), env, folder="study", **SMALL | changes | {"n_seeds": 2})
        n_runs.append(len(Path("runs.txt").read_text()))
    assert n_runs == [8, 8, 16, 24]


def test_a_failed_run_is_reported_and_loses_no_other():
    choice = choose(counted(stop_at=4, error=OSError), betting, **SMALL)
    assert choice.randomization is not None and len(choice.evidence) == 5
    assert "randomized on seed 0 failed with OSError: The plug" in str(choice)


def test_one_process_and_several_give_the_same_evidence_and_no_worker_stays():
    def build(make_env, seed):
        return A2C("MlpPolicy", make_vec_env(make_env, 2), n_steps=50, seed=seed)

    options = {"ranges": {"length": (0.4, 2.0)}, "points": 2, "trainings": ["adversary"], "n_seeds": 2, "search": False}
    here, there = (
        choose(build, "CartPole-v1", total_timesteps=200, n_eval_episodes=1, n_jobs=n, **options) for n in (1, 2)
    )
    assert here.evidence.equals(there.evidence) and here.randomization["adversary"] == 0.5
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("Loky")]


def test_a_function_may_build_any_model_and_its_normalizer_comes_back():
    def build(make_env, seed, **settings):
        return A2C("MlpPolicy", VecNormalize(make_vec_env(make_env, 2)), seed=seed, **settings)

    options = {"ranges": {"length": (0.4, 0.6)}, "points": 2, "trainings": ["randomized"], "n_eval_episodes": 1}
    choice = choose(build, "CartPole-v1", total_timesteps=20, n_seeds=2, n_jobs=1, gamma=0.5, **options)
    assert (choice.settings, choice.model.gamma) == ({}, 0.5)
    assert choice.model.get_vec_normalize_env().obs_rms.count > 20


def test_an_algorithm_with_no_r_gets_the_policy_for_a_dict():
    def nested():
        env = betting()
        return gym.wrappers.TransformObservation(env, lambda seen: {"at": seen}, spaces.Dict(at=env.observation_space))

    choice = choose(A2C, nested, ParameterShift, [1, 0.25], 5, n_eval_episodes=1, n_seeds=2, n_jobs=1)
    assert choice.settings == {} and "MultiInput" in type(choice.model.policy).__name__
    with pytest.raises(TypeError, match="A2C has no uncertainty set"):
        choose(A2C, nested, ParameterShift, [1], candidates={"action": [0.1]})


def test_a_ball_that_needs_set_kwargs_mixes_with_others():
    options = BETS | {"candidates": {"kl": [0.1], "wasserstein": [0.1], "action": [0.1]}, "total_timesteps": 50}
    choice = choose(RobustQLearning, betting, ParameterShift, [1], set_kwargs={"distance": [[0]]}, **options)
    assert choice.evidence["candidate"].nunique() == 4


def test_an_exact_score_uses_masks_only_as_the_model_does():
    def taxi():
        return ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))

    model = tabular(taxi(), use_masking=False)
    model.policy.q_table[:, 5] = 1  # It always drops off, which is illegal without a passenger and costs 10.
    assert exact_return(model, taxi(), 200) == pytest.approx(-2000)
    assert exact_return(model, ActionSlip(taxi(), 0.1), 200) is None


def test_where_every_run_fails_it_says_why():
    class Broken(RobustQLearning):
        def learn(self, *_given, **_named):
            raise RuntimeError("no licence")

    with pytest.raises(ValueError, match=r"Too many runs failed.*no licence"):
        choose(Broken, cliff, ActionSlip, [0.2], 100, candidates={"action": [0.1]}, folder="study", **QUICK)


def test_a_privileged_critic_can_train_under_a_shift():
    settings = {
        "privileged_critic": True,
        "n_steps": 64,
        "n_epochs": 1,
        "n_eval_episodes": 2,
        "n_seeds": 2,
        "n_jobs": 1,
    }

    def dull(env, level):
        return gym.wrappers.TransformReward(env, lambda reward: reward - level)

    choice = choose(RobustPPO, "CartPole-v1", dull, [0, 0.5], 64, candidates={"action": [0.1]}, **settings)
    assert choice.failures == []
    assert "R = 0 under dull 0.5" in set(choice.evidence["candidate"])
