"""The part of ``sb3-robust plan`` for one table: robust policies of one size or several, beside the ordinary one."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.common.files import replacing
from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning import AverageSolution, FiniteMDP, Solution, evaluate, evaluate_average, solve, solve_average
from sb3_robust.planning.mdp.policy_files import PolicyColumns
from sb3_robust.planning.mdp.readers.cells import as_label
from sb3_robust.planning.mdp.readers.sheet import Sheet
from sb3_robust.planning.solvers.settings import NO_ADVERSARY, SetSettings, Settings, notes_on, settings_of
from sb3_robust.planning.solvers.solution import policy_columns
from sb3_robust.planning.solvers.traps import UnsettledError
from sb3_robust.planning.wording import N_SHOWN, Terms, listed


class Report(NamedTuple):
    lines: list[str]
    columns: PolicyColumns
    """Of the policy's file."""


class _Score(NamedTuple):
    """A policy's value from the start, or its reward a step. It is NaN if it has no limit."""

    value: float
    error_bound: float


class _Comparison(NamedTuple):
    """At one size of the set."""

    robust_nominal: _Score
    robust_worst: _Score
    ordinary_worst: _Score


def _settings(solution: Solution) -> Settings:
    settings = settings_of(solution)
    assert settings is not None
    return settings


def _score(mdp: FiniteMDP, policy: Solution, set_settings: SetSettings) -> _Score:
    try:
        if isinstance(policy, AverageSolution):
            average = evaluate_average(mdp, policy, **set_settings)
            value = average.gain
            error_bound = average.error_bound
        else:
            total = evaluate(mdp, policy, **set_settings)
            value = total.start_value
            error_bound = total.error_bound
    except UnsettledError:  # The ordinary policy may never end, once there is an adversary.
        return _Score(np.nan, 0.0)
    if abs(value) <= error_bound < 1e-9:  # It is only rounding.
        value = 0.0
    return _Score(value, max(error_bound, policy.error_bound))


def _compare(mdp: FiniteMDP, ordinary: Solution, robust: Solution) -> _Comparison:
    set_settings = _settings(robust).set_settings
    return _Comparison(
        robust_nominal=_score(mdp, robust, NO_ADVERSARY),
        robust_worst=_score(mdp, robust, set_settings),
        ordinary_worst=_score(mdp, ordinary, set_settings),
    )


def _changed_states(mdp: FiniteMDP, ordinary: Solution, robust: Solution) -> np.ndarray:
    """A state counts only if the robust policy has a reason: actions that tie are the same."""
    states = np.flatnonzero(mdp.live & np.isfinite(robust.values))
    own = robust.q_values[states, robust.actions[states]]
    other = robust.q_values[states, ordinary.actions[states]]
    return states[own - other > np.minimum(2 * robust.error_bound, 1e-9 * np.abs(own))]


def _differences(mdp: FiniteMDP, ordinary: Solution, robust: Solution) -> list[str]:
    changed = _changed_states(mdp, ordinary, robust)
    labels = robust.labels
    when = " at the first step"
    if robust.actions_by_step is None:
        when = ""
    if not len(changed):
        return [f"The two policies agree in every state{when}."]
    lines = [f"They differ in {len(changed):,} of {np.count_nonzero(mdp.live):,} states{when}:"]
    for state in changed[:N_SHOWN]:
        usual = labels.action(ordinary.actions[state])
        safe = labels.action(robust.actions[state])
        lines.append(f"  state {labels.state(state)}: ordinary {usual}, robust {safe}")
    if len(changed) > N_SHOWN:
        lines.append("  ...")
    return lines


def _read_distances(path: Path, states: list[Label]) -> np.ndarray:
    cells = pd.read_csv(path, header=None, dtype=str, na_filter=False, encoding="utf-8-sig").to_numpy()
    row_labels = [as_label(cell) for cell in cells[1:, 0]]
    column_labels = [as_label(cell) for cell in cells[0, 1:]]
    grid = pd.DataFrame(cells[1:, 1:], row_labels, column_labels)
    names = []
    for state in states:
        if isinstance(state, tuple):  # A cell holds it as text.
            state = str(state)
        names.append(state)
    if grid.shape != (len(names), len(names)) or not set(grid.index) == set(grid.columns) == set(names):
        raise ValueError(f"{path} must have one row for each of {names!r:.200} and one column, with commas between.")
    return grid.loc[names, names].to_numpy()


def _cell(terms: Terms, score: _Score) -> str:
    if np.isnan(score.value):
        text = "no limit"
    else:
        text = terms.number(score.value)
    return f"{text:>16}"


