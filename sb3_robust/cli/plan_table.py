"""The part of ``sb3-robust plan`` for one table: robust policies of one size or several, beside the ordinary one."""

import argparse
import itertools
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.common.files import replacing
from sb3_robust.mdp.readers.cells import as_label
from sb3_robust.mdp.readers.sheet import Sheet
from sb3_robust.planning import AverageSolution, FiniteMDP, Solution, evaluate, evaluate_average, solve, solve_average
from sb3_robust.planning.solvers.settings import NO_ADVERSARY, notes_on
from sb3_robust.planning.solvers.traps import UnsettledError
from sb3_robust.planning.wording import N_SHOWN, Terms, listed
from sb3_robust.tables.layout import Label


class Report(NamedTuple):
    lines: list[str]
    columns: dict[str, list[Any]]
    """Of the policy's file."""


def _score(mdp: FiniteMDP, policy: Solution, settings: dict[str, Any]) -> tuple[float, float]:
    """A policy's value from the start, or its reward a step, under a set. Also a bound on the error."""
    is_average = isinstance(policy, AverageSolution)
    try:
        found: Any = evaluate_average(mdp, policy, **settings) if is_average else evaluate(mdp, policy, **settings)
    except UnsettledError:  # The ordinary policy may never end, once there is an adversary.
        return np.nan, 0.0
    figure = found.gain if is_average else found.start_value
    return 0.0 if abs(figure) <= found.error_bound < 1e-9 else figure, max(found.error_bound, policy.error_bound)


def _changed_states(mdp: FiniteMDP, ordinary: Solution, robust: Solution) -> np.ndarray:
    """A state counts only if the robust policy has a reason: actions that tie are the same."""
    states = np.flatnonzero(mdp.live & np.isfinite(robust.values))
    own, other = (robust.q_values[states, each.actions[states]] for each in (robust, ordinary))
    return states[own - other > np.minimum(2 * robust.error_bound, 1e-9 * np.abs(own))]


def _differences(mdp: FiniteMDP, ordinary: Solution, robust: Solution) -> list[str]:
    changed, labels = _changed_states(mdp, ordinary, robust), robust.labels
    when = "" if robust.actions_by_step is None else " at the first step"
    if not len(changed):
        return [f"The two policies agree in every state{when}."]
    lines = [f"They differ in {len(changed):,} of {np.count_nonzero(mdp.live):,} states{when}:"]
    for state in changed[:N_SHOWN]:
        usual, safe = labels.action(ordinary.actions[state]), labels.action(robust.actions[state])
        lines.append(f"  state {labels.state(state)}: ordinary {usual}, robust {safe}")
    return lines if len(changed) <= N_SHOWN else [*lines, "  ..."]


def _read_distances(path: Path, states: list[Label]) -> np.ndarray:
    cells = pd.read_csv(path, header=None, dtype=str, na_filter=False, encoding="utf-8-sig").to_numpy()
    grid = pd.DataFrame(cells[1:, 1:], [*map(as_label, cells[1:, 0])], [*map(as_label, cells[0, 1:])])
    names = [str(state) if isinstance(state, tuple) else state for state in states]
    if grid.shape != (len(names), len(names)) or not set(grid.index) == set(grid.columns) == set(names):
        raise ValueError(f"{path} must have one row for each of {names!r:.200} and one column, with commas between.")
    return grid.loc[names, names].to_numpy()


def _cells(terms: Terms, *values: float) -> str:
    return "".join(f"{'no limit' if np.isnan(value) else terms.number(value):>16}" for value in values)


def _draw(path: Path, sizes: list[float], figures: np.ndarray, x_label: str, y_label: str) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    figure, order = Figure(figsize=(6.4, 4), layout="constrained"), np.argsort(sizes)
    axes = figure.subplots()
    names = ("robust policy, nominal", "robust policy, worst case", "ordinary policy, worst case")
    for column, name, style in zip(figures[order].T, names, ("o-", "s-", "x--"), strict=True):
        axes.plot(np.array(sizes)[order], column, style, label=name)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def _solve_each_size(mdp: FiniteMDP, arguments: argparse.Namespace) -> tuple[list[Any], Solution]:
    """The robust policies, and the ordinary one."""
    solver: Any = partial(solve, gamma=arguments.gamma, horizon=arguments.horizon)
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


def plan_table(sheet: Sheet, arguments: argparse.Namespace, terms: Terms) -> Report:
    mdp = FiniteMDP.from_rows(sheet, arguments.start)
    policies, ordinary = _solve_each_size(mdp, arguments)
    sets = [policy._settings.uncertainty() for policy in policies]
    sizes = [each.size for each in sets]
    settings = policies[sizes.index(max(sizes))]._settings
    scores = []
    for policy in policies:
        own = policy._settings.set_settings
        scores.append([_score(mdp, policy, NO_ADVERSARY), _score(mdp, policy, own), _score(mdp, ordinary, own)])
    figures, errors = np.moveaxis(np.array(scores), -1, 0)
    title = f"{terms.value.capitalize()} from the start ({settings.objective_in_words()})"
    if arguments.average:
        title = f"{terms.reward.capitalize()} a step"
    precision = f"exact to within {errors.max():.2g}" if errors.max() < np.inf else "with no proven error bound"
    lines = [
        f"States ({mdp.n_states:,}): {listed(mdp.state_labels)}",
        f"Actions ({mdp.n_actions:,}): {listed(mdp.action_labels)}",
        *notes_on(mdp, settings),
        "",
    ]
    name, columns = sets[0].name, policies[0]._columns()
    if len(sets) == 1:
        lines += [
            f"{title}, {precision}, under {name} with {sets[0].size_in_words}:",
            f"{'':18}{'nominal':>16}{'worst case':>16}",
            f"  ordinary policy {_cells(terms, _score(mdp, ordinary, NO_ADVERSARY)[0], figures[0, 2])}",
            f"  robust policy   {_cells(terms, *figures[0, :2])}",
        ]
        return Report([*lines, "", *_differences(mdp, ordinary, policies[0])], columns)

    size_name, columns = sets[0].size_name, {key: columns[key] for key in ("step", "state") if key in columns}
    lines += [
        f"{title}, {precision}, of the robust policy for each size of {name}:",
        f"{size_name:>15}{'nominal':>16}{'worst case':>16}{'states changed':>16}{'ordinary policy, worst case':>30}",
    ]
    for size, policy, row in zip(sizes, policies, figures, strict=True):
        n_changed = len(_changed_states(mdp, ordinary, policy))
        lines.append(f"{size:15g}{_cells(terms, *row[:2])}{n_changed:16,}{_cells(terms, row[2]):>30}")
        columns[f"action at {size_name} {size:.15g}"] = policy._columns()["action"]
    when = " at the first step" if settings.n_steps else ""
    lines.append(f"  A state is changed if its action{when} is not the ordinary policy's.")
    if arguments.plot:
        _draw(arguments.plot, sizes, terms.sign * figures, f"{size_name} of {name}", title)
        lines += ["", f"The trade-off is drawn in {arguments.plot}."]
    return Report(lines, columns)
