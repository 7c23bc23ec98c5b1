import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import make
from sb3_robust import RobustPPO
from sb3_robust.envs import Simulator
from sb3_robust.robustness import DomainRandomization

DRONE = "sb3_robust/Drone-v0"
DRONE_RANGES = {"mass": (0.7, 1.4), "wind": (-1.5, 1.5), "delay": (0, 2, "int")}
SMALL = {"n_steps": 32, "batch_size": 64, "n_epochs": 2, "policy_kwargs": {"net_arch": [16]}}
SEEING = {"history": 2, "traces": (3,), "privileged_critic": True}


def small(env, **settings):
    return make(RobustPPO, env, **SMALL | settings)


def randomized(env=DRONE, ranges=DRONE_RANGES, n_envs=4, adversary=0.5, normalizes=True, **options):
    keywords = {"ranges": ranges, "adversary": adversary}
    envs = make_vec_env(env, n_envs, 0, wrapper_class=DomainRandomization, wrapper_kwargs=keywords, **options)
    return VecNormalize(envs) if normalizes else envs


def _anywhere(state, parameters, rng):
    state[0] = rng.integers(0, 4)


def _walk(state, action, parameters, rng):
    state[0] = (state[0] + action[0] + 2 * action[1]) % 4
    state[1] = rng.random() < parameters[0]
    return state[0] - 1.0, state[0] == 3 and state[1] == 1


def walk():
    """Discrete observations, and actions of two components."""
    return Simulator(_anywhere, _walk, spaces.MultiDiscrete([4, 2]), spaces.MultiDiscrete([2, 3]), {"luck": 0.3}, 7)


def play(act, env, seed):
    """The actions of one episode. ``act`` takes a batch of one observation, a state and whether it starts."""
    observation, state, actions, is_over = env.reset(seed=seed)[0], None, [], False
    while not is_over:
        action, state = act(np.array([observation]), state, np.array([not actions]))
        observation, _, terminated, truncated, _ = env.step(action[0])
        actions.append(action[0])
        is_over = terminated or truncated
    return np.array(actions)
