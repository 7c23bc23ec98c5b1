"""The one scorer. It plays a policy at points, and gives the DataFrame of episodes that all results are made from."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm.auto import tqdm

from sb3_robust.base.saving import saved_bytes
from sb3_robust.base.wrapping import check_has_statistics, wrapping_of
from sb3_robust.common import validation
from sb3_robust.envs.wrappers import time_limit_of
from sb3_robust.perturbations.setting import Setting
from sb3_robust.robustness.episodes import Episode, play_episodes
from sb3_robust.robustness.exact import exact_return, policy_to_score
from sb3_robust.robustness.policies import as_player
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point, Shifts
from sb3_robust.robustness.viewing import View
from sb3_robust.robustness.workers import checked_n_jobs, perform_all, stop_workers

DEFAULT_CAP = 50_000
MAX_EPISODES = 10_000_000


@dataclass(frozen=True)
class Scoring:
    """
    How episodes are played.

    :ivar deterministic: With None, a critic plays its target policy, and any other model its best actions.
    :ivar search: Whether the worst point of some ranges is looked for beyond the grid.
    :ivar plays_tables: Whether episodes are played where the mean is exact, for their quantiles and successes.
    """

    n_episodes: int
    seed: int = 0
    max_episode_steps: int | None = None
    deterministic: bool | None = None
    success: float | None = None
    already_wrapped: bool = False
    search: bool = True
    plays_tables: bool = True

    def __post_init__(self) -> None:
        checked = vars(self)
        checked["n_episodes"] = validation.whole_number("n_eval_episodes", self.n_episodes, 1, MAX_EPISODES)
        checked["seed"] = validation.whole_number("seed", self.seed, 0)
        if self.max_episode_steps is not None:
            checked["max_episode_steps"] = validation.whole_number("max_episode_steps", self.max_episode_steps)
        if self.success is not None:
            checked["success"] = validation.number("success", self.success)


class _Played(NamedTuple):
    episodes: list[Episode]
    exact: float | None


class Scorer:
    """
    Plays one policy, and remembers what it has played. Every point meets the same seeded episodes.

    :param policy: In any form that ``as_player`` takes.
    :param n_jobs: The number of processes.
    """

    def __init__(self, policy: Any, shifts: Shifts, scoring: Scoring, n_jobs: int = 1, bar: tqdm | None = None) -> None:
        self.shifts, self.scoring, self._policy, self._bar = shifts, scoring, policy, bar
        self._n_jobs = checked_n_jobs(n_jobs)
        self._played: dict[tuple[Point, range], _Played] = {}
        self._envs: list[gym.Env] = []
        self._point = NOMINAL_POINT
        with shifts.make_env() as bare, shifts.shifted(shifts.make_env(), shifts.points[0]) as shifted:
            self.model = as_player(policy, bare)
            self._layers = wrapping_of(self.model)
            check_has_statistics(self.model, self._layers or [])
            view = View(self.model, self._layers, shifted, scoring.already_wrapped)
            view.check_spaces(bare, shifted)
            view.prepare(shifted)
        is_critic = policy_to_score(self.model) is not self.model
        self._deterministic = not is_critic if scoring.deterministic is None else scoring.deterministic
        self._can_be_exact = self._deterministic != is_critic or getattr(self.model, "is_always_random", False)

    def __enter__(self) -> "Scorer":
        return self

    def __exit__(self, *_error: object) -> None:
        self._close_envs()
        stop_workers(self._n_jobs)

    def _close_envs(self) -> None:
        while self._envs:
            self._envs.pop().close()

    def _go_to(self, point: Point) -> None:
        """Environments are slow to make, so those of a grid are moved from point to point."""
        if self._envs and self.shifts.ranges and NOMINAL_POINT not in (point, self._point):
            for env in self._envs:
                assert isinstance(env, Setting)
                env.move_to([value for _, value in point])
        else:
            self._close_envs()
            self._point = point
            env = self.shifts.shifted(self.shifts.make_env(), point)
            self._view = View(self.model, self._layers, env, self.scoring.already_wrapped)
            self._view.prepare(env)
            self._envs = [env]
        self._point = point

    def _first_envs(self, count: int) -> list[gym.Env]:
        while len(self._envs) < count:
            self._envs.append(self.shifts.shifted(self.shifts.make_env(), self._point))
            self._view.prepare(self._envs[-1])
        return self._envs[:count]

    def _play(self, point: Point, numbers: range, wants_episodes: bool) -> _Played:
        known = self._played.get((point, numbers))
        if known is not None and (known.episodes or not wants_episodes):
            return known
        self._go_to(point)
        env, episodes = self._envs[0], []
        time_limit = time_limit_of(env)
        cap = self.scoring.max_episode_steps or time_limit or DEFAULT_CAP
        exact = exact_return(self.model, env, cap) if self._can_be_exact else None
        # An exact mean does not show what the cap has cut.
        may_be_cut = time_limit is None or cap < time_limit
        if exact is None or wants_episodes or may_be_cut:
            seeds = np.random.SeedSequence(self.scoring.seed).generate_state(numbers.stop)[numbers.start :].tolist()
            episodes = play_episodes(self.model, self._view, self._first_envs, seeds, cap, self._deterministic)
        if self._bar is not None:
            self._bar.update(len(numbers))
        self._played[point, numbers] = _Played(episodes, exact)
        return self._played[point, numbers]

    def mean(self, point: Point) -> float:
        """On the first episodes, or exact."""
        episodes, exact = self._play(point, range(self.scoring.n_episodes), False)
        return float(np.mean([episode.total for episode in episodes])) if exact is None else exact

    def outcome(self, point: Point, numbers: range) -> object:
        """It is equal for two points at which each of these episodes went alike."""
        episodes, exact = self._play(point, numbers, False)
        return repr([(episode.total, episode.ending) for episode in episodes]) if exact is None else f"{exact:.12g}"

    def played(self) -> list[tuple[Point, range]]:
        """The shifted points so far, each with the episodes that it has met."""
        return [(point, numbers) for point, numbers in self._played if point != NOMINAL_POINT]

    def _episodes(self) -> list[Episode]:
        return [episode for played in self._played.values() for episode in played.episodes]

    def lowest_return(self) -> float:
        """Of any episode so far that did not diverge."""
        return float(pd.Series([episode.total for episode in self._episodes()], dtype=float).min())

    def count_limits(self) -> tuple[int, int]:
        """How many episodes so far were cut short, and how many diverged."""
        episodes = self._episodes()
        return sum(each.was_capped for each in episodes), sum(math.isnan(each.total) for each in episodes)

    def score(self, points: Sequence[Point], numbers: range | None = None) -> pd.DataFrame:
        """
        A row for each episode at each point.

        :param numbers: Which of the seeded episodes to play. By default the first.
        :return: The columns ``point`` (its place in ``points``), ``exact`` (or NaN), and those of an Episode.
        """
        numbers, wants_episodes = numbers or range(self.scoring.n_episodes), self.scoring.plays_tables
        new = [point for point in points if (point, numbers) not in self._played]
        self.for_each(new, lambda scorer, point: scorer._play(point, numbers, wants_episodes))
        rows = []
        for place, point in enumerate(points):
            episodes, exact = self._play(point, numbers, wants_episodes)
            rows += [(place, np.nan if exact is None else exact, *each) for each in episodes or [Episode(exact or 0.0)]]
        episodes = pd.DataFrame(rows, columns=["point", "exact", *Episode._fields])
        if self.scoring.success is not None:
            episodes["is_success"] = (episodes["total"] >= self.scoring.success).astype(float)
        return episodes

    def for_each(self, items: Sequence[Any], work: Callable[["Scorer", Any], Any]) -> list[Any]:
        """``work(scorer, item)`` for each item, on all the processes. What they play is remembered here."""
        if self._n_jobs == 1 or len(items) <= 1:
            return [work(self, item) for item in items]
        n_jobs = min(self._n_jobs, len(items))
        policy = self._policy
        algorithm = type(policy) if isinstance(policy, BaseAlgorithm) else None
        sent = saved_bytes(policy) if algorithm else policy
        job = partial(_work_elsewhere, algorithm, sent, self.shifts, self.scoring, work)
        results: list[Any] = [None] * len(items)
        for outcome in perform_all([partial(job, items[first::n_jobs]) for first in range(n_jobs)], n_jobs, None):
            if outcome.error is not None:
                raise ValueError(f"Scoring a point failed with {outcome.error} With n_jobs=1 you see where.")
            results[outcome.job :: n_jobs], played = outcome.result
            if self._bar is not None:
                self._bar.update(sum(len(numbers) for _, numbers in played.keys() - self._played.keys()))
            self._played = played | self._played
        return results


def _work_elsewhere(
    algorithm: Any, sent: Any, shifts: Shifts, scoring: Scoring, work: Callable[..., Any], items: Sequence[Any]
) -> tuple[list[Any], dict[tuple[Point, range], _Played]]:
    """:param sent: A policy as the user gave it or, with an ``algorithm``, a model's file."""
    policy = algorithm.load(io.BytesIO(sent), device="cpu") if algorithm else sent
    with Scorer(policy, shifts, scoring) as scorer:
        return [work(scorer, item) for item in items], scorer._played
