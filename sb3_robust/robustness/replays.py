"""Plays more episodes of a policy that has been scored, when a result is asked for its effects or its pictures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import cloudpickle
import numpy as np
import pandas as pd
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_robust.envs.global_streams import keeping_global_streams
from sb3_robust.robustness.effects import effects_of, slice_through
from sb3_robust.robustness.fresh_copies import FreshCopies
from sb3_robust.robustness.recording import steps_at
from sb3_robust.robustness.scorer import Request, Scorer, portable
from sb3_robust.robustness.shifts import Point
from sb3_robust.robustness.worst_case import Worst, worst_episode


class Replay:
    """
    It keeps the policy as it was, since a model may learn on.

    :ivar worst_point: That of the policy.
    :ivar worst_episode: The number of the lowest episode there.
    """

    def __init__(self, scorer: Scorer, worst: Worst) -> None:
        self.worst_point = worst.point
        self.worst_episode = worst_episode(worst, scorer.scoring)
        self._shifts = scorer.shifts
        self._scoring = scorer.scoring
        self._n_jobs = scorer.n_jobs
        self._first_mean: float | None = scorer.mean(worst.point)
        policy = scorer.policy
        self._open_policy: Callable[[], object] = partial(_itself, FreshCopies(policy).snapshot())
        if isinstance(policy, BaseAlgorithm):
            with suppress(Exception):  # A model that cannot be saved can still be scored.
                self._open_policy = portable(policy)
                self._first_mean = None

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # So that a result can be pickled even if its rule is a lambda.

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def _check_is_unchanged(self, scorer: Scorer) -> None:
        """A function cannot be copied, and may read what has been changed since."""
        if self._first_mean is None:
            return
        mean = scorer.mean(self.worst_point)
        if np.isclose(mean, self._first_mean, equal_nan=True):
            return
        starts = scorer.starts_of(Request(self.worst_point, range(self._scoring.n_episodes)))
        is_repeatable = mean == np.mean([episode.total for episode in scorer.player.play(starts)])
        if is_repeatable:
            raise ValueError("The policy or the environment has changed since it was scored. Score it again.")

    @contextmanager
    def _scorer(self) -> Iterator[Scorer]:
        with keeping_global_streams():  # Loading a model seeds them.
            policy = self._open_policy()
        with Scorer(policy, self._shifts, self._scoring, self._n_jobs) as scorer:
            self._check_is_unchanged(scorer)
            yield scorer

    @cached_property
    def effects(self) -> pd.DataFrame:
        with self._scorer() as scorer:
            return effects_of(scorer)

    def slices(self, names: list[str]) -> dict[str, pd.DataFrame]:
        """Through the worst point, along each of these ranges."""
        places = {each.name: place for place, each in enumerate(self._shifts.ranges)}
        with self._scorer() as scorer:
            return {name: slice_through(scorer, self.worst_point, places[name]) for name in names}

    def steps(self, point: Point, number: int) -> pd.DataFrame:
        with self._scorer() as scorer:
            return steps_at(scorer, point, [number])


def _itself(policy: object) -> object:
    return policy
