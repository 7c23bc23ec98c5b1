"""Finds out whether copies of an environment may be played side by side, and a seed decides an episode."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from weakref import WeakSet

import gymnasium as gym
import numpy as np

from sb3_robust.common.masks import MASK_KEY
from sb3_robust.envs.global_streams import keeping_global_streams, seed_global_streams
from sb3_robust.envs.watching import are_equal
from sb3_robust.envs.wrappers import layers_of

_N_EPISODES = 8
_MOST_STEPS = 40
_CLOSED: WeakSet[gym.Env] = WeakSet()

MakeEnv = Callable[[], gym.Env]


def close_for_good(env: gym.Env) -> None:
    """The caller then drops it. See :func:`collect_closed`."""
    env.close()
    with suppress(TypeError):  # It has no hash.
        _CLOSED.add(env.unwrapped)


def collect_closed() -> None:
    """An environment may hang up on a shared engine when it is collected. That must not hit the next one."""
    if _CLOSED:
        gc.collect()
        _CLOSED.clear()


def _random_action(env: gym.Env, actions: gym.Space, observation: object, info: dict[str, object]) -> object:
    mask = info.get(MASK_KEY)
    if env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    elif isinstance(observation, dict):
        mask = observation.get(MASK_KEY, mask)
    if mask is None:
        return actions.sample()
    flags = np.asarray(mask, dtype=np.int8)
    if isinstance(actions, gym.spaces.MultiDiscrete) and len(flags) == actions.nvec.sum():
        return actions.sample(tuple(np.split(flags, np.cumsum(actions.nvec)[:-1])))
    if isinstance(actions, gym.spaces.Discrete):
        return actions.sample(flags)
    return actions.sample()


def seeded_episode(env: gym.Env, seed: int) -> Iterator[tuple[object, ...]]:
    """What its reset and its first steps give, under random legal actions. An error counts as a result."""
    learning = [layer for layer in layers_of(env) if getattr(layer, "update_running_mean", False)]
    for layer in learning:
        layer.update_running_mean = False
    actions = copy.deepcopy(env.action_space)
    actions.seed(seed)
    try:
        observation, info = env.reset(seed=seed)
        yield (copy.deepcopy(observation),)
        for _ in range(_MOST_STEPS):
            observation, reward, terminated, truncated, info = env.step(_random_action(env, actions, observation, info))
            yield copy.deepcopy(observation), reward, terminated, truncated
            if terminated or truncated:
                break
    except Exception as error:  # Random actions may be refused. The real run reports a true error.
        yield (type(error).__name__,)
    finally:
        for layer in learning:
            layer.update_running_mean = True


def _episodes_alone(make_env: MakeEnv) -> list[tuple[object, ...]]:
    env = make_env()
    episodes: list[tuple[object, ...]] = []
    for seed in range(_N_EPISODES):
        seed_global_streams(seed)
        episodes.append(tuple(seeded_episode(env, seed)))
    close_for_good(env)
    return episodes


def _endless_steps(env: gym.Env) -> Iterator[object]:
    seed = _N_EPISODES
    while True:
        yield from seeded_episode(env, seed)
        seed += 1


def _go_alike_beside_another(expected: list[tuple[object, ...]], envs: list[gym.Env], for_training: bool) -> bool:
    steps_of_other = _endless_steps(envs[1])
    # The opposite order shows if an episode depends on those before.
    for seed in range(_N_EPISODES) if for_training else reversed(range(_N_EPISODES)):
        seed_global_streams(seed)
        steps = []
        for step in seeded_episode(envs[0], seed):
            steps.append(step)
            with keeping_global_streams() if for_training else nullcontext():
                next(steps_of_other)
        if not are_equal(tuple(steps), expected[seed]):
            return False
    return True


def are_independent(make_env: MakeEnv, make_other: MakeEnv, for_training: bool = False) -> bool:
    """
    Whether some seeded episodes go alike alone and beside another copy.

    :param make_other: Makes that copy. If it has other parameters, sharing those shows too.
    :param for_training: Then it does no harm if they share the global generators, or take their tasks in turn.
    """
    envs: list[gym.Env] = []
    with keeping_global_streams():
        collect_closed()
        expected = _episodes_alone(make_env)
        collect_closed()
        try:
            envs.append(make_env())
            envs.append(make_other())
            return _go_alike_beside_another(expected, envs, for_training)
        except Exception:  # Its engine takes only one at a time.
            return False
        finally:
            while envs:
                with suppress(Exception):  # The first may have closed the engine of both.
                    close_for_good(envs.pop())
