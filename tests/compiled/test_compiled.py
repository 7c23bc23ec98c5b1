"""The compiled rollout gives what the stepwise one gives, bit for bit."""

import os
import signal
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from rl_zoo3.gym_patches import PatchedTimeLimit
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from helpers import (
    ALGORITHMS,
    SETS,
    Recorder,
    assert_same_model,
    counting_compiled_steps,
    learned_state,
    make,
    masked_arrays,
    random_mdp,
    tabular,
)
from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.compiled.physics import PHYSICS
from sb3_robust.kernels.tables.layout import pick
from sb3_robust.planning import FiniteMDP
from sb3_robust.robustness import (
    ActionSlip,
    DelayedAction,
    DelayedObservation,
    DomainRandomization,
    ExactErrorCallback,
    ObservationNoise,
    ParameterShift,
    RobustnessCallback,
    StuckAction,
    list_parameters,
)

LEARNERS = [
    *((RobustQLearning, {"uncertainty_set": name}) for name in SETS),
    (RobustTDC, {"uncertainty_set": "action"}),
    (RobustTDC, {"projection_radius": 1.5}),
    (RobustTDC, {"smoothing": 2.0, "n_anchors": 3}),
    (RobustTDC, {"target_policy": "uniform", "smoothing": 2.0, "policy_kwargs": {"features": "fourier"}}),
    (RobustQLearning, {"uncertainty_set": "chi_square", "radius": 0.1, "contamination": None}),
]
STEP_SIZES = [None, 0.1, LinearSchedule(0.2, 0.01, 0.7), lambda progress: 0.1 * progress**2]
CALLBACKS = ["eval", "checkpoint", "every_n", "log_every_n", "max_episodes", "exact", "robustness"]


def make_callback(name, period, make_env, folder, seen):
    def note(*_scopes):
        seen.append(learned_state(watcher.model))
        return True

    watcher = sb3.ConvertCallback(note)
    if name == "eval":
        evaluation = make_vec_env(lambda: gym.wrappers.TimeLimit(make_env(), 5), seed=0)
        return sb3.EvalCallback(evaluation, None, watcher, n_eval_episodes=1, eval_freq=period, verbose=0)
    if name == "robustness":
        return RobustnessCallback(
            lambda: gym.wrappers.TimeLimit(make_env(), 5), n_eval_episodes=1, eval_freq=9 * period
        )
    return {
        "checkpoint": lambda: sb3.CheckpointCallback(5 * period, folder),
        "every_n": lambda: sb3.EveryNTimesteps(period, watcher),
        "log_every_n": lambda: sb3.LogEveryNTimesteps(period),
        "max_episodes": lambda: sb3.StopTrainingOnMaxEpisodes(period),
        "exact": lambda: ExactErrorCallback(period),
    }[name]()


def inside(core):
    return np.array(core.state, dtype=float) if hasattr(core, "state") else (core.s, core.lastaction)


def trace(rollout, make_env, learner, n_envs=1, calls=((5000, True),), callbacks=(), log_interval="auto", **options):
    """All that a user could observe of some calls of ``learn``, apart from times."""
    with tempfile.TemporaryDirectory() as folder:
        env = DummyVecEnv([lambda rank=rank: Monitor(make_env(), f"{folder}/{rank}") for rank in range(n_envs)])
        model = make(learner[0], env, rollout=rollout, gamma=0.9, **{"contamination": 0.2, **learner[1]}, **options)
        recorder, seen = Recorder(model), []
        listed = [make_callback(name, period, make_env, folder, seen) for name, period in callbacks]
        for n_steps, reset in calls:
            model.learn(n_steps, listed, log_interval, reset_num_timesteps=reset)
        following = env.step(model.predict(model._last_obs, action_masks=model._last_masks)[0])[:3]
        env.close()
        rows = [Path(folder, f"{rank}.monitor.csv").read_text().splitlines()[2:] for rank in range(n_envs)]
        checkpoints = sorted(path.name for path in Path(folder).glob("*.zip"))
    untimed = ("time/fps", "time/time_elapsed", "hparams", "robustness/curve")
    return {
        "model": learned_state(model),
        "observations": (model._last_obs, model._last_masks, model._last_episode_starts),
        "episodes": [(episode["r"], episode["l"]) for episode in model.ep_info_buffer],
        "logs": [{key: value for key, value in dump.items() if key not in untimed} for dump in recorder.dumps],
        "callbacks": (seen, checkpoints, [(each.n_calls, each.num_timesteps) for each in listed]),
        "monitor files": [[row.rpartition(",")[0] for row in each] for each in rows],
        "monitors": [(each.episode_returns, each.episode_lengths, each.rewards, each.total_steps) for each in env.envs],
        "environments": [(inside(each.unwrapped), each.np_random.bit_generator.state) for each in env.envs],
        "parameters": ([*map(list_parameters, env.envs)], [info.get("parameters") for info in env.reset_infos]),
        "what follows": following,
    }