def _draw(path: Path, sizes: list[float], figures: np.ndarray, x_label: str, y_label: str) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    order = np.argsort(sizes)
    axes = figure.subplots()
    names = ("robust policy, nominal", "robust policy, worst case", "ordinary policy, worst case")
    for column, name, style in zip(figures[order].T, names, ("o-", "s-", "x--"), strict=True):
        axes.plot(np.array(sizes)[order], column, style, label=name)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def _solve_each_size(mdp: FiniteMDP, arguments: argparse.Namespace) -> tuple[list[Solution], Solution]:
    """The robust policies, and the ordinary one."""
    solver: Callable[..., Solution] = partial(solve, gamma=arguments.gamma, horizon=arguments.horizon)
    if arguments.average:
        if arguments.horizon is not None or arguments.gamma is not None:
            raise ValueError("--average has no discount and no last step. Leave out --gamma and --horizon.")
        solver = solve_average
    sizes = list(itertools.product(arguments.contamination or [None], arguments.radius or [None]))
    if arguments.plot and (len(sizes) < 2 or arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf")):
        raise ValueError("--plot needs several sizes, such as --radius 0,0.05,0.2, and a .png, .svg or .pdf file.")
    options = {"uncertainty_set": arguments.set, "progress_bar": bool(arguments.progress)}
    if arguments.distance:
        options["set_kwargs"] = {"distance": _read_distances(arguments.distance, mdp.state_labels)}
    policies = [solver(mdp, contamination=level, radius=radius, **options) for level, radius in sizes]
    return policies, solver(mdp, contamination=0)


def _title(settings: Settings, terms: Terms) -> str:
    if settings.gamma is None:
        return f"{terms.reward.capitalize()} a step"
    return f"{terms.value.capitalize()} from the start ({settings.objective_in_words()})"


def _precision(comparisons: list[_Comparison]) -> str:
    error_bound = np.max([score.error_bound for score in itertools.chain.from_iterable(comparisons)])
    if error_bound < np.inf:
        return f"exact to within {error_bound:.2g}"
    return "with no proven error bound"


def _report_one_size(
    mdp: FiniteMDP, ordinary: Solution, robust: Solution, comparison: _Comparison, heading: str, terms: Terms
) -> Report:
    uncertainty = _settings(robust).uncertainty()
    ordinary_nominal = _score(mdp, ordinary, NO_ADVERSARY)
    lines = [
        f"{heading}, under {uncertainty.name} with {uncertainty.size_in_words}:",
        f"{'':18}{'nominal':>16}{'worst case':>16}",
        f"  ordinary policy {_cell(terms, ordinary_nominal)}{_cell(terms, comparison.ordinary_worst)}",
        f"  robust policy   {_cell(terms, comparison.robust_nominal)}{_cell(terms, comparison.robust_worst)}",
        "",
    ]
    lines += _differences(mdp, ordinary, robust)
    return Report(lines, policy_columns(robust))


def _report_several_sizes(
    mdp: FiniteMDP,
    ordinary: Solution,
    policies: list[Solution],
    comparisons: list[_Comparison],
    heading: str,
    terms: Terms,
) -> Report:
    settings = _settings(policies[0])
    size_name = settings.uncertainty().size_name
    lines = [
        f"{heading}, of the robust policy for each size of {settings.uncertainty().name}:",
        f"{size_name:>15}{'nominal':>16}{'worst case':>16}{'states changed':>16}{'ordinary policy, worst case':>30}",
    ]
    columns = {name: column for name, column in policy_columns(policies[0]).items() if name in ("step", "state")}
    for policy, comparison in zip(policies, comparisons, strict=True):
        size = _settings(policy).uncertainty().size
        robust_cells = _cell(terms, comparison.robust_nominal) + _cell(terms, comparison.robust_worst)
        n_changed = len(_changed_states(mdp, ordinary, policy))
        lines.append(f"{size:15g}{robust_cells}{n_changed:16,}{_cell(terms, comparison.ordinary_worst):>30}")
        columns[f"action at {size_name} {size:.15g}"] = policy_columns(policy)["action"]
    when = " at the first step" if settings.n_steps else ""
    lines.append(f"  A state is changed if its action{when} is not the ordinary policy's.")
    return Report(lines, columns)


def plan_table(sheet: Sheet, arguments: argparse.Namespace, terms: Terms) -> Report:
    mdp = FiniteMDP.from_rows(sheet, arguments.start)
    policies, ordinary = _solve_each_size(mdp, arguments)
    comparisons = [_compare(mdp, ordinary, policy) for policy in policies]
    sets = [_settings(policy).uncertainty() for policy in policies]
    sizes = [each.size for each in sets]
    largest = _settings(policies[sizes.index(max(sizes))])
    title = _title(largest, terms)
    heading = f"{title}, {_precision(comparisons)}"
    if len(policies) == 1:
        report = _report_one_size(mdp, ordinary, policies[0], comparisons[0], heading, terms)
    else:
        report = _report_several_sizes(mdp, ordinary, policies, comparisons, heading, terms)

    lines = [
        f"States ({mdp.n_states:,}): {listed(mdp.state_labels)}",
        f"Actions ({mdp.n_actions:,}): {listed(mdp.action_labels)}",
        *notes_on(mdp, largest),
        "",
        *report.lines,
    ]
    if arguments.plot:
        values = np.array([[score.value for score in comparison] for comparison in comparisons])
        _draw(arguments.plot, sizes, terms.sign * values, f"{sets[0].size_name} of {sets[0].name}", title)
        lines += ["", f"The trade-off is drawn in {arguments.plot}."]
    return Report(lines, report.columns)
