"""The policy for a set of scenarios."""

import textwrap
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import pandas as pd

from sb3_robust.planning.solvers.settings import Settings, limits_of
from sb3_robust.planning.solvers.solution import Solution
from sb3_robust.planning.wording import N_SHOWN, REWARDS, Terms, starting_from
from sb3_robust.tables.layout import Label


def scenario_table(names: list[Label], values: np.ndarray, best_values: np.ndarray, settings: Settings) -> pd.DataFrame:
    columns = {"value": values, "best_value": best_values, "regret": np.maximum(best_values - values, 0.0)}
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
        worst = f"{'lowest' if terms is REWARDS else 'highest'} {terms.value}"
        name = {"worst": worst, "regret": "largest regret", "mean": f"mean {terms.value}"}[self.criterion]
        number = (REWARDS if self.criterion == "regret" else terms).number
        is_rounding = self.criterion == "regret" and self.objective <= 1e-9 * self.by_scenario.best_value.abs().max()
        objective = number(0.0 if is_rounding else self.objective)
        if self.is_optimal:
            proof = "It is optimal: no deterministic policy does better."
        else:
            proof = (
                f"It is not proven optimal: the search stopped at node {self.n_nodes:,}. No deterministic policy does "
                f"better than {number(self.bound)}."
            )
        return textwrap.fill(f"The policy's {name} over the scenarios is {objective}. {proof}", 100)

    def _footnotes(self) -> list[str]:
        assert self._mdp is not None and self._settings is not None
        weighted = ", with weights" if np.ptp(self._weights) else ""
        lines = [
            f"Settings: {self._settings.objective_in_words()}, the criterion {self.criterion}{weighted}.",
            starting_from(self.labels, self._mdp.start_distribution),
            *limits_of(self._mdp, self._settings),
        ]
        if self._left_out:
            more = f", and {len(self._left_out) - 3:,} more" if len(self._left_out) > 3 else ""
            lines.append(f"Left out, as some scenario has no rows for it: {'; '.join(self._left_out[:3])}{more}.")
        return lines

    def _text(self, terms: Terms) -> str:
        own, other = self.by_scenario, self.mean_model_by_scenario
        figures = np.column_stack([own.best_value, own.value, own.regret, other.value, other.regret])
        harm = -own.regret.to_numpy() if self.criterion == "regret" else own.value.to_numpy()
        shown = np.sort(np.argsort(harm, kind="stable")[:N_SHOWN])
        is_regret = np.array([False, False, True, False, True])
        rows = [(str(own.index[each]), figures[each]) for each in shown]
        totals = [
            ("worst", np.where(is_regret, figures.max(axis=0), figures.min(axis=0))),
            ("mean", self._weights @ figures),
        ]
        width = max(len("scenario"), *(len(name) for name, _ in rows))

        def line(name: str, numbers: np.ndarray) -> str:
            # A regret that is only rounding would read like a real one.
            numbers = np.where(is_regret & (numbers <= 1e-9 * np.abs(numbers).max()), 0.0, numbers)
            cells = (
                (REWARDS if regret else terms).number(each) for each, regret in zip(numbers, is_regret, strict=True)
            )
            return f"{name:{width}}" + "".join(f"{cell:>13}" for cell in cells)

        headers = (f"best {terms.value}", terms.value, "regret", terms.value, "regret")
        left_out = [f"and {len(own) - len(shown):,} more, where it does better"] if len(own) > len(shown) else []
        return "\n".join(
            [
                self._verdict(terms),
                "",
                f"{'':{width + 13}}{'this policy':>26}{'planned for the mean':>26}",
                f"{'scenario':{width}}" + "".join(f"{header:>13}" for header in headers),
                *(line(*row) for row in rows),
                *left_out,
                "-" * (width + 65),
                *(line(*row) for row in totals),
                "",
                *self._footnotes(),
            ]
        )

    def __repr__(self) -> str:
        return self._text(REWARDS)
