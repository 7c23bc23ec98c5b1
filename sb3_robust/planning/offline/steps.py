"""Reads the rows of a log, each of which is one step."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.kernels.tables.layout import Label, Labels
from sb3_robust.planning.mdp.readers.cells import read_labels, read_numbers
from sb3_robust.planning.mdp.readers.csv_file import is_blank
from sb3_robust.planning.mdp.readers.endings import log_endings
from sb3_robust.planning.mdp.readers.rows import check_rewards
from sb3_robust.planning.mdp.readers.sheet import Sheet, Source, flattened, read_sheet
from sb3_robust.planning.mdp.readers.spelling import check_labels
from sb3_robust.planning.mdp.readers.table_or_log import is_table


class Steps(NamedTuple):
    """An entry for each row. States and actions are indices into their labels."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    terminated: np.ndarray
    ends: np.ndarray
    """Terminated or truncated."""
    histories: np.ndarray
    """The column ``episode``, or all 0."""

    def where(self, chosen: np.ndarray | slice) -> "Steps":
        return Steps(*(column[chosen] for column in self))


class MinariEpisode(Protocol):
    observations: ArrayLike
    actions: ArrayLike
    rewards: np.ndarray
    terminations: np.ndarray


class MinariDataset(Protocol):
    """As much of one as is read, so that Minari need not be installed."""

    def iterate_episodes(self) -> Iterable[MinariEpisode]: ...


Log: TypeAlias = "Source | MinariDataset"


def _from_minari(dataset: MinariDataset) -> Sheet:
    episodes = []
    for episode in dataset.iterate_episodes():
        n_steps = len(episode.rewards)
        observations = flattened(episode.observations, n_steps + 1)
        episodes.append(
            {
                "state": observations[:-1],
                "action": flattened(episode.actions, n_steps),
                "reward": episode.rewards,
                "next_state": observations[1:],
                "terminated": episode.terminations,
                "truncated": np.arange(n_steps) == n_steps - 1,
            }
        )
    if not episodes:
        raise ValueError("The Minari dataset has no episodes.")
    columns = {}
    for name in episodes[0]:
        columns[name] = np.concatenate([each[name] for each in episodes])
    return read_sheet(columns)._replace(name="The Minari dataset")


def read_log(log: Log, state: str | Sequence[str] | None, check_spelling: bool) -> Sheet:
    if hasattr(log, "iterate_episodes"):
        sheet = _from_minari(cast(MinariDataset, log))
    else:
        sheet = read_sheet(cast(Source, log), state, check_spelling)
    if is_table(sheet):
        raise ValueError(f"{sheet.name} has probabilities, so it is a table. Read it with FiniteMDP.from_rows.")
    sheet.require("state", "action", "reward", "next_state")
    return sheet


def _with_next_states(sheet: Sheet, terminated: np.ndarray) -> Sheet:
    """Nothing follows an ending, so where its next state is blank, its own state stands in."""
    states = sheet.columns["state"]
    next_states = sheet.columns["next_state"]
    blank = is_blank(next_states)
    if not blank.any():
        return sheet
    unknown = blank & ~terminated
    if unknown.any():
        raise sheet.fault(
            unknown.argmax(),
            "the next_state is missing, which only a row marked terminated may be. If the episode ended there, mark "
            "it. Remove the row only if the episode was cut off, or its ending and its reward are lost.",
        )
    filled = next_states.astype(object).mask(blank, states.to_numpy(dtype=object))
    return sheet._replace(columns=sheet.columns.assign(next_state=filled))


def _looks_measured(label: Label) -> bool:
    if isinstance(label, tuple):
        return any(map(_has_decimals, label))
    return _has_decimals(label)


def _has_decimals(part: Label) -> bool:
    return isinstance(part, float) or (isinstance(part, str) and "." in part)


def _check_repeats(sheet: Sheet, what: str, codes: np.ndarray, labels: list[Label]) -> None:
    n_rows = len(codes)
    n_distinct = np.count_nonzero(np.bincount(codes))
    if _looks_measured(labels[0]):
        hardly_repeat = n_rows >= 10 and n_distinct > 0.5 * n_rows
    else:
        hardly_repeat = n_rows >= 100 and n_distinct > 0.9 * n_rows
    if hardly_repeat:
        raise ValueError(
            f"{sheet.name} has {n_distinct:,} different {what} in {n_rows:,} rows, so they hardly ever repeat and "
            "nothing can be counted. Bin them first, for example with pandas.cut."
        )


def read_steps(sheet: Sheet) -> tuple[Steps, Labels]:
    terminated, ends = log_endings(sheet)
    states, (origins, next_states) = read_labels(_with_next_states(sheet, terminated), "state", "next_state")
    _check_repeats(sheet, "states", origins, states)
    actions, [taken] = read_labels(sheet, "action")
    _check_repeats(sheet, "actions", taken, actions)
    validation.check_size("The table of states and actions", len(states) * len(actions), "Bin the states or actions.")
    [rewards] = read_numbers(sheet, "reward")
    check_rewards(sheet, rewards)
    histories = np.zeros_like(origins)
    if "episode" in sheet.columns:
        _, [histories] = read_labels(sheet, "episode")
    labels = Labels(states, actions)
    if sheet.check_spelling:
        has_rows = np.bincount(origins, minlength=len(states)) > 0
        is_entered = np.bincount(next_states[~terminated], minlength=len(states)) > 0
        check_labels(sheet, labels, has_rows, is_entered)
    return Steps(origins, taken, rewards, next_states, terminated, ends, histories), labels
