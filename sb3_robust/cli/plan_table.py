"""The part of ``sb3-robust plan`` for one table: robust policies of one size or several, beside the ordinary one."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.common.files import replacing
from sb3_robust.mdp.readers.cells import in_order
from sb3_robust.mdp.readers.sheet import Sheet
from sb3_robust.planning import FiniteMDP, Solution, evaluate, evaluate_average, solve, solve_average
from sb3_robust.planning.solvers.settings import Settings, chosen_objective, chosen_set, limits_of
from sb3_robust.planning.solvers.traps import UnsettledError
from sb3_robust.planning.wording import N_SHOWN, Terms, listed, starting_from
from sb3_robust.sets import make_set
from sb3_robust.tables.layout import Label

_PICTURES = (".png", ".svg", ".pdf")


class Report(NamedTuple):
    lines: list[str]
    columns: dict[str, list[Any]]
    """Of the policy's file."""


class _Objective:
    """Solves and scores under the objective that the flags name, and keeps the largest error."""

    def __init__(self, mdp: FiniteMDP, arguments: argparse.Namespace, terms: Terms) -> None:
        self.error_bound = 0.0
        if arguments.average:
            if arguments.horizon is not None or arguments.gamma is not None:
                raise ValueError("--average has no discount and no last step. Leave out --gamma and --horizon.")
            self.settings = Settings(None, None, {})
            self.solve: Any = partial(solve_average, mdp)
            self._evaluate: Any = partial(evaluate_average, mdp)
            self.title, self._figure = f"{terms.reward.capitalize()} a step", "gain"
        else:
            gamma, horizon = chosen_objective(mdp, None, arguments.gamma, arguments.horizon)
            self.settings = Settings(gamma, horizon, {})
            self.solve = partial(solve, mdp, gamma=gamma, horizon=horizon)
            self._evaluate = partial(evaluate, mdp, gamma=gamma, horizon=horizon)
            self.title = f"{terms.value.capitalize()} from the start ({self.settings.objective_in_words()})"
            self._figure = "start_value"

    def score(self, policy: Solution, **settings: Any) -> float:
        try:
            found = self._evaluate(policy, **settings)
        except UnsettledError:  # The ordinary policy may never end, once there is an adversary.
            return np.nan
        self.error_bound = max(self.error_bound, found.error_bound, policy.error_bound)
        figure = getattr(found, self._figure)
        return 0.0 if abs(figure) <= found.error_bound < 1e-9 else figure

    @property
    def precision(self) -> str:
        return f"exact to within {self.error_bound:.2g}" if self.error_bound < np.inf else "with no proven error bound"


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
    return [
        f"They differ in {len(changed):,} of {np.count_nonzero(mdp.live):,} states{when}:",
        *(
            f"  state {labels.state(each)}: ordinary {labels.action(ordinary.actions[each])}, "
            f"robust {labels.action(robust.actions[each])}"
            for each in changed[:N_SHOWN]
        ),
        *([f"  and {len(changed) - N_SHOWN:,} more"] if len(changed) > N_SHOWN else []),
    ]


def _read_distances(path: Path, states: list[Label]) -> np.ndarray:
    cells = pd.read_csv(path, header=None, dtype=str, na_filter=False, encoding="utf-8-sig").to_numpy()
    grid = pd.DataFrame(cells[1:, 1:], cells[1:, 0], cells[0, 1:])
    names = [str(state) if isinstance(state, tuple) else state for state in states]
    return in_order(f"{path}, with commas between its cells,", grid, names, names).to_numpy()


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


def _settings_by_size(mdp: FiniteMDP, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    common: dict[str, Any] = {"uncertainty_set": arguments.set}
    if arguments.distance:
        common["set_kwargs"] = {"distance": _read_distances(arguments.distance, mdp.state_labels)}
    sizes = [(level, radius) for level in arguments.contamination or [None] for radius in arguments.radius or [None]]
    if arguments.plot and (len(sizes) < 2 or arguments.plot.suffix.lower() not in _PICTURES):
        raise ValueError(
            f"--plot needs several sizes, such as --radius 0,0.05,0.2, and a {' or '.join(_PICTURES)} file."
        )
    return [chosen_set(mdp, None, **common, contamination=level, radius=radius) for level, radius in sizes]


def plan_table(sheet: Sheet, arguments: argparse.Namespace, terms: Terms) -> Report:
    mdp = FiniteMDP.from_rows(sheet, arguments.start)
    objective, every_size = _Objective(mdp, arguments, terms), _settings_by_size(mdp, arguments)
    sets = [make_set(**settings) for settings in every_size]
    policies = [objective.solve(**settings, progress_bar=bool(arguments.progress)) for settings in every_size]
    ordinary, name = objective.solve(contamination=0), sets[0].name
    figures = np.zeros((len(sets), 3))
    for row, policy, settings in zip(figures, policies, every_size, strict=True):
        row[:] = (
            objective.score(policy, contamination=0),
            objective.score(policy),
            objective.score(ordinary, **settings),
        )
    nominal, acting = objective.score(ordinary, contamination=0), ordinary.policy
    terminal = [label for label in mdp.state_labels if label not in acting]
    lines = [
        f"States ({mdp.n_states:,}): {listed(mdp.state_labels)}",
        f"Actions ({mdp.n_actions:,}): {listed(mdp.action_labels)}",
        *([f"Terminal states: {listed(terminal)}"] if terminal else []),
        starting_from(mdp._labels, mdp.start_distribution),
        *limits_of(mdp, objective.settings._replace(set_settings=every_size[-1])),
        "",
    ]
    note = f"  The worst case holds mean {terms.reward}s fixed: a shift that also changes them can do worse."
    notes, columns = [note] if sets[0].jumps else [], policies[0]._columns()
    if len(sets) == 1:
        lines += [
            f"{objective.title}, {objective.precision}, under {name} with {sets[0].size_in_words}:",
            f"{'':18}{'nominal':>16}{'worst case':>16}",
            f"  ordinary policy {_cells(terms, nominal, figures[0, 2])}",
            f"  robust policy   {_cells(terms, *figures[0, :2])}",
        ]
        return Report([*lines, *notes, "", *_differences(mdp, ordinary, policies[0])], columns)

    size_name, columns = sets[0].size_name, {key: columns[key] for key in ("step", "state") if key in columns}
    lines += [
        f"{objective.title}, {objective.precision}, of the robust policy for each size of {name}:",
        f"{size_name:>15}{'nominal':>16}{'worst case':>16}{'states changed':>16}{'ordinary policy, worst case':>30}",
    ]
    for uncertainty, policy, row in zip(sets, policies, figures, strict=True):
        n_changed = len(_changed_states(mdp, ordinary, policy))
        lines.append(f"{uncertainty.size:15g}{_cells(terms, *row[:2])}{n_changed:16,}{_cells(terms, row[2]):>30}")
        columns[f"action at {size_name} {uncertainty.size:.15g}"] = policy._columns()["action"]
    when = " at the first step" if objective.settings.n_steps else ""
    lines += [f"  A state is changed if its action{when} is not the ordinary policy's.", *notes]
    if arguments.plot:
        _draw(
            arguments.plot,
            [each.size for each in sets],
            terms.sign * figures,
            f"{size_name} of {name}",
            objective.title,
        )
        lines += ["", f"The trade-off is drawn in {arguments.plot}."]
    return Report(lines, columns)
