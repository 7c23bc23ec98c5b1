"""A user's VecNormalize, in kernels."""

import math
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_robust.compiled.exchange import GOES_ON
from sb3_robust.kernels.jit import inline
from sb3_robust.ppo.rows import ZScores

_MEAN, _VARIANCE, _COUNT = range(3)


class Normalizer(NamedTuple):
    """Moments have a row of means, one of variances and one of counts."""

    learns_observations: bool
    observation_moments: np.ndarray
    scores: ZScores
    learns_returns: bool
    return_moments: np.ndarray
    returns: np.ndarray
    """``[env, 1]``"""
    scales_rewards: bool
    gamma: float
    epsilon: float


def _moments_of(statistics: RunningMeanStd) -> np.ndarray:
    parts = np.broadcast_arrays(statistics.mean, statistics.var, statistics.count)
    return np.array([part.ravel() for part in parts], dtype=np.float64)


def _write_moments(statistics: RunningMeanStd, moments: np.ndarray) -> None:
    shape = np.shape(statistics.mean)
    statistics.mean = moments[_MEAN].reshape(shape)
    statistics.var = moments[_VARIANCE].reshape(shape)
    statistics.count = float(moments[_COUNT, 0])


def read_normalizer(wrapper: VecNormalize | None, n_envs: int, n_dimensions: int) -> Normalizer:
    scores = ZScores.none(n_dimensions)
    moments = np.ones((3, n_dimensions))
    if wrapper is None:
        return Normalizer(False, moments, scores, False, np.ones((3, 1)), np.zeros((n_envs, 1)), False, 0.0, 0.0)
    if wrapper.norm_obs and isinstance(wrapper.obs_rms, RunningMeanStd):
        moments = _moments_of(wrapper.obs_rms)
        deviations = np.sqrt(moments[_VARIANCE] + wrapper.epsilon)
        scores = ZScores(moments[_MEAN].copy(), deviations, float(wrapper.clip_obs))
    return Normalizer(
        learns_observations=bool(wrapper.training and wrapper.norm_obs),
        observation_moments=moments,
        scores=scores,
        learns_returns=bool(wrapper.training),
        return_moments=_moments_of(wrapper.ret_rms),
        returns=np.array(wrapper.returns, dtype=np.float64).reshape(n_envs, 1),
        scales_rewards=bool(wrapper.norm_reward),
        gamma=float(wrapper.gamma),
        epsilon=float(wrapper.epsilon),
    )


def write_normalizer(wrapper: VecNormalize, normalizer: Normalizer) -> None:
    if normalizer.learns_observations and isinstance(wrapper.obs_rms, RunningMeanStd):
        _write_moments(wrapper.obs_rms, normalizer.observation_moments)
    _write_moments(wrapper.ret_rms, normalizer.return_moments)
    wrapper.returns = normalizer.returns.ravel()


@inline
def _update_moments(moments: np.ndarray, batch: np.ndarray) -> None:
    for entry in range(batch.shape[1]):
        mean = 0.0
        for row in range(len(batch)):
            mean += batch[row, entry]
        mean /= len(batch)
        squares = 0.0
        for row in range(len(batch)):
            squares += (batch[row, entry] - mean) ** 2
        before = moments[_COUNT, entry]
        count = before + len(batch)
        distance = mean - moments[_MEAN, entry]
        squares += moments[_VARIANCE, entry] * before + distance**2 * before * len(batch) / count
        moments[_MEAN, entry] += distance * len(batch) / count
        moments[_VARIANCE, entry] = squares / count
        moments[_COUNT, entry] = count


@inline
def count_observations(normalizer: Normalizer, observations: np.ndarray) -> None:
    if normalizer.learns_observations:
        moments = normalizer.observation_moments
        _update_moments(moments, observations)
        for entry in range(moments.shape[1]):
            normalizer.scores.means[entry] = moments[_MEAN, entry]
            normalizer.scores.deviations[entry] = math.sqrt(moments[_VARIANCE, entry] + normalizer.epsilon)


@inline
def normalize_rewards(normalizer: Normalizer, rewards: np.ndarray, endings: np.ndarray) -> None:
    """They are never clipped: a rare large loss must count in full."""
    returns = normalizer.returns
    if normalizer.learns_returns:
        for env in range(len(rewards)):
            returns[env, 0] = returns[env, 0] * normalizer.gamma + rewards[env]
        _update_moments(normalizer.return_moments, returns)
    deviation = math.sqrt(normalizer.return_moments[_VARIANCE, 0] + normalizer.epsilon)
    for env in range(len(rewards)):
        if normalizer.scales_rewards:
            rewards[env] /= deviation
        if endings[env] != GOES_ON:
            returns[env, 0] = 0
