"""The plain loop: reset, act, step, and add up the environment's own rewards. Every shortcut must give its result."""

import copy
import math
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.common.masks import parse_masks
from sb3_robust.common.spaces import Actions
from sb3_robust.envs.legal_actions import mask_source, read_mask
from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.envs.program import DivergedError
from sb3_robust.envs.wrappers import layers_of, only_watches, time_limit_of
from sb3_robust.perturbations.parameters.mujoco_simulation import known_simulation_of
from sb3_robust.robustness.exact import masking_of
from sb3_robust.robustness.scoring import Episode, Info, Scoring
from sb3_robust.robustness.viewing import View

_DIVERGENCES = (DivergedError, OverflowError, FloatingPointError)


def _holds_nan(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and math.isnan(value.sum())
    return isinstance(value, dict) and any(map(_holds_nan, value.values()))


def _cost_of(key: str, value: object) -> float:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or np.isnan(array).any():
        raise ValueError(f"costs names {key!r}, which must be a number in the info, and is {value!r:.60}.")
    return float(array.sum())


def _monitor_under_wrappers(env: gym.Env) -> Monitor | None:
    """As in SB3, a Monitor has the environment's own rewards, whatever the wrappers outside make of them."""
    has_wrapper_outside = False
    for layer in layers_of(env):
        if isinstance(layer, Monitor):
            return layer if has_wrapper_outside else None
        has_wrapper_outside |= not (only_watches(layer) or isinstance(layer, Perturbation))
    return None


class Step(NamedTuple):
    observation: object
    """The one that the action answered."""
    action: object
    reward: float
    terminated: bool
    truncated: bool
    info: Info


class EpisodeInPlay:
    """
    One episode in one environment.

    :param steps: A list to record each step in.
    :ivar observation: The latest, and ``info`` likewise.
    :ivar result: None until it is over.
    """

    def __init__(self, env: gym.Env, seed: int, scoring: Scoring, steps: list[Step] | None = None) -> None:
        self.env = env
        self.observation: Any = None
        self.info: Info = {}
        self.result: Episode | None = None
        self._scoring = scoring
        self._steps_left = scoring.cap(time_limit_of(env))
        self._total = 0.0
        self._costs: dict[str, float] = {}
        self._steps = steps
        self._monitor = _monitor_under_wrappers(env)
        try:
            self.observation, self.info = env.reset(seed=seed)
        except _DIVERGENCES:
            self._end(math.nan)
            return
        if self._monitor is not None:
            self._n_episodes_before = len(self._monitor.episode_returns)
            self._earned_before = self._earned_under(self._monitor)
        if _holds_nan(self.observation):
            self._end(math.nan)

    def _earned_under(self, monitor: Monitor) -> float:
        under_way = 0.0 if monitor.needs_reset else sum(monitor.rewards)
        return sum(monitor.episode_returns[self._n_episodes_before :]) + under_way

    def _step_env(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        if self._steps is None:
            return self.env.step(action)
        seen, chosen = copy.deepcopy((self.observation, action))  # Either may be changed in place.
        if self._monitor is None:
            earned = 0.0
        else:
            earned = self._earned_under(self._monitor)
        result = self.env.step(action)
        _, reward, terminated, truncated, info = result
        if self._monitor is not None:
            reward = self._earned_under(self._monitor) - earned
        self._steps.append(Step(seen, chosen, float(reward), bool(terminated), bool(truncated), dict(info)))
        return result

    def step(self, action: Any) -> None:
        if _holds_nan(action):
            self._end(math.nan)
            return
        try:
            self.observation, reward, terminated, truncated, info = self._step_env(action)
        except _DIVERGENCES:
            self._end(math.nan)
            return
        is_over = terminated or truncated
        is_last = self.count_step(float(reward), info, is_over)
        if not math.isfinite(self._total) or _holds_nan(self.observation):
            self._end(math.nan)
        elif is_last:
            self.end_on(self.observation, is_over)

    @property
    def is_under_a_monitor(self) -> bool:
        """Whether its rewards are read from a Monitor, beneath wrappers that may change them."""
        return self._monitor is not None

    def count_step(self, reward: float, info: Info, is_over: bool) -> bool:
        """Return whether it was the last."""
        self.info = info
        self._total += reward
        for key in self._scoring.costs:
            if info.get(key) is not None:
                self._costs[key] = self._costs.get(key, 0.0) + _cost_of(key, info[key])
        self._steps_left -= 1
        return is_over or self._steps_left == 0

    def end_on(self, observation: object, is_over: bool) -> None:
        """:param is_over: Whether the environment has ended it, and not the cap."""
        self.observation = observation
        if self._monitor is not None:
            self._total = self._earned_under(self._monitor) - self._earned_before
        self._end(self._total, was_capped=not is_over)

    def _end(self, total: float, was_capped: bool = False) -> None:
        simulation = known_simulation_of(self.env.unwrapped)
        if not math.isfinite(total) or (simulation is not None and simulation.take_divergences() > 0):
            total = math.nan
        ending = zlib.crc32(pickle.dumps(self.observation))
        costs = tuple(self._costs.get(key, math.nan) for key in self._scoring.costs)
        self.result = Episode(total, was_capped, ending, self._scoring.judge(total, self.info), costs)


def play_function(act: Callable[[Any], Any], episode: EpisodeInPlay) -> Episode:
    while episode.result is None:
        episode.step(act(episode.observation))
    return episode.result


def _put(batch: Any, index: int, observation: Any) -> None:
    """By assignment, as in DummyVecEnv, so that whatever trains can be played."""
    if isinstance(batch, np.ndarray):
        batch[index] = observation
        return
    for key in batch if isinstance(batch, dict) else range(len(batch)):
        _put(batch[key], index, observation[key])


def play_model(
    model: PolicyPredictor, view: View, episodes: Sequence[EpisodeInPlay], deterministic: bool
) -> list[Episode]:
    """Side by side, since a prediction costs the same for a small batch as for one observation."""
    n_envs = len(episodes)
    action_space = episodes[0].env.action_space
    for episode in episodes:
        source = mask_source(episode.env, masking_of(model))  # It also tells the perturbations where masks are.
    batch = create_empty_array(episodes[0].env.observation_space, n_envs)
    as_seen = view.for_episodes(n_envs)
    masks: dict[int, np.ndarray] = {}
    memory = None
    starts = np.ones(n_envs, dtype=bool)
    going = {index: episode for index, episode in enumerate(episodes) if episode.result is None}
    while going:
        for index, episode in going.items():
            _put(batch, index, episode.observation)
            if source is not None:
                masks[index] = np.array(read_mask(episode.env, source, episode.observation, episode.info))
        options = {}
        if source is not None:
            any_mask = next(iter(masks.values()))
            options["action_masks"] = np.array([masks.get(index, any_mask) for index in range(n_envs)])
            if starts[0] and isinstance(action_space, gym.spaces.Discrete):
                parse_masks(options["action_masks"], Actions(action_space), n_envs)  # Other models do not check them.
        actions, memory = model.predict(
            as_seen(batch), state=memory, episode_start=starts, deterministic=deterministic, **options
        )
        actions = view.act(actions)
        starts = np.zeros(n_envs, dtype=bool)
        for index, episode in going.items():
            episode.step(actions[index])
        going = {index: episode for index, episode in going.items() if episode.result is None}
    return [episode.result for episode in episodes if episode.result is not None]
