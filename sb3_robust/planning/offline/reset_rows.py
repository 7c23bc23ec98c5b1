"""
Finds the rows in which a ``gymnasium.vector`` environment only resets.

Such a step comes after each ending. It ignores its action, pays 0, and leads from the last state to a start.
"""

import numpy as np

from sb3_robust.planning.offline.steps import Steps

_MOST_ENVS = 4096
_N_PROBES = 200
_MOST_TRIES = 8
# Below 1, since several such logs may have been joined.
_NEARLY_ALL = 0.95


def _find_reset_rows(steps: Steps) -> tuple[np.ndarray, int]:
    """The rows that look like resets, if nearly every ending has one. Also how many environments take turns."""
    n_rows = len(steps.ends)
    endings = np.flatnonzero(steps.ends)
    probes = np.linspace(0, n_rows // 2 - 1, min(_N_PROBES, n_rows // 2)).astype(np.int64)
    counts = np.arange(1, min(_MOST_ENVS, n_rows // 2) + 1)
    # In such a log every row starts where the same environment's last one ended.
    go_on = (steps.states[probes + counts[:, np.newaxis]] == steps.next_states[probes]).sum(axis=1)
    for best in np.argsort(-go_on, kind="stable")[:_MOST_TRIES]:
        n_envs = int(counts[best])
        rows = endings[endings + n_envs < n_rows] + n_envs
        fits = (steps.states[rows] == steps.next_states[rows - n_envs]) & (steps.rewards[rows] == 0) & ~steps.ends[rows]
        if go_on[best] >= _NEARLY_ALL * len(probes) and len(rows) and fits.mean() >= _NEARLY_ALL:
            return rows[fits], n_envs
    return endings[:0], 1


def _are_first_moves(steps: Steps, rows: np.ndarray, n_envs: int) -> bool:
    """
    Whether the rows are like the log's first, and unlike resets, which lead to a start.

    SB3's VecEnv gives the next episode's start as an ending's next state, and a first move often pays 0.
    """
    starts = steps.states[:n_envs]
    leave_starts = np.isin(steps.states[rows], starts).all() and not steps.rewards[:n_envs].any()
    return bool(leave_starts and not np.isin(steps.next_states[rows], starts).all())


def without_reset_rows(steps: Steps, drop: bool | None) -> Steps:
    """
    :param drop: None refuses a log that seems to have some.
    """
    if drop is False or not steps.ends[:-1].any():
        return steps
    rows, n_envs = _find_reset_rows(steps)
    if drop is None:
        if len(rows) > 1 and not _are_first_moves(steps, rows, n_envs):
            raise ValueError(
                f"After its endings the log goes on from the last state with a reward of 0, in {len(rows):,} rows. If "
                "it comes from a gymnasium.vector environment, those rows only reset, and are no moves: pass "
                "drop_reset_rows=True (--drop-reset-rows). If they are real moves, pass False (--no-drop-reset-rows)."
            )
        return steps
    if not len(rows):
        raise ValueError(
            "drop_reset_rows found no such rows. They are known by following each ending, from its next_state and with "
            "a reward of 0, so keep the rows in the order in which they were logged. If there are none, leave it out."
        )
    # Each environment is a history of its own.
    all_rows = np.arange(len(steps.ends))
    histories = steps.histories * n_envs + all_rows % n_envs
    return steps._replace(histories=histories).where(np.delete(all_rows, rows))
