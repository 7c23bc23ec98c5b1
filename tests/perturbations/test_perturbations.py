from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from scipy import stats
from stable_baselines3.common.monitor import Monitor

from helpers import cliff, random_mdp, tabular
from sb3_robust.planning import FiniteMDP, episode_return, evaluate, solve
from sb3_robust.robustness import (
    ActionGain,
    ActionNoise,
    ActionSlip,
    DelayedAction,
    DelayedObservation,
    ObservationBias,
    ObservationNoise,
    ParameterShift,
    RandomJump,
    StuckAction,
    WorstJump,
    robustness_curve,
)

ON_EACH = [
    (ActionSlip, "Taxi-v4", 0.5),
    (ActionSlip, "Pendulum-v1", 0.5),
    (RandomJump, "Taxi-v4", 0.5),
    (WorstJump, "Taxi-v4", 0.5),
    (ObservationNoise, "CartPole-v1", 0.5),
    (ParameterShift, "CartPole-v1", 0.5),
    (ActionNoise, "Pendulum-v1", 0.5),
    (ActionGain, "Pendulum-v1", 0.5),
    (ObservationBias, "CartPole-v1", 0.1),
    (DelayedObservation, "Taxi-v4", 2),
]


def play(env, seed=0):
    env.action_space.seed(0)
    return [env.reset(seed=seed)[0], *(env.step(env.action_space.sample())[:3] for _ in range(8))]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("perturbation", "env_id", "level"), ON_EACH)
def test_perturbations_are_ordinary_seeded_wrappers(perturbation, env_id, level):
    env = perturbation(gym.make(env_id), level)
    check_env(env, skip_render_check=True)
    np.testing.assert_equal(play(env), play(gym.make(env.spec)))
    assert str(play(env)) != str(play(gym.make(env_id)))


@pytest.mark.parametrize(("perturbation", "env_id", "_"), ON_EACH)
def test_the_neutral_level_changes_nothing(perturbation, env_id, _):
    neutral = 1 if perturbation in (ParameterShift, ActionGain) else 0
    np.testing.assert_equal(play(perturbation(gym.make(env_id), neutral)), play(gym.make(env_id)))


@pytest.mark.parametrize("perturbation", [ActionSlip, RandomJump, WorstJump])
def test_a_wrapper_steps_as_its_table_says(perturbation):
    mdp = random_mdp(0)
    env, table = perturbation(mdp.to_env(), 0.4), perturbation.on_mdp(mdp, 0.4)
    expected, counts = np.zeros((2, 7))
    for share, reached, _, terminated in table.to_env().unwrapped.P[4][0]:
        expected[6 if terminated else reached] += share
    env.reset(seed=0)
    for _ in range(5000):
        env.unwrapped.s = 4
        reached, _, terminated, _, _ = env.step(0)
        counts[6 if terminated else reached] += 1
    assert stats.chisquare(counts[expected > 0], 5000 * expected[expected > 0]).pvalue > 1e-4
    np.testing.assert_array_equal(solve(FiniteMDP.from_env(env)).q_values, solve(table).q_values)


def test_the_worst_jump_attains_the_certificate():
    mdp = FiniteMDP.from_env(cliff())
    policy = solve(mdp, 0.9, 0.1, "adjacent").actions
    attained = episode_return(WorstJump.on_mdp(mdp, 0.2, policy, 0.9), policy, 1000, 0.9)
    assert attained == pytest.approx(evaluate(mdp, policy, 0.9, 0.2).start_value)


def test_a_monitor_below_sees_the_jump_end_the_episode():
    env = WorstJump(monitor := Monitor(gym.make("FrozenLake-v1")), 0.3)
    env.reset(seed=0)
    while not env.step(3)[2]:  # Going up never leads into a hole.
        pass
    assert len(monitor.get_episode_lengths()) == 1


def test_a_perturbed_table_trains_compiled():
    slipping = ActionSlip.on_mdp(FiniteMDP.from_env(cliff()), 0.2)
    model = tabular(slipping.to_env(), contamination=0, rollout="compiled").learn(2_000_000)
    assert episode_return(slipping, model) == pytest.approx(
        episode_return(slipping, solve(slipping, 0.99, 0).actions), 0.05
    )


def test_observation_noise_has_the_given_spread():
    noisy, clean = ObservationNoise(gym.make("CartPole-v1"), [0.1, 0, 0.01, 2]), gym.make("CartPole-v1")
    errors = [noisy.reset(seed=seed)[0] - clean.reset(seed=seed)[0] for seed in range(2000)]
    assert np.std(errors, axis=0) == pytest.approx([0.1, 0, 0.01, 2], rel=0.06)


