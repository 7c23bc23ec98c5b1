"""A Markov decision process, written down in full."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import gymnasium as gym
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.envs.table_env import TableEnv
from sb3_robust.kernels.sets.interface import Model, Problem, model_of
from sb3_robust.kernels.tables.building import Bounds, build_table
from sb3_robust.kernels.tables.checks import normalised
from sb3_robust.kernels.tables.layout import Label, Labels, TransitionTable
from sb3_robust.kernels.tables.toy_text import parse_toy_text
from sb3_robust.planning.mdp.chains import live_states
from sb3_robust.planning.mdp.readers.arrays import MatrixLike, table_from_arrays
from sb3_robust.planning.mdp.readers.environments import table_from_env
from sb3_robust.planning.mdp.readers.rows import Rows, Start, frame_of, has_scenarios, read_rows
from sb3_robust.planning.mdp.readers.sheet import Source, read_sheet

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv


_Outcomes: TypeAlias = Sequence[tuple[float, int, float, bool]]
_ByAction: TypeAlias = Mapping[int, _Outcomes] | Sequence[_Outcomes]
ToyTextTable: TypeAlias = Mapping[int, _ByAction] | Sequence[_ByAction]


class FiniteMDP:
    """
    A Markov decision process with S states and A actions.

    Each action that is legal in a state has some outcomes. An outcome has a probability, a next state and a reward, and
    may end the episode. States and actions are numbered from 0, and may have labels too. Make one with a ``from_``
    method. Its properties give copies.

    :param max_episode_steps: The time limit, or None, which is kept as an attribute. At gamma 1 it is the solvers'
        horizon. With a discount they leave it out, as a learner does.
    """

    def __init__(
        self,
        _table: TransitionTable,
        max_episode_steps: int | None = None,
        *,
        _labels: Labels | None = None,
        _bounds: Bounds | None = None,
        _state_columns: tuple[str, ...] | None = None,
        _implied_endings: Sequence[Label] = (),
        _may_lack_masks: bool = False,
    ) -> None:
        if not isinstance(_table, TransitionTable):
            raise TypeError("Make a FiniteMDP with FiniteMDP.from_env, from_arrays, from_rows or from_table.")
        self._table = _table
        self._labels = _labels or Labels()
        self._bounds = _bounds
        self._state_columns = _state_columns
        self._implied_endings = list(_implied_endings)
        self._weight: float | None = None
        self._may_lack_masks = _may_lack_masks
        if max_episode_steps is not None:
            max_episode_steps = validation.whole_number("max_episode_steps", max_episode_steps)
        self.max_episode_steps = max_episode_steps

    @classmethod
    def from_env(cls, env: "str | gym.Env | VecEnv", *, use_masking: bool | None = None) -> "FiniteMDP":
        """
        Read FrozenLake, CliffWalking, Taxi or what :meth:`to_env` made, with this package's perturbations.

        :param env: An environment, its id, or a DummyVecEnv, whose first environment is read.
        :param use_masking: None asks ``action_masks()`` in each state, if there is one. True also takes Taxi's masks.
        :return: The MDP, with the environment's time limit.
        """
        found = table_from_env(env, use_masking)
        may_lack_masks = not found.knows_of_masks and bool(found.table.legal().all())
        return cls(found.table, found.time_limit, _labels=found.labels, _may_lack_masks=may_lack_masks)

    @classmethod
    def from_table(
        cls, table: ToyTextTable, start_distribution: ArrayLike, max_episode_steps: int | None = None
    ) -> "FiniteMDP":
        """
        Read the nested lists of Gymnasium's toy-text environments.

        :param table: Gymnasium's form, ``table[s][a] = [(probability, next_state, reward, terminated), ...]``. An
            action that a state does not list is illegal there.
        :param start_distribution: ``[S]`` probabilities.
        :param max_episode_steps: The time limit, if any.
        :return: The MDP.
        """
        return cls(normalised(parse_toy_text(table, start_distribution)), max_episode_steps)

    @classmethod
    def from_arrays(
        cls,
        transitions: MatrixLike,
        rewards: MatrixLike,
        start_distribution: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        max_episode_steps: int | None = None,
        *,
        action_mask: ArrayLike | None = None,
        action_first: bool | None = None,
    ) -> "FiniteMDP":
        """
        Read dense or sparse arrays.

        :param transitions: ``[S, A, S]`` probabilities, a SciPy sparse ``[S * A, S]`` with the rows ``s * A + a``, or a
            list of one sparse ``[S, S]`` for each action.
        :param rewards: ``[S]``, ``[S, A]`` or, if they depend on the next state, any form of ``transitions``. -inf
            marks an action as illegal.
        :param start_distribution: ``[S]`` probabilities. By default, uniform over the states that are not terminal.
        :param terminal: ``[S]`` booleans. Entering such a state ends the episode, and its own rows are not read.
        :param max_episode_steps: The time limit, if any.
        :param action_mask: ``[S, A]`` booleans: the legal actions. The rows of the others are not read.
        :param action_first: The arrays by next state are ``[A, S, S]``, as the MDP toolboxes have them. With as many
            actions as states, it must be given as True or False.
        :return: The MDP.
        """
        given = {"transitions": transitions}
        table, _ = table_from_arrays(given, rewards, start_distribution, terminal, action_mask, action_first)
        return cls(table, max_episode_steps)

    @classmethod
    def from_intervals(
        cls,
        lower: MatrixLike,
        upper: MatrixLike,
        rewards: MatrixLike,
        start_distribution: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        max_episode_steps: int | None = None,
        *,
        action_mask: ArrayLike | None = None,
        action_first: bool | None = None,
    ) -> "FiniteMDP":
        """
        An interval MDP, from bounds on the probabilities in the forms of :meth:`from_arrays`.

        By default the solvers plan for the worst between them, with the set ``interval``. Everything else uses the
        distribution that lies the same share of the way from each lower bound to its upper one.

        :param lower: The least probabilities, in any form of ``transitions``.
        :param upper: The greatest.
        :param rewards: ``[S]``, ``[S, A]`` or the form of the bounds.
        :param start_distribution: ``[S]`` probabilities. By default, uniform over the states that are not terminal.
        :param terminal: ``[S]`` booleans. Entering such a state ends the episode.
        :param max_episode_steps: The time limit, if any.
        :param action_mask: ``[S, A]`` booleans: the legal actions.
        :param action_first: As for :meth:`from_arrays`.
        :return: The MDP.
        """
        given = {"lower": lower, "upper": upper}
        table, bounds = table_from_arrays(given, rewards, start_distribution, terminal, action_mask, action_first)
        return cls(table, max_episode_steps, _bounds=bounds)

    @classmethod
    def from_rows(
        cls,
        path_or_frame: Source,
        start: Start | None = None,
        max_episode_steps: int | None = None,
        *,
        state: str | Sequence[str] | None = None,
        check_spelling: bool = True,
    ) -> "FiniteMDP":
        """
        Read a table with a row for each outcome.

        :param path_or_frame: A CSV file or a DataFrame with the columns state, action, next_state, probability (or
            lower and upper), reward (or cost, which is a reward with the other sign), and optionally terminated. A
            state with no rows is terminal, and an action with none is illegal.
        :param start: A state, or ``{state: probability}``. By default, that of the column start_probability, or
            else uniform over the states that have rows.
        :param max_episode_steps: The time limit. By default, that of the column max_episode_steps, if there is one.
        :param state: The columns that make up the state, such as ``["stock", "season"]``. The next state is then in
            ``next_stock`` and ``next_season``, and the labels are tuples.
        :param check_spelling: Whether to refuse a label that seems to be a misspelling of another.
        :return: The MDP, with the table's labels.
        """
        sheet = read_sheet(path_or_frame, state, check_spelling)
        if has_scenarios(sheet):
            raise ValueError(f"{sheet.name} holds several scenarios. Read it with read_scenarios.")
        rows = read_rows(sheet)
        named_start = rows.named_start(start)
        rows.check_spelling(sheet, named_start)
        if named_start is None:
            has_rows = ~rows.is_terminal()
            start_distribution = has_rows / np.count_nonzero(has_rows)
        else:
            start_distribution = named_start
        return mdp_of_rows(rows, start_distribution, sheet.state_columns, max_episode_steps, mdp_class=cls)

    def to_rows(self) -> pd.DataFrame:
        """
        Write the MDP as a table that :meth:`from_rows` reads back.

        :return: A row for each outcome, with the columns state, action, next_state, probability, reward and terminated,
            and where they are needed lower, upper, start_probability and max_episode_steps. A state of several columns
            keeps them.
        """
        return frame_of(self._table, self._labels, self._bounds, self._state_columns, self.max_episode_steps)

    def to_env(self, max_episode_steps: int | None = None) -> gym.Env:
        """
        Make an environment that ``learn`` can run compiled.

        :param max_episode_steps: By default, the MDP's own time limit.
        :return: A Gymnasium environment, whose observations and actions are the numbers from 0.
        """
        env = TableEnv(self._table, self._labels)
        if max_episode_steps is None:
            limit = self.max_episode_steps
        else:
            limit = max_episode_steps
        if limit is None:
            return env
        limited: gym.Env = gym.wrappers.TimeLimit(env, validation.whole_number("max_episode_steps", limit))
        vars(limited)["action_masks"] = env.action_masks  # Gymnasium's wrappers do not pass methods on.
        return limited

    @property
    def n_states(self) -> int:
        """:return: S, with the terminal states."""
        return self._table.n_states

    @property
    def n_actions(self) -> int:
        """:return: A."""
        return self._table.n_actions

    @property
    def start_distribution(self) -> np.ndarray:
        """:return: ``[S]`` probabilities of an episode's first state."""
        return self._table.start_distribution.copy()

    @property
    def action_mask(self) -> np.ndarray:
        """:return: ``[S, A]`` booleans: the legal actions. In a terminal state, all are."""
        return self._table.legal()

    @property
    def state_labels(self) -> list[Label]:
        """:return: The states' labels, in the order of their numbers."""
        return list(self._labels.states or range(self.n_states))

    @property
    def action_labels(self) -> list[Label]:
        """:return: The actions' labels, in the order of their numbers."""
        return list(self._labels.actions or range(self.n_actions))

    @property
    def live(self) -> np.ndarray:
        """:return: ``[S]`` booleans: the states that legal actions can reach from a start without terminating."""
        return self._live.copy()

    @cached_property
    def _live(self) -> np.ndarray:
        return live_states(self._table)

    @cached_property
    def _can_end(self) -> bool:
        table = self._table
        may_terminate = table.terminated & (table.probabilities > 0)
        states = table.pairs()[may_terminate] // self.n_actions
        return bool(self._live[states].any())

    @cached_property
    def _model(self) -> Model:
        return model_of(self._table)

    @cached_property
    def _problem(self) -> Problem:
        return Problem(self.n_states, self.n_actions, self._labels.positions(self.n_states), self._bounds)

    def __repr__(self) -> str:
        return (
            f"FiniteMDP({self.n_states} states, {self.n_actions} actions, max_episode_steps={self.max_episode_steps})"
        )


