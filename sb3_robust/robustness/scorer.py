"""The one scorer. It plays a policy at points, and gives the DataFrame of episodes that all results are made from."""

import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm.auto import tqdm

from sb3_robust.base.saving import load_for_playing, saved_bytes
from sb3_robust.base.wrapping import check_has_statistics, judge_unseen_wrappers, wrapping_of
from sb3_robust.common.processes import checked_n_jobs
from sb3_robust.envs.independence import close_for_good
from sb3_robust.envs.wrappers import time_limit_of
from sb3_robust.robustness.env_pool import EnvPool
from sb3_robust.robustness.episodes import EpisodePlayer, Start
from sb3_robust.robustness.exact import exact_return, policy_to_score
from sb3_robust.robustness.plain_play import Step
from sb3_robust.robustness.policies import Policy, as_player
from sb3_robust.robustness.scoring import Episode, Scoring, cost_column
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point, Shifts
from sb3_robust.robustness.viewing import Spaces, View, wrapper_names
from sb3_robust.robustness.workers import perform_all, stop_workers

Item = TypeVar("Item")
Result = TypeVar("Result")
_REQUESTS_TOGETHER = 32


class Request(NamedTuple):
    """A point, and which of the seeded episodes to play there."""

    point: Point
    numbers: range


def _check_is_finite(model: object) -> None:
    """The largest of several NaNs is the first, so such a network would seem to play."""
    network = getattr(model, "policy", model)
    for name, tensor in network.named_parameters() if isinstance(network, th.nn.Module) else ():
        if tensor.isnan().any():
            raise ValueError(f"The model's parameter {name} holds NaN, so it has no score. Use an earlier checkpoint.")


