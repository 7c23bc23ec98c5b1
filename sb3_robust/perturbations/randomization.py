"""Domain randomization: new parameters for each episode."""

import math
from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Perturbation, ResetResult, StepResult
from sb3_robust.envs.wrappers import layers_of
from sb3_robust.kernels.pointers import generator_address
from sb3_robust.kernels.tables.layout import TransitionTable
from sb3_robust.perturbations.draws import Draws, count_step, draw_once, standard_position
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.ranges import Range, RangesByName, read_ranges
from sb3_robust.perturbations.setting import Setting, Target


class DomainRandomization(Setting):
    """
    Draws parameters from their ranges at each reset, and gives the draw as that reset's ``info["parameters"]``.

    It is seeded by ``reset(seed=...)``, and leaves the environment's own random stream alone.

    :param env: The environment to randomize.
    :param ranges: From names to ``(low, high)``, which is drawn from uniformly. A name is one that
        :func:`list_parameters` gives, a pattern such as ``"body_mass.*"``, or a perturbation's, such as
        ``"action_slip"`` or, for one sensor, ``"observation_noise.3"``. After the ends come any of "log", "int",
        "relative", "added" and "shared". ``(x, x)`` fixes a value.
        Whole ends on a whole-number parameter need "int" or "float".
    :param relative: Whether every parameter's draw multiplies the value that it had at first.
    :param adversary: The probability of a draw by the parameter adversary, which aims where returns have been lowest.
        Alone, it learns from this environment's episodes. :class:`SharedAdversaryCallback` pools those of several.
    """

    def __init__(self, env: gym.Env, ranges: RangesByName, *, relative: bool = False, adversary: float = 0.0) -> None:
        share = validation.fraction("adversary", adversary)
        checked = read_ranges(ranges, env, relative)
        super().__init__(env, checked, ranges=dict(ranges), relative=relative, adversary=adversary)
        self._relative = relative
        self._ranges = dict(ranges)
        self._adopted = _as_tuples(ranges)
        self.draws = Draws.start(ends_of(checked)[np.newaxis], np.array([share]))
        self.draws.values[0] = [each.nominal for each in checked]

    @property
    def ranges(self) -> RangesByName:
        """:return: The ranges as they were written. New ones may be assigned, and count from the next reset on."""
        return self._ranges

    @ranges.setter
    def ranges(self, ranges: RangesByName) -> None:
        current = dict(zip((each.name for each in self.checked_ranges), self.draws.values[0].tolist(), strict=True))
        written = {each.name: each.written for each in self.parameters() if each.written is not None}
        self._restore_parameters()  # The new ranges must find the nominal values.
        try:
            self._adopt(read_ranges(ranges, self.env, self._relative), current)
        finally:
            for parameter in self.parameters():
                if parameter.name in written:
                    parameter.write(written[parameter.name])
                    parameter.settle()
        self._ranges = dict(ranges)
        self._adopted = _as_tuples(ranges)
        self._saved_kwargs["ranges"] = dict(ranges)
        self._cached_spec = None

    def _adopt(self, checked: list[Range], current: dict[str, float]) -> None:
        """:param current: The draw of the episode that is under way, which stays as far as the names do."""
        names = [each.name for each in checked]
        earlier_faults = dict(self._faults)
        self.give_up([target.name for target in self.targets if target.name not in names])
        self._set_ranges(checked)
        for name, fault in self._faults.items():
            if name not in earlier_faults:
                fault.set_level(fault.neutral_level)
                fault.seed_generator(int(self.generator.integers(2**31)))
        self.draws = Draws.start(ends_of(checked)[np.newaxis], self.draws.adversary)
        for place, each in enumerate(checked):
            value = current.get(each.name, each.nominal)
            self.draws.values[0, place] = each.at(0.5) if math.isnan(value) else value
            inside = min(max(self.draws.values[0, place], each.low), each.high)
            self.draws.episode[0, place] = each.position_of(inside)

    def adopt_edited_ranges(self) -> None:
        """Take up an edit of the dict that :attr:`ranges` gave."""
        if _as_tuples(self._ranges) != self._adopted:
            self.ranges = self._ranges

    def _target_of_parameter(self, name: str, place: int) -> Target:
        """A relative range multiplies the draws of a randomization inside."""
        if self.checked_ranges[place].is_relative:
            for inner in randomizations_in(self.env):
                for target in inner.targets:
                    if target.name == name:
                        return Target(name, target, place)
        return super()._target_of_parameter(name, place)

    def give_up(self, names: Collection[str]) -> None:
        for target in self.targets:
            if target.name not in names:
                continue
            if isinstance(target.thing, Perturbation):
                target.take(self.checked_ranges[target.place].nominal)
            elif isinstance(target.thing, Parameter):
                target.thing.write(target.thing.unshifted)
                target.thing.settle()
            else:
                target.thing.outer_factor = 1.0
        super().give_up(names)

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        if self.targets:
            return Perturbation.perturb_table(self, table)
        return table

    def apply_draw(self) -> None:
        """Put the environment at the point that ``draws`` holds."""
        self.move_to(self.draws.values[0].tolist())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        self.adopt_edited_ranges()
        if seed is not None:
            self.seed_generator(seed)
            self.draws.counts[:] = 0
        draw_once(self.draws, generator_address(self.generator))
        self.apply_draw()
        observation, info = super().reset(seed=seed, options=options)
        return observation, self.with_draw(info)

    def with_draw(self, info: dict[str, Any]) -> dict[str, Any]:
        """A reset's info, with the current draw under ``parameters``."""
        values = self.draws.values[0].tolist()
        inner = info.get("parameters", {})
        parameters = dict(inner)
        for target in sorted(self.targets, key=lambda each: each.place):
            each = self.checked_ranges[target.place]
            if each.is_whole:
                value = int(values[target.place])
            else:
                value = values[target.place]
            if isinstance(target.thing, Target):
                value *= inner.get(each.name, 1)
            parameters[each.name] = value
        return {**info, "parameters": parameters}

    def step(self, action: object) -> StepResult:
        result = self.env.step(action)
        count_step(self.draws, 0, float(result[1]))
        return result

    def own_draw(self) -> list[tuple[str, float]]:
        return [(each.name, standard_position(self.draws, 0, place)) for place, each in enumerate(self.checked_ranges)]

    # A VecEnv calls the following by name, on the outermost DomainRandomization of each environment.

    def _with_adversary(self) -> "DomainRandomization":
        return max(randomizations_in(self), key=lambda each: each.draws.adversary[0])

    def _ranges_of_adversary(self) -> list[Range] | None:
        wrapper = self._with_adversary()
        if wrapper.draws.adversary[0]:
            return wrapper.checked_ranges
        return None

    def _take_episodes(self) -> np.ndarray:
        return self._with_adversary().draws.take_episodes()

    def _share_hard_points(self, points: np.ndarray) -> None:
        self._with_adversary().draws.set_hard_points(points)


def randomizations_in(env: gym.Env) -> list[DomainRandomization]:
    return [layer for layer in layers_of(env) if isinstance(layer, DomainRandomization)]


def ends_of(ranges: list[Range]) -> np.ndarray:
    """The ranges as ``Draws`` holds them."""
    return np.array([(each.low, each.high, each.scale) for each in ranges])


def _as_tuples(ranges: RangesByName) -> dict[str, tuple[object, ...]]:
    return {name: tuple(np.array(each, dtype=object).ravel()) for name, each in ranges.items()}