def test_derived_quantities_follow_the_parameter():
    core = ParameterShift(ParameterShift(gym.make("CartPole-v1"), 2), parameter="masspole", value=0.3).unwrapped
    assert (core.length, core.total_mass, core.polemass_length) == (1.0, 1.3, 0.3)
    assert ParameterShift(gym.make("MountainCar-v0"), 0.5).unwrapped.force == 0.0005


@pytest.mark.parametrize(
    ("env_id", "rate", "reference"),
    [
        ("FrozenLake-v1", 0.8, partial(gym.make, "FrozenLake-v1", success_rate=0.8)),
        ("CliffWalking-v1", 1 / 3, partial(gym.make, "CliffWalkingSlippery-v1")),
    ],
)
def test_slipperiness_gives_gymnasiums_own_table(env_id, rate, reference):
    shifted = FiniteMDP.from_env(ParameterShift(gym.make(env_id), value=rate))
    expected = solve(FiniteMDP.from_env(reference())).q_values
    np.testing.assert_allclose(solve(shifted).q_values[shifted.live], expected[shifted.live], atol=1e-8)


@pytest.mark.parametrize(
    ("perturbation", "env_id", "level", "cause"),
    [
        (partial(ParameterShift, parameter="pole_length"), "CartPole-v1", 2, "It has: length"),
        (ParameterShift, "CartPole-v1", 0, "1 is no shift"),
        (ParameterShift, "Taxi-v4", 2, "is a switch"),
        (ActionSlip, "Taxi-v4", 1.5, "probability"),
        (RandomJump, "CartPole-v1", 0.1, "no transition table"),
        (ObservationNoise, "Taxi-v4", 0.1, "Box"),
        (ActionNoise, "CartPole-v1", 0.1, "Box of floats as actions"),
        (ActionNoise, "Pendulum-v1", -0.1, "scale"),
        (ActionGain, "Pendulum-v1", [1, 2], "one a dimension"),
        (DelayedObservation, "Taxi-v4", 0.5, "whole number"),
    ],
)
def test_a_perturbation_that_does_not_apply_is_refused(perturbation, env_id, level, cause):
    with pytest.raises(ValueError, match=cause):
        perturbation(gym.make(env_id), level)


