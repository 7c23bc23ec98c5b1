"""
Plans on one half of a log, and bounds that plan's gain over the logged policy on the other half.

The standard error comes from each row's influence on the gain, summed within its episode. That error is blind to a
costly event that the rows happened not to meet. So the bound also allows for what one more row, as bad as can be, would
take off the gain.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_robust.planning.offline.counts import Counts
from sb3_robust.planning.offline.games import LogGames
from sb3_robust.planning.solvers.linear_systems import LinearSolver

DEFAULT_CAUTION = 1.0
CAUTIONS = (DEFAULT_CAUTION, 0.03, 0.3, 3.0)
"""What "auto" chooses among. The first wins a tie."""
KEEPS_TO_LOG = -1
"""In place of a state's action: the logged mix of actions."""
_FEWEST_EPISODES = 30
# With fewer rows of its action, a half would make a plan look far better or worse than it is.
_FEWEST_ROWS = 5


class Candidate(NamedTuple):
    """A plan, and what the rows that did not choose it say of it."""

    actions: np.ndarray
    """``[S]``."""
    caution: float
    gain: float
    gain_lower_bound: float
    value: float
    value_error: float
    logged_value: float


class _Evaluation(NamedTuple):
    values: np.ndarray
    leverages: np.ndarray
    """For each outcome, how far the start value moves for a unit of return in one of its rows."""
    influences: np.ndarray
    """For each outcome, how far one of its rows moves the start value."""


def _halves(counts: Counts) -> tuple[Counts, Counts]:
    """By episodes or, if there are few, by rows."""
    episodes = np.unique(counts.row_episodes, return_inverse=True)[1]
    if episodes.max() + 1 < _FEWEST_EPISODES:
        episodes = np.arange(len(episodes))
    shuffled = np.random.default_rng(0).permutation(episodes.max() + 1)
    in_first = shuffled[episodes] % 2 == 0
    counts = counts._replace(row_episodes=episodes)
    return counts.of_rows(in_first), counts.of_rows(~in_first)


def _evaluate(counts: Counts, gamma: float, actions: np.ndarray, elsewhere: np.ndarray) -> _Evaluation:
    """
    A policy on the frequencies.

    :param elsewhere: The values of the states that these rows never act from.
    """
    seen = counts.outcomes
    n_states, n_actions = counts.by_pair.shape
    states, taken = np.divmod(seen.pairs, n_actions)
    n_rows = counts.by_pair.sum(axis=1)
    # The weight of one row in its state's mean, under the logged mix or under the chosen action.
    in_the_mix = 1 / np.maximum(n_rows, 1)[states]
    if_chosen = (taken == actions[states]) / np.maximum(counts.by_pair[states, taken], 1)
    weights = np.where(actions[states] == KEEPS_TO_LOG, in_the_mix, if_chosen) * (n_rows[states] > 0)
    shares = weights * seen.probabilities
    discounts = np.where(seen.terminated, 0.0, gamma)
    moves = sparse.csr_array((shares * discounts, (states, seen.next_states)), shape=(n_states, n_states))
    system = sparse.csr_array(sparse.eye_array(n_states) - moves)
    rewards = np.where(n_rows > 0, np.bincount(states, shares * seen.rewards, n_states), elsewhere)
    values = LinearSolver().solve(system, rewards, 1e-12)
    visits = LinearSolver().solve(sparse.csr_array(system.T), counts.start, 1e-12)
    advantages = seen.rewards + discounts * values[seen.next_states] - values[states]
    leverages = visits[states] * weights
    return _Evaluation(values, leverages, leverages * advantages)


def _standard_error(counts: Counts, values: np.ndarray, influences: np.ndarray) -> float:
    """Of the start's mean of the ``values``. Where the log's episodes gave the start, that is a sample too."""
    by_episode = np.bincount(counts.row_episodes, influences[counts.row_outcomes])
    spread_of_starts = counts.start @ (values - counts.start @ values) ** 2
    return math.sqrt(by_episode @ by_episode + spread_of_starts / counts.n_starts)


