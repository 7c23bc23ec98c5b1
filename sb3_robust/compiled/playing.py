"""Compiled evaluation: a greedy policy plays an episode."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_robust.compiled import interface as compiled_envs
from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.interface import TIME_LIMIT
from sb3_robust.kernels.encoders import Locator, dot, locate
from sb3_robust.kernels.greedy import is_legal
from sb3_robust.kernels.jit import for_types_of, kernel
from sb3_robust.kernels.scaling import Grid

# Ctrl-C is heard between calls of so many steps.
_BATCH_STEPS = 1 << 18


class Greedy(NamedTuple):
    """A policy that takes the legal action of highest score, and the lowest of those that tie."""

    weights: np.ndarray
    """``[action, feature]``. A score is their product with a state's features, times ``scale``."""
    scale: float
    indices: np.ndarray
    features: np.ndarray
    """With ``indices``, a sparse row for each state that ``locator`` gives."""
    locator: Locator

    @staticmethod
    def of_table(scores: np.ndarray, grid: Grid) -> "Greedy":
        """A table is the weights of one-hot features."""
        states = np.arange(len(scores)).reshape(-1, 1)
        return Greedy(scores.T.copy(), 1.0, states, np.ones(states.shape), Locator.of_cells(grid.encoder()))


@kernel
def _play(
    greedy: Greedy, envs: tuple, masks: np.ndarray | None, point: np.ndarray, n_steps: int, total: float
) -> tuple[float, bool]:
    """Go on from the observation at ``point``. Return the rewards added to ``total``, and whether it terminated."""
    state = locate(greedy.locator, point, 0)
    for _ in range(n_steps):
        compiled_envs.read_mask(envs, 0, masks)
        best = -np.inf
        chosen = -1
        for action in range(len(greedy.weights)):
            if is_legal(masks, 0, action):
                value = greedy.scale * dot(greedy.weights, action, greedy.indices, greedy.features, state)
                if chosen < 0 or value > best:
                    best = value
                    chosen = action
        reward, terminated = compiled_envs.step(envs, 0, chosen, masks)
        state = compiled_envs.observe(envs, 0, greedy.locator, state)
        total = total + reward
        if terminated:
            return total, True
    return total, False


class Player:
    """
    Plays in one compiled environment.

    :param steps: A kernel like ``_play``.
    :param operands: Its arguments before ``point``.
    """

    def __init__(self, handover: Handover, steps: Callable[..., object], operands: tuple[object, ...]) -> None:
        self._handover = handover
        self._operands = operands
        self._play = for_types_of(steps, *operands, np.zeros(1), 0, 0.0)

    def play(self, point: np.ndarray, cap: float) -> tuple[float, bool]:
        """From an environment that has just been reset to ``point``: the return, and whether the cap cut it short."""
        envs = self._handover.envs
        self._handover.load()
        limit = int(envs.clocks[0, TIME_LIMIT])
        total = 0.0
        with self._handover.explaining_errors():
            for steps_left in range(int(min(limit, cap)), 0, -_BATCH_STEPS):
                total, terminated = self._play(*self._operands, point, min(steps_left, _BATCH_STEPS), total)
                if terminated:
                    return total, False
                point = envs.points()[0]
        return total, cap < limit

    def last_point(self) -> bytes:
        return self._handover.envs.points().tobytes()


def greedy_player(greedy: Greedy, handover: Handover) -> Player:
    return Player(handover, _play, (greedy, handover.envs.arrays, handover.envs.masks))