class Echo(gym.Env):
    """Keeps the actions that reach it."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space):
        self.action_space, self.played = action_space, []

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.played.append(action)
        return 0, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "n_values"),
    [
        (spaces.MultiBinary(2), 4),
        (spaces.Box(-1, 1, (1,), np.int64), 3),
        (spaces.Dict(gear=spaces.Discrete(2, start=5), more=spaces.Tuple([spaces.MultiDiscrete([3])])), 6),
    ],
)
def test_slips_reach_every_action_of_any_bounded_space(space, n_values):
    env = ActionSlip(Echo(space), 1.0)
    env.reset(seed=0)
    for _ in range(200):
        env.step(None)
    assert all(map(space.contains, env.unwrapped.played))
    assert len(set(map(repr, env.unwrapped.played))) == n_values
    with pytest.raises(ValueError, match="bounded"):
        ActionSlip(Echo(spaces.Box(0, np.inf)), 0.1)


def played(env, n_steps):
    env.reset(seed=0)
    env.unwrapped.played.clear()
    action = np.zeros(1)  # One array throughout, as a careless agent's.
    for action[0] in range(n_steps):
        env.step(action)
        env.unwrapped.played[-1] = int(env.unwrapped.played[-1][0])
    return env.unwrapped.played


def test_a_stuck_actuator_repeats_and_a_delayed_action_comes_late():
    space = spaces.Box(0, np.inf)
    delayed = DelayedAction(Echo(space), 2)
    assert list(played(delayed, 6)) == played(delayed, 6) == [0, 1, 0, 1, 2, 3]
    assert played(DelayedAction(Echo(space), 0), 3) == [0, 1, 2]
    actions = np.array(played(StuckAction(Echo(space), 0.3), 4000))
    is_stuck = actions != np.arange(4000)
    assert is_stuck.mean() == pytest.approx(0.3, abs=0.03)
    assert (actions[1:] == actions[:-1])[is_stuck[1:]].all()
    with pytest.raises(ValueError, match="whole number"):
        DelayedAction(Echo(space), 0.5)


def flight(env):
    env.reset(seed=0)
    return [env.step(0)[0] for _ in range(20)][-1].tolist()


def test_the_landers_wind_and_gravity_shift_and_an_idle_shift_is_refused():
    def lander(**options):
        return gym.make("LunarLander-v3", **options)

    windy = flight(lander(enable_wind=True))
    assert flight(ParameterShift(lander(), parameter="enable_wind", value=True)) == windy != flight(lander())
    assert flight(ParameterShift(lander(), 1, "wind")) == windy
    assert flight(ParameterShift(lander(), 0, "wind")) == flight(lander())
    assert flight(ParameterShift(lander(), 0.5, "gravity")) == flight(lander(gravity=-5))
    with pytest.raises(ValueError, match="enable_wind is off"):
        ParameterShift(lander(), 2, "wind_power")


def test_taxis_rain_can_be_set():
    rainy = ParameterShift(ParameterShift(gym.make("Taxi-v4"), 1, "is_rainy"), parameter="rainy_probability", value=0.6)
    assert gym.make("Taxi-v4", is_rainy=True, rainy_probability=0.6).unwrapped.P == rainy.unwrapped.P
    with pytest.raises(ValueError, match="is_rainy is off"):
        ParameterShift(gym.make("Taxi-v4"), 0.5, "rainy_probability")


class Sail(Echo):
    def __init__(self):
        super().__init__(spaces.Discrete(1))
        self.P, self.area, self.breeze, self.is_hoisted = 3.0, 2.0, 1.0, False
        self.pull = 5 * self.area

    def step(self, action):
        return 0, self.P + self.pull * self.breeze * self.is_hoisted, True, False, {}


def test_a_parameter_of_any_environment_that_changes_nothing_is_shown():
    assert ParameterShift(ParameterShift(Sail(), 2, "P"), 1, "is_hoisted").step(0)[1] == 16
    curve = robustness_curve(tabular(Sail()), Sail, lambda env, level: ParameterShift(env, level, "breeze"), [1, 2], 3)
    assert curve.is_idle and "changed nothing" in str(curve)


def test_a_subclass_with_its_own_step_has_no_table():
    class Harsher(ActionSlip):
        def step(self, action):
            return self.env.step(0)

    with pytest.raises(ValueError, match="Harsher may depart"):
        FiniteMDP.from_env(Harsher(gym.make("FrozenLake-v1"), 0.1))


def test_action_faults_are_in_the_actions_own_units_and_clipped():
    space = spaces.Box(-4, 4, (3,))
    weak = ActionGain(Echo(space), [0.5, 3, 1])
    weak.step(np.array([2, 2, 9], dtype=np.float32))
    assert weak.unwrapped.played[0].tolist() == [1, 4, 9]
    noisy = ActionNoise(Echo(space), [0.5, 0, 100])
    noisy.reset(seed=0)
    for _ in range(3000):
        noisy.step(np.ones(3, dtype=np.float32))
    actions = np.array(noisy.unwrapped.played)
    assert actions[:, :2].std(axis=0) == pytest.approx([0.5, 0], rel=0.05)
    assert (actions[:, 2].min(), actions[:, 2].max(), actions.dtype) == (-4, 4, np.float32)


class Counter(gym.Env):
    """Counts its steps, in one array that it reuses, and soon leaves its own space."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        count=spaces.Box(0, 2, (2,)), gear=spaces.Discrete(9), action_mask=spaces.Box(0, 1, (2,))
    )

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(2, dtype=np.float32)
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        return {"count": self.count, "gear": int(self.count[0]), "action_mask": np.eye(2)[int(self.count[0]) % 2]}


def after(env, n_steps):
    env.reset(seed=0)
    return [env.step(0)[0] for _ in range(n_steps)][-1]


def test_a_sensor_fault_takes_a_dict_and_leaves_the_rest_alone():
    seen = after(ObservationNoise(Counter(), 0.1), 1)
    assert (seen["count"] != 1).all() and (seen["gear"], seen["action_mask"].tolist()) == (1, [0, 1])
    assert after(ObservationBias(Counter(), {"count": [0.5, 7]}), 1)["count"].tolist() == [1.5, 2]
    with pytest.raises(ValueError, match="'gear', which is no Box"):
        ObservationNoise(Counter(), {"gear": 0.1})
    with pytest.raises(TypeError, match="Did you mean 'count'"):
        ObservationNoise(Counter(), {"cuont": 0.1})


def test_a_reading_outside_the_space_is_not_clipped():
    assert after(ObservationNoise(Counter(), 0), 5)["count"].tolist() == [5, 5]
    assert after(ObservationNoise(Counter(), [0, 0.01]), 5)["count"].tolist() == [5, pytest.approx(5, abs=0.05)]


def test_an_observation_comes_late_but_its_mask_does_not():
    env = DelayedObservation(Counter(), 3)
    assert [after(env, n_steps)["count"][0] for n_steps in (5, 1, 3, 4)] == [2, 0, 0, 1]
    assert after(env, 4)["action_mask"].tolist() == [1, 0]
