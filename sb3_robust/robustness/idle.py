"""Finds the ranges and the perturbations that changed nothing, and so tested nothing."""

import numpy as np
from scipy import stats

from sb3_robust.robustness.scorer import Request, Scorer
from sb3_robust.robustness.shifts import Point
from sb3_robust.robustness.worst_case import rank

# How often an idle shift may seem to act, in an environment that does not repeat under its seed.
_CHANCE = 1e-4
_FEWEST_NOISY_EPISODES = 20

Outcomes = dict[Request, object]


def _is_idle_range(scorer: Scorer, place: int, outcomes: Outcomes, probes: list[Request]) -> bool:
    """:param probes: Where to play its ends, unless two points that differ in nothing else already went otherwise."""
    by_others: dict[object, object] = {}
    for (point, numbers), outcome in outcomes.items():
        others = point[:place] + point[place + 1 :]
        if by_others.setdefault((others, numbers), outcome) != outcome:
            return False
    for probe in probes:
        for end in (0, 1):
            if scorer.outcome(scorer.shifts.moved(probe.point, place, end), probe.numbers) != outcomes[probe]:
                return False
    return True


def _returns_played_anew(scorer: Scorer, point: Point) -> np.ndarray:
    numbers = range(max(scorer.scoring.n_episodes, _FEWEST_NOISY_EPISODES))
    return np.array([episode.total for episode in scorer.player.play(scorer.starts_of(Request(point, numbers)))])


def _differ_beyond_noise(scorer: Scorer, points: list[Point], noise: np.ndarray) -> bool:
    """:param noise: How the returns of the same seeds differed when one point was played twice."""
    changes = _returns_played_anew(scorer, points[0]) - _returns_played_anew(scorer, points[-1])
    count = len(changes)
    if not np.mean(changes**2) <= stats.f.isf(_CHANCE, count, count) * np.mean(noise**2):
        return True
    return bool(abs(changes.mean()) > stats.t.isf(_CHANCE, count - 1) * changes.std(ddof=1) / np.sqrt(count))


def idle_names(scorer: Scorer) -> list[str]:
    """Those that changed no episode, or no more than playing the same point twice does."""
    shifts = scorer.shifts
    outcomes = {request: scorer.outcome(*request) for request in scorer.played()}
    first = range(scorer.scoring.n_episodes)
    # A range that acts only late shows at the best point, and one that acts seldom shows among the most episodes.
    best = max(shifts.points, key=lambda point: rank(scorer.mean(point)))
    levels = {name: [point for point in shifts.points if point[0][0] == name] for name in shifts.perturbations}
    levels = {name: points for name, points in levels.items() if len(points) > 1}

    if (levels or shifts.varying) and shifts.is_independence_known and not shifts.are_envs_independent:
        noise = _returns_played_anew(scorer, best) - _returns_played_anew(scorer, best)
        if np.nan_to_num(noise).any():
            for place in shifts.varying:
                levels[shifts.ranges[place].name] = [shifts.moved(best, place, end) for end in (0, 1)]
            return [name for name, points in levels.items() if not _differ_beyond_noise(scorer, points, noise)]

    idle = [name for name, points in levels.items() if len({scorer.outcome(each, first) for each in points}) == 1]
    probes = [Request(best, first), max(outcomes, key=lambda request: len(request.numbers))]
    for place in shifts.varying:
        if _is_idle_range(scorer, place, outcomes, probes):
            idle.append(shifts.ranges[place].name)
    return idle
