"""Environments that are a table: our own, and Gymnasium's toy-text ones."""

from collections.abc import Iterator, Mapping
from operator import index
from types import MappingProxyType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from gymnasium.envs.toy_text.utils import categorical_sample

from sb3_robust.kernels.tables.layout import Labels, TransitionTable
from sb3_robust.kernels.tables.toy_text import parse_toy_text


class TableView(Mapping[int, Any]):
    """Reads like the toy-text ``P[state][action]``, without a Python object for every outcome. It cannot be edited."""

    def __init__(self, table: TransitionTable) -> None:
        self.table = table

    def __len__(self) -> int:
        return self.table.n_states

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __getitem__(self, state: int) -> Any:
        if not 0 <= index(state) < len(self):
            raise KeyError(state)
        return MappingProxyType({action: self.outcomes(state, action) for action in range(self.table.n_actions)})

    def outcomes(self, state: int, action: int) -> list[Any]:
        table = self.table
        pair = state * self.table.n_actions + action
        entries = slice(table.offsets[pair], table.offsets[pair + 1])
        columns = (table.probabilities, table.next_states, table.rewards, table.terminated)
        return list(zip(*(column[entries].tolist() for column in columns), strict=True))


class TableEnv(gym.Env):
    """Steps through a table as the toy-text environments do: one uniform draw a step, and one a reset."""

    def __init__(self, table: TransitionTable, labels: Labels) -> None:
        self.labels = labels
        self.P: Any = TableView(table)
        self.observation_space = spaces.Discrete(table.n_states)
        self.action_space = spaces.Discrete(table.n_actions)
        self.initial_state_distrib = table.start_distribution.copy()
        self.initial_state_distrib.flags.writeable = False
        self._legal = table.legal()
        self.has_illegal_actions = not self._legal.all()
        self._cumulative_start = np.cumsum(table.start_distribution)
        self.s = 0
        self.lastaction = None

    def action_masks(self) -> np.ndarray:
        """The legal actions now, as sb3-contrib asks for them."""
        return self._legal[self.s].copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.s = int(np.searchsorted(self._cumulative_start, self.np_random.random(), "right")) % len(self._legal)
        self.lastaction = None
        return self.s, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self._legal.shape[1]:
            raise ValueError(f"The action {action} lies outside {self.action_space}.")
        if not self._legal[self.s, int(action)]:
            raise ValueError(
                f"The action {self.labels.action(int(action))!r} is illegal in state {self.labels.state(self.s)!r}. "
                "Use an agent that reads action_masks()."
            )
        is_view = isinstance(self.P, TableView)
        if is_view:
            outcomes = self.P.outcomes(self.s, int(action))
        else:
            outcomes = self.P[self.s][int(action)]
        _, self.s, reward, terminated = outcomes[categorical_sample([each[0] for each in outcomes], self.np_random)]
        self.lastaction = action
        return self.s, reward, terminated, False, {}


TABLE_ENVS = (FrozenLakeEnv, CliffWalkingEnv, TaxiEnv, TableEnv)


def why_no_table(env: Any) -> str | None:
    """Why an unwrapped environment cannot be trusted to follow a table, or None if it can."""
    name = type(env).__name__
    if not hasattr(env, "P"):
        return f"{name} has no transition table"
    methods = (getattr(env.step, "__func__", None), getattr(env.reset, "__func__", None))
    if methods not in [(known.step, known.reset) for known in TABLE_ENVS]:
        return f"{name} has a step or reset of its own, which may depart from its table"
    if getattr(env, "fickle_passenger", False):
        return "Taxi with fickle_passenger departs from its table"
    return None


def read_table(env: Any) -> TransitionTable:
    """The transition table of an unwrapped environment that :func:`why_no_table` lets pass."""
    if isinstance(env.P, TableView):
        return env.P.table
    return parse_toy_text(env.P, env.initial_state_distrib)


def labels_of(env: Any) -> Labels:
    return env.labels if isinstance(env, TableEnv) else Labels()
