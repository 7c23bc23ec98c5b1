"""The masks of the finite states that have been seen. They are kept as text, which SB3 saves as JSON."""

import itertools
import math

import numpy as np

from sb3_robust.common.masks import warn_of_changed_mask
from sb3_robust.common.spaces import Observation, Observations

# A space with more states, such as a board game's, would fill the memory and every saved file with states seen once.
MAX_STATES_TO_REMEMBER_ALL = 100_000
N_RECENT_STATES = 10_000


def _text(row: np.ndarray) -> str:
    return " ".join(map(str, row.astype(np.int64).tolist()))


def _count_states(observations: Observations) -> float:
    return math.prod((observations.high - observations.low + 1).tolist())


def remember_masks(memory: dict[str, str], observations: Observations, seen: Observation, masks: np.ndarray) -> None:
    for point, mask in zip(observations.flatten(seen), masks, strict=True) if observations.finite else ():
        state, legal = _text(point), _text(np.flatnonzero(mask))
        if memory.pop(state, legal) != legal:
            warn_of_changed_mask()
        memory[state] = legal
    if len(memory) > N_RECENT_STATES and _count_states(observations) > MAX_STATES_TO_REMEMBER_ALL:
        for state in list(itertools.islice(memory, len(memory) - N_RECENT_STATES)):
            del memory[state]


def recall_masks(memory: dict[str, str], observations: Observations, seen: Observation, masks: np.ndarray) -> None:
    """Set the legal actions of each known state in its row of ``masks``."""
    for point, mask in zip(observations.flatten(seen), masks, strict=True) if observations.finite else ():
        mask[[int(action) for action in memory.get(_text(point), "").split()]] = True