def assert_paths_agree(*arguments, **options):
    with counting_compiled_steps() as counts:
        stepwise = trace("stepwise", *arguments, **options)
        assert not counts
        np.testing.assert_equal(trace("compiled", *arguments, **options), stepwise)
    assert sum(counts) >= 20


def learn_both_ways(learn):
    with counting_compiled_steps() as counts:
        compiled = learn("compiled")
    assert sum(counts) * compiled.n_envs > compiled.num_timesteps / 2
    assert_same_model(compiled, learn("stepwise"))
    return compiled


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    n_states=st.integers(2, 30),
    episodic=st.booleans(),
    time_limit=st.sampled_from([None, 1, 4, 37]),
    learner=st.sampled_from(LEARNERS),
    n_envs=st.integers(1, 3),
    learning_rate=st.sampled_from(STEP_SIZES),
    calls=st.lists(st.tuples(st.integers(700, 4000), st.booleans()), min_size=1, max_size=3),
    callbacks=st.lists(st.tuples(st.sampled_from(CALLBACKS), st.integers(100, 700)), max_size=3),
    log_interval=st.sampled_from(["auto", None, 3, 50]),
)
def test_on_random_problems(seed, n_states, episodic, time_limit, **options):
    mdp = random_mdp(seed, time_limit, n_states=n_states, episodic=episodic)
    assert_paths_agree(mdp.to_env, seed=seed, stats_window_size=7, **options)


@pytest.mark.parametrize("learner", [LEARNERS[1], LEARNERS[3]], ids=["q_learning", "tdc"])
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("FrozenLake8x8-v1", {}),
        ("FrozenLake-v1", {"success_rate": 0.7, "reward_schedule": (1, -0.3, -0.01)}),
        ("CliffWalking-v1", {}),
        ("CliffWalkingSlippery-v1", {"max_episode_steps": 50}),
        ("Taxi-v4", {}),
        ("Taxi-v4", {"is_rainy": True}),
    ],
)
def test_on_gymnasiums_tables(learner, env_id, options):
    assert_paths_agree(lambda: gym.make(env_id, **options), learner, n_envs=2, calls=[(12_000, True)])


@pytest.mark.parametrize(
    "learner", [LEARNERS[2], LEARNERS[4], LEARNERS[6]], ids=["q_learning", "control", "evaluation"]
)
def test_with_legal_actions_and_slips_on_a_table(learner):
    mdp = FiniteMDP.from_arrays(**masked_arrays(0, n_actions=4), max_episode_steps=5)
    assert_paths_agree(lambda: ActionSlip(mdp.to_env(), 0.3), learner, n_envs=2, calls=[(2000, True), (1500, False)])


def test_with_masks_from_taxis_infos():
    learner = (RobustQLearning, {"uncertainty_set": "action", "use_masking": True})
    assert_paths_agree(lambda: ActionSlip(gym.make("Taxi-v4"), 0.2), learner, calls=[(2000, True), (1500, False)])


def shaken(env_id, **options):
    def make_env():
        env = ParameterShift(gym.make(env_id, max_episode_steps=70, **options), 1.3)
        env = ActionSlip(ActionSlip(env, 0.1), 0.2)
        return env if "Inventory" in env_id else ObservationNoise(ObservationNoise(env, 0.01), 0.003)

    return make_env


VECTOR_LEARNERS = [(RobustQLearning, {"uncertainty_set": "action", "policy_kwargs": {}}), (RobustTDC, {"n_anchors": 5})]
VECTOR_WORLDS = ["CartPole-v1", "MountainCar-v0", "Acrobot-v1", "sb3_robust/Reservoir-v0", "sb3_robust/Inventory-v0"]


