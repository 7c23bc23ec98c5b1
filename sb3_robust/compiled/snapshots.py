"""Reads an environment's table once, and notices when it is edited."""

from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.envs.toy_text import TaxiEnv

from sb3_robust.envs.table_env import TableEnv, TableView, read_table
from sb3_robust.kernels.tables.layout import TransitionTable

_SNAPSHOTS: WeakKeyDictionary[Any, "Snapshot"] = WeakKeyDictionary()


def _copied(part: Any) -> Any:
    """A copy that shares what cannot change, which makes comparing them quick."""
    if isinstance(part, dict):
        return {key: _copied(item) for key, item in part.items()}
    if not isinstance(part, list | tuple):
        raise ValueError(f"It holds a {type(part).__name__}, where plain dicts, lists and tuples are known")
    if not (part and isinstance(part[0], int | float | np.generic)):
        return (list if isinstance(part, list) else tuple)(map(_copied, part))
    # Gymnasium would add up float32 probabilities in float32.
    if not (isinstance(part[0], int | float) and all(isinstance(each, int | float | np.generic) for each in part)):
        raise ValueError("It holds other numbers than Python's own")
    return part[:]


class Snapshot:
    """An environment's table as it stood when it was read, or the reason that it cannot be replayed."""

    def __init__(self, core: Any) -> None:
        self._kind = type(core)
        self._start = np.array(core.initial_state_distrib)
        self._transitions: Any = core.P
        self.table: TransitionTable | str
        try:
            if not isinstance(core.P, TableView):
                self._transitions = _copied(core.P)
            self.table = table = read_table(core)
            spaces = core.observation_space, core.action_space
            if [(each.start, each.n) for each in spaces] != [(0, table.n_states), (0, table.n_actions)]:
                raise ValueError("It does not match the spaces")
            if self._start.dtype != np.float64 or not (isinstance(core, TableEnv) or table.legal().all()):
                raise ValueError("It lacks outcomes for some actions, or its start distribution is not float64")
            if isinstance(core, TableEnv) and not isinstance(core.P, TableView):
                raise ValueError("It has been replaced")
        except (ValueError, AttributeError) as error:
            self.table = f"the table of {type(core).__name__} cannot be replayed. {str(error).rstrip('.')}"

    def describes(self, core: Any) -> bool:
        if isinstance(core.P, TableView):
            return core.P.table is self.table
        try:
            is_same = type(core) is self._kind and bool(self._transitions == core.P)
        except ValueError:  # An array has taken the place of a list.
            return False
        return is_same and np.array_equal(core.initial_state_distrib, self._start)

    @cached_property
    def legal(self) -> np.ndarray:
        assert isinstance(self.table, TransitionTable)
        if self._kind is not TaxiEnv:
            return self.table.legal()
        return np.array([*map(TaxiEnv().action_mask, range(self.table.n_states))], dtype=bool)


def snapshot_of(core: Any, neighbour: Snapshot | None) -> Snapshot:
    """
    :param neighbour: That of another environment, which most likely has the same table.
    """
    known = (each for each in (neighbour, _SNAPSHOTS.get(core)) if each is not None and each.describes(core))
    snapshot = _SNAPSHOTS[core] = next(known, None) or Snapshot(core)
    return snapshot
