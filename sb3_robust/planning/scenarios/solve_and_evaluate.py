"""The best policy for a set of scenarios, and the values of any policy in them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from sb3_robust.common import validation
from sb3_robust.kernels.sets import GlobalSet
from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP, implied_endings_of, state_columns_of, weight_of
from sb3_robust.planning.mdp.policies import goes_by_label
from sb3_robust.planning.mdp.policy_files import loaded
from sb3_robust.planning.mdp.readers.cells import as_label
from sb3_robust.planning.scenarios.branch_and_bound import Search
from sb3_robust.planning.scenarios.criteria import CRITERIA, Criterion
from sb3_robust.planning.scenarios.joint_problem import JointProblem
from sb3_robust.planning.scenarios.matching import Matched, Scenarios, by_name, match
from sb3_robust.planning.scenarios.results import ScenarioSolution, scenario_table
from sb3_robust.planning.solvers.horizon import checked_horizon
from sb3_robust.planning.solvers.objectives import evaluate, solve
from sb3_robust.planning.solvers.settings import NO_ADVERSARY, Settings, required_gamma, settings_of

Weights: TypeAlias = Mapping[Label, float] | pd.Series | Sequence[float] | np.ndarray


def _checked_weights(weights: Weights | None, names: list[Label]) -> np.ndarray:
    if weights is None:
        return np.full(len(names), 1 / len(names))
    if isinstance(weights, Mapping | pd.Series):
        given = {as_label(name): weight for name, weight in weights.items()}
        if given.keys() != {as_label(name) for name in names}:
            raise ValueError(f"weights must name each of the scenarios {names!r:.200}, but names {list(given)!r:.200}.")
        weights = [given[as_label(name)] for name in names]
    shares = validation.finite_array("weights", weights, (len(names),))
    if (shares < 0).any() or not shares.any():
        raise ValueError("weights must be at least 0, and not all 0.")
    return shares / shares.sum()


def _criterion_and_weights(
    scenarios: dict[Label, FiniteMDP], criterion: str | None, weights: Weights | None
) -> tuple[str, np.ndarray]:
    if criterion is not None and validation.one_of("criterion", criterion, CRITERIA) != "mean" and weights is not None:
        raise ValueError(f"The criterion {criterion!r} takes no weights. Remove them, or use the criterion 'mean'.")
    own = [weight for weight in map(weight_of, scenarios.values()) if weight is not None]
    if weights is None and len(own) == len(scenarios):
        weights = own
    if criterion is None:
        criterion = "worst" if weights is None else "mean"
    return criterion, _checked_weights(weights, list(scenarios))


def _best_values(scenarios: dict[Label, FiniteMDP], gamma: float, horizon: int | None) -> tuple[np.ndarray, float]:
    """Each scenario's own optimum, and a bound on the error of those."""
    values = []
    errors = []
    for mdp in scenarios.values():
        solution = solve(mdp, gamma, 0, horizon=horizon)
        values.append(solution.start_value)
        errors.append(solution.error_bound)
    return np.array(values), float(np.max(errors))


def _shared_time_limit(mdps: list[FiniteMDP]) -> int:
    limits = {mdp.max_episode_steps for mdp in mdps}
    limit = limits.pop()
    if limits or limit is None:
        raise ValueError("Scenarios need a gamma below 1, or a horizon, or one time limit for all.")
    return limit


def _mean_mdp(mdps: list[FiniteMDP], matched: Matched, weights: np.ndarray) -> FiniteMDP:
    limits = [mdp.max_episode_steps for mdp in mdps if mdp.max_episode_steps is not None]
    endings = []
    for mdp in mdps:
        endings += implied_endings_of(mdp)
    return FiniteMDP(
        matched.mean_table(weights),
        min(limits, default=None),
        _labels=matched.labels,
        _state_columns=state_columns_of(mdps[0]),
        _implied_endings=list(dict.fromkeys(endings)),
    )