class Scorer:
    """
    Plays one policy, and remembers what it has played. Every point meets the same seeded episodes.

    :param policy: In any form that ``as_player`` takes.
    :param n_jobs: The number of processes.
    """

    def __init__(
        self, policy: Policy, shifts: Shifts, scoring: Scoring, n_jobs: int = 1, bar: tqdm | None = None
    ) -> None:
        self.shifts = shifts
        self.scoring = scoring
        self.policy = policy
        self._bar = bar
        self.n_jobs = checked_n_jobs(n_jobs)
        self._episodes: dict[Request, list[Episode]] = {}
        self._exact: dict[Point, float | None] = {}
        self._may_be_cut = True
        self._seeds: list[int] = []
        self._pool = EnvPool(shifts, self._view_of)
        bare = self._read_policy()
        _check_is_finite(self.model)
        try:
            [shifted] = self._pool.at(shifts.points[:1])
            self._pool.view.check_spaces(bare, shifted)
            has_table = hasattr(shifted.unwrapped, "P")
        finally:
            self._pool.close()
        is_critic = policy_to_score(self.model) is not self.model
        if scoring.deterministic is None:
            deterministic = not is_critic
        else:
            deterministic = scoring.deterministic
        plays_as_its_table = deterministic != is_critic or getattr(self.model, "is_always_random", False)
        self._can_be_exact = has_table and plays_as_its_table
        self.player = EpisodePlayer(self.model, self._pool, scoring, deterministic)

    def _read_policy(self) -> Spaces:
        """Return the spaces of the environment with nothing shifted."""
        env = self.shifts.make_env()
        try:
            self.model = as_player(self.policy, env)
        finally:
            close_for_good(env)
        if not self.scoring.already_wrapped:
            judge_unseen_wrappers(self.model, besides=wrapper_names(env))
        self._layers = wrapping_of(self.model)
        check_has_statistics(self.model, self._layers or [])
        return Spaces(env.observation_space, env.action_space)

    def _view_of(self, env: gym.Env) -> View:
        return View(self.model, self._layers, env, self.scoring.already_wrapped)

    def __enter__(self) -> "Scorer":
        return self

    def __exit__(self, *_error: object) -> None:
        self._pool.close()
        stop_workers(self.n_jobs)

    def starts_of(self, request: Request) -> list[Start]:
        if len(self._seeds) < request.numbers.stop:
            self._seeds = np.random.SeedSequence(self.scoring.seed).generate_state(2 * request.numbers.stop).tolist()
        return [Start(request.point, self._seeds[number]) for number in request.numbers]

    def _exact_at(self, point: Point) -> float | None:
        if self._can_be_exact and point not in self._exact:
            [env] = self._pool.at([point])
            time_limit = time_limit_of(env)
            cap = self.scoring.cap(time_limit)
            self._may_be_cut = time_limit is None or cap < time_limit
            self._exact[point] = exact_return(self.model, env, cap)
        return self._exact.get(point)

    def _play(self, requests: Sequence[Request], wants_episodes: bool) -> None:
        """:param wants_episodes: Whether they are played even where the mean is exact."""
        wanted = []
        for request in requests:
            is_new = request not in self._episodes
            # An exact mean does not show what the cap has cut.
            is_needed = self._exact_at(request.point) is None or wants_episodes or self._may_be_cut
            if not self._episodes.setdefault(request, []) and is_needed:
                wanted.append(request)
            if is_new and self._bar is not None:
                self._bar.update(len(request.numbers))
        starts = [start for request in wanted for start in self.starts_of(request)]
        episodes = iter(self.player.play(starts) if starts else [])
        for request in wanted:
            self._episodes[request] = [next(episodes) for _ in request.numbers]

    def mean(self, point: Point) -> float:
        """On the first episodes, or exact."""
        request = Request(point, range(self.scoring.n_episodes))
        self._play([request], False)
        exact = self._exact_at(point)
        if exact is None:
            return float(np.mean([episode.total for episode in self._episodes[request]]))
        return exact

    def success_rate(self, point: Point) -> float:
        """On the first episodes."""
        request = Request(point, range(self.scoring.n_episodes))
        self._play([request], True)
        return float(np.mean([episode.is_success == 1 for episode in self._episodes[request]]))

    def record(self, point: Point, number: int) -> list[Step]:
        """The steps of one of the seeded episodes."""
        [start] = self.starts_of(Request(point, range(number, number + 1)))
        return self.player.record(start)

    def outcome(self, point: Point, numbers: range) -> object:
        """It is equal for two points at which each of these episodes went alike."""
        request = Request(point, numbers)
        self._play([request], False)
        exact = self._exact_at(point)
        if exact is not None:
            return f"{exact:.12g}"
        return repr([(episode.total, episode.ending) for episode in self._episodes[request]])

    def played(self) -> list[Request]:
        """Those so far at shifted points."""
        return [request for request in self._episodes if request.point != NOMINAL_POINT]

    def all_episodes(self) -> list[Episode]:
        return [episode for episodes in self._episodes.values() for episode in episodes]

    def has_successes(self) -> bool:
        """Whether anything has told what a success is."""
        return not all(math.isnan(episode.is_success) for episode in self.all_episodes())

    def highest_costs(self) -> dict[str, float]:
        """In any episode so far. A key that no info has held is left out."""
        highest: dict[str, float] = {}
        for episode in self.all_episodes():
            for key, cost in zip(self.scoring.costs, episode.costs, strict=False):
                if not math.isnan(cost):
                    highest[key] = max(cost, highest.get(key, cost))
        return highest

    def keys_of_infos(self) -> list[str]:
        """Those of one episode."""
        return list(dict.fromkeys(key for step in self.record(self.shifts.points[0], 0) for key in step.info))

    def lowest_return(self) -> float:
        """Of any episode so far that did not diverge."""
        return float(pd.Series([episode.total for episode in self.all_episodes()], dtype=float).min())

    def count_limits(self) -> tuple[int, int]:
        """How many episodes so far were cut short, and how many diverged."""
        episodes = self.all_episodes()
        return sum(each.was_capped for each in episodes), sum(math.isnan(each.total) for each in episodes)

    def score(self, points: Sequence[Point], numbers: range | None = None) -> pd.DataFrame:
        """
        A row for each episode at each point.

        :param numbers: Which of the seeded episodes to play. By default the first.
        :return: The columns ``point`` (its place in ``points``), ``exact`` (or NaN), those of an Episode, and one
            for each cost.
        """
        numbers = numbers or range(self.scoring.n_episodes)
        return self._score([[Request(point, numbers)] for point in points], self.scoring.plays_tables)

    def score_apart(self, requests: Sequence[Request], wants_episodes: bool = False) -> pd.DataFrame:
        """Like :meth:`score`, for many points that have a few episodes each."""
        firsts = range(0, len(requests), _REQUESTS_TOGETHER)
        return self._score([requests[first : first + _REQUESTS_TOGETHER] for first in firsts], wants_episodes)

    def _score(self, groups: Sequence[Sequence[Request]], wants_episodes: bool) -> pd.DataFrame:
        """:param groups: The requests of a group are played together."""
        new = [group for group in groups if not all(request in self._episodes for request in group)]
        self.for_each(new, partial(Scorer._play, wants_episodes=wants_episodes))
        for group in groups:
            self._play(group, wants_episodes)
        rows = []
        for place, request in enumerate(request for group in groups for request in group):
            exact = self._exact_at(request.point)
            episodes = self._episodes[request] or [Episode(exact or 0.0)]
            rows += [(place, np.nan if exact is None else exact, *episode) for episode in episodes]
        table = pd.DataFrame(rows, columns=["point", "exact", *Episode._fields])
        all_costs = table.pop("costs")
        for place, key in enumerate(self.scoring.costs):
            # Some environments tell of a cost only when there is one.
            table[cost_column(key)] = np.nan_to_num([costs[place] if costs else 0.0 for costs in all_costs])
        return table

    def for_each(self, items: Sequence[Item], work: Callable[["Scorer", Item], Result]) -> list[Result]:
        """``work(scorer, item)`` for each item, on all the processes. What they play is remembered here."""
        if self.n_jobs == 1 or len(items) <= 1:
            return [work(self, item) for item in items]
        n_jobs = min(self.n_jobs, len(items))
        job = partial(Scorer._work_elsewhere, portable(self.policy), self.shifts, self.scoring, work)
        results: list[Any] = [None] * len(items)
        for outcome in perform_all([partial(job, items[first::n_jobs]) for first in range(n_jobs)], n_jobs, None):
            if outcome.error is not None:
                raise ValueError(f"Scoring a point failed with {outcome.error} With n_jobs=1 you see where.")
            results[outcome.job :: n_jobs], episodes, exact, self._may_be_cut = outcome.result
            if self._bar is not None:
                self._bar.update(sum(len(request.numbers) for request in episodes.keys() - self._episodes.keys()))
            self._episodes = episodes | self._episodes
            self._exact |= exact
        return results

    @staticmethod
    def _work_elsewhere(
        open_policy: Callable[[], object],
        shifts: Shifts,
        scoring: Scoring,
        work: Callable[["Scorer", Item], Result],
        items: Sequence[Item],
    ) -> tuple[list[Result], dict[Request, list[Episode]], dict[Point, float | None], bool]:
        with Scorer(open_policy(), shifts, scoring) as scorer:
            results = [work(scorer, item) for item in items]
            return results, scorer._episodes, scorer._exact, scorer._may_be_cut


def portable(policy: object) -> Callable[[], object]:
    """A function that gives the policy in another process. A model goes as its file, without its environment."""
    if isinstance(policy, BaseAlgorithm):
        return partial(load_for_playing, type(policy), io.BytesIO(saved_bytes(policy)))
    return lambda: policy
