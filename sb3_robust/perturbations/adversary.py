"""The parameter adversary: from past episodes, it estimates where in the ranges the return is lowest."""

import numpy as np

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.pointers import generator_at

# It keeps the lowest tenth of its candidates.
N_CANDIDATES = 256
N_HARD_POINTS = 25
N_NEIGHBOURS = 16
# While the history is short, an estimate rests on one episode in so many.
_EPISODES_A_NEIGHBOUR = 10
_DISTANCE, _RETURN = range(2)


@inline
def _row_of_highest(rows: np.ndarray, n_rows: int, column: int) -> int:
    highest = 0
    for row in range(1, n_rows):
        if rows[row, column] > rows[highest, column]:
            highest = row
    return highest


@inline
def _mean_of_nearest(history: np.ndarray, place: np.ndarray, neighbours: np.ndarray) -> float:
    n_neighbours = min(max(len(history) // _EPISODES_A_NEIGHBOUR, 1), N_NEIGHBOURS)
    furthest = 0
    for row in range(n_neighbours):
        neighbours[row, _DISTANCE] = np.inf
    for episode in range(len(history)):
        distance = 0.0
        for name in range(len(place) - 1):
            distance += (history[episode, name] - place[name]) ** 2
        if distance < neighbours[furthest, _DISTANCE]:
            neighbours[furthest, _DISTANCE] = distance
            neighbours[furthest, _RETURN] = history[episode, -1]
            furthest = _row_of_highest(neighbours, n_neighbours, _DISTANCE)
    total = 0.0
    for row in range(n_neighbours):
        total += neighbours[row, _RETURN]
    return total / n_neighbours


@inline
def find_hard_points(
    history: np.ndarray, hard_points: np.ndarray, neighbours: np.ndarray, generator: np.random.Generator
) -> None:
    """
    Draw candidates, estimate the return at each from its nearest episodes, and keep the lowest.

    :param history: A row for each episode: its position in each range, from 0 to 1, and last its return.
    :param hard_points: Gets ``N_HARD_POINTS`` such rows. It has one more, as scratch.
    """
    candidate = hard_points[N_HARD_POINTS]
    n_names = hard_points.shape[1] - 1
    for number in range(N_CANDIDATES):
        for name in range(n_names):
            # Half of the coordinates lie at an end, since the worst point is so often a corner.
            candidate[name] = min(max(2 * generator.random() - 0.5, 0.0), 1.0)
        candidate[n_names] = _mean_of_nearest(history, candidate, neighbours)
        if number < N_HARD_POINTS:
            row = number
        else:
            row = _row_of_highest(hard_points, N_HARD_POINTS, n_names)
        if number < N_HARD_POINTS or candidate[n_names] < hard_points[row, n_names]:
            for entry in range(n_names + 1):
                hard_points[row, entry] = candidate[entry]


@kernel
def find_hard_points_once(history: np.ndarray, hard_points: np.ndarray, neighbours: np.ndarray, generator: int) -> None:
    find_hard_points(history, hard_points, neighbours, generator_at(generator))
