"""What RobustDQN knows of the legal actions, for predicting and for its replay buffer."""

import itertools
import math
from typing import Any

import numpy as np

from sb3_robust.base.vec_env_step import SteppedEnv
from sb3_robust.common.masks import (
    MASK_KEY,
    known_masks,
    masks_or_unknown,
    refuse_without_masks,
    warn_of_changed_mask,
)
from sb3_robust.common.spaces import Actions, Observation, Observations
from sb3_robust.kernels.scaling import Grid

# A space with more states, such as a board game's, would fill the memory and every saved file with states seen once.
MAX_STATES_TO_REMEMBER_ALL = 100_000
N_RECENT_STATES = 10_000


def _text(row: np.ndarray) -> str:
    return " ".join(map(str, row.astype(np.int64).tolist()))


def _count_states(observations: Observations) -> float:
    return math.prod((observations.high - observations.low + 1).tolist())


class LegalActions:
    """:param memory: The masks of the finite states that have been seen, as text, which SB3 saves as JSON."""

    def __init__(self, observations: Observations, actions: Actions, memory: dict[str, str]) -> None:
        self.actions = actions
        self._observations = observations
        self._memory = memory

    def remember(self, seen: Observation, masks: np.ndarray) -> None:
        memory = self._memory
        observations = self._observations
        if not observations.finite:
            return
        for point, mask in zip(observations.flatten(seen), masks, strict=True):
            state = _text(point)
            legal = _text(np.flatnonzero(mask))
            if memory.pop(state, legal) != legal:
                warn_of_changed_mask()
            memory[state] = legal
        if len(memory) > N_RECENT_STATES and _count_states(observations) > MAX_STATES_TO_REMEMBER_ALL:
            for state in list(itertools.islice(memory, len(memory) - N_RECENT_STATES)):
                del memory[state]

    def remember_table(self, legal: np.ndarray) -> None:
        """:param legal: A mask for each state. One that allows nothing is not known."""
        for point, mask in zip(Grid(self._observations).all_points(), legal, strict=True):
            if mask.any():
                self._memory.setdefault(_text(point), _text(np.flatnonzero(mask)))

    def _recall(self, seen: Observation) -> np.ndarray:
        """A mask for each observation. One that is not known allows nothing."""
        points = self._observations.flatten(seen)
        masks = np.zeros((len(points), self.actions.n), dtype=bool)
        for point, mask in zip(points, masks, strict=True):
            mask[[int(action) for action in self._memory.get(_text(point), "").split()]] = True
        return masks

    def to_predict_with(self, seen: Any, is_in_observations: bool) -> np.ndarray:
        """The masks to use where the user gave none."""
        if not (is_in_observations or self._observations.finite):
            raise refuse_without_masks()
        if is_in_observations:
            return known_masks(masks_or_unknown(seen[MASK_KEY], self.actions))
        return known_masks(self._recall(seen))

    def reached_in(self, stepped: SteppedEnv) -> np.ndarray:
        """Those of the states that the last step reached. Nothing is learned where a mask allows nothing."""
        assert stepped.masks is not None
        reached = stepped.masks.copy()
        for index, info in stepped.endings.items():
            if info.get("TimeLimit.truncated", False):
                mask = stepped.stepper.last_mask(index, info)
                if mask is None:
                    reached[index] = self._recall(info["terminal_observation"])[0]
                else:
                    reached[index] = mask
            else:
                reached[index] = True
        return reached
