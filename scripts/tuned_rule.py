"""A linear controller for each plant, with the gains that differential evolution finds best at the worst corner."""

import itertools
from collections.abc import Callable

import numba
import numpy as np
from scipy.optimize import differential_evolution

import plants

# For each plant: its functions, the length of its state, and the readings at its set-point.
_EQUATIONS = {
    "heater": (plants.heater_reset, plants.heater_step, 12, [0.0, 0.0]),
    "reactor": (plants.reactor_reset, plants.reactor_step, 5, [350.0, 300.0]),
    "crane": (plants.crane_reset, plants.crane_step, 7, [0.0] * 4),
    "lane": (plants.lane_reset, plants.lane_step, 5, [0.0] * 3),
}
NAMES = list(_EQUATIONS)
_EPISODES_AT_A_CORNER = 4


class LinearRule:
    """Linear in the readings, in the first one's sum and in its change: a PID with feedback of the other readings."""

    def __init__(self, gains: np.ndarray, set_point: np.ndarray, middle: float) -> None:
        self._gains = gains
        self._set_point = set_point
        self._middle = middle

    def reset(self) -> None:
        self._sum = 0.0
        self._last: float | None = None

    def __call__(self, reading: np.ndarray) -> float:
        errors = reading - self._set_point
        change = 0.0 if self._last is None else errors[0] - self._last
        self._sum += errors[0]
        self._last = errors[0]
        return self._middle + self._gains @ [*errors, self._sum, change]


def _compiled_returns(name: str, n_steps: int, low: float, high: float) -> Callable[..., float]:
    reset: Callable[..., None] = numba.njit(_EQUATIONS[name][0])
    step: Callable[..., tuple[float, bool]] = numba.njit(_EQUATIONS[name][1])
    state_size = _EQUATIONS[name][2]

    @numba.njit
    def worst_return(gains: np.ndarray, set_point: np.ndarray, corners: np.ndarray, rng: np.random.Generator) -> float:
        totals = np.zeros(len(corners))
        action = np.zeros(1)
        for episode in range(len(corners) * _EPISODES_AT_A_CORNER):
            corner = episode % len(corners)
            state = np.zeros(state_size)
            reset(state, corners[corner], rng)
            error_sum = 0.0
            last = state[0]
            for _ in range(n_steps):
                error_sum += state[0] - set_point[0]
                command = (low + high) / 2 + gains[-2] * error_sum + gains[-1] * (state[0] - last)
                for entry in range(len(set_point)):
                    command += gains[entry] * (state[entry] - set_point[entry])
                last = state[0]
                action[0] = min(max(command, low), high)
                reward, is_over = step(state, action, corners[corner], rng)
                totals[corner] += reward / _EPISODES_AT_A_CORNER
                if is_over:
                    break
        return totals.min() + 0.01 * totals.mean()  # The mean shows the way while the worst corner fails at once.

    return worst_return


def tuned_rule(name: str, seed: int) -> LinearRule:
    plant = plants.PLANTS[name]
    env = plant.make()
    low, high = float(env.action_space.low[0]), float(env.action_space.high[0])  # type: ignore[attr-defined]
    worst_return = _compiled_returns(name, 120 if name == "reactor" else 200, low, high)
    corners = np.array(list(itertools.product(*(each[:2] for each in plant.ranges.values()))), dtype=float)
    set_point = np.array(_EQUATIONS[name][3])

    def gains_at(places: np.ndarray) -> np.ndarray:
        return 0.01 * np.sinh(places)  # Either sign, from thousandths to 40.

    def loss(places: np.ndarray) -> float:
        return -worst_return(gains_at(places), set_point, corners, np.random.default_rng(seed))

    found = differential_evolution(
        loss, [(-9, 9)] * (len(set_point) + 2), maxiter=120, tol=1e-3, polish=False, rng=seed
    )
    return LinearRule(gains_at(found.x), set_point, (low + high) / 2)
