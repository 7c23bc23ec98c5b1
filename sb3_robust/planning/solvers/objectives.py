"""The best policy, or a given one's values, under any set and objective."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from sb3_robust.common import validation
from sb3_robust.kernels.sets import SetLike, check_smoothing
from sb3_robust.kernels.sets.interface import UncertaintySet, model_of
from sb3_robust.planning.mdp.finite_mdp import (
    FiniteMDP,
    can_end,
    labels_of,
    problem_of,
    state_columns_of,
    sweep_model_of,
    table_of,
)
from sb3_robust.planning.mdp.policies import probabilities_of, steps_of
from sb3_robust.planning.mdp.policy_files import loaded
from sb3_robust.planning.solvers.average import average_gain
from sb3_robust.planning.solvers.discounted import best_actions, discounted_values
from sb3_robust.planning.solvers.episodic import episodic_values
from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.horizon import backward_induction
from sb3_robust.planning.solvers.settings import SetSettings, Settings, chosen_objective, chosen_set
from sb3_robust.planning.solvers.solution import AverageSolution, Solution
from sb3_robust.planning.solvers.traps import TrapError, UnsettledError, keep_out_of, pairs_leading_to, reachable_states
from sb3_robust.planning.solvers.worst_case import Adversary

Result = TypeVar("Result")


def solve(
    mdp: FiniteMDP,
    gamma: float | None = None,
    contamination: float | None = None,
    uncertainty_set: SetLike | None = None,
    *,
    tolerance: float = 1e-10,
    radius: ArrayLike | None = None,
    set_kwargs: Mapping[str, ArrayLike] | None = None,
    horizon: float | None = None,
    progress_bar: bool = False,
) -> Solution:
    """
    The best worst-case values, and a policy that has them.

    :param mdp: The problem.
    :param gamma: The discount: by default 0.99, or 1 with a horizon. With no horizon, 1 needs episodes that end.
    :param contamination: R, the probability that the adversary decides a step, for "global", "adjacent" and "action".
        None is 0.01, and 0 is the ordinary problem.
    :param uncertainty_set: What the adversary may do: a set's name, or a function that defines a ball. By default
        "global" or, for an MDP with bounds and no ``contamination``, "interval".
    :param tolerance: The error to reach. For values and rewards below 1 in size, it shrinks with them. Where float64
        cannot reach it, ``error_bound`` says what was reached.
    :param radius: The size of a ball, which is a set of distributions around each state and action's own: a number,
        or ``[S, A]`` of them.
    :param set_kwargs: For "wasserstein", ``{"distance": [S, S]}``.
    :param horizon: The number of steps, if there is a last one. At gamma 1 it is by default the MDP's time limit, and
        ``math.inf`` does without.
    :param progress_bar: Whether to count the sweeps on the screen.
    :return: The values and the policy.
    """
    set_settings = chosen_set(mdp, None, uncertainty_set, contamination, radius, set_kwargs)
    gamma, horizon = chosen_objective(mdp, None, gamma, horizon)
    return _solution(mdp, Settings(gamma, horizon, set_settings), tolerance, progress_bar)


def evaluate(
    mdp: FiniteMDP,
    policy: object,
    gamma: float | None = None,
    contamination: float | None = None,
    uncertainty_set: SetLike | None = None,
    *,
    smoothing: float | None = None,
    tolerance: float = 1e-10,
    radius: ArrayLike | None = None,
    set_kwargs: Mapping[str, ArrayLike] | None = None,
    horizon: float | None = None,
    progress_bar: bool = False,
) -> Solution:
    """
    A policy's worst-case values.

    A setting that is left out is the one that the solution, plan or model was made with. A model of another library
    was made with no adversary. A policy that has no settings of its own gets the defaults of :func:`solve`.

    :param mdp: The problem.
    :param policy: ``[S]`` actions or ``[S, A]`` probabilities; "uniform"; a dict, a Series or a function from a state's
        label to an action's, or to ``{action: probability}``; a DataFrame of probabilities or with a column action; the
        path of a policy's CSV file; a Solution, a LogPlan or an SB3 model (its deterministic actions). One with a
        horizon is followed step by step, by default to its end.
    :param gamma: The discount.
    :param contamination: R, as for :func:`solve`.
    :param uncertainty_set: What the adversary may do.
    :param smoothing: For ``global``, the rho of RobustTDC's soft minimum, taken over the live states.
    :param tolerance: The error to reach.
    :param radius: The size of a ball.
    :param set_kwargs: For "wasserstein", ``{"distance": [S, S]}``.
    :param horizon: The number of steps, if there is a last one.
    :param progress_bar: Whether to count the sweeps on the screen.
    :return: The policy's values. :class:`Solution` says what they certify.
    """
    set_settings = chosen_set(mdp, policy, uncertainty_set, contamination, radius, set_kwargs)
    policy = loaded(policy, state_columns_of(mdp))
    steps = steps_of(policy, mdp)
    if steps is not None and horizon is None:
        horizon = len(steps)
    gamma, chosen_horizon = chosen_objective(mdp, policy, gamma, horizon)
    settings = Settings(gamma, chosen_horizon, set_settings)
    if steps is None:
        return _solution(mdp, settings, tolerance, progress_bar, probabilities_of(policy, mdp), smoothing)
    if settings.n_steps is None or settings.n_steps > len(steps):
        raise ValueError(f"policy has actions for {len(steps)} steps, so the horizon cannot be {horizon}.")
    return _solution(mdp, settings, tolerance, progress_bar, None, smoothing, steps)


def solve_average(
    mdp: FiniteMDP,
    contamination: float | None = None,
    uncertainty_set: SetLike | None = None,
    radius: ArrayLike | None = None,
    set_kwargs: Mapping[str, ArrayLike] | None = None,
    *,
    tolerance: float = 1e-10,
    progress_bar: bool = False,
) -> AverageSolution:
    """
    The best worst-case reward a step, in the long run.

    :param mdp: A problem whose episodes never terminate.
    :param contamination: R, as for :func:`solve`. None is 0.01.
    :param uncertainty_set: What the adversary may do.
    :param radius: The size of a ball.
    :param set_kwargs: For "wasserstein", ``{"distance": [S, S]}``.
    :param tolerance: The error to reach in the gain.
    :param progress_bar: Whether to count the sweeps on the screen.
    :return: The gain, the relative values and the policy.
    """
    set_settings = chosen_set(mdp, None, uncertainty_set, contamination, radius, set_kwargs)
    return _average_solution(mdp, set_settings, tolerance, progress_bar, None)


def evaluate_average(
    mdp: FiniteMDP,
    policy: object,
    contamination: float | None = None,
    uncertainty_set: SetLike | None = None,
    radius: ArrayLike | None = None,
    set_kwargs: Mapping[str, ArrayLike] | None = None,
    *,
    tolerance: float = 1e-10,
    progress_bar: bool = False,
) -> AverageSolution:
    """
    A policy's worst-case reward a step, in the long run.

    :param mdp: A problem whose episodes never terminate.
    :param policy: In any form that :func:`evaluate` takes, with no horizon. The set is by default its own.
    :param contamination: R, as for :func:`solve`.
    :param uncertainty_set: What the adversary may do.
    :param radius: The size of a ball.
    :param set_kwargs: For "wasserstein", ``{"distance": [S, S]}``.
    :param tolerance: The error to reach in the gain.
    :param progress_bar: Whether to count the sweeps on the screen.
    :return: The policy's gain and relative values.
    """
    set_settings = chosen_set(mdp, policy, uncertainty_set, contamination, radius, set_kwargs)
    return _average_solution(mdp, set_settings, tolerance, progress_bar, probabilities_of(policy, mdp))


def make_game(
    mdp: FiniteMDP,
    uncertainty: UncertaintySet,
    gamma: float,
    policy: np.ndarray | None,
    smoothing: float | None = None,
    bar: tqdm | None = None,
) -> Game:
    plan = uncertainty.for_planner(gamma, problem_of(mdp), table_of(mdp))
    model = sweep_model_of(mdp)
    if plan.table is not table_of(mdp):
        model = model_of(plan.table)
    candidates = np.zeros(0, dtype=np.int64)
    if uncertainty.jump:
        candidates = np.flatnonzero(mdp.live)
        if can_end(mdp):  # The end comes first, so that it wins a tie for the worst state.
            candidates = np.append(mdp.n_states, candidates)
    return Game(plan, model, gamma, candidates, policy, smoothing, bar)


def _solve_where_finite(mdp: FiniteMDP, game: Game, work: Callable[[np.ndarray], Result]) -> tuple[Result, np.ndarray]:
    """
    Do the ``work`` on all states, or else on fewer: what the start need not meet must not stop the rest.

    :return: Its result, and for each state what to add to its values: 0, -inf if it is lost, or NaN if it is left out.
    """
    marks = np.zeros(mdp.n_states)
    while True:
        try:
            active = np.append(marks == 0, [False, False])
            return work(active), marks
        except TrapError as error:
            lost = keep_out_of(game, error.traps | (marks == -np.inf))
            marks[lost] = -np.inf
            doomed = (marks == -np.inf) & (table_of(mdp).start_distribution > 0)
            if doomed.any():
                state = labels_of(mdp).state(doomed.argmax())
                raise UnsettledError(
                    f"At gamma 1 the value of the start state {state!r} is not finite: it may lose for ever, as the "
                    "policy, the MDP or the adversary keeps the episode from ending. Use another start, gamma below 1, "
                    "a horizon, or the average reward."
                ) from None
        except UnsettledError:
            # First do without the states that are not live, and then without those that the policy never meets.
            needed = mdp.live
            if needed[marks == 0].all():
                needed = reachable_states(game, game.open_pairs())
            if needed[marks == 0].all():
                raise
            marks[~needed & (marks == 0)] = np.nan


def _marked_values(game: Game, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last sweep's Q-values and values, with the marks of :func:`_solve_where_finite`."""
    q_values = game.choices.q_values
    values = game.updated[: game.n_states]
    if marks.any():
        unknown = -np.inf if game.chooses else np.nan
        q_values[pairs_leading_to(game, np.isnan(marks))] += unknown
        q_values += marks[:, np.newaxis]
        values += marks
    return q_values, values