class _Comparison:
    """Compares plans with the logged policy, on parts of one log."""

    def __init__(self, games: LogGames) -> None:
        self._games = games
        n_states = len(games.acted)
        self._logged = np.full(n_states, KEEPS_TO_LOG)
        # A state that a part lacks is worth the same to both policies.
        lowest_values = np.full(n_states, games.lowest_value)
        self._elsewhere = _evaluate(games.counts, games.gamma, self._logged, lowest_values).values

    def _plan(self, planning: Counts, judging: Counts, caution: float) -> np.ndarray:
        actions = LogGames(planning, self._games.gamma, self._games.worst_reward).choose(caution)
        # The action past the last stands for all untried ones.
        n_rows = np.pad(np.minimum(planning.by_pair, judging.by_pair), ((0, 0), (0, 1)))
        return np.where(n_rows[np.arange(len(actions)), actions] >= _FEWEST_ROWS, actions, KEEPS_TO_LOG)

    def _one_more_disaster(self, planned: _Evaluation, logged: _Evaluation) -> float:
        """The most that one more row takes off the gain, if it pays the worst reward and leads to the worst state."""
        games = self._games
        seen = games.counts.outcomes
        worst_state = np.where(games.acted, planned.values, np.inf).argmin()
        ending_is_worse = games.counts.may_end and planned.values[worst_state] > 0
        states = seen.pairs // games.counts.by_pair.shape[1]

        def loss_of(evaluation: _Evaluation) -> np.ndarray:
            next_value = 0.0 if ending_is_worse else evaluation.values[worst_state]
            return evaluation.leverages * (evaluation.values[states] - games.worst_reward - games.gamma * next_value)

        return float((loss_of(planned) - loss_of(logged)).max(initial=0.0))

    def candidate(self, planning: Counts, judging: Counts, caution: float, confidence: float) -> Candidate:
        actions = self._plan(planning, judging, caution)
        planned = _evaluate(judging, self._games.gamma, actions, self._elsewhere)
        logged = _evaluate(judging, self._games.gamma, self._logged, self._elsewhere)
        gain = float(judging.start @ (planned.values - logged.values))
        error = _standard_error(judging, planned.values - logged.values, planned.influences - logged.influences)
        # An event that n rows never met may still have a probability of this many in n.
        n_missed = -math.log1p(-confidence)
        quantile = max(NormalDist().inv_cdf(confidence), 0.0)
        margin = math.hypot(quantile * error, n_missed * self._one_more_disaster(planned, logged))
        rounding = 1e-9 * float(judging.start @ np.abs(planned.values))
        value = float(judging.start @ planned.values)
        logged_value = float(judging.start @ logged.values)
        value_error = _standard_error(judging, planned.values, planned.influences)
        # Rows that show no difference and no noise, as when no reward was ever seen, tell nothing.
        lower_bound = -math.inf
        if max(abs(gain), margin) > rounding:
            lower_bound = gain - margin - rounding
        return Candidate(actions, caution, gain, lower_bound, value, value_error, logged_value)

    def best_caution(self, counts: Counts, cautions: tuple[float, ...], confidence: float) -> float:
        """The one whose plans from each half of these rows gain the most on the other half."""
        if len(cautions) == 1 or len(counts.row_outcomes) < 2:
            return cautions[0]
        first, second = _halves(counts)

        def total_gain(caution: float) -> float:
            one_way = self.candidate(first, second, caution, confidence)
            other_way = self.candidate(second, first, caution, confidence)
            return one_way.gain + other_way.gain

        return max(cautions, key=total_gain)


def find_candidate(games: LogGames, cautions: tuple[float, ...], confidence: float) -> Candidate:
    """The first half of the log chooses the caution and the plan, and the second half judges that very plan."""
    comparison = _Comparison(games)
    planning, judging = _halves(games.counts)
    caution = comparison.best_caution(planning, cautions, confidence)
    return comparison.candidate(planning, judging, caution, confidence)
