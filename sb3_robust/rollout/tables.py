"""Packs the environments' tables for the kernel, and notices when an environment's table is edited."""

from typing import Any

import numpy as np

from sb3_robust.envs.table import Table, cumulative_probabilities
from sb3_robust.envs.table_env import TableEnv, read_table
from sb3_robust.rollout.loop import Tables


class Snapshot:
    """An environment's table as it stood when it was read."""

    def __init__(self, core: Any) -> None:
        self.table = read_table(core)
        self._transitions = None
        if not isinstance(core, TableEnv):
            self._transitions = {
                state: {action: list(outcomes) for action, outcomes in row.items()} for state, row in core.P.items()
            }
        if (self.table.n_states, self.table.n_actions) != (core.observation_space.n, core.action_space.n):
            raise ValueError(f"The table of {type(core).__name__} does not match its spaces. Correct one of them.")

    def describes(self, core: Any) -> bool:
        if isinstance(core, TableEnv):
            return core.table is self.table
        return self._transitions == core.P and np.array_equal(core.initial_state_distrib, self.table.start_distribution)


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def pack(tables: list[Table]) -> tuple[Tables, np.ndarray]:
    """The tables end to end, and for each its first pair and the range of its start states."""
    # State 0 is always listed, since it is where Gymnasium starts if rounding leaves the draw above every sum.
    starts = [np.union1d([0], np.flatnonzero(table.start_distribution)) for table in tables]
    first_entries = np.cumsum([0, *(len(table.rewards) for table in tables)])
    first_starts = np.cumsum([0, *map(len, starts)])
    first_pairs = np.cumsum([0, *(len(table.offsets) for table in tables)])
    packed = Tables(
        tables[0].n_actions,
        _join([table.offsets + first for table, first in zip(tables, first_entries, strict=False)]),
        _join([cumulative_probabilities(table) for table in tables]),
        _join([table.next_states for table in tables]),
        _join([table.rewards for table in tables]),
        _join([table.terminated for table in tables]),
        _join([np.cumsum(table.start_distribution)[kept] for table, kept in zip(tables, starts, strict=True)]),
        _join(starts),
    )
    return packed, np.column_stack([first_pairs[:-1], first_starts[:-1], first_starts[1:]])
