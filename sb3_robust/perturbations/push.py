"""A shove now and then, for a MuJoCo robot."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Perturbation, StepResult
from sb3_robust.perturbations.parameters.mujoco_simulation import simulation_of


class Push(Perturbation):
    """
    On each step, with some probability, a level force in a random direction acts on a body for the whole step.

    :param env: An environment with a MuJoCo model.
    :param force: Its size, in the model's units, which are usually newtons.
    :param probability: Of a push, at each step.
    :param body: The name of the body. By default, the first that can move.
    """

    takes_levels_of_ranges = True

    def __init__(self, env: gym.Env, force: float, probability: float = 0.02, body: str | None = None) -> None:
        super().__init__(env, force=force, probability=probability, body=body)
        simulation = simulation_of(env.unwrapped)
        if simulation is None:
            raise ValueError(f"Push needs a MuJoCo model, and {type(env.unwrapped).__name__} has none.")
        model = simulation.model
        # A mocap body has no joint, and no force moves it.
        movable = np.flatnonzero(model.body_dofnum[model.body_weldid]).tolist()
        names = [model.body(each).name or str(each) for each in movable]
        if not movable or body not in (None, *names):
            raise ValueError(f"Push needs a body that can move, not {body!r}. Those are: {', '.join(names) or 'none'}.")
        self._body = movable[0 if body is None else names.index(body)]
        self.probability = validation.fraction("probability", probability)
        self.set_level(force)

    def set_level(self, level: float) -> None:
        self.force = validation.number("force", level, 0.0)

    def step(self, action: Any) -> StepResult:
        if self.generator.random() >= self.probability:
            return self.env.step(action)
        with self.pushing():
            return self.env.step(action)

    @contextmanager
    def pushing(self) -> Iterator[None]:
        """The force goes in through a callback, since the environment may write its own over ``xfrc_applied``."""
        import mujoco

        angle = self.generator.uniform(0, 2 * math.pi)
        force = self.force * np.array([math.cos(angle), math.sin(angle), 0.0])
        simulation = simulation_of(self.unwrapped)
        assert simulation is not None
        own_callback = mujoco.get_mjcb_passive()

        def add_force(model: mujoco.MjModel, data: mujoco.MjData) -> None:
            if own_callback is not None:
                own_callback(model, data)
            if data is simulation.data:
                mujoco.mj_applyFT(
                    model, data, force, np.zeros(3), data.xipos[self._body], self._body, data.qfrc_passive
                )

        mujoco.set_mjcb_passive(add_force)
        try:
            yield
        finally:
            mujoco.set_mjcb_passive(own_callback)
