"""Domain randomization: new parameters for each episode."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Effect, Perturbation, ResetResult, StepResult
from sb3_robust.kernels.pointers import generator_address
from sb3_robust.perturbations.draws import SCALES, Draws, count_step, draw_once
from sb3_robust.perturbations.parameters import find_parameter
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.probe import watching_reset
from sb3_robust.perturbations.ranges import RangesByName, read_ranges


class DomainRandomization(Perturbation):
    """
    Draws parameters from their ranges at each reset, and gives the draw as that reset's ``info["parameters"]``.

    It is seeded by ``reset(seed=...)``, and leaves the environment's own random stream alone.

    :param env: The environment to randomize.
    :param ranges: From names to ``(low, high)``, which is drawn from uniformly. ``(low, high, "log")`` is uniform in
        the logarithm, ``(low, high, "int")`` among the whole numbers, and ``(x, x)`` fixes a value. A name is one that
        :func:`list_parameters` gives, or a perturbation's, such as ``"action_slip"``.
    :param relative: Whether a parameter's draw multiplies the value that it had at first. A perturbation's level is
        never relative.
    :param adversary: The probability of drawing near the parameters of one of the worst fifth of the last 100
        episodes. It starts once 20 have ended, and a seeded reset clears its memory.
    """

    effect = Effect.DRAW

    def __init__(self, env: gym.Env, ranges: RangesByName, *, relative: bool = False, adversary: float = 0.0) -> None:
        self._ranges = read_ranges(ranges, env, relative)
        self._targets: list[Parameter | Perturbation] = []
        for each in self._ranges:
            if each.wrapper is None:
                self._targets.append(find_parameter(env.unwrapped, each.name))
            else:
                spec, env = env.spec, each.wrapper(env, each.low)  # type: ignore[call-arg]
                env._cached_spec = spec  # So that gym.make(spec) does not add this wrapper a second time.
                self._targets.append(env)
        super().__init__(env, ranges=dict(ranges), relative=relative, adversary=adversary)
        self._factors = [
            float(target.nominal) if isinstance(target, Parameter) and each.is_relative else 1.0
            for each, target in zip(self._ranges, self._targets, strict=True)
        ]
        ends = np.array([[(each.low, each.high, SCALES.index(each.scale)) for each in self._ranges]])
        self._draws = Draws.start(ends, np.array([validation.fraction("adversary", adversary)]))

    def _apply_draw(self) -> None:
        """Parameters come first, since a perturbation may read them."""
        drawn = list(zip(self._targets, (self._draws.values[0] * self._factors).tolist(), strict=True))
        for target, value in drawn:
            if isinstance(target, Parameter):
                target.write(value)
        for target, value in drawn:
            if isinstance(target, Perturbation):
                target._set_level(value)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        if seed is not None:
            self._seed(seed)
            self._draws.counts[:] = 0
        draw_once(self._draws, generator_address(self.generator))
        self._apply_draw()
        with watching_reset(target for target in self._targets if isinstance(target, Parameter)):
            observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._with_draw(info)

    def _with_draw(self, info: dict[str, Any]) -> dict[str, Any]:
        drawn = zip(self._ranges, self._draws.values[0].tolist(), strict=True)
        parameters = {each.name: int(value) if each.scale == "int" else value for each, value in drawn}
        return {**info, "parameters": {**info.get("parameters", {}), **parameters}}

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        count_step(self._draws, 0, float(result[1]))
        return result
