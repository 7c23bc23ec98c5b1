"""The policy for a set of scenarios."""

import textwrap
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import pandas as pd

from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning.solvers.settings import Settings, notes_on
from sb3_robust.planning.solvers.solution import Solution
from sb3_robust.planning.wording import N_SHOWN, REWARDS, Terms, listed


def scenario_table(names: list[Label], values: np.ndarray, best_values: np.ndarray, settings: Settings) -> pd.DataFrame:
    regrets = best_values - values
    regrets[regrets <= 1e-9 * np.abs(best_values)] = 0.0  # Rounding would read like a real regret.
    columns = {"value": values, "best_value": best_values, "regret": regrets}
    table = pd.DataFrame(columns, pd.Index(names, name="scenario", tupleize_cols=False))
    return table.rename_axis(columns=settings.objective_in_words())


@dataclass(frozen=True, repr=False)
class ScenarioSolution(Solution):
    """
    One policy for all scenarios. It goes wherever a :class:`Solution` does, and ``print`` gives a table of its values.

    ``values``, ``q_values`` and ``start_value`` are the policy's own, as weighted means over the scenarios.

    :ivar criterion: "worst", "regret" or "mean".
    :ivar objective: The policy's lowest start value, its largest regret, or its weighted mean.
    :ivar bound: No deterministic policy has a better objective. One that draws its actions at random, or that infers
        the scenario from what it has seen, may have.
    :ivar is_optimal: Whether the search has shown that the objective meets the bound.
    :ivar by_scenario: Indexed by scenario: the policy's ``value``, the ``best_value`` of any policy there, and the
        ``regret``, which is their difference.
    :ivar mean_model_by_scenario: The same for the policy that is planned on the mean of the scenarios.
    :ivar n_nodes: How many nodes the search took.
    """

    criterion: str = field(kw_only=True)
    objective: float = field(kw_only=True)
    bound: float = field(kw_only=True)
    is_optimal: bool = field(kw_only=True)
    by_scenario: pd.DataFrame = field(kw_only=True)
    mean_model_by_scenario: pd.DataFrame = field(kw_only=True)
    n_nodes: int = field(kw_only=True)
    _weights: np.ndarray = field(kw_only=True)
    _states: list[int] = field(kw_only=True)
    _left_out: list[str] = field(kw_only=True)

    @property
    def worst_mdp(self) -> NoReturn:
        """:raises ValueError: Always, as scenarios have no adversary."""
        raise ValueError("Scenarios have no worst_mdp. The worst of them is by_scenario.value.idxmin().")

    def _acting_states(self) -> list[int]:
        return self._states

    def _verdict(self, terms: Terms) -> str:
        if self.criterion == "regret":  # It has the same sign for rewards and for costs.
            name = "largest regret"
            objective = REWARDS.number(self.by_scenario.regret.max())
            bound = REWARDS.number(self.bound)
        else:
            name = f"{self._statistic(terms)} {terms.value}"
            objective = terms.number(self.objective)
            bound = terms.number(self.bound)
        if self.is_optimal:
            proof = "It is optimal: no deterministic policy does better."
        else:
            proof = (
                f"It is not proven optimal: the search stopped at node {self.n_nodes:,}. No deterministic policy does "
                f"better than {bound}."
            )
        return textwrap.fill(f"The policy's {name} over the scenarios is {objective}. {proof}", 100)

    def _statistic(self, terms: Terms) -> str:
        if self.criterion == "mean":
            return "mean"
        if terms is REWARDS:
            return "lowest"
        return "highest"

    def _table(self, terms: Terms) -> str:
        """The scenarios in which the policy does worst, and then the worst and the mean over all."""
        own = self.by_scenario
        other = self.mean_model_by_scenario
        scores = -own.regret if self.criterion == "regret" else own.value
        shown = np.sort(np.argsort(scores.to_numpy(), kind="stable")[:N_SHOWN])
        columns = {("", f"best {terms.value}"): own.best_value}
        for policy, table in (("this policy", own), ("planned for the mean", other)):
            columns[policy, terms.value] = table.value
            columns[policy, "regret"] = table.regret
        cells = {}
        for header, column in columns.items():
            if header[1] == "regret":
                worst = column.max()
                number = REWARDS.number
            else:
                worst = column.min()
                number = terms.number
            figures = [*column.iloc[shown], worst, self._weights @ column]
            cells[header] = [number(figure) for figure in figures]
        names = [str(name) for name in own.index[shown]]
        names += [f"worst of {len(own):,}", f"mean of {len(own):,}"]
        return pd.DataFrame(cells, names).to_string(col_space=12)

    def _text(self, terms: Terms) -> str:
        assert self._mdp is not None and self._settings is not None
        weighted = ", with weights" if np.ptp(self._weights) else ""
        lines = [self._verdict(terms), "", self._table(terms), ""]
        lines.append(f"Settings: {self._settings.objective_in_words()}, the criterion {self.criterion}{weighted}.")
        lines += notes_on(self._mdp, self._settings)
        if self._left_out:
            lines.append(f"Left out, as some scenario has no rows for it: {listed(self._left_out)}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self._text(REWARDS)


def describe_scenarios(solution: ScenarioSolution, terms: Terms) -> str:
    """What ``print`` gives, in rewards or in costs."""
    return solution._text(terms)
