"""Python environments under compiled wrappers: the only Python in a step is the user's own ``step``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_robust.common.spaces import Actions, Observations, refuse_rewards
from sb3_robust.compiled.exchange import GOES_ON, TERMINATED, TRUNCATED, Exchange
from sb3_robust.compiled.faults import CompiledFaults
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.python_steps import NOT_FINITE, Bookkeeping, after_steps, before_steps
from sb3_robust.compiled.stacks import Stack, read_python_stack
from sb3_robust.envs.perturbation import StepResult
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.kernels.pointers import generator_address
from sb3_robust.perturbations.draws import count_steps
from sb3_robust.perturbations.push import Push
from sb3_robust.perturbations.setting import settings_in

Step = Callable[[Any], StepResult]


def _pushed(push: Push, step: Step, action: object) -> StepResult:
    with push.pushing():
        return step(action)


class PythonEnvs(CompiledEnvs):
    """
    A reset is rare, and may do anything, so it goes through the real wrappers.

    :param envs: The outermost layers.
    :ivar infos: The latest of each environment.
    """

    kind = "in Python, and only its own step runs there"

    def __init__(self, envs: list[gym.Env], stacks: list[Stack]) -> None:
        super().__init__(stacks, None, 0)
        first = envs[0]
        n_envs = len(envs)
        self._envs = envs
        self._observations = Observations(first.observation_space)
        self._action_space = first.action_space
        if isinstance(first.action_space, spaces.Box):
            self._actions = None
        else:
            self._actions = Actions(first.action_space)
        self._sensors = CompiledFaults([stack.sensors for stack in stacks], first.observation_space, False)
        self._settings = [settings_in(env) for env in envs]
        self._are_remade = any(setting.has_keywords() for setting in self._settings[0])
        self.range_names = [name for setting in self._settings[0] for name, _ in setting.own_draw()]
        self.exchange = Exchange.between(self._actuators.arrays, self._sensors.arrays, len(self.range_names))
        self._seen = self.exchange.observations.reshape(n_envs, *first.observation_space.shape or ())
        self._books = Bookkeeping(
            is_playing=np.ones(n_envs, dtype=bool),
            push_generators=np.zeros(n_envs, dtype=np.int64),
            push_probabilities=np.zeros(n_envs),
            is_pushed=np.zeros(n_envs, dtype=bool),
            returns=np.zeros(n_envs),
            n_steps=np.zeros(n_envs, dtype=np.int64),
        )
        self._steps: dict[int, Step] = {env: stack.core.step for env, stack in enumerate(stacks)}
        self.infos: list[dict[str, Any]] = [{}] * n_envs
        self._last_infos: list[dict[str, Any]] = []
        self._reset_infos: dict[int, dict[str, Any]] = {}
        before = (self._actuators.arrays, self._books)
        after = (self._sensors.arrays, self._books, self.clocks, self.exchange)
        self._before_steps = partial(for_types_of(before_steps, *before), *before)
        self._after_steps = partial(for_types_of(after_steps, *after), *after)

    def is_current(self) -> bool:
        return False

    def points(self) -> np.ndarray:
        return self.exchange.observations.copy()

    def _load_core(self, env: int, core: gym.Env) -> None:
        self._sensors.load(env)
        push = self.stacks[env].push
        if push is not None:
            self._books.push_generators[env] = generator_address(push.generator)
            self._books.push_probabilities[env] = push.probability
        positions = [position for setting in self._settings[env] for _, position in setting.own_draw()]
        self.exchange.positions[env] = positions

    def _store_core(self, env: int, core: gym.Env) -> None:
        self._sensors.store(env)
        self._tell_randomizations(env)

    def _tell_randomizations(self, env: int) -> None:
        for randomization in self.stacks[env].counting:
            count_steps(randomization.draws, self._books.returns[env], self._books.n_steps[env])
        self._books.returns[env] = 0
        self._books.n_steps[env] = 0

    def store(self, reset_infos: list[dict[str, Any]] | None = None) -> None:
        super().store()
        if reset_infos is not None:
            for env, info in self._reset_infos.items():
                reset_infos[env] = info
        self._reset_infos.clear()

    def take_last_infos(self) -> list[dict[str, Any]]:
        infos = self._last_infos
        self._last_infos = []
        return infos

    def _actions_for_envs(self) -> np.ndarray:
        """A new array, since an environment may keep its row."""
        if self._actions is not None:
            return self._actions.from_indices(self.exchange.actions[:, 0].astype(np.int64))
        space = self._action_space
        return self.exchange.actions.astype(space.dtype).reshape(-1, *space.shape or ())

    def step_playing(self) -> list[int]:
        """Make a step in each environment that plays. Return those whose episodes have ended."""
        steps = self._steps
        if self._before_steps():
            steps = dict(steps)
            for env in self._books.is_pushed.nonzero()[0].tolist():
                push = self.stacks[env].push
                assert push is not None
                steps[env] = partial(_pushed, push, steps[env])
        actions = self._actions_for_envs()
        seen = self._seen
        rewards = self.exchange.rewards
        endings = self.exchange.endings
        infos = self.infos
        endings.fill(GOES_ON)
        for env, step in steps.items():
            seen[env], rewards[env], terminated, truncated, infos[env] = step(actions[env])
            if terminated or truncated:
                endings[env] = TERMINATED if terminated else TRUNCATED
        n_ended = self._after_steps()
        if n_ended == NOT_FINITE:
            self._refuse()
        if not n_ended:
            return []
        if self._observations.finite:  # The actor checks the others, and never sees an episode's last.
            self._observations.check(seen)
        return endings.nonzero()[0].tolist()

    def _refuse(self) -> None:
        with np.errstate(over="ignore"):
            self._observations.check(self._seen.astype(np.float32))
        raise refuse_rewards(self.exchange.rewards)

    def step_all(self) -> None:
        """What ``DummyVecEnv.step`` does."""
        for env in self.step_playing():
            if self.stacks[env].monitor:
                told = ["is_success"]
            else:
                told = ["is_success", "episode"]
            self._last_infos.append({key: self.infos[env][key] for key in told if key in self.infos[env]})
            self.reset(env)

    def stop_playing(self, env: int) -> None:
        self._books.is_playing[env] = False
        del self._steps[env]

    def reset(self, env: int, seed: int | None = None) -> None:
        self._tell_randomizations(env)
        monitor = self.stacks[env].monitor
        unreported = monitor.rewards if monitor else []
        self._seen[env], self._reset_infos[env] = self._envs[env].reset(seed=seed)
        if not np.isfinite(self.exchange.observations[env]).all():
            self._refuse()
        if self._are_remade:
            stack = read_python_stack(self._envs[env])
            self.stacks[env] = stack
            self._settings[env] = settings_in(self._envs[env])
            self._actuators.wrappers[env] = stack.actuators
            self._sensors.wrappers[env] = stack.sensors
            self._steps[env] = stack.core.step
            monitor = stack.monitor
        if monitor:
            monitor.rewards = unreported  # It hears of the episode that has ended only with the next report.
        self.load_one(env)
