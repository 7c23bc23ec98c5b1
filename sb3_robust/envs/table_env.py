"""Environments that are a table: our own, and Gymnasium's toy-text ones."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from gymnasium.envs.toy_text.utils import categorical_sample

from sb3_robust.envs.table import Table, parse_toy_text


class _OutcomesByState:
    """Reads like the toy-text ``P[state][action]``, without a Python object for every outcome."""

    def __init__(self, env: "TableEnv", state: int | None = None) -> None:
        self._env, self._state = env, state

    def __getitem__(self, index: int) -> Any:
        if self._state is None:
            return _OutcomesByState(self._env, index)
        table, pair = self._env.table, self._state * self._env.table.n_actions + int(index)
        entries = slice(table.offsets[pair], table.offsets[pair + 1])
        columns = (table.probabilities, table.next_states, table.rewards, table.terminated)
        return list(zip(*(column[entries].tolist() for column in columns), strict=True))


class TableEnv(gym.Env):
    """Steps through a table as the toy-text environments do: one uniform draw a step, and one a reset."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.P = _OutcomesByState(self)
        self.observation_space = spaces.Discrete(table.n_states)
        self.action_space = spaces.Discrete(table.n_actions)
        self._cumulative_start = np.cumsum(table.start_distribution)
        self.s = 0
        self.lastaction = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.s = int(np.searchsorted(self._cumulative_start, self.np_random.random(), "right")) % self.table.n_states
        self.lastaction = None
        return self.s, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.table.n_actions:
            raise ValueError(f"The action {action} lies outside {self.action_space}.")
        outcomes = self.P[self.s][action]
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


def read_table(env: Any) -> Table:
    """The table of an unwrapped environment that :func:`why_no_table` lets pass."""
    return env.table if isinstance(env, TableEnv) else parse_toy_text(env.P, env.initial_state_distrib)
