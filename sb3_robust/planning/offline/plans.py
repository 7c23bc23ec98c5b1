"""A policy from logged transitions, and what a log says of any policy."""

from collections.abc import Sequence

import numpy as np

from sb3_robust.common import validation
from sb3_robust.kernels.tables.layout import Label, Labels
from sb3_robust.planning.mdp.readers.rows import Start
from sb3_robust.planning.offline.counts import Counts, count_log
from sb3_robust.planning.offline.gain import CAUTIONS, DEFAULT_CAUTION, KEEPS_TO_LOG, find_candidate
from sb3_robust.planning.offline.games import LogGames
from sb3_robust.planning.offline.given_policy import policy_on_log
from sb3_robust.planning.offline.results import Choice, LogEvaluation, LogPlan
from sb3_robust.planning.offline.steps import Log, read_log
from sb3_robust.planning.solvers.settings import required_gamma


def _checked_confidence(confidence: float) -> float:
    if not 0 < validation.number("confidence", confidence) < 1:
        raise ValueError(f"confidence must lie between 0 and 1, like 0.95, not {confidence!r}.")
    return float(confidence)


def _cautions(caution: float | str | None) -> tuple[float, ...]:
    if caution is None:
        return (DEFAULT_CAUTION,)
    if caution == "auto":
        return CAUTIONS
    try:
        return (validation.number("caution", caution, 0.0),)
    except ValueError:
        raise ValueError(f"caution must be 'auto' or a number of at least 0, like 1, not {caution!r}.") from None


def _probabilities(counts: Counts, actions: np.ndarray) -> np.ndarray:
    """``[S, A]``, from each state's action or its mark that it keeps to the log."""
    actions = actions[:, np.newaxis]
    return np.where(actions == KEEPS_TO_LOG, counts.logged_policy(), actions == np.arange(counts.by_pair.shape[1]))


def _by_label(probabilities: np.ndarray, labels: Labels) -> dict[Label, Choice]:
    policy = {}
    for state in np.flatnonzero(probabilities.any(axis=1)):
        shares = probabilities[state]
        mix = {labels.action(action): float(shares[action]) for action in np.flatnonzero(shares)}
        if len(mix) > 1:
            policy[labels.state(state)] = mix
        else:
            policy[labels.state(state)] = labels.action(shares.argmax())
    return policy


def plan_from_log(
    log: Log,
    gamma: float,
    confidence: float = 0.95,
    caution: float | str | None = None,
    worst_reward: float | None = None,
    start: Start | None = None,
    *,
    state: str | Sequence[str] | None = None,
    drop_reset_rows: bool | None = None,
    check_spelling: bool = True,
) -> LogPlan:
    """
    A policy that the log shows to be better than the one that was logged, or else the logged policy itself.

    All its figures assume that whoever acted saw nothing that the logged state leaves out.

    :param log: A CSV file, a DataFrame, a dict of arrays or a Minari dataset, with the columns state, action, reward
        (or cost), next_state, and optionally terminated, truncated and episode. A terminated row needs no next_state.
    :param gamma: The discount, below 1.
    :param confidence: That of the lower bounds.
    :param caution: How far the choice distrusts actions with few rows. None is 1, and "auto" chooses among 0.03, 0.3, 1
        and 3. With a number, its plan is returned even if that is not shown to be better.
    :param worst_reward: The lowest reward that can occur. By default, the lowest in the log.
    :param start: A state, or ``{state: probability}``. By default, where the log's episodes start.
    :param state: The columns that make up the state, as for :meth:`FiniteMDP.from_rows`.
    :param drop_reset_rows: Whether to drop the row after each ending, in which a ``gymnasium.vector`` environment only
        resets. None refuses a log that seems to have such rows.
    :param check_spelling: Whether to refuse a label that seems to be a misspelling of another.
    :return: The policy and its figures.
    """
    confidence = _checked_confidence(confidence)
    cautions = _cautions(caution)
    counts = count_log(read_log(log, state, check_spelling), start, drop_reset_rows)
    games = LogGames(counts, gamma, worst_reward)
    labels = counts.labels
    candidate = find_candidate(games, cautions, confidence)
    is_taken = candidate.gain_lower_bound > 0 or caution not in (None, "auto")
    if is_taken:
        actions = candidate.actions
        held_out = candidate.value
        gain = candidate.gain
    else:
        actions = np.full_like(candidate.actions, KEEPS_TO_LOG)
        held_out = candidate.logged_value
        gain = 0.0
    probabilities = _probabilities(counts, actions)
    evaluation, estimates, bounds = games.assess(probabilities, [], confidence)
    states, taken = np.nonzero(probabilities)
    columns = {
        "state": [labels.state(each) for each in states],
        "action": [labels.action(each) for each in taken],
        "probability": probabilities[states, taken].tolist(),
        "estimate": estimates[states].tolist(),
        "lower_bound": bounds[states].tolist(),
        "n_rows": counts.by_pair[states, taken].tolist(),
        "keeps_to_log": (actions[states] == KEEPS_TO_LOG).tolist(),
    }
    excess = evaluation.estimate - held_out
    is_inflated = bool(excess > max(3 * candidate.value_error, 0.02 * abs(held_out)))
    by_frequency = np.argsort(-counts.by_pair.sum(axis=0), kind="stable")
    return LogPlan(
        **vars(evaluation),
        policy=_by_label(probabilities, labels),
        candidate=_by_label(_probabilities(counts, candidate.actions), labels),
        is_logged_policy=not is_taken,
        fallback_actions=[labels.action(each) for each in by_frequency],
        labels=labels,
        caution=candidate.caution,
        gain=gain,
        candidate_gain=candidate.gain,
        gain_lower_bound=candidate.gain_lower_bound,
        held_out_value=held_out,
        estimate_is_inflated=is_taken and is_inflated,
        _columns=columns,
        _state_columns=counts.state_columns,
    )


def evaluate_on_log(
    log: Log,
    policy: object,
    gamma: float | None = None,
    confidence: float = 0.95,
    worst_reward: float | None = None,
    start: Start | None = None,
    *,
    state: str | Sequence[str] | None = None,
    drop_reset_rows: bool | None = None,
    check_spelling: bool = True,
) -> LogEvaluation:
    """
    Any policy's estimated value and lower bound. An action that the log never tries is taken to be as bad as can be.

    :param log: As for :func:`plan_from_log`.
    :param policy: In any form that :func:`evaluate` takes, with no horizon. "logged" is the log's own mix of actions in
        each state, and "uniform" is over the actions tried there.
    :param gamma: The discount, below 1. By default, the one that the policy was made with.
    :param confidence: That of the lower bound.
    :param worst_reward: The lowest reward that can occur. By default, the lowest in the log.
    :param start: A state, or ``{state: probability}``. By default, where the log's episodes start.
    :param state: The columns that make up the state.
    :param drop_reset_rows: As for :func:`plan_from_log`.
    :param check_spelling: Whether to refuse a label that seems to be a misspelling of another.
    :return: The policy's figures.
    """
    confidence = _checked_confidence(confidence)
    counts = count_log(read_log(log, state, check_spelling), start, drop_reset_rows)
    games = LogGames(counts, required_gamma(policy, gamma), worst_reward)
    probabilities, other_actions = policy_on_log(policy, counts, check_spelling)
    return games.assess(probabilities, other_actions, confidence).evaluation
