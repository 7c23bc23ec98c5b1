"""Finite environments in compiled form. Their transition tables are replayed with their own random streams."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.toy_text import TaxiEnv

from sb3_robust.compiled import interface
from sb3_robust.compiled.faults import action_played, forget_queues
from sb3_robust.compiled.snapshots import Snapshot, snapshot_of
from sb3_robust.compiled.stacks import Stack, StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.envs.table_env import why_no_table
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.jit import implements
from sb3_robust.kernels.streams import next_uniform, read_stream, write_stream
from sb3_robust.kernels.tables.layout import TransitionTable, cumulative_probabilities, pick

# Columns of Tables.status. The last action is -1 after a reset, and the last start is -1 before one.
STATE, FIRST_STATE, FIRST_START, END_START, LAST_ACTION, LAST_START = range(6)


class Tables(NamedTuple):
    table: TransitionTable
    """The environments' tables end to end, with running sums in place of the probabilities."""
    start_states: np.ndarray
    legal: np.ndarray
    status: np.ndarray
    streams: np.ndarray
    actuators: Any
    """:class:`Faults`, or None. With None their code is compiled away, which makes a step quicker."""


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _end_to_end(tables: list[TransitionTable]) -> tuple[TransitionTable, np.ndarray, np.ndarray]:
    """The joined table, its start states, and for each table its first state and the range of its start states."""
    # State 0 is always listed, since it is where Gymnasium starts if rounding leaves the draw above every sum.
    starts = [np.union1d([0], np.flatnonzero(table.start_distribution)) for table in tables]
    first_entries = np.cumsum([0, *(len(table.rewards) for table in tables)])
    first_starts = np.cumsum([0, *map(len, starts)])
    later_offsets = [table.offsets[1:] + first for table, first in zip(tables[1:], first_entries[1:], strict=False)]
    joined = TransitionTable(
        tables[0].n_actions,
        _join([tables[0].offsets, *later_offsets]),
        _join([cumulative_probabilities(table) for table in tables]),
        _join([table.next_states for table in tables]),
        _join([table.rewards for table in tables]),
        _join([table.terminated for table in tables]),
        _join([np.cumsum(table.start_distribution)[kept] for table, kept in zip(tables, starts, strict=True)]),
    )
    first_states = tables[0].n_states * np.arange(len(tables))
    return joined, _join(starts), np.column_stack([first_states, first_starts[:-1], first_starts[1:]])


class CompiledTables(interface.CompiledEnvs):
    kind = "a known table"
    is_quick = True

    def __init__(self, stacks: list[Stack], masks: MaskSource | None) -> None:
        self._snapshots: list[Snapshot] = []
        for stack in stacks:
            if reason := why_no_table(stack.core):
                raise StepwiseOnlyError(reason)
            if masks is MaskSource.INFO and not isinstance(stack.core, TaxiEnv):
                raise StepwiseOnlyError("the environment's infos hold no masks")
            self._snapshots.append(snapshot_of(stack.core, self._snapshots[-1] if self._snapshots else None))
        places = {snapshot: place for place, snapshot in enumerate(dict.fromkeys(self._snapshots))}
        if faults := [snapshot.table for snapshot in places if isinstance(snapshot.table, str)]:
            raise StepwiseOnlyError(faults[0])
        table, start_states, ranges = _end_to_end(
            [each.table for each in places if isinstance(each.table, TransitionTable)]
        )
        super().__init__(stacks, masks, table.n_actions)
        if masks:
            legal = _join([snapshot.legal for snapshot in places])
        else:
            legal = np.zeros((0, 0), dtype=bool)
        status = np.zeros((len(stacks), LAST_START + 1), dtype=np.int64)
        status[:, FIRST_STATE : END_START + 1] = ranges[[places[snapshot] for snapshot in self._snapshots]]
        streams = np.zeros((len(stacks), 4), dtype=np.uint64)
        actuators = self._actuators.arrays if stacks[0].actuators else None
        self.arrays = Tables(table, start_states, legal, status, streams, actuators)

    def is_current(self) -> bool:
        pairs = zip(self._snapshots, self.stacks, strict=True)
        return all(not why_no_table(stack.core) and snapshot.describes(stack.core) for snapshot, stack in pairs)

    def points(self) -> np.ndarray:
        return self.arrays.status[:, :1].astype(np.float64)

    def load(self) -> None:
        if len({id(stack.core.np_random.bit_generator) for stack in self.stacks}) < len(self.stacks):
            raise StepwiseOnlyError("several environments share a generator")
        super().load()

    def _load_core(self, env: int, core: Any) -> None:
        if type(core.np_random.bit_generator) is not np.random.PCG64:
            raise StepwiseOnlyError("the environment's generator is not Gymnasium's usual PCG64")
        if not 0 <= core.s < core.observation_space.n:
            raise StepwiseOnlyError("the environment stands outside its table")
        status = self.arrays.status[env]
        status[STATE] = core.s
        status[LAST_START] = -1
        status[LAST_ACTION] = -1 if core.lastaction is None else core.lastaction
        self.arrays.streams[env] = read_stream(core.np_random.bit_generator)

    def _store_core(self, env: int, core: Any) -> None:
        status = self.arrays.status[env]
        write_stream(core.np_random.bit_generator, self.arrays.streams[env])
        core.s = int(status[STATE])
        core.lastaction = None if status[LAST_ACTION] < 0 else status[LAST_ACTION]
        if isinstance(core, TaxiEnv) and status[LAST_START] >= 0:
            core.taxi_orientation = 0


@implements(interface.reset, Tables)
def _reset(envs: Tables, env: int) -> None:
    status = envs.status
    draw = next_uniform(envs.streams[env])
    start = pick(envs.table.start_distribution, status[env, FIRST_START], status[env, END_START], draw)
    status[env, STATE] = status[env, LAST_START] = envs.start_states[start]
    status[env, LAST_ACTION] = -1
    forget_queues(envs.actuators, env)


@implements(interface.step, Tables)
def _step(envs: Tables, env: int, action: int, masks: np.ndarray | None) -> tuple[float, bool]:
    table = envs.table
    status = envs.status
    action = action_played(envs.actuators, env, action, masks)
    pair = np.uint64((status[env, FIRST_STATE] + status[env, STATE]) * table.n_actions + action)
    first = table.offsets[pair]
    end = table.offsets[pair + np.uint64(1)]
    draw = next_uniform(envs.streams[env])
    entry = np.uint64(first if end - first == 1 else pick(table.probabilities, first, end, draw))
    reward = table.rewards[entry]
    terminated = table.terminated[entry]
    status[env, LAST_ACTION] = action
    status[env, STATE] = table.next_states[entry]
    return reward, terminated


@implements(interface.observe, Tables)
def _observe(envs: Tables, env: int, locator: Locator, previous: int) -> int:
    return envs.status[env, STATE]


@implements(interface.copy_point, Tables)
def _copy_point(envs: Tables, env: int, point: np.ndarray) -> None:
    point[0] = envs.status[env, STATE]


@implements(interface.fill_mask, Tables)
def _fill_mask(envs: Tables, env: int, masks: np.ndarray) -> None:
    row = envs.status[env, FIRST_STATE] + envs.status[env, STATE]
    for action in range(masks.shape[1]):
        masks[env, action] = envs.legal[row, action]