@pytest.mark.parametrize("learner", VECTOR_LEARNERS, ids=["q_learning", "tdc"])
@pytest.mark.parametrize("env_id", VECTOR_WORLDS)
def test_in_each_world_with_wrappers_callbacks_and_a_second_call(env_id, learner):
    if env_id == "Acrobot-v1":
        small = {"bins": 4} if learner[0] is RobustQLearning else {"features_kwargs": {"n_tiles": 2}}
        learner = (learner[0], {**learner[1], "policy_kwargs": small})
    assert_paths_agree(lambda: gym.make(env_id), learner, calls=[(2500, True)])
    callbacks = [("eval", 400), ("every_n", 333), ("max_episodes", 10_000)]
    assert_paths_agree(shaken(env_id), learner, n_envs=3, calls=[(2400, True), (1800, False)], callbacks=callbacks)


@pytest.mark.parametrize(
    ("features", "options"), [("tiles", {"max_size": 256}), ("fourier", {}), ("rbf", {}), ("one_hot", {})]
)
def test_with_every_built_in_feature_map(features, options):
    learner = (RobustTDC, {"policy_kwargs": {"features": features, "features_kwargs": options}})
    assert_paths_agree(lambda: gym.make("MountainCar-v0"), learner, n_envs=2, calls=[(2000, True)])


@pytest.mark.parametrize(
    ("env_id", "changes"),
    [
        ("CartPole-v1", {"kinematics_integrator": "semi", "_sutton_barto_reward": True, "x_threshold": 0.1}),
        ("MountainCar-v0", {"goal_position": -0.45, "goal_velocity": 0.002, "min_position": -0.58}),
        ("Acrobot-v1", {"book_or_nips": "nips", "torque_noise_max": 0.7, "AVAIL_TORQUE": [-9.0, 1.0, 9.0]}),
    ],
)
def test_with_whatever_parameters_the_physics_has(env_id, changes):
    def make_env():
        env = gym.make(env_id)
        vars(env.unwrapped).update(changes)
        return env

    learner = (RobustQLearning, {"uncertainty_set": "action", "policy_kwargs": {"bins": 4}})
    assert_paths_agree(make_env, learner, calls=[(6000, True)])


def test_physics_that_computes_otherwise_goes_stepwise_and_says_why(monkeypatch):
    original = CartPoleEnv.step

    def step(core, action):
        result = original(core, action)
        core.state[3] = np.nextafter(core.state[3], 1)
        return result

    assert PHYSICS[CartPoleEnv].is_true_to(CartPoleEnv())
    monkeypatch.setattr(CartPoleEnv, "step", step)
    with pytest.raises(ValueError, match="gave other numbers than Gymnasium"):
        tabular("CartPole-v1", rollout="compiled").learn(5000)
    with counting_compiled_steps() as counts:
        assert tabular("CartPole-v1").learn(3000).num_timesteps == 3000
    assert not counts


@pytest.mark.parametrize("edit", ["outcome", "list", "start"])
def test_a_table_edited_in_place_is_noticed(edit):
    def learn(rollout):
        def change(*_scopes):
            if edit == "outcome":
                core.P[0][0][0][2] += 1.0
            elif edit == "list":
                core.P[0][0].reverse()
            else:
                core.initial_state_distrib[:3] = np.roll(core.initial_state_distrib[:3], 1)
            return True

        core = (env := gym.make("FrozenLake-v1")).unwrapped
        core.P = {s: {a: [*map(list, row[a])] for a in row} for s, row in core.P.items()}
        return tabular(env, rollout=rollout).learn(4000, sb3.EveryNTimesteps(1010, sb3.ConvertCallback(change)))

    learn_both_ways(learn)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda table: [[table[s][a] for a in range(4)] for s in table],
        lambda table: {s: {a: [(round(o[0], 3), *o[1:]) for o in table[s][a]] for a in range(4)} for s in table},
        lambda table: {s: {a: [(np.float32(o[0]), *o[1:]) for o in table[s][a]] for a in range(4)} for s in table},
        lambda table: {s: {a: [(o[0] / 2, *o[1:]) for o in table[s][a]] for a in range(4)} for s in table},
        lambda table: {s: {a: np.array(table[s][a], dtype=object) for a in range(4)} for s in table},
        lambda table: {s: table[s] for s in table if s not in (5, 7, 11, 12, 15)},
    ],
    ids=["lists", "rounded", "float32", "halved", "arrays", "no terminal rows"],
)
def test_auto_learns_what_stepwise_learns_from_any_table_that_gymnasium_can_step(rewrite):
    def learn(rollout):
        env = gym.make("FrozenLake-v1")
        env.unwrapped.P = rewrite(env.unwrapped.P)
        return tabular(env, rollout=rollout).learn(3000)

    assert_same_model(learn("auto"), learn("stepwise"))