def solve_scenarios(
    scenarios: Scenarios,
    gamma: float,
    criterion: str | None = None,
    *,
    weights: Weights | None = None,
    horizon: int | None = None,
    max_nodes: int | None = None,
    progress_bar: bool = False,
) -> ScenarioSolution:
    """
    The one deterministic policy that does best over several MDPs, of which an unknown one is true for the whole run.

    The problem is NP-hard, so the search may end without a proof. Ctrl-C ends it too, and keeps the best policy so far.

    :param scenarios: A dict or a list of FiniteMDPs, each with its own start. States and actions are matched by label.
        The policy keeps to actions that are legal in every scenario that has rows for the state.
    :param gamma: The discount. 1 needs a horizon, which is by default the scenarios' time limit.
    :param criterion: "worst" maximises the lowest start value, and "mean" the weighted mean. "regret" minimises the
        largest shortfall from a scenario's own optimum. By default "worst", or "mean" if there are weights.
    :param weights: For "mean": ``{name: weight}``, or a list. They are scaled to sum to 1. By default they are those
        of the table's column weight, or else equal.
    :param horizon: The number of steps, if there is a last one. The policy then depends on the step.
    :param max_nodes: The limit on the branch and bound search. By default, as many as take some seconds at this size.
    :param progress_bar: Whether to show the nodes, the best objective and the bound.
    :return: The policy, its value in each scenario, and a bound on what any other could reach.
    """
    scenarios = by_name(scenarios)
    gamma = validation.fraction("gamma", gamma)
    names = list(scenarios)
    criterion, shares = _criterion_and_weights(scenarios, criterion, weights)
    mdps = list(scenarios.values())
    if max_nodes is not None:
        max_nodes = validation.whole_number("max_nodes", max_nodes)
    if gamma == 1 and horizon is None:
        horizon = _shared_time_limit(mdps)
    matched = match(scenarios)
    if horizon is not None:
        horizon = checked_horizon(horizon, matched.legal.size * len(names))
    best_values, best_error = _best_values(scenarios, gamma, horizon)
    scale = float(np.abs(best_values).max())
    goal = Criterion(criterion, shares, best_values)
    problem = JointProblem(matched, gamma, horizon, 1e-10 * max(scale, 1))

    # The search starts from the policy that is best on the mean of the scenarios.
    mean_mdp = _mean_mdp(mdps, matched, shares)
    for_mean = solve(mean_mdp, gamma, 0, horizon=horizon)
    first = for_mean.actions_by_step
    if first is None:
        first = for_mean.actions[np.newaxis]
    with tqdm(unit=" nodes", disable=not progress_bar, miniters=0) as bar:
        search = Search(problem, goal, first, 1e-9 * scale + 4 * best_error, bar)
        mean_model = search.local.best
        try:
            search.run(max_nodes)
        except KeyboardInterrupt:
            warnings.warn("The search was interrupted. This is the best policy that it had found.", stacklevel=2)

    policy, values, score = search.local.best
    error_bound = values.error_bound + best_error
    bound = search.bound + error_bound
    size = max(scale, np.abs(values.start_values).max())
    q_values = np.tensordot(shares, np.where(matched.legal, values.q_values[0], 0.0), 1)
    q_values[~matched.legal] = -np.inf
    settings = Settings(gamma, horizon, NO_ADVERSARY)
    actions_by_step = None if horizon is None else policy
    return ScenarioSolution(
        q_values=q_values,
        values=q_values[np.arange(len(q_values)), policy[0]],
        actions=policy[0],
        start_value=float(shares @ values.start_values),
        error_bound=error_bound,
        actions_by_step=actions_by_step,
        criterion=criterion,
        objective=goal.objective(score),
        bound=goal.objective(bound),
        is_optimal=bool(search.is_done and (bound - score <= 1e-6 * size or size == 0)),
        by_scenario=scenario_table(names, values.start_values, best_values, settings),
        mean_model_by_scenario=scenario_table(names, mean_model.values.start_values, best_values, settings),
        n_nodes=search.n_nodes,
        _weights=shares,
        _states=np.flatnonzero(matched.has_rows.any(axis=0) | mean_mdp.live).tolist(),
        _left_out=matched.left_out,
        _mdp=mean_mdp,
        _settings=settings,
    )


def _check_means_the_same(policy: object, mdps: list[FiniteMDP]) -> None:
    if getattr(getattr(policy, "labels", None), "states", None) is not None:
        return
    orders = {(tuple(mdp.state_labels), tuple(mdp.action_labels)) for mdp in mdps}
    if len(orders) > 1 and not (isinstance(policy, str) or goes_by_label(policy)):
        raise ValueError(
            "The scenarios number their states or actions differently, so an array, or a policy with no labels, is "
            "unclear. Pass a dict from states to actions."
        )


def evaluate_scenarios(
    scenarios: Scenarios, policy: object, gamma: float | None = None, *, horizon: int | None = None
) -> pd.DataFrame:
    """
    A policy's exact start value in each scenario.

    :param scenarios: A dict or a list of FiniteMDPs.
    :param policy: In any form that :func:`evaluate` takes, such as an SB3 model.
    :param gamma: The discount. By default, the one that the policy was made with.
    :param horizon: The number of steps, if there is a last one. By default the policy's own, if it has one.
    :return: Indexed by scenario: the policy's ``value``, the ``best_value`` of any policy there, and the ``regret``.
    """
    scenarios = by_name(scenarios)
    gamma = required_gamma(policy, gamma)
    mdps = list(scenarios.values())
    values = []
    best_values = []
    policy = loaded(policy, state_columns_of(mdps[0]))
    _check_means_the_same(policy, mdps)
    for name, mdp in scenarios.items():
        try:
            found = evaluate(mdp, policy, gamma, 0, GlobalSet.name, horizon=horizon)
        except ValueError as error:
            raise ValueError(f"In the scenario {name!r}: {error}") from None
        settings = cast(Settings, settings_of(found))
        values.append(found.start_value)
        best_values.append(solve(mdp, gamma, 0, horizon=settings.horizon).start_value)
    return scenario_table(list(scenarios), np.array(values), np.array(best_values), settings)
