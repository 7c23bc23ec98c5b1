"""The share of the ranges that a policy holds, as a controller has a gain margin."""

import math
from dataclasses import dataclass, field, replace

import pandas as pd

from sb3_robust.perturbations.ranges import Range, RangesByName
from sb3_robust.robustness.outcomes import check_keys_are_held
from sb3_robust.robustness.policies import Policy
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Scoring, Success
from sb3_robust.robustness.shifts import Point, Shifts, over_ranges, point_of
from sb3_robust.robustness.sources import EnvSource, env_maker
from sb3_robust.robustness.summaries import limits_in_words, wrapped
from sb3_robust.robustness.uniform import values_in
from sb3_robust.robustness.worst_case import lowest_on_grid, lowest_points, measure_worst, most_episodes

_N_BISECTIONS = 7
_LEAST_SUCCESS_RATE = 0.95
_MOST_ROWS = 12


@dataclass(frozen=True)
class RobustnessMargin:
    """
    What :func:`robustness_margin` returns. ``print`` gives it in words. A failure is found, and never ruled out.

    :ivar share: From 0 to 1, within 1/128. No point was found to fail once the ranges had shrunk towards the nominal
        point by this factor. It is 0 if the nominal point fails.
    :ivar ranges: The ranges, so shrunk.
    :ivar first_failure: ``{name: value}``: the point that failed just outside those, or None if ``share`` is 1.
    :ivar fails_at_nominal: Whether that is the nominal point.
    """

    share: float
    ranges: dict[str, tuple[float | str, ...]]
    first_failure: dict[str, float] | None
    fails_at_nominal: bool
    _given: list[Range] = field(repr=False)
    _failure: str = field(repr=False)
    _limits: list[str] = field(repr=False)

    def _table(self) -> str:
        assert self.first_failure is not None
        rows = {}
        for each in self._given[:_MOST_ROWS]:
            rows[each.name] = {
                "nominal": f"{each.nominal:.4g}",
                "given": f"{each.low:.4g} to {each.high:.4g}",
                "held": " to ".join(f"{end:.4g}" for end in self.ranges[each.name][:2]),
                "first failure": f"{self.first_failure[each.name]:.4g}",
            }
        table = pd.DataFrame(rows).T.to_string(col_space=16)
        n_more = len(self._given) - len(rows)
        if n_more:
            return f"{table}\nmargin.ranges has {n_more} more."
        return table

    def __str__(self) -> str:
        if self.first_failure is None:
            lines = ["The policy holds 100% of the ranges: no point was found to fail."]
        elif self.fails_at_nominal:
            lines = [
                wrapped(f"The policy has no margin: it already fails at the nominal point, where {self._failure}.")
            ]
        else:
            percent = math.floor(100 * self.share)
            answer = f"The policy holds {percent}% of the ranges. At its first failure beyond that, {self._failure}."
            lines = [wrapped(answer), "", self._table()]
        return "\n".join(lines + self._limits)


def _towards_nominal(each: Range, value: float, share: float) -> float:
    if share == 1:
        return value
    if each.is_log and each.nominal > 0:
        moved = each.nominal * (value / each.nominal) ** share
    else:
        moved = each.nominal + share * (value - each.nominal)
    if not each.is_whole:
        return moved
    moved = round(moved, 9)
    return float(math.floor(moved) if value > each.nominal else math.ceil(moved))


def _shrunk(each: Range, share: float) -> Range:
    low = _towards_nominal(each, each.low, share)
    high = _towards_nominal(each, each.high, share)
    return each._replace(low=min(low, high), high=high)


@dataclass(frozen=True)
class _Failure:
    point: Point
    positions: list[float]
    """The point's place in each of the ranges in which it was found."""
    words: str


def _failure_among(scorer: Scorer, finalists: list[Point]) -> _Failure | None:
    """The worst of them is judged on episodes that chose nothing, since the lowest of many is partly bad luck."""
    worst = measure_worst(scorer, finalists)
    success = scorer.scoring.success
    if math.isnan(worst.mean):
        words = "episodes diverge"
    elif isinstance(success, float):
        if worst.mean >= success:
            return None
        words = f"the mean return is {worst.mean:.5g}, and {success:g} counts as a success"
    else:
        rate = values_in(worst.episodes, "is_success").mean()
        if rate >= _LEAST_SUCCESS_RATE:
            return None
        words = f"{rate:.0%} of episodes succeed, and {_LEAST_SUCCESS_RATE:.0%} must"
    ranges = scorer.shifts.ranges
    positions = [each.position_of(value) for each, (_, value) in zip(ranges, worst.point, strict=True)]
    return _Failure(worst.point, positions, words)