@pytest.mark.parametrize(
    ("n_envs", "n_steps", "period"),
    [(50, 5000, 10**9), (1, 100, 10**9), (1, 3000, 1)],
    ids=["wide", "short", "watched"],
)
def test_auto_does_not_even_read_the_table_where_compiling_cannot_pay(n_envs, n_steps, period, monkeypatch):
    monkeypatch.setattr("sb3_robust.compiled.why_stepwise.Handover", lambda *_: pytest.fail("The table was read."))
    callback = sb3.EveryNTimesteps(period, sb3.ConvertCallback(None))
    assert tabular(make_vec_env("FrozenLake-v1", n_envs)).learn(n_steps, callback).num_timesteps == n_steps


def test_under_the_zoos_time_limit():
    assert_paths_agree(lambda: PatchedTimeLimit(FrozenLakeEnv(), 9), LEARNERS[0])


def test_with_a_different_table_in_each_environment():
    def learn(rollout):
        env = DummyVecEnv([lambda seed=seed: Monitor(random_mdp(seed, 9).to_env()) for seed in (0, 1, 0)])
        return tabular(env, rollout=rollout).learn(9000)

    learn_both_ways(learn)


def test_a_callback_may_change_the_table_and_the_settings():
    def learn(rollout, changes=True):
        def change(*_scopes):
            if changes:
                model.contamination /= 2
                model.get_env().envs[0].unwrapped.P[0][0] = [(1.0, 4, model.num_timesteps / 1e4, False)]
            return True

        model = tabular("FrozenLake-v1", rollout=rollout)
        return model.learn(20_000, sb3.EveryNTimesteps(3333, sb3.ConvertCallback(change)))

    compiled = learn_both_ways(learn)
    assert compiled.predict_values(0) > 2 * learn("compiled", changes=False).predict_values(0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_nearly_no_step_goes_through_the_environment(algorithm, monkeypatch, capsys):
    steps, original = [], FrozenLakeEnv.step
    monkeypatch.setattr(FrozenLakeEnv, "step", lambda *arguments: steps.append(1) or original(*arguments))
    callbacks = [sb3.CheckpointCallback(50_000, "."), sb3.StopTrainingOnMaxEpisodes(10**9)]
    model = make(algorithm, "FrozenLake-v1", verbose=1).learn(200_000, callbacks, progress_bar=True)
    assert model.num_timesteps == 200_000
    assert len(steps) < 200
    assert "Using the compiled rollout" in capsys.readouterr().out


class OwnLake(FrozenLakeEnv):
    pass


class OwnCheckpoints(sb3.CheckpointCallback):
    pass


@pytest.mark.parametrize(
    ("make_env", "callback", "reason"),
    [
        (lambda: "Blackjack-v1", None, "no transition table"),
        (lambda: gym.wrappers.TransformReward(FrozenLakeEnv(), abs), None, "TransformReward"),
        (OwnLake, None, "OwnLake is a subclass"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), None, "fickle_passenger"),
        (lambda: VecMonitor(DummyVecEnv([FrozenLakeEnv])), None, "VecMonitor"),
        (FrozenLakeEnv, OwnCheckpoints(1000, "."), "OwnCheckpoints"),
        (FrozenLakeEnv, lambda *_scopes: True, "every step"),
        (lambda: DelayedObservation(FrozenLakeEnv(), 1), None, "not compiled for a table"),
        (lambda: StuckAction(gym.make("sb3_robust/Inventory-v0"), 0.1), None, "some actions are illegal"),
        (lambda: ActionSlip(gym.make("Taxi-v4"), 0.1, use_masking=True), None, "differ in use_masking"),
        (lambda: DummyVecEnv([FrozenLakeEnv, lambda: ActionSlip(FrozenLakeEnv(), 0.1)]), None, "environments differ"),
    ],
)
def test_what_cannot_be_replayed_goes_stepwise_and_says_why(make_env, callback, reason, capsys):
    assert tabular(make_env(), verbose=1).learn(50, callback, log_interval=None).num_timesteps == 50
    [line] = [line for line in capsys.readouterr().out.splitlines() if "stepwise rollout" in line]
    assert reason in line
    with pytest.raises(ValueError, match=reason):
        tabular(make_env(), rollout="compiled").learn(50, callback)


