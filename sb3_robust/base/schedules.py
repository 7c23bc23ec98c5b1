"""Step sizes and exploration as functions of the progress remaining, for one step or for many at once."""

import math

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_robust.common.classes import class_path
from sb3_robust.common.validation import fraction, number
from sb3_robust.kernels.jit import kernel

EXPLORATION_SETTINGS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")


def step_size(name: str, value: object, limit: float = math.inf) -> float | Schedule:
    """A checked float or schedule, from a number, a schedule or rl-zoo's ``lin_0.1``."""
    if type(value) is FloatSchedule:
        value = value.value_schedule
    if class_path(value) == "rl_zoo3.utils.SimpleLinearSchedule":
        # With SB3's own class, the saved model opens where rl_zoo3 is not installed.
        value = LinearSchedule(value.initial_value, 0.0, 1.0)  # type: ignore[attr-defined]
    elif isinstance(value, str) and value.startswith("lin_"):
        value = LinearSchedule(number(name, value.removeprefix("lin_")), 0.0, 1.0)
    if not callable(value):
        return number(name, value, 0.0, limit)
    number(name, value(1.0), 0.0, limit)
    return value


@kernel
def _fill_line(
    start: float, end: float, end_fraction: float, first: float, stride: float, total: float, out: np.ndarray
) -> None:
    """The operations of SB3's LinearSchedule in its order, so that they round alike."""
    for step in range(len(out)):
        elapsed = 1 - (1 - (first + step * stride) / total)
        if elapsed > end_fraction:
            out[step] = end
        else:
            out[step] = start + elapsed * (end - start) / end_fraction


class Rate:
    """A number or a schedule, whose every value is checked to lie in ``[0, limit]``."""

    def __init__(self, name: str, schedule: float | Schedule, limit: float = math.inf) -> None:
        self.name = name
        if callable(schedule):
            self.schedule = schedule
        else:
            self.schedule = ConstantSchedule(schedule)
        self.limit = limit

    def at(self, progress: float) -> float:
        value = float(self.schedule(progress))
        if not 0.0 <= value < self.limit:
            number(f"{self.name} (with {progress:.0%} of the run left)", value, 0.0, self.limit)
        return value

    def fill(self, timesteps: range, total_timesteps: int, out: np.ndarray) -> int:
        """Write what :meth:`at` gives at each of ``timesteps``. Return how many values come before a bad one."""
        schedule = self.schedule
        if type(schedule) is ConstantSchedule:
            if not out[0] == out[-1] == schedule.val:  # A row is always filled from its start, and by one Rate.
                out[:] = schedule.val
        elif type(schedule) is LinearSchedule and schedule.end_fraction > 0:
            line = float(schedule.start), float(schedule.end), float(schedule.end_fraction)
            _fill_line(*line, float(timesteps.start), float(timesteps.step), float(total_timesteps), out)
        else:
            out[:] = [schedule(1.0 - timestep / total_timesteps) for timestep in timesteps]
            return self._count_good(out)
        # A straight line is within bounds if its ends are.
        if all(0.0 <= end < self.limit for end in (out[0], out[-1])):
            return len(out)
        return self._count_good(out)

    def _count_good(self, values: np.ndarray) -> int:
        good = np.isfinite(values) & (values >= 0.0) & (values <= self.limit)
        return len(values) if good.all() else int(good.argmin())


def check_exploration(model: BaseAlgorithm) -> None:
    for name in EXPLORATION_SETTINGS:
        setattr(model, name, fraction(name, getattr(model, name)))


class Exploration(Rate):
    """
    Epsilon, the probability of a random action, which falls in a straight line from ``initial`` to ``final``.

    :param span: The share of the run over which it falls.
    :param reached: Where earlier training left it. It does not rise above that again, unless it ends higher.
    """

    def __init__(self, initial: float, final: float, span: float, reached: float) -> None:
        super().__init__("exploration", LinearSchedule(initial, final, span) if span else final)
        self._highest = max(reached, final)

    def at(self, progress: float) -> float:
        return min(super().at(progress), self._highest)

    def fill(self, timesteps: range, total_timesteps: int, out: np.ndarray) -> int:
        n_good = super().fill(timesteps, total_timesteps, out)
        if max(out[0], out[-1]) > self._highest:
            np.minimum(out, self._highest, out=out)
        return n_good
