"""
What an uncertainty set is, and what it does.

A set is an :class:`UncertaintySet`. It makes a NamedTuple for the tabular learner and one for the planner, for which it
replaces those of the functions below in which it differs from ordinary Q-learning.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from sb3_robust.common import validation
from sb3_robust.kernels.jit import generic
from sb3_robust.kernels.sets.outcomes import Outcomes
from sb3_robust.kernels.tables.layout import TransitionTable

DEFAULT_CONTAMINATION = 0.01
TO_WORST_STATE = -1
"""In :attr:`Response.diversions`."""


class CompiledSet(Protocol):
    """A set as kernels take it: a NamedTuple, whose class picks the bodies of the generic functions below."""

    @property
    def gamma(self) -> float: ...


class Problem(NamedTuple):
    """What a set may need to know of a finite problem."""

    n_states: int
    n_actions: int
    positions: np.ndarray | None
    """The states as places on a line, if they are that."""
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    """For an interval MDP, the least and the greatest probability of each entry of its table."""


class Response(NamedTuple):
    """How the adversary answered the planner's last sweep."""

    probabilities: np.ndarray
    """Of the table's entries, when the move is not diverted."""
    diverted: float
    diversions: np.ndarray
    """For each state, the entry that a diverted move follows, or ``TO_WORST_STATE``."""
    slip: float
    """The probability that the worst action replaces the agent's."""


class Plan(NamedTuple):
    """A set as the planner uses it."""

    table: TransitionTable
    uncertainty: CompiledSet
    response: Response
    search_errors: np.ndarray = np.zeros(0)
    """For a ball: the most by which each pair's last backup may be off, beyond the rounding of a sum."""


class UncertaintySet(ABC):
    """A set with its checked size."""

    name: str
    size_name: ClassVar[str]
    size: Any
    jumps: ClassVar[bool] = False
    """Whether the adversary leads to the worst of all states, whose value is W."""
    slips: ClassVar[bool] = False
    """Whether the adversary plays the worst action."""
    memory: ClassVar[str | None] = None
    """The name of the learner's :class:`Outcomes` that it fills, if any."""

    @property
    def jump(self) -> float:
        """The weight of W in the target."""
        if self.jumps:
            return self.size
        return 0.0

    @property
    def slip(self) -> float:
        """The weight of the worst action in V."""
        if self.slips:
            return self.size
        return 0.0

    @property
    def size_in_words(self) -> str:
        return f"R {self.size:g}"

    def check_fits(self, problem: Problem) -> None:  # noqa: B027
        """Raise a ValueError if its settings do not suit the problem."""

    @abstractmethod
    def for_learner(self, gamma: float, problem: Problem, outcomes: Outcomes) -> CompiledSet:
        """The set as the kernels of Q-learning take it."""

    @abstractmethod
    def for_planner(self, gamma: float, problem: Problem, table: TransitionTable) -> Plan:
        """The set as the planner takes it."""


class ContaminationSet(UncertaintySet):
    """A step goes as in training with probability 1 - R, and an adversary decides with probability R."""

    size_name = "contamination"

    def __init__(self, contamination: float | None) -> None:
        if contamination is None:
            contamination = DEFAULT_CONTAMINATION
        self.size = validation.fraction("contamination", contamination)


@generic
def state_value(uncertainty: CompiledSet, chosen: float, worst_action: float) -> float:
    """V(s), from the value of the agent's choice and that of the worst action."""
    return chosen


@generic
def target(uncertainty: CompiledSet, reward: float, next_value: float, adversary: float) -> float:
    """The target for Q(s, a). It must be affine in ``reward`` and ``next_value``: the planner passes their means."""
    return reward + uncertainty.gamma * next_value


# The tabular learner's side.


@generic
def adversary_value(
    uncertainty: CompiledSet, values: np.ndarray, legal: np.ndarray | None, state: int, action: int
) -> float:
    """The value of the adversary's move, from what has been seen."""
    return 0.0


@generic
def record_outcome(uncertainty: CompiledSet, state: int, action: int, reward: float, reached: int, ended: bool) -> None:
    """Count a transition."""


@generic
def record_live_value(uncertainty: CompiledSet, state: int, value: float) -> None:
    """Take a live state's new value. The end of an episode is the state ``n_states``, and is worth 0."""


@generic
def room_left(uncertainty: CompiledSet) -> int:
    """How many more transitions the set is sure to have memory for."""
    return 1 << 62


# The planner's side. Its values have two more entries than there are states: the end of an episode, and last W.


class Model(NamedTuple):
    """A table, with what every sweep would otherwise work out again."""

    table: TransitionTable
    successors: np.ndarray
    """For each entry, the index of its next state in the values."""
    mean_rewards: np.ndarray
    most_outcomes: int
    largest_reward: float


def model_of(table: TransitionTable) -> Model:
    return Model(
        table=table,
        successors=np.where(table.terminated, table.n_states, table.next_states).astype(np.uint32),
        mean_rewards=table.sum_by_pair(table.probabilities * table.rewards),
        most_outcomes=int(np.diff(table.offsets).max()),
        largest_reward=float(np.abs(table.rewards).max()),
    )


@generic
def diverted_value(uncertainty: CompiledSet, model: Model, values: np.ndarray, state: int) -> float:
    """The value of the adversary's move from a state, whatever the action."""
    return 0.0


@generic
def backup(uncertainty: CompiledSet, model: Model, values: np.ndarray, pair: np.uint64, diverted: float) -> float:
    """Q(s, a): the learner's target, with the mean in place of a sample."""
    table = model.table
    next_value = 0.0
    first = np.uint64(table.offsets[pair])
    end = np.uint64(table.offsets[pair + np.uint64(1)])
    for entry in range(first, end):
        next_value += table.probabilities[entry] * values[model.successors[entry]]
    return target(uncertainty, model.mean_rewards[pair], next_value, diverted)