@pytest.fixture
def ctrl_c_is_heard():
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c_is_heard")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("rollout", "n_steps"), [("compiled", 10**9), ("stepwise", 10**9)])
def test_ctrl_c_leaves_a_model_that_saves_and_trains_on(algorithm, rollout, n_steps):
    model = make(algorithm, "Taxi-v4", rollout=rollout).learn(1000)
    model.num_timesteps = 0

    def interrupt_once_under_way():
        while model.num_timesteps < 1000:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_once_under_way, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        model.learn(n_steps)
    assert 0 < model.num_timesteps < n_steps
    model.save("model")
    loaded = algorithm.load("model", env="Taxi-v4")
    assert_same_model(loaded, model)
    reached = model.num_timesteps
    for each in (model, loaded):
        assert each.learn(1000, reset_num_timesteps=False).num_timesteps == reached + 1000


def test_nothing_is_kept_for_each_step():
    def peak(n_steps):
        model = tabular(DummyVecEnv([random_mdp(0, 10).to_env])).learn(10_000)
        tracemalloc.start()
        model.learn(n_steps, log_interval=None)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(60_000_000) < 1.1 * peak(30_000_000)


@given(st.lists(st.sampled_from([0.0, 0.01, 0.1, 1 / 3]), min_size=1, max_size=70), st.floats(0, 1), st.booleans())
def test_outcomes_are_picked_as_gymnasium_picks_them(weights, draw, on_an_edge):
    sums = np.cumsum(weights)
    draw = sums[int(draw * (len(sums) - 1))] if on_an_edge else draw * 1.1 * sums[-1]
    assert pick(np.concatenate([[9.0], sums, [-9.0]]), 1, 1 + len(sums), draw) == 1 + np.argmax(sums > draw)


@pytest.mark.parametrize("algorithm", ALGORITHMS[:2])
@pytest.mark.parametrize(
    ("env_id", "others"),
    [
        ("CartPole-v1", {"action_slip": (0, 0.3), "observation_noise": (0.001, 0.1, "log")}),
        ("MountainCar-v0", {"observation_noise": (0, 0)}),
        ("Acrobot-v1", {}),
        ("sb3_robust/Reservoir-v0", {"flood_cost": (1, 3, "int"), "observation_noise": (0, 0.1)}),
    ],
)
def test_paths_agree_under_randomization_of_every_parameter(algorithm, env_id, others):
    def make_env():
        ranges = dict.fromkeys(list_parameters(env_id), (0.6, 1.5)) | others
        return DomainRandomization(gym.make(env_id, max_episode_steps=25), ranges, relative=True, adversary=0.5)

    coarse = {"bins": 3} if algorithm is RobustQLearning else {"features_kwargs": {"n_tiles": 2, "n_tilings": 2}}
    learner = (algorithm, {"uncertainty_set": "action"})
    assert_paths_agree(make_env, learner, 2, ((6000, True), (1000, False)), policy_kwargs=coarse)


def test_paths_agree_under_randomization_of_every_fault():
    ranges = {
        **dict.fromkeys(["stuck_action", "action_slip", "observation_noise", "observation_bias"], (0, 0.3)),
        **dict.fromkeys(["delayed_action", "delayed_observation"], (0, 3, "int")),
    }

    def make_env():
        return DomainRandomization(gym.make("CartPole-v1"), ranges)

    learner = (RobustQLearning, {"uncertainty_set": "action"})
    assert_paths_agree(make_env, learner, 2, ((3000, True), (1000, False)), [("every_n", 301)])


def test_paths_agree_on_a_table_under_every_fault_of_actions():
    def make_env():
        return DelayedAction(ActionSlip(StuckAction(gym.make("FrozenLake-v1"), 0.3), 0.2), 2)

    assert_paths_agree(make_env, (RobustQLearning, {}), 2, ((3000, True), (1000, False)), [("every_n", 301)])


@pytest.mark.parametrize(
    ("env_id", "ranges", "reason"),
    [
        ("CartPole-v1", {"delayed_action": (0, 40, "int")}, "DelayedAction is compiled only up to 31"),
        ("FrozenLake-v1", {"success_rate": (0.5, 1)}, "DomainRandomization"),
        ("Acrobot-v1", {"LINK_LENGTH_1": (1, 2)}, "set by hand"),
    ],
)
def test_a_randomization_with_no_compiled_form_goes_stepwise(env_id, ranges, reason):
    env = gym.make(env_id)
    env.unwrapped.LINK_COM_POS_1 = 0.3
    bins = {} if "Lake" in env_id else {"bins": 2}
    with pytest.raises(ValueError, match=reason):
        tabular(DomainRandomization(env, ranges), rollout="compiled", policy_kwargs=bins).learn(2000)