def _start_value(mdp: FiniteMDP, values: np.ndarray) -> float:
    start = table_of(mdp).start_distribution
    return float(start @ np.where(start > 0, values, 0.0))


def _solution(
    mdp: FiniteMDP,
    settings: Settings,
    tolerance: float,
    progress_bar: bool,
    policy: np.ndarray | None = None,
    smoothing: float | None = None,
    steps: np.ndarray | None = None,
) -> Solution:
    gamma = settings.gamma
    horizon = settings.n_steps
    uncertainty = settings.uncertainty()
    assert gamma is not None
    tolerance = validation.number("tolerance", tolerance, 0.0)
    smoothing = check_smoothing(smoothing, uncertainty)
    by_step = None
    marks = np.zeros(mdp.n_states)
    with tqdm(total=horizon, unit=" sweeps", disable=not progress_bar) as bar:
        game = make_game(mdp, uncertainty, gamma, policy, smoothing=smoothing, bar=bar)
        if horizon is not None:
            by_step, error_bound = backward_induction(game, horizon, steps)
            actions = by_step[0].copy()
        elif gamma < 1:
            error_bound = discounted_values(game, tolerance)
            actions = best_actions(game, error_bound)
        else:
            undiscounted = partial(episodic_values, game, labels=labels_of(mdp))
            (error_bound, actions), marks = _solve_where_finite(mdp, game, undiscounted)
    q_values, values = _marked_values(game, marks)
    adversary = None
    if horizon is None and smoothing is None:
        adversary = Adversary.of(game)
    return Solution(
        q_values=q_values,
        values=values,
        actions=actions,
        start_value=_start_value(mdp, values),
        error_bound=error_bound,
        actions_by_step=by_step,
        _mdp=mdp,
        _adversary=adversary,
        _settings=settings,
    )


def _average_solution(
    mdp: FiniteMDP, set_settings: SetSettings, tolerance: float, progress_bar: bool, policy: np.ndarray | None
) -> AverageSolution:
    tolerance = validation.number("tolerance", tolerance, 0.0)
    if can_end(mdp):
        raise ValueError("This MDP can terminate, so it has no average reward. Use solve or evaluate with gamma=1.")
    settings = Settings(None, None, set_settings)
    with tqdm(unit=" sweeps", disable=not progress_bar) as bar:
        game = make_game(mdp, settings.uncertainty(), 1.0, policy, bar=bar)
        averaged = partial(average_gain, game, tolerance=tolerance)
        (gain, error_bound, settled), _ = _solve_where_finite(mdp, game, averaged)
    actions = best_actions(game, error_bound)
    q_values, values = _marked_values(game, np.where(settled[: mdp.n_states], 0.0, np.nan))
    level = _start_value(mdp, values)
    return AverageSolution(
        q_values=q_values - level,
        values=values - level,
        actions=actions,
        start_value=0.0,
        error_bound=error_bound,
        gain=gain,
        _mdp=mdp,
        _adversary=Adversary.of(game),
        _settings=settings,
    )
