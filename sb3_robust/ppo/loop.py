"""The compiled loop: what the actors, DummyVecEnv and VecNormalize do, step after step."""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.compiled import interface as compiled_envs
from sb3_robust.compiled.interface import ELAPSED, TIME_LIMIT
from sb3_robust.compiled.simulators import Simulators, sense
from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.pointers import generator_at
from sb3_robust.ppo.network import Actor, evaluate, sample
from sb3_robust.ppo.rows import Layout, Scale, carry_past, play, start_past, write_observation

GOES_ON, TERMINATED, TRUNCATED = range(3)
MEAN, VARIANCE, COUNT = range(3)


class Record(NamedTuple):
    """``[step, env]``. ``rows`` and ``points`` have one step more, and their first is given."""

    rows: np.ndarray
    points: np.ndarray
    """The raw observations."""
    last_rows: np.ndarray
    """Where an episode is truncated, the row that it would have gone on from."""
    last_points: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    by_adversary: np.ndarray
    raw_rewards: np.ndarray
    rewards: np.ndarray
    endings: np.ndarray
    n_steps: np.ndarray
    """One entry: how many vector steps are complete. It survives an error in a user's function."""


class Normalizer(NamedTuple):
    """VecNormalize. Moments have the rows MEAN, VARIANCE and COUNT."""

    learns_observations: bool
    observation_moments: np.ndarray
    scale: Scale
    learns_returns: bool
    return_moments: np.ndarray
    returns: np.ndarray
    """``[env, 1]``"""
    scales_rewards: bool
    gamma: float
    epsilon: float


@inline
def _update_moments(moments: np.ndarray, batch: np.ndarray) -> None:
    for entry in range(batch.shape[1]):
        mean = squares = 0.0
        for row in range(len(batch)):
            mean += batch[row, entry]
        mean /= len(batch)
        for row in range(len(batch)):
            squares += (batch[row, entry] - mean) ** 2
        before, distance = moments[COUNT, entry], mean - moments[MEAN, entry]
        count = before + len(batch)
        squares += moments[VARIANCE, entry] * before + distance**2 * before * len(batch) / count
        moments[MEAN, entry] += distance * len(batch) / count
        moments[VARIANCE, entry], moments[COUNT, entry] = squares / count, count


@inline
def _normalize_rewards(normalizer: Normalizer, rewards: np.ndarray, endings: np.ndarray) -> None:
    returns = normalizer.returns
    if normalizer.learns_returns:
        for env in range(len(rewards)):
            returns[env, 0] = returns[env, 0] * normalizer.gamma + rewards[env]
        _update_moments(normalizer.return_moments, returns)
    deviation = math.sqrt(normalizer.return_moments[VARIANCE, 0] + normalizer.epsilon)
    for env in range(len(rewards)):
        if normalizer.scales_rewards:
            rewards[env] /= deviation
        if endings[env] != GOES_ON:
            returns[env, 0] = 0


@inline
def _observe(normalizer: Normalizer, layout: Layout, envs: Simulators, record: Record, step: int) -> None:
    """Finish the next rows. As in VecNormalize, all the new observations count before any is normalised."""
    scale, rows = normalizer.scale, record.rows[step + 1]
    if normalizer.learns_observations:
        _update_moments(normalizer.observation_moments, envs.sensors.vectors)
        for entry in range(len(scale.means)):
            scale.means[entry] = normalizer.observation_moments[MEAN, entry]
            scale.deviations[entry] = math.sqrt(normalizer.observation_moments[VARIANCE, entry] + normalizer.epsilon)
    for env in range(len(rows)):
        compiled_envs.copy_point(envs, env, record.points[step + 1, env])
        write_observation(layout, scale, envs.sensors.vectors[env], rows[env])
        if record.endings[step, env] != GOES_ON:
            start_past(layout, envs, env, rows[env])
        if record.endings[step, env] == TRUNCATED:
            write_observation(layout, scale, record.last_points[env], record.last_rows[step, env])


@kernel
def run_steps(
    agent: Actor,
    adversary: Actor,
    contamination: float,
    layout: Layout,
    envs: Simulators,
    clocks: np.ndarray,
    normalizer: Normalizer,
    record: Record,
    n_steps: int,
    generator_address: int,
) -> None:
    """:param contamination: The probability that the action adversary plays a step."""
    generator = generator_at(generator_address)
    for step in range(n_steps):
        for env in range(len(clocks)):
            row, action = record.rows[step, env], record.actions[step, env]
            evaluate(agent, row)
            record.log_probs[step, env] = sample(agent.head, agent.outputs[-1], generator, action)
            carry_past(layout, envs, agent.head, row, action, record.rows[step + 1, env])
            record.by_adversary[step, env] = contamination > 0 and generator.random() < contamination
            if record.by_adversary[step, env]:
                evaluate(adversary, row)
                record.log_probs[step, env] = sample(adversary.head, adversary.outputs[-1], generator, action)

            reward, terminated = play(envs, env, agent.head, action)
            record.raw_rewards[step, env], record.rewards[step, env] = reward, reward
            clocks[env, ELAPSED] += 1
            is_late = clocks[env, ELAPSED] >= clocks[env, TIME_LIMIT]
            record.endings[step, env] = TERMINATED if terminated else TRUNCATED if is_late else GOES_ON
            if terminated or is_late:
                compiled_envs.copy_point(envs, env, record.last_points[env])
                for entry in range(len(row)):
                    record.last_rows[step, env, entry] = record.rows[step + 1, env, entry]
                compiled_envs.reset(envs, env)
                sense(envs, env)
                clocks[env, ELAPSED] = 0
        _observe(normalizer, layout, envs, record, step)
        _normalize_rewards(normalizer, record.rewards[step], record.endings[step])
        record.n_steps[0] = step + 1
