"""Robust value iteration and policy evaluation."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_robust.common import validation
from sb3_robust.kernels.soft_minimum import soft_minimum
from sb3_robust.planning.mdp import FiniteMDP
from sb3_robust.planning.sweeps import extrapolate, means_of, note_outcomes, sweep
from sb3_robust.sets import SETS
from sb3_robust.sets.interface import note_live_values
from sb3_robust.sets.outcomes import Outcomes

# Changes this small beside the largest value are rounding, and further sweeps would not remove them.
_ROUNDING = 4 * float(np.finfo(np.float64).eps)
_SWEEPS_PER_ITERATE, _ITERATES_PER_LEAP = 2, 5
_GREEDY = np.zeros((0, 0))


@dataclass(frozen=True)
class Solution:
    """
    Worst-case discounted values.

    Under ``global`` the adversary moves the state and leaves the mean reward of ``(s, a)`` alone. Where the reward
    depends on the next state, a shift that also takes the reward away can score below these values.

    :ivar q_values: ``[S, A]``.
    :ivar values: ``[S]``.
    :ivar actions: ``[S]``: the best action or, from :func:`evaluate`, the policy's most likely one.
    :ivar start_value: The mean value of the start states.
    :ivar error_bound: No value is further than this from the exact one.
    """

    q_values: np.ndarray
    values: np.ndarray
    actions: np.ndarray
    start_value: float
    error_bound: float


def solve(
    mdp: FiniteMDP,
    gamma: float = 0.99,
    contamination: float = 0.01,
    uncertainty_set: str = "global",
    *,
    tolerance: float = 1e-10,
) -> Solution:
    """
    The best worst-case values, and a policy that has them.

    :param tolerance: The error to reach. Where float64 cannot, ``error_bound`` says what was reached.
    """
    return _iterate(mdp, _GREEDY, gamma, contamination, uncertainty_set, None, tolerance)


def evaluate(
    mdp: FiniteMDP,
    policy: Any,
    gamma: float = 0.99,
    contamination: float = 0.01,
    uncertainty_set: str = "global",
    *,
    smoothing: float | None = None,
    tolerance: float = 1e-10,
) -> Solution:
    """
    A policy's worst-case values. See :class:`Solution` for what they certify.

    :param policy: ``[S]`` actions, ``[S, A]`` probabilities, "uniform", or an SB3 model (its deterministic actions).
    :param smoothing: For ``global``, the rho of RobustTDC's soft minimum, taken over the live states.
    :param tolerance: As for :func:`solve`.
    """
    smoothing = validation.positive_or_none("smoothing", smoothing)
    if smoothing is not None and uncertainty_set != "global":
        raise ValueError('smoothing softens the minimum of uncertainty_set="global" only. Set it to None.')
    return _iterate(mdp, mdp._policy_table(policy), gamma, contamination, uncertainty_set, smoothing, tolerance)


def _iterate(
    mdp: FiniteMDP,
    policy: np.ndarray,
    gamma: float,
    contamination: float,
    uncertainty_set: str,
    smoothing: float | None,
    tolerance: float,
) -> Solution:
    if not isinstance(mdp, FiniteMDP):
        raise TypeError(f"mdp must be a FiniteMDP, not {type(mdp).__name__}. Use FiniteMDP.from_env(env).")
    gamma, contamination = validation.fraction("gamma", gamma), validation.fraction("contamination", contamination)
    tolerance = validation.number("tolerance", tolerance, 0.0)
    if gamma == 1:
        raise ValueError("gamma must be below 1 for an error bound. episode_return gives undiscounted returns.")
    set_class = SETS[validation.one_of("uncertainty_set", uncertainty_set, SETS)]
    rule = set_class.create(gamma, contamination, mdp.n_states, Outcomes.spare(len(mdp._table.rewards)))
    note_outcomes(rule, mdp._table)
    means = means_of(mdp)
    q_values, values = np.zeros((mdp.n_states, mdp.n_actions)), np.zeros(mdp.n_states)
    # A soft minimum is given to the set as the value of its only live state.
    tracked = mdp.live if smoothing is None else np.zeros(mdp.n_states, dtype=bool)
    note_live_values(rule, values, tracked, smoothing is None and mdp._can_end)
    # What the contraction guarantees of the change, since the last leap and since the start. The first ends the loop
    # even if rounding never settles, and the second ends the leaps if they do not help.
    guaranteed = without_leaps = math.inf
    iterates = []

    for count in itertools.count():
        if smoothing is not None:
            worst, _ = soft_minimum(values[mdp.live], mdp._can_end, smoothing)
            note_live_values(rule, np.array([worst]), np.ones(1, dtype=bool), False)
        change = sweep(rule, means, policy, tracked, count % 2 == 0, q_values, values)
        guaranteed, without_leaps = (
            min(each, 2 * change / (1 - gamma)) * gamma for each in (guaranteed, without_leaps)
        )
        rounding = _ROUNDING * max(values.max(), -values.min())
        # Each sweep is a gamma-contraction, so the values before it were within change / (1 - gamma).
        error_bound = (gamma * change + rounding) / (1 - gamma)
        if error_bound <= tolerance or min(change, guaranteed) <= rounding:
            break
        if count % _SWEEPS_PER_ITERATE == 0 and change < without_leaps:
            iterates.append(values.copy())
        if len(iterates) == _ITERATES_PER_LEAP:
            values, iterates, guaranteed = extrapolate(iterates), [], math.inf
            note_live_values(rule, values, tracked, False)
    actions = (q_values if policy is _GREEDY else policy).argmax(axis=1)
    return Solution(q_values, values, actions, float(mdp.start_distribution @ values), float(error_bound))