def checked_mdp(mdp: object, name: str = "mdp") -> FiniteMDP:
    if not isinstance(mdp, FiniteMDP):
        raise TypeError(f"{name} must be a FiniteMDP, not {type(mdp).__name__}. Use FiniteMDP.from_env(env).")
    return mdp


def mdp_of_rows(
    rows: Rows,
    start: np.ndarray,
    state_columns: tuple[str, ...] | None,
    max_episode_steps: int | None = None,
    mdp_class: type[FiniteMDP] = FiniteMDP,
) -> FiniteMDP:
    is_terminal = rows.is_terminal()
    table, bounds = build_table(rows.entries, rows.bounds, is_terminal, rows.shape[1], start, rows.labels)
    if max_episode_steps is None:
        max_episode_steps = rows.time_limit()
    is_implied = is_terminal & (rows.is_entered() | (start > 0))
    return mdp_class(
        table,
        max_episode_steps,
        _labels=rows.labels,
        _bounds=bounds,
        _state_columns=state_columns,
        _implied_endings=[rows.labels.state(state) for state in np.flatnonzero(is_implied)],
    )


# The rest of the package reads an MDP through the functions below. They give no copies, so they are not public.


def table_of(mdp: FiniteMDP) -> TransitionTable:
    return checked_mdp(mdp)._table


