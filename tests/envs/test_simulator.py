import copy
import pickle
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as check_for_gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as check_for_sb3
from stable_baselines3.common.vec_env import SubprocVecEnv

from helpers import ALGORITHMS, UNIFORM, assert_same_model, counting_compiled_steps, make, tabular, tiny
from sb3_robust import RobustSAC
from sb3_robust.base.online.step_kernel import run_steps
from sb3_robust.envs import Simulator
from sb3_robust.robustness import ParameterShift, robustness_curve

EXAMPLES = ["sb3_robust/Inventory-v0", "sb3_robust/Reservoir-v0"]


def reset(state, parameters, rng):
    state[0] = rng.integers(0, 3)


def step(state, action, parameters, rng):
    """Walk right to 4. The second entry counts the steps."""
    state[0] = min(max(state[0] + (2 * action - 1) * (rng.random() < parameters[0]), 0), 4)
    state[1] += 1
    return -parameters[1], state[0] == 4


def walk(step=step, **options):
    defaults = {"parameters": {"grip": 0.8, "cost": 1.0}, "max_episode_steps": 30, "state_size": 2}
    return Simulator(reset, step, spaces.Discrete(5), spaces.Discrete(2), **defaults | options)


@pytest.mark.parametrize("make_env", [walk, *(lambda name=name: gym.make(name).unwrapped for name in EXAMPLES)])
def test_it_is_an_ordinary_environment(make_env):
    check_for_gymnasium(make_env(), skip_render_check=True)
    check_for_sb3(make_env())
    assert PPO("MlpPolicy", make_env(), n_steps=64, n_epochs=1).learn(64).num_timesteps == 64
    env = make_env()
    env.reset(seed=0)
    twins = [pickle.loads(pickle.dumps(env)), copy.deepcopy(env), env]
    *copied, original = ([each.step(1)[:2] for _ in range(3)] for each in twins)
    np.testing.assert_equal(copied, [original] * 2)


def test_it_runs_in_a_new_process_from_lambdas():
    env = Simulator(
        lambda state, _, rng: None, lambda state, a, _, rng: (a + 0.5, True), spaces.Discrete(1), spaces.Discrete(2)
    )
    pool = SubprocVecEnv([lambda: env], "spawn")
    assert tabular(pool, contamination=0).learn(50).predict_q_values(0).tolist() == [0.5, 1.5]
    pool.close()


def test_it_is_learned_compiled_to_the_exact_values_and_only_its_own_functions_are_compiled():
    settings = {"gamma": 1.0, "contamination": 0, "uncertainty_set": "action", **UNIFORM}
    tabular(EXAMPLES[1], **settings).learn(5000)
    before = len(run_steps.signatures)
    with counting_compiled_steps() as counts:
        model = tabular(walk(), **settings).learn(400_000)
    assert (sum(counts) > 399_000, len(run_steps.signatures)) == (True, before)
    assert model.predict_values(np.arange(4)) == pytest.approx(-np.arange(4, 0, -1) / 0.8, abs=0.08)
    curve = robustness_curve(model, walk, lambda env, level: ParameterShift(env, level, "cost"), [1, 3], 50)
    assert curve.returns[1] == pytest.approx(3 * curve.returns[0])


def test_a_function_that_numba_cannot_compile_is_warned_of_and_gives_the_same_result():
    def plain(state, action, parameters, rng):
        return step(state, action, parameters, rng)

    with pytest.warns(UserWarning, match=r"numba cannot compile plain: .*'step'.*trains stepwise"):
        env = walk(plain)
    with pytest.raises(ValueError, match="numba cannot compile"):
        tabular(env, rollout="compiled").learn(10)
    assert_same_model(
        tabular(env, uncertainty_set="action").learn(3000), tabular(walk(), uncertainty_set="action").learn(3000)
    )


def test_a_changed_global_is_not_frozen_into_the_next_simulator():
    def paying(amount):
        return lambda state, action, parameters, rng: (amount, True)

    assert [walk(paying(amount)).step(0)[1] for amount in (1.0, 2.0)] == [1, 2]


def failing(state, action, parameters, rng):
    """Goes wrong once in a long while, in the way that the first parameter names."""
    fault = parameters[0] if rng.random() < 0.002 else 0
    if fault == 1:
        raise RuntimeError(f"The pump broke after {int(state[1])} steps.")
    state[0] = state[int(fault == 2) * 7] if fault < 3 else (np.nan, 5.0, 0.5, 0.0, 0.0)[int(fault) - 3]
    if fault == 7:
        return False, 2.5
    return np.nan if fault == 6 else 1.0, False


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (1, RuntimeError, "The pump broke after 0 steps"),
        (2, IndexError, "index out of range. The state has 2 entries"),
        (3, ValueError, "holds NaN"),
        (4, ValueError, r"5.0 lies outside Discrete\(5\)"),
        (5, ValueError, "0.5 lies outside"),
        (6, ValueError, "reward.*NaN"),
        (7, ValueError, "in that order"),
    ],
)
def test_a_fault_gives_a_clear_error_and_nothing_is_lost(rollout, fault, error, cause):
    env = walk(failing, parameters={"fault": fault})
    model = tabular(env, rollout=rollout, uncertainty_set="action")
    with pytest.raises(error, match=cause):
        model.learn(1_000_000)
    assert model.policy.visits.sum() == model.num_timesteps > 2
    env.parameters["fault"] = 0
    assert model.learn(3000, reset_num_timesteps=False).policy.visits.sum() == model.num_timesteps


def place(state, parameters, rng):
    state[0], state[1] = rng.random(), rng.random()


