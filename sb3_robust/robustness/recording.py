"""The steps of episodes, as a DataFrame."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from sb3_robust.common import validation
from sb3_robust.robustness.plain_play import Step
from sb3_robust.robustness.policies import Policy
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import MAX_EPISODES, Scoring
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point, PointOfRanges, Shifts, over_ranges
from sb3_robust.robustness.sources import EnvSource, env_maker

# A larger array, such as an image, stays whole in one column.
_MOST_COLUMNS_OF_AN_ARRAY = 1000


def _columns_of(name: str, value: object) -> dict[str, object]:
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        columns: dict[str, object] = {}
        for key, part in value.items():
            columns |= _columns_of(f"{name}_{key}", part)
        return columns
    array = np.asarray(value)
    if array.ndim == 0:
        return {name: array.item()}
    if array.size > _MOST_COLUMNS_OF_AN_ARRAY:
        return {name: array}
    return {f"{name}_{place}": entry for place, entry in enumerate(array.ravel().tolist())}


def _row_of(step: Step) -> dict[str, object]:
    row = _columns_of("observation", step.observation) | _columns_of("action", step.action)
    row |= {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
    return row | {f"info_{key}": value for key, value in step.info.items() if isinstance(value, Real | np.bool_ | str)}


def steps_at(scorer: Scorer, point: Point, numbers: Iterable[int]) -> pd.DataFrame:
    """:param numbers: Those of the seeded episodes."""
    rows = []
    for number in numbers:
        for count, step in enumerate(scorer.record(point, number)):
            rows.append({"episode": number, "step": count, **_row_of(step)})
    if rows:
        return pd.DataFrame(rows)
    return pd.DataFrame(columns=["episode", "step", "reward"])


def _fixed_ranges(point: Mapping[str, float | Sequence[float | str]]) -> dict[str, tuple[float | str, ...]]:
    if not isinstance(point, Mapping):
        raise TypeError(f'point must be a dict from names to values, like {{"length": 2}}, not {point!r:.60}.')
    ranges: dict[str, tuple[Any, ...]] = {}
    for name, given in point.items():
        value, *words = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(word, str) for word in words):
            raise ValueError(f"A point has one value for {name}, not {given!r:.60}. Pass one, like grid.worst_point.")
        if isinstance(point, PointOfRanges) and not words:
            words = list(point.words.get(name, ()))
        ranges[name] = (value, value, *words)
    return ranges


def record(
    policy: Policy,
    env: EnvSource,
    point: Mapping[str, float | Sequence[float | str]] | None = None,
    n_episodes: int = 1,
    seed: int = 0,
    *,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    already_wrapped: bool = False,
) -> pd.DataFrame:
    """
    Play at one point, and keep every step. The episodes are the first that a grid with this seed plays there.

    :param policy: In any form that :func:`robustness_curve` takes.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param point: ``{name: value}``, such as a grid's ``worst_point``. A value may have the words of a range, as in
        ``(1.2, "relative")``. With None nothing is shifted.
    :param n_episodes: How many to play.
    :param seed: Of the episodes.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 50,000.
    :param deterministic: Is passed to the model's ``predict``.
    :param already_wrapped: As for :func:`robustness_curve`.
    :return: A row for each step, with ``episode``, ``step``, what the policy saw (``observation_0`` and so on), what
        it did (``action_0`` and so on), ``reward``, ``terminated``, ``truncated``, and ``info_KEY`` for each number
        or text in the info.
    """
    n_episodes = validation.whole_number("n_episodes", n_episodes, 1, MAX_EPISODES)
    scoring = Scoring(n_episodes, seed, max_episode_steps, deterministic, already_wrapped=already_wrapped)
    ranges = _fixed_ranges({} if point is None else point)
    make_env = env_maker(env)
    if ranges:
        shifts = over_ranges(make_env, ranges, False, None)
    else:
        shifts = Shifts(make_env, [NOMINAL_POINT])
    with Scorer(policy, shifts, scoring) as scorer:
        return steps_at(scorer, shifts.points[0], range(n_episodes))
