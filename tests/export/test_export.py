"""Each file is run under onnxruntime on other observations than export_onnx tried, against ``predict``."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from rl_zoo3 import ALGOS
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from helpers import ALGORITHMS, TINY, linear, tabular, tiny
from sb3_robust import RobustDQN, RobustSAC, export_onnx
from sb3_robust.base.wrapping import wrapping_of
from sb3_robust.cli.main import main
from sb3_robust.common import extras
from sb3_robust.planning import FiniteMDP
from sb3_robust.zoo.runs import load_run

# Bounded, bounded below, bounded above, unbounded, and constant.
EVERY_BOUND = spaces.Box(np.float32([-1, 0, -np.inf, -np.inf, 2]), np.float32([3, np.inf, 1, np.inf, 2]))
COMPONENTS = spaces.MultiDiscrete([2, 3], start=[-1, 4])


class Noise(gym.Env):
    """Random observations and rewards, and a mask if one is given."""

    def __init__(self, observation_space, action_space, mask=None):
        self.observation_space, self.action_space = observation_space, action_space
        if mask is not None:
            self.action_masks = lambda: mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        return self.observation_space.sample(), self.np_random.normal(), False, self.age == 9, {}


def samples(space, n_rows=200):
    space.seed(1)
    batch = gym.vector.utils.create_empty_array(space, n_rows)
    return gym.vector.utils.concatenate(space, [space.sample() for _ in range(n_rows)], batch)


def with_random_values(model):
    """So that every weight decides some action."""
    for tensor in model.policy.parameters():
        tensor.data.normal_(generator=th.Generator().manual_seed(0))
    return model


def run(observations, masks=None, path="policy.onnx"):
    if isinstance(observations, tuple):
        observations = {f"observation_{index}": part for index, part in enumerate(observations)}
    feed = observations if isinstance(observations, dict) else {"observation": observations}
    session = onnxruntime.InferenceSession(path)
    singles = [each.name for each in session.get_inputs() if each.type == "tensor(float)" and each.name in feed]
    feed = feed | {name: feed[name].astype(np.float32) for name in singles}
    return session.run(["action"], feed if masks is None else feed | {"action_mask": masks})[0]


def types_in_file():
    graph = onnx.shape_inference.infer_shapes(onnx.load("policy.onnx")).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    return {each.type.tensor_type.elem_type for each in values} | {each.data_type for each in graph.initializer}


def metadata():
    return onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map


def assert_exported(model, observations, masks=None, seen=None, **options):
    export_onnx(model, "policy.onnx", **options)
    given = {} if masks is None else {"action_masks": masks}
    expected = model.predict(observations if seen is None else seen, deterministic=True, **given)[0]
    found = run(observations, masks)
    assert (found.dtype.kind, found.shape) == (expected.dtype.kind, expected.shape)
    assert isinstance(model, ALGORITHMS) or onnx.TensorProto.DOUBLE not in types_in_file()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert len(np.unique(expected, axis=0)) > 1


@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("tiles", {"n_tiles": 3, "n_tilings": 4}),
        ("tiles", {"max_size": 1000}),
        ("partial_tiles", {"n_tilings": 8, "n_dimensions": 2}),
        ("fourier", {"order": 2}),
        ("rbf", {"n_centers": 3}),
        ("one_hot", {"bins": 3}),
    ],
)
def test_each_feature(features, options):
    layout = {"features": features, "features_kwargs": options}
    model = with_random_values(linear(Noise(EVERY_BOUND, spaces.Discrete(4, start=-2)), policy_kwargs=layout))
    assert_exported(model, samples(EVERY_BOUND))


def test_a_scale_that_was_fitted_to_the_readings():
    model = with_random_values(linear(Noise(EVERY_BOUND, spaces.Discrete(4)), policy_kwargs={"features": "rbf"}))
    fit = np.outer([0.7, 3.0], np.ones(EVERY_BOUND.low.size))
    model.policy.load_state_dict({"reading_fit": fit}, strict=False)
    assert_exported(model, samples(EVERY_BOUND))


def test_bins_of_a_dict_with_masks_of_multi_discrete_actions():
    space = spaces.Dict(place=EVERY_BOUND, gear=spaces.Discrete(3, start=1))
    env = Noise(space, COMPONENTS, [True, True, False, True, True])
    model = with_random_values(tabular(env, policy_kwargs={"bins": 3}, rollout="stepwise").learn(5))
    masks = np.array([[1, 0, 1, 1, 0], [1, 1, 0, 0, 1]] * 100, dtype=bool)
    assert_exported(model, observations := samples(space), masks)
    with pytest.raises(Exception, match="invalid index"):
        run(observations | {"gear": np.zeros(200, dtype=np.int64)}, masks)


def test_a_matrix_of_features_on_a_tuple():
    model = linear("Blackjack-v1", policy_kwargs={"features": np.random.default_rng(0).normal(size=(704, 3))})
    assert_exported(with_random_values(model), samples(model.observation_space))


def test_robust_dqn_with_the_mask_in_its_observations():
    space = spaces.Dict(observation=spaces.MultiDiscrete([3, 4]), action_mask=spaces.Box(1, 1, (3,), np.int8))
    model = RobustDQN("MultiInputPolicy", Noise(space, spaces.Discrete(3)), seed=0, **TINY).learn(20)
    assert_exported(model, samples(space) | {"action_mask": np.int8([[1, 0, 1], [0, 1, 0]] * 100)})


def test_robust_sac_with_vec_normalize_and_its_own_scale_of_actions():
    actions = spaces.Box(np.float32([0, -30]), np.float32([0.5, 10]))
    env = VecNormalize(make_vec_env(lambda: Noise(spaces.Box(100, 102, (3,), np.float64), actions)), norm_reward=False)
    model, raw = tiny(RobustSAC, env, use_sde=True).learn(30), samples(env.observation_space) * 1.01
    assert_exported(model, raw, seen=env.normalize_obs(raw))
    assert run(raw[:1]).shape == (1, 2)
    assert model.learn(20, reset_num_timesteps=False)._n_updates == 4


def test_a_loaded_ppo_is_clipped_and_needs_its_statistics():
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    with_random_values(PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(64)).save("ppo")
    model, raw = PPO.load("ppo"), samples(env.observation_space)
    with pytest.raises(ValueError, match="does not hold the statistics"):
        export_onnx(model, "policy.onnx")
    with pytest.raises(ValueError, match="statistics for"):
        export_onnx(model, "policy.onnx", vec_normalize=VecNormalize(make_vec_env("CartPole-v1")))
    assert_exported(model, raw, seen=env.normalize_obs(raw), vec_normalize=env)
    assert np.abs(run(raw)).max() == 2


def test_sb3s_sac_shows_its_lost_statistics_by_the_type_of_its_last_observation():
    env = VecNormalize(make_vec_env(lambda: Noise(spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Box(-1, 1))))
    SAC("MlpPolicy", env, buffer_size=5).learn(2).save("sac")
    with pytest.raises(ValueError, match="does not hold the statistics"):
        export_onnx(SAC.load("sac"), "policy.onnx")


def test_maskable_ppo_on_a_stack_of_images():
    image, actions = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.MultiDiscrete([2, 3])
    env = VecFrameStack(make_vec_env(lambda: Noise(image, actions, [True] * 5)), 2)
    masks = np.array([[1, 0, 1, 1, 0], [1, 1, 0, 0, 1]] * 5, dtype=bool)
    model = MaskablePPO("CnnPolicy", env, seed=0)
    assert_exported(model, samples(env.observation_space, 10), masks, already_wrapped=True)
    assert metadata()["wrappers_left_out"] == '["VecFrameStack"]'


class InNumpy(FlattenExtractor):
    def forward(self, observations):
        return th.tensor(np.sort(observations.numpy()))


class WithOwnMemory(PPO):
    def predict(self, *arguments, **named):
        return super().predict(*arguments, **named)[0], (np.zeros(1),)


class Contrary(PPO):
    def predict(self, *arguments, **named):
        return 1 - super().predict(*arguments, **named)[0], None


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (lambda: linear("MountainCar-v0", policy_kwargs={"features": np.tanh}), "Python function"),
        (lambda: linear("FrozenLake-v1", target_policy="uniform"), "evaluates a target_policy"),
        (lambda: WithOwnMemory("MlpPolicy", "CartPole-v1"), "recurrent"),
        (lambda: PPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)), "ize, VecFrameS"),
        (lambda: tabular(Noise(spaces.Dict(action=spaces.Discrete(2)), spaces.Discrete(2))), "name 'action'"),
        (lambda: PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": InNumpy}), "cannot be exp"),
        (lambda: Contrary("MlpPolicy", "CartPole-v1"), "differs from predict on 1001 of 1001"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_the_earlier_file_stays(make_model, cause):
    Path("policy.onnx").write_text("earlier")
    with pytest.raises(ValueError, match=cause):
        export_onnx(make_model(), "policy.onnx")
    assert (os.listdir(), Path("policy.onnx").read_text()) == (["policy.onnx"], "earlier")


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "onnxruntime" else name)
    with pytest.raises(ImportError, match=r'pip install ".\[onnx\]"'):
        export_onnx(tabular("FrozenLake-v1"), "policy.onnx")


def test_the_command_exports_a_run_with_its_statistics(monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    Path("own.yml").write_text("Pendulum-v1: {n_timesteps: 30, normalize: \"{'norm_reward': False}\", buffer_size: 30}")
    main(
        [
            "train",
            "--algo",
            "robust_sac",
            "--env",
            "Pendulum-v1",
            "-conf",
            "own.yml",
            "--eval-freq",
            "-1",
            "--seed",
            "0",
        ]
    )
    main(["export", "logs/robust_sac/Pendulum-v1_1", "-o", "out/policy.onnx"])
    folder = "logs/robust_sac/Pendulum-v1_1/Pendulum-v1"
    env = VecNormalize.load(f"{folder}/vecnormalize.pkl", make_vec_env("Pendulum-v1"))
    raw = samples(env.observation_space)
    expected = RobustSAC.load(f"{folder}.zip").predict(env.normalize_obs(raw), deterministic=True)[0]
    np.testing.assert_allclose(run(raw, path="out/policy.onnx"), expected, atol=1e-5)
    assert os.getcwd().encode() not in (content := Path("out/policy.onnx").read_bytes()) and b".py" not in content


def test_a_file_speaks_a_tables_whole_numbers_and_lists_its_other_labels():
    best = {7: "stay", -2: "go", 300: "go", "shut": "stay"}
    rows = [(state, action, 7, 1, float(action == best[state])) for state in best for action in ("stay", "go")]
    frame = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward"])
    mdp = FiniteMDP.from_rows(frame, start=dict.fromkeys(best, 0.25))
    export_onnx(tabular(mdp.to_env(1), gamma=0.5).learn(2000), "policy.onnx")
    states, actions = (json.loads(metadata()[f"{kind}_labels"]) for kind in ("state", "action"))
    assert states == {"7": 7, "-2": -2, "300": 300, "301": "shut"}
    assert [actions[str(action)] for action in run(np.int64([7, -2, 300, 301]))] == list(best.values())
    with pytest.raises(Exception, match=r"invalid index|out of data bounds"):
        run(np.int64([0]))


def test_a_loaded_model_is_exported_through_the_gymnasium_wrappers_that_it_had():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(1), np.float32(2))
    env = gym.wrappers.NormalizeObservation(env)
    model, raw = tiny(RobustSAC, env).learn(30), samples(env.unwrapped.observation_space)
    model.save("model")
    export_onnx(RobustSAC.load("model"), "policy.onnx")
    env.update_running_mean = False
    torques = 4 * model.predict(env.observation(raw), deterministic=True)[0] - 6
    np.testing.assert_allclose(run(raw), torques, atol=1e-4)


def test_a_model_is_not_written_over():
    model = tabular("FrozenLake-v1")
    model.save("model.v2")
    with pytest.raises(ValueError, match="saved model"):
        export_onnx(model, "model.v2")


@pytest.mark.parametrize("algo", ["robust_q", "a2c"])
def test_a_zoo_runs_best_model_and_checkpoints_have_the_statistics_of_their_moments(algo, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    policy = "MlpPolicy" if algo == "a2c" else "TabularPolicy"
    Path("own.yml").write_text(f"CartPole-v1: {{policy: {policy}, n_timesteps: 90, normalize: true}}")
    flags = f"--algo {algo} --env CartPole-v1"
    main(f"train {flags} -conf own.yml --eval-freq 50 --save-freq 50 --eval-episodes 1 --seed 0".split())
    folder = Path("logs", algo, "CartPole-v1_1")
    for model in (load_run(folder, best=True).model, ALGOS[algo].load(folder / "rl_model_50_steps.zip")):
        layer, _of_rewards = wrapping_of(model)
        assert layer.settings["statistics"][None].count == pytest.approx(51, abs=0.01)

    seen, reset = [], VecNormalize.reset
    monkeypatch.setattr(VecNormalize, "reset", lambda env: seen.append(env.obs_rms.count) or reset(env))
    main(f"enjoy {flags} --load-best --no-render -n 2".split())
    assert seen == pytest.approx([51], abs=0.01)
    model.save(folder / "best_model.zip", exclude=["_wrapping"])
    with pytest.raises(SystemExit, match="statistics of its moment"):
        main(["export", str(folder), "--load-best"])


class Gantry(gym.Env):
    observation_space = spaces.Dict({"rope": spaces.Box(0, 5, (2,)), "gear": spaces.Discrete(3, start=1)})
    action_space = spaces.Box(-1, 1, (1,))


def test_a_model_of_flattened_observations_takes_the_raw_ones():
    model = PPO("MlpPolicy", gym.wrappers.FlattenObservation(Gantry()), policy_kwargs={"ortho_init": False}, seed=0)
    raw = {"gear": np.array([1, 3]), "rope": np.float32([[1, 2], [3, 4]])}
    assert_exported(model, raw, seen=np.float32([[1, 0, 0, 1, 2], [0, 0, 1, 3, 4]]))
