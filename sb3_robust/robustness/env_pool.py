"""The environments that one policy is scored in."""

from collections.abc import Callable, Sequence

import gymnasium as gym

from sb3_robust.envs.independence import close_for_good, collect_closed
from sb3_robust.perturbations.setting import Setting
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point, Shifts
from sb3_robust.robustness.viewing import View


class EnvPool:
    """
    Environments are slow to make, so those of a grid are moved from point to point.

    :param view_of: Gives what must stand between the policy and an environment.
    :ivar view: That of the first environment.
    """

    view: View

    def __init__(self, shifts: Shifts, view_of: Callable[[gym.Env], View]) -> None:
        self.shifts = shifts
        self._view_of = view_of
        self._envs: list[gym.Env] = []
        self._points: list[Point] = []

    def close(self) -> None:
        self._points.clear()
        while self._envs:
            close_for_good(self._envs.pop())

    def start_afresh(self) -> None:
        """For environments that are not independent: the next one is new, and is alone."""
        self.close()
        collect_closed()

    def _can_move_to(self, points: Sequence[Point]) -> bool:
        if self.shifts.ranges and NOMINAL_POINT not in (*points, *self._points):
            return True
        return set(self._points) <= set(points)

    def at(self, points: Sequence[Point]) -> list[gym.Env]:
        """An environment at each point. Only the points of ranges may differ."""
        if not self._can_move_to(points):
            self.close()
        for place, point in enumerate(points):
            if place == len(self._envs):
                self._add(point)
            elif self._points[place] != point:
                self._move(place, point)
        return self._envs[: len(points)]

    def _add(self, point: Point) -> None:
        env = self.shifts.make_at(point)
        self._envs.append(env)
        self._points.append(point)
        if len(self._envs) == 1:
            self.view = self._view_of(env)
        self.view.prepare(env)

    def _move(self, place: int, point: Point) -> None:
        env = self._envs[place]
        assert isinstance(env, Setting)
        env.move_to([value for _, value in point])
        self._points[place] = point
        self.view.prepare(env)  # It may have been made again.
