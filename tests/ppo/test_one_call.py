"""RobustPPO with ranges: its environments, its defaults, its scaling and its memory."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from worlds import DRONE, DRONE_RANGES, play

from sb3_robust import RobustPPO, export_onnx
from sb3_robust.robustness import DomainRandomization, choose, record, robustness_grid

RANGES = {"load": (-0.5, 0.5)}
QUICK = {"n_envs": 4, "n_steps": 32, "batch_size": 64, "seed": 0}


class Tank(gym.Env):
    """It shows its level, in any units. A steady load shows only over time."""

    def __init__(self, load=0.0, units=(0.0, 1.0), valve=(-1.0, 1.0), price=1.0):
        self._drift, self._units, self._price = 0.2 * load, units, price
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = spaces.Box(*valve, (1,))

    def _reading(self):
        return np.array([self._units[0] + self._units[1] * self._level])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._level, self._n_steps = self.np_random.uniform(-1, 1), 0
        return self._reading(), {}

    def step(self, action):
        low, high = self.action_space.low[0], self.action_space.high[0]
        assert low <= action[0] <= high
        self._level += 0.2 * float(2 * (action[0] - low) / (high - low) - 1) + self._drift
        self._n_steps += 1
        return self._reading(), -self._price * abs(self._level), False, self._n_steps == 20, {}


class TankWithSecret(Tank):
    def __init__(self, load=0.0):
        super().__init__(load)
        self.observation_space = spaces.Dict(level=self.observation_space, secret=spaces.Box(-9, 9, (1,)))

    def _reading(self):
        return {"level": super()._reading(), "secret": np.float32([self._drift])}


@pytest.fixture(scope="module")
def tank_model():
    return RobustPPO("MlpPolicy", Tank, ranges=RANGES, seed=0).learn(100_000)


def test_one_call_nears_the_best_return_at_every_load(tank_model):
    def knowing(load):
        return lambda level: -5 * level - load

    grid = robustness_grid(tank_model, Tank, tank_model.ranges, points=3, search=False)
    for load, mean in zip(grid.table["load"], grid.table["mean"], strict=True):
        best = record(knowing(load), Tank, {"load": load}, 20)["reward"].sum() / 20
        assert best - 0.6 < mean <= best


@pytest.mark.parametrize(
    ("source", "ranges", "n_envs"),
    [
        (DRONE, DRONE_RANGES, 128),
        (gym.make(DRONE), DRONE_RANGES, 128),
        (gym.make(DRONE).unwrapped, DRONE_RANGES, 128),
        (gym.make("Pendulum-v1"), {"m": (0.5, 2)}, 16),
        (Tank, RANGES, 16),
        (make_vec_env("Pendulum-v1", 2), {"m": (0.5, 2)}, 2),
        (Tank(), {"action_gain": (0.5, 1)}, 1),
    ],
)
def test_it_makes_and_randomizes_its_environments_and_says_what_it_chose(source, ranges, n_envs, capsys):
    model = RobustPPO("MlpPolicy", source, ranges=ranges, seed=0, verbose=1)
    assert (model.n_envs, model.n_steps * n_envs, model.batch_size, model.n_epochs) == (n_envs, 4096, 512, 4)
    assert (model.history, model.traces, model.privileged_critic, model.contamination) == (2, (6, 30), True, 0)
    assert f"n_envs={n_envs}" in capsys.readouterr().out
    model.env.reset()
    name = next(iter(ranges))
    assert len({info["parameters"][name] for info in model.env.reset_infos}) == n_envs


def test_a_given_setting_wins_and_without_ranges_the_defaults_are_ppos():
    given = RobustPPO(
        "MlpPolicy", Tank, ranges=RANGES, history=0, n_envs=2, n_steps=8, batch_size=16, contamination=0.2
    )
    assert (given.history, given.traces, given.n_envs, given.n_steps, given.contamination) == (0, (6, 30), 2, 8, 0.2)
    plain = RobustPPO("MlpPolicy", Tank)
    assert (plain.n_envs, plain.n_steps, plain.history, plain.traces, plain.normalize) == (1, 2048, 0, (), True)


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (Tank, {"ranges": {"lode": (0, 1)}}, "lode"),
        (Tank, {"ranges": {}}, "ranges must be a dict"),
        (lambda: DomainRandomization(gym.make(DRONE), DRONE_RANGES), {"ranges": DRONE_RANGES}, "twice"),
        (Tank(), {"ranges": {"action_gain": (0.5, 1)}, "n_envs": 2}, "cannot be made again"),
        (make_vec_env(Tank, 2), {"n_envs": 3}, "used as it is"),
        (Tank, {"parameter_adversary": 0.5}, "goes with ranges"),
        (Tank, {"ranges": RANGES, "traces": (0.5,)}, "traces"),
        (Tank, {"ranges": RANGES, "privileged_critic": ["secret"]}, "no keys"),
    ],
)
def test_bad_input_is_refused_before_any_training(env, settings, cause):
    with pytest.raises(ValueError, match=cause):
        RobustPPO("MlpPolicy", env, **settings)


@pytest.mark.parametrize("rollout", ["auto", "stepwise"])
def test_a_change_of_units_changes_nothing_but_rounding(rollout):
    other = partial(Tank, units=(300.0, 40.0), valve=(270.0, 330.0), price=1e4)
    actions = []
    for make in (Tank, other):
        model = RobustPPO("MlpPolicy", make, ranges=RANGES, rollout=rollout, **QUICK).learn(512)
        actions.append(play(partial(model.predict, deterministic=True), make(0.3), 0))
    assert np.ptp(actions[0]) > 0.05
    np.testing.assert_allclose((actions[1] - 300) / 30, actions[0], atol=2e-3)


@pytest.mark.parametrize("rollout", ["auto", "stepwise"])
def test_the_memory_holds_changes_actions_and_running_means(rollout):
    settings = QUICK | {"n_envs": 1, "n_steps": 64, "history": 1, "traces": (4,), "rollout": rollout}
    model = RobustPPO("MlpPolicy", partial(Tank, valve=(0.0, 10.0)), ranges=RANGES, **settings)
    model.train = lambda: None
    buffer = model.learn(1).rollout_buffer
    for row, action, starts in zip(
        buffer.observations[:, 0], buffer.actions[:, 0, 0], buffer.episode_starts, strict=True
    ):
        level = row[0]
        if starts:
            before, last_action, level_trace, action_trace = level, 0.0, level, 0.0
        level_trace += (level - level_trace) / 4
        action_trace += (last_action - action_trace) / 4
        expected = [level - before, last_action, level_trace, action_trace]
        np.testing.assert_allclose(sorted(row[1:-1]), sorted(expected), atol=1e-5)
        before, last_action = level, np.clip(action, -1, 1)


def from_file(path):
    session, kept = onnxruntime.InferenceSession(path), []
    names = [each.name for each in session.get_inputs()]
    kept.append(np.zeros((1, session.get_inputs()[names.index("state")].shape[1]), np.float32))

    def act(observations, _state, starts):
        given = dict(zip(names, [observations.astype(np.float32), kept[0], starts], strict=True))
        actions, kept[0] = session.run(None, given)
        return actions, None

    return act


def test_the_saved_and_the_exported_model_take_raw_readings_and_give_the_plants_units():
    make = partial(Tank, units=(300.0, 40.0), valve=(270.0, 330.0))
    model = RobustPPO("MlpPolicy", make, ranges=RANGES, **QUICK).learn(2048)
    model.save("model")
    export_onnx(model, "policy.onnx")
    loaded, exported = RobustPPO.load("model"), from_file("policy.onnx")
    assert loaded.ranges == RANGES
    for seed in range(3):
        expected = play(partial(model.predict, deterministic=True), make(0.3), seed)
        np.testing.assert_array_equal(play(partial(loaded.predict, deterministic=True), make(0.3), seed), expected)
        np.testing.assert_allclose(play(exported, make(0.3), seed), expected, atol=1e-2)


def test_the_actor_does_without_the_critics_keys():
    model = RobustPPO("MultiInputPolicy", TankWithSecret, ranges=RANGES, privileged_critic=["secret"], **QUICK).learn(
        512
    )
    seen = [{"level": np.ones(1), "secret": np.float32([secret])} for secret in (-0.1, 0.1)]
    actions = [model.predict(each, None, True, True)[0] for each in (*seen, {"level": np.ones(1)})]
    assert actions[0] == actions[1] == actions[2]
    assert model.predict_values(seen[0]) != model.predict_values(seen[1])
    export_onnx(model, "policy.onnx")
    assert not any("secret" in each.name for each in onnxruntime.InferenceSession("policy.onnx").get_inputs())
    scores = [robustness_grid(each, TankWithSecret, RANGES, 2, 1, search=False) for each in (model, "policy.onnx")]
    assert scores[0].mean_return == pytest.approx(scores[1].mean_return, rel=1e-4)


def test_a_loaded_model_goes_on_over_wider_ranges_with_the_same_actor_and_values(tank_model):
    tank_model.save("model")
    wider = {"action_gain": (0.5, 1.0), "load": (-0.9, 0.9)}
    model = RobustPPO.load("model", Tank, ranges=wider, learning_rate=0.0)
    episodes = [play(partial(each.predict, deterministic=True), Tank(0.3), 0) for each in (tank_model, model)]
    np.testing.assert_array_equal(*episodes)
    assert model.predict_values(np.ones(1)) == pytest.approx(tank_model.predict_values(np.ones(1)))
    model.learn(4096, reset_num_timesteps=False)
    # The new worlds have moved the statistics, and with no step that changes no action.
    assert not th.equal(model.policy.input_scaling.variance, tank_model.policy.input_scaling.variance)
    np.testing.assert_allclose(play(partial(model.predict, deterministic=True), Tank(0.3), 0), episodes[0], atol=1e-3)
    assert not model.policy.mlp_extractor.value_net[0].weight[:, -2].any()
    assert max(abs(info["parameters"]["load"]) for info in model.env.reset_infos) > 0.5


def test_assigned_ranges_count_from_the_next_reset():
    model = RobustPPO("MlpPolicy", Tank, ranges=RANGES, **QUICK).learn(128)
    model.ranges = {"load": (0.7, 0.8)}
    model.learn(128, reset_num_timesteps=False)
    assert all(0.7 <= info["parameters"]["load"] <= 0.8 for info in model.env.reset_infos)


def test_choose_uses_the_one_call_and_tries_three_ways():
    options = {"n_seeds": 2, "n_eval_episodes": 1, "n_jobs": 1, "points": 2, "search": False}
    choice = choose(RobustPPO, Tank, total_timesteps=64, ranges=RANGES, n_steps=4, batch_size=64, **options)
    assert list(choice.evidence["candidate"].unique()) == ["R = 0", "R = 0, randomized", "R = 0, with the adversary"]
    assert (choice.model.n_envs, choice.model.traces, choice.model.normalize) == (16, (6, 30), True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{"n_envs": 17}, {"n_envs": 3}, {"n_envs": 2, "n_steps": 50}])
def test_the_default_batches_divide_the_rollout(settings):
    model = RobustPPO("MlpPolicy", Tank, ranges=RANGES, **settings)
    assert model.n_steps * model.n_envs % model.batch_size == 0
