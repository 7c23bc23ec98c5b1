"""Domain randomization: new parameters for each episode."""

from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Perturbation, ResetResult, StepResult
from sb3_robust.envs.wrappers import layers_of
from sb3_robust.kernels.pointers import generator_address
from sb3_robust.perturbations.draws import Draws, count_step, draw_once, standard_position
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.ranges import Range, RangesByName, read_ranges
from sb3_robust.perturbations.setting import Setting
from sb3_robust.tables.layout import TransitionTable


class DomainRandomization(Setting):
    """
    Draws parameters from their ranges at each reset, and gives the draw as that reset's ``info["parameters"]``.

    It is seeded by ``reset(seed=...)``, and leaves the environment's own random stream alone.

    :param env: The environment to randomize.
    :param ranges: From names to ``(low, high)``, which is drawn from uniformly. A name is one that
        :func:`list_parameters` gives, a pattern such as ``"body_mass.*"``, or a perturbation's, such as
        ``"action_slip"``. After the ends come any of "log", "int", "relative" and "shared". ``(x, x)`` fixes a value.
        Whole ends on a whole-number parameter need "int" or "float".
    :param relative: Whether every parameter's draw multiplies the value that it had at first.
    :param adversary: The probability of a draw by the parameter adversary, which aims where returns have been lowest.
        Alone, it learns from this environment's episodes. :class:`SharedAdversaryCallback` pools those of several.
    """

    def __init__(self, env: gym.Env, ranges: RangesByName, *, relative: bool = False, adversary: float = 0.0) -> None:
        share, checked = validation.fraction("adversary", adversary), read_ranges(ranges, env, relative)
        super().__init__(env, checked, ranges=dict(ranges), relative=relative, adversary=adversary)
        ends = np.array([[(each.low, each.high, each.scale) for each in checked]])
        self._draws = Draws.start(ends, np.array([share]))

    def give_up(self, names: Collection[str]) -> None:
        for name, thing, place, _ in self.targets:
            if name in names and isinstance(thing, Perturbation):
                thing._set_level(self.ranges[place].nominal)
            elif name in names and isinstance(thing, Parameter):
                thing.write(thing.unshifted)
                thing.settle()
        super().give_up(names)

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        return Perturbation.perturb_table(self, table) if self.targets else table

    def _apply_draw(self) -> None:
        self.move_to(self._draws.values[0].tolist())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        if seed is not None:
            self._seed(seed)
            self._draws.counts[:] = 0
        draw_once(self._draws, generator_address(self.generator))
        self._apply_draw()
        observation, info = super().reset(seed=seed, options=options)
        return observation, self._with_draw(info)

    def _with_draw(self, info: dict[str, Any]) -> dict[str, Any]:
        values, parameters = self._draws.values[0].tolist(), dict(info.get("parameters", {}))
        for place in sorted({target.place for target in self.targets}):
            each = self.ranges[place]
            parameters[each.name] = int(values[place]) if each.is_whole else values[place]
        return {**info, "parameters": parameters}

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        count_step(self._draws, 0, float(result[1]))
        return result

    def _own_draw(self) -> list[tuple[str, float]]:
        return [(each.name, standard_position(self._draws, 0, place)) for place, each in enumerate(self.ranges)]

    # A VecEnv calls the following by name, on the outermost DomainRandomization of each environment.

    def _with_adversary(self) -> "DomainRandomization":
        randomizations = [layer for layer in layers_of(self) if isinstance(layer, DomainRandomization)]
        return max(randomizations, key=lambda each: each._draws.adversary[0])

    def _ranges_of_adversary(self) -> list[Range] | None:
        wrapper = self._with_adversary()
        return wrapper.ranges if wrapper._draws.adversary[0] else None

    def _take_episodes(self) -> np.ndarray:
        return self._with_adversary()._draws.take_episodes()

    def _aim_at(self, aims: np.ndarray) -> None:
        self._with_adversary()._draws.aim_at(aims)
