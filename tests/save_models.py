"""Writes a small model of each kind in today's format. It writes only those that are missing."""

import json
from pathlib import Path

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import linear, make, tabular
from sb3_robust import RobustDQN, RobustPPO, RobustSAC
from sb3_robust.base.migrations import FORMAT_VERSION
from sb3_robust.robustness import DomainRandomization

FOLDER = Path(__file__).parent / "saved_models"


def normalized(env_id, ranges=None):
    wrapper = {"wrapper_class": DomainRandomization, "wrapper_kwargs": {"ranges": ranges}} if ranges else {}
    return VecNormalize(make_vec_env(env_id, 2, seed=0, **wrapper))


def describe(model, observations):
    """What a later release must find in the file."""
    observations = np.array(observations)
    first = np.ones(len(observations), dtype=bool)
    actions, state = model.predict(observations, episode_start=first, deterministic=True)
    found = {
        "values": model.predict_values(observations).tolist(),
        "actions": actions.tolist(),
        "settings": [model.num_timesteps, model.gamma, model.contamination, model.uncertainty_set],
        "step sizes": [model.lr_schedule(0.5), getattr(model, "exploration_rate", 0.0)],
        "sums": {name: tensor.sum().item() for name, tensor in model.policy.state_dict().items()},
    }
    if state is not None:
        found["next actions"] = model.predict(observations[::-1].copy(), state, ~first, deterministic=True)[0].tolist()
    if isinstance(model, RobustPPO):
        found["adversary"] = [tensor.sum().item() for tensor in model.adversary.state_dict().values()]
    if model.get_vec_normalize_env() is not None:
        statistics = model.get_vec_normalize_env().obs_rms
        found["statistics"] = [*statistics.mean.tolist(), *statistics.var.tolist()]
    return found


def models():
    lake, car = "FrozenLake-v1", "MountainCar-v0"
    yield "q_global", lake, tabular(lake, contamination=0.1)
    yield "q_adjacent", lake, tabular(lake, uncertainty_set="adjacent", learning_rate="lin_0.5")
    yield "q_action_bins", car, tabular(car, uncertainty_set="action", policy_kwargs={"bins": [5, 7]})
    for name, features, options in (
        ("tiles", "tiles", {"n_tilings": 4}),
        ("hashed_tiles", "tiles", {"n_tilings": 4, "max_size": 64}),
        ("fourier", "fourier", {}),
        ("rbf", "rbf", {"n_centers": 3}),
    ):
        yield (
            f"tdc_{name}",
            car,
            linear(car, n_anchors=4, policy_kwargs={"features": features, "features_kwargs": options}),
        )
    evaluation = {"target_policy": np.tile([0.1, 0.2, 0.3, 0.4], (16, 1)), "behavior_policy": "uniform", "smoothing": 5}
    matrix = {"features": np.random.default_rng(0).uniform(size=(16, 3))}
    yield "tdc_evaluation", lake, linear(lake, projection_radius=1, policy_kwargs=matrix, **evaluation)
    stock = "sb3_robust/Inventory-v0"
    yield "q_ball", lake, tabular(lake, uncertainty_set="kl", radius=np.full((16, 4), 0.1))
    yield "q_masked", stock, tabular(stock, uncertainty_set="action")
    yield "tdc_masked", stock, linear(stock)
    small = {"buffer_size": 2000, "policy_kwargs": {"net_arch": [4]}, "learning_rate": "lin_0.01", "train_freq": 16}
    yield "dqn", car, make(RobustDQN, car, **small)
    yield "dqn_masked", stock, make(RobustDQN, stock, uncertainty_set="global", **small)
    yield "sac", "Pendulum-v1", make(RobustSAC, "Pendulum-v1", **small | {"train_freq": 50, "batch_size": 16})
    agent = PPO("MlpPolicy", car, policy_kwargs={"net_arch": [4]}, seed=0)
    yield "tdc_of_ppo", car, linear(car, target_policy=agent, n_anchors=4, policy_kwargs={"features": "fourier"})
    pole, pendulum, few_tiles = "CartPole-v1", "Pendulum-v1", {"n_tilings": 6, "n_tiles": 2}
    partial_tiles = {"features": "partial_tiles", "features_kwargs": few_tiles}
    yield "tdc_partial_tiles", "Acrobot-v1", linear("Acrobot-v1", n_anchors=4, policy_kwargs=partial_tiles)
    short = {"n_steps": 100, "batch_size": 100, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}}
    yield "ppo", pole, make(RobustPPO, pole, **short)

    world = {"env_id": pole}
    yield "q_normalized", world, tabular(normalized(**world), policy_kwargs={"bins": 3})
    small["policy_kwargs"] = {"net_arch": [4]}  # SAC has added to the last.
    yield "dqn_normalized", world, make(RobustDQN, normalized(**world), **small)
    world = {"env_id": pendulum, "ranges": {"m": (0.5, 2.0)}}
    yield "ppo_history", world, make(RobustPPO, normalized(**world), history=2, privileged_critic=True, **short)
    yield "ppo_ranges", pendulum, make(RobustPPO, pendulum, ranges=world["ranges"], n_envs=2, **short)


if __name__ == "__main__":
    folder = FOLDER / f"format_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, world, model in models():
        if (folder / f"{name}.zip").exists():
            continue
        model.learn(2000).save(folder / name)
        model.observation_space.seed(0)
        observations = [model.observation_space.sample().tolist() for _ in range(8)]
        record = {"env": world, "algorithm": model.algorithm, "observations": observations}
        (folder / f"{name}.json").write_text(json.dumps({**record, "found": describe(model, observations)}) + "\n")