def steer(state, action, parameters, rng):
    if action[0] == 0 and state[0] <= 0.5:
        raise ValueError("An illegal action was played.")
    state[0], state[1] = rng.random(), action[1] / 2
    return float(action[0] - action[1] * state[0]), rng.random() < 0.1


def allowed(state, parameters, mask):
    mask[0], mask[1:] = state[0] > 0.5, True


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_masks_of_a_box_and_actions_with_components_run_compiled_with_the_same_result(algorithm):
    def learn(rollout):
        env = Simulator(place, steer, spaces.Box(0, 1, (2,), np.float64), spaces.MultiDiscrete([2, 3]), {}, 7, allowed)
        uncertainty_set = "action" if algorithm is ALGORITHMS[0] else "global"
        return make(algorithm, env, rollout=rollout, uncertainty_set=uncertainty_set, contamination=0.2).learn(3000)

    with counting_compiled_steps() as counts:
        assert_same_model(learn("compiled"), learn("stepwise"))
    assert sum(counts) > 2500


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"state_size": 0}, "state_size"), ({"parameters": {"grip": "firm"}}, "'grip'"), ({"parameters": [1]}, "dict")],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        walk(**options)


SETTINGS = types.ModuleType("settings")


def test_a_changed_constant_of_a_module_is_seen_by_the_next_simulator():
    def paying(state, action, parameters, rng):
        def amount():
            return SETTINGS.pay

        return amount(), True

    for SETTINGS.pay in (1.0, 5.0):
        assert walk(paying).step(0)[1] == SETTINGS.pay


def test_parameters_go_by_their_names_and_draws_from_elsewhere_are_seeded():
    env = walk()
    env.parameters = {"cost": 7.0, "grip": 1.0}
    assert env.step(1)[:2] == (1, -7)
    env = walk(lambda state, action, parameters, rng: (np.random.random(), True))
    first, other, again = (env.reset(seed=seed) and env.step(0)[1] for seed in (0, 1, 0))
    assert first == again != other


def test_a_simulator_that_cannot_compile_warns_once_with_advice_that_fits():
    def helper():
        return 1.0

    with pytest.warns(UserWarning, match="numba.njit") as caught:
        for _ in range(3):
            walk(lambda state, action, parameters, rng: (helper(), True))
    assert len(caught) == 1


@pytest.mark.parametrize("env_id", ["sb3_robust/Inventory-v0", "Taxi-v4"])
def test_masks_are_found_out_for_states_that_were_never_seen(env_id):
    q_values = tabular(env_id, use_masking=True).learn(1).predict_q_values(np.arange(21))
    expected = [np.arange(21) <= 20 - state for state in range(21)]
    if env_id == "Taxi-v4":
        expected = [gym.make(env_id).unwrapped.action_mask(state) for state in range(21)]
    np.testing.assert_array_equal(np.isfinite(q_values), expected)


def test_an_assignment_that_would_lose_the_state_is_refused(recwarn):
    def in_place(state, action, parameters, rng):
        state += 1
        return 0, True

    def rebinding(state, action, parameters, rng):
        state = state + 1
        return state[0], False

    def rebinding_reset(state, parameters, rng):
        state = np.array([3.0, 0.0])  # noqa: F841

    env = walk(in_place)
    assert env.step(0)[0] == 1
    walk(lambda state, action, parameters, rng: (1.0 * action, False))  # A state may stay as it is.
    assert not recwarn
    for _ in range(2):
        with pytest.raises(ValueError, match=r"step assigns to state itself"):
            walk(rebinding)
    with pytest.raises(ValueError, match="reset assigns to state itself"):
        Simulator(rebinding_reset, step, spaces.Discrete(5), spaces.Discrete(2), env.parameters, state_size=2)


def test_a_parameter_is_an_attribute_too():
    env = gym.wrappers.TimeLimit(walk(), 5)
    env.set_wrapper_attr("grip", 1.0)
    env.unwrapped.cost = 7
    start, _ = env.reset(seed=0)
    assert env.step(1)[:2] == (start + 1, -7)
    assert (env.unwrapped.cost, env.unwrapped.parameters) == (7, {"cost": 7, "grip": 1})
    with pytest.raises(ValueError, match="cost"):
        env.unwrapped.cost = np.nan


def push(state, action, parameters, rng):
    state[:] = action[1:3]
    return action[0] + action[3], False


@pytest.mark.filterwarnings("ignore:numba cannot compile", "ignore:.*symmetric")
@pytest.mark.parametrize("step", [push, lambda *arguments: push(*arguments)], ids=["compiled", "python"])
def test_a_box_of_actions_arrives_as_a_flat_float64_vector(step):
    env = Simulator(place, step, spaces.Box(0, 1, (2,), np.float64), spaces.Box(0, 0.3, (2, 2)), max_episode_steps=5)
    check_for_gymnasium(env, skip_render_check=True)
    observation, reward, *_ = env.step([[0.1, 0.2], [0.25, 0.05]])
    assert (observation.tolist(), reward) == ([0.2, 0.25], 0.1 + 0.05)
    assert env.step(np.full(4, 0.3000001))[0][0] == np.float32(0.3)
    for action in ([0.1], [0.1, 0.1, 0.1, 0.31], [np.nan] * 4):
        with pytest.raises(ValueError, match="lies outside"):
            env.step(action)
    assert tiny(RobustSAC, pickle.loads(pickle.dumps(env)), contamination=0.5).learn(30)._n_updates == 2
    with pytest.raises(ValueError, match="legal needs Discrete"):
        Simulator(place, step, env.observation_space, env.action_space, legal=allowed)