def _find_failure(scorer: Scorer, earlier: _Failure | None) -> _Failure | None:
    """The cheap places come first: where it failed in wider ranges, then the grid, and then the search."""
    ranges = scorer.shifts.ranges
    found = None
    if earlier is not None:
        values = [each.at(position) for each, position in zip(ranges, earlier.positions, strict=True)]
        found = _failure_among(scorer, [point_of(ranges, values)])
    found = found or _failure_among(scorer, lowest_on_grid(scorer))
    return found or _failure_among(scorer, lowest_points(scorer)[0])


def margin_of(policy: Policy, shifts: Shifts, scoring: Scoring, points: int | None, n_jobs: int) -> RobustnessMargin:
    for each in shifts.ranges:
        if math.isnan(each.nominal):
            raise ValueError(
                f'The parameters of {each.name} have no one nominal value to shrink towards. Make it "relative".'
            )
    most_episodes(shifts, scoring)  # It refuses too many.
    scoring = replace(scoring, ranks_by_success=not isinstance(scoring.success, float), costs=())
    with Scorer(policy, shifts, scoring, n_jobs) as scorer:
        check_keys_are_held([scorer])
        scorer.score(shifts.points)
        if not scorer.has_successes():
            raise ValueError("A margin needs success: the least return that counts, a key of the info, or a function.")
        failure = _find_failure(scorer, None)
        n_capped, _ = scorer.count_limits()

    def failure_at(share: float) -> _Failure | None:
        ranges = [_shrunk(each, share) for each in shifts.ranges]
        is_alike = [each.low < each.high for each in ranges] == [each.low < each.high for each in shifts.ranges]
        narrower = shifts.with_ranges(ranges, points if is_alike else None)  # Its meaning goes by how many vary.
        with Scorer(policy, narrower, scoring, n_jobs) as scorer:
            return _find_failure(scorer, failure)

    holding = 1.0 if failure is None else 0.0
    failing = 1.0
    at_nominal = failure_at(0.0)
    if at_nominal is not None:
        failure = at_nominal
        holding = 0.0
    elif failure is not None:
        for _ in range(_N_BISECTIONS):
            share = (holding + failing) / 2
            found = failure_at(share)
            if found is None:
                holding = share
            else:
                failing = share
                failure = found
    return RobustnessMargin(
        share=holding,
        ranges={each.name: _shrunk(each, holding).as_written() for each in shifts.ranges},
        first_failure=shifts.as_dict(failure.point) if failure else None,
        fails_at_nominal=at_nominal is not None,
        _given=shifts.ranges,
        _failure=failure.words if failure else "",
        _limits=limits_in_words(n_capped, 0, []),
    )


def robustness_margin(
    policy: Policy,
    env: EnvSource,
    ranges: RangesByName,
    success: Success = None,
    *,
    points: int | None = None,
    n_eval_episodes: int = 20,
    relative: bool = False,
    seed: int = 0,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    n_jobs: int = 1,
    already_wrapped: bool = False,
) -> RobustnessMargin:
    """
    Shrink all ranges towards the nominal point by one factor, until the search of :func:`robustness_grid` finds no
    point that fails. A "log" range shrinks in its own scale. This takes about as long as five grids.

    :param policy: In any form that :func:`robustness_curve` takes.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param ranges: As for :class:`DomainRandomization`.
    :param success: A point fails if its mean return is below this number. With a key of the last info, or a function
        of that info, it fails if under 95% of its episodes succeed. By default "is_success" or "success" is the key.
    :param points: The size of each grid, as for :func:`robustness_grid`.
    :param n_eval_episodes: The number of episodes at each point. A failure is confirmed on five times as many.
    :param relative: Whether a parameter's range multiplies its value.
    :param seed: Of the episodes.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 50,000.
    :param deterministic: Is passed to the model's ``predict``.
    :param n_jobs: The number of processes. -1 is one for each core.
    :param already_wrapped: As for :func:`robustness_curve`.
    :return: The share, the ranges that hold, and the first failure.
    """
    scoring = Scoring(n_eval_episodes, seed, max_episode_steps, deterministic, success, already_wrapped)
    return margin_of(policy, over_ranges(env_maker(env), ranges, relative, points), scoring, points, n_jobs)
