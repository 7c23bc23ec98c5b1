"""Chooses how one policy's episodes are played: compiled, side by side, or one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.global_streams import keeping_global_streams, seed_global_streams
from sb3_robust.ppo.playing import Pilot
from sb3_robust.robustness.compiled_play import CompiledPlayer, pilot_of, play_in_python_envs
from sb3_robust.robustness.env_pool import EnvPool
from sb3_robust.robustness.fresh_copies import FreshCopies, generators_of_model, seeding
from sb3_robust.robustness.plain_play import EpisodeInPlay, Step, play_function, play_model
from sb3_robust.robustness.policies import Rule
from sb3_robust.robustness.scoring import Episode, Scoring
from sb3_robust.robustness.shifts import Point

_MOST_SIDE_BY_SIDE = 20


class Start(NamedTuple):
    """What decides an episode."""

    point: Point
    seed: int


def _keeps_no_memory_of_its_own(model: object) -> bool:
    """SB3's models and ours hand their memory back as ``state``. Any other object may keep it anywhere."""
    return isinstance(model, BaseAlgorithm | BasePolicy) or type(model).__module__.startswith("sb3_robust.")


class EpisodePlayer:
    """:param model: A :class:`Rule`, or anything with SB3's ``predict``."""

    def __init__(self, model: Any, pool: EnvPool, scoring: Scoring, deterministic: bool) -> None:
        self._model = model
        self._pool = pool
        self._scoring = scoring
        self._deterministic = deterministic
        if _keeps_no_memory_of_its_own(model):
            self._copies = None
        else:
            self._copies = FreshCopies(model)
        self._may_compile = deterministic and self._copies is None and not isinstance(model, Rule)
        self._compiled = CompiledPlayer(model, scoring)
        self._may_pilot = self._may_compile

    def play(self, starts: Sequence[Start]) -> list[Episode]:
        with keeping_global_streams():
            if self._may_compile:
                try:
                    return self._play_compiled(starts)
                except StepwiseOnlyError:
                    self._may_compile = False
            with self._envs_as_they_may_be_used() as are_independent:
                is_batched = are_independent and self._copies is None and not isinstance(self._model, Rule)
                size = _MOST_SIDE_BY_SIDE if is_batched else 1
                episodes = []
                for first in range(0, len(starts), size):
                    episodes += self._play_together(starts[first : first + size], are_independent)
                return episodes

    def record(self, start: Start) -> list[Step]:
        steps: list[Step] = []
        with keeping_global_streams(), self._envs_as_they_may_be_used():
            self._play_plainly(self._begin([start], steps), start.seed)
        return steps

    def _play_compiled(self, starts: Sequence[Start]) -> list[Episode]:
        episodes = []
        for point, group in groupby(starts, key=lambda start: start.point):
            [env] = self._pool.at([point])
            seeds = [start.seed for start in group]
            episodes += self._compiled.play(env, self._pool.view, seeds)
        return episodes

    @contextmanager
    def _envs_as_they_may_be_used(self) -> Iterator[bool]:
        """Unless copies are known to be independent, a new one plays alone, as in a plain loop."""
        shifts = self._pool.shifts
        if not shifts.is_independence_known:
            self._pool.close()
        if shifts.are_envs_independent:
            yield True
            return
        self._pool.start_afresh()
        yield False
        self._pool.close()

    def _begin(self, starts: Sequence[Start], steps: list[Step] | None = None) -> list[EpisodeInPlay]:
        envs = self._pool.at([start.point for start in starts])
        seed_global_streams(starts[0].seed)
        return [EpisodeInPlay(env, start.seed, self._scoring, steps) for env, start in zip(envs, starts, strict=True)]

    def _pilot_for(self, starts: Sequence[Start]) -> Pilot | None:
        if self._may_pilot:
            [env] = self._pool.at([starts[0].point])
            try:
                return pilot_of(self._model, self._pool.view, env, len(starts))
            except StepwiseOnlyError:
                self._may_pilot = False
        return None

    def _play_together(self, starts: Sequence[Start], are_independent: bool) -> list[Episode]:
        # Only episodes that a seed decides can be begun again, if the quick way has to give up.
        pilot = self._pilot_for(starts) if are_independent else None
        if pilot is not None:
            with suppress(StepwiseOnlyError):
                return play_in_python_envs(pilot, self._begin(starts))
        return self._play_plainly(self._begin(starts), starts[0].seed)

    def _play_plainly(self, episodes: list[EpisodeInPlay], seed: int) -> list[Episode]:
        if isinstance(self._model, Rule):
            rule = self._model
            with rule.for_episode(seed) as function:
                return [play_function(lambda seen: rule.checked(function(seen), seen), episodes[0])]
        if self._copies is not None:
            with self._copies.for_episode(seed) as model:
                return play_model(model, self._pool.view, episodes, self._deterministic)
        with seeding(generators_of_model(self._model), seed):
            return play_model(self._model, self._pool.view, episodes, self._deterministic)