def labels_of(mdp: FiniteMDP) -> Labels:
    return mdp._labels


def bounds_of(mdp: FiniteMDP) -> Bounds | None:
    return mdp._bounds


def state_columns_of(mdp: FiniteMDP) -> tuple[str, ...] | None:
    """The headers of the state's columns, if the user named them."""
    return mdp._state_columns


def implied_endings_of(mdp: FiniteMDP) -> list[Label]:
    """The states that end an episode only because the table has no rows for them."""
    return mdp._implied_endings


def weight_of(mdp: FiniteMDP) -> float | None:
    """That of its scenario, if its table has a column of weights."""
    return mdp._weight


def set_weight(mdp: FiniteMDP, weight: float) -> None:
    mdp._weight = weight


def may_lack_masks(mdp: FiniteMDP) -> bool:
    """Whether it was read from an environment whose action masks, if it has any, were not asked for."""
    return mdp._may_lack_masks


def sweep_model_of(mdp: FiniteMDP) -> Model:
    """The table as the Bellman operator reads it."""
    return mdp._model


def problem_of(mdp: FiniteMDP) -> Problem:
    """What an uncertainty set needs to know of it."""
    return mdp._problem


def with_table(mdp: FiniteMDP, table: TransitionTable) -> FiniteMDP:
    """Another MDP over the same states and actions."""
    return FiniteMDP(table, mdp.max_episode_steps, _labels=mdp._labels, _state_columns=mdp._state_columns)


def can_end(mdp: FiniteMDP) -> bool:
    return mdp._can_end
