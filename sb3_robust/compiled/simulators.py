"""Simulators and the classic physics in compiled form. Their functions get each environment's own generator."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.compiled import interface
from sb3_robust.compiled.physics import PHYSICS
from sb3_robust.compiled.randomization import (
    Randomization,
    compile_randomization,
    load_draws,
    randomize,
    store_draws,
)
from sb3_robust.compiled.stacks import Stack, StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.envs.program import Program, run_legal, run_reset, run_step
from sb3_robust.envs.simulator import Simulator
from sb3_robust.kernels.encoders import Locator, OutsideSpaceError, locate
from sb3_robust.kernels.jit import implements, inline
from sb3_robust.kernels.pointers import generator_address, generator_at
from sb3_robust.perturbations.draws import count_step

_LARGEST_REWARD = float(np.finfo(np.float32).max)
_LOW, _HIGH = range(2)


class Simulators(NamedTuple):
    """The arrays from ``states`` on have a row for each environment."""

    program: Program
    actions: np.ndarray
    """The components of each action."""
    mask_places: np.ndarray
    """Where each of those stands in what ``legal`` fills."""
    flags: np.ndarray
    """Scratch for ``legal``."""
    bounds: np.ndarray
    is_strict: bool
    """Whether an observation out of bounds is an error. Gymnasium's physics may leave theirs."""
    is_whole: bool
    is_single: bool
    """Whether observations are float32."""
    states: np.ndarray
    parameters: np.ndarray
    generators: np.ndarray
    points: np.ndarray
    noise_scales: np.ndarray
    noise_generators: np.ndarray
    randomization: Randomization


def _program_of(stack: Stack) -> Program:
    core = stack.core
    if isinstance(core, Simulator):
        if isinstance(core.program, str):
            raise StepwiseOnlyError(core.program.rstrip("."))
        return core.program
    if not PHYSICS[type(core)].is_true_to(core, is_randomized=stack.randomization is not None):
        raise StepwiseOnlyError(f"the compiled copy of {type(core).__name__} gave other numbers than Gymnasium here")
    return PHYSICS[type(core)].program()


class CompiledSimulators(interface.CompiledEnvs):
    def __init__(self, stacks: list[Stack], masks: MaskSource | None) -> None:
        core, n_envs = stacks[0].core, len(stacks)
        self._physics = PHYSICS.get(type(core))
        self.kind = "known physics" if self._physics else "a Simulator"
        if masks is MaskSource.INFO:
            raise StepwiseOnlyError("the environment's infos hold no masks")
        self._program = _program_of(stacks[0])
        self._observations, actions = Observations(core.observation_space), Actions(core.action_space)
        n_dimensions, noises = self._observations.n_dimensions, (n_envs, len(stacks[0].noises))
        if self._physics:
            usual = (self._physics.n_dimensions, np.float32, spaces.Discrete(self._physics.n_actions))
            if (n_dimensions, core.observation_space.dtype, core.action_space) != usual:
                raise StepwiseOnlyError("the environment's spaces have been changed")
            sizes = self._physics.n_derived + self._physics.n_states, len(self._physics.read_parameters(core))
        else:
            sizes = len(core.state), len(core.parameters)
        super().__init__(stacks, masks, actions.n)
        components = actions.from_indices(np.arange(actions.n)).reshape(actions.n, -1).astype(np.int64)
        self.arrays = Simulators(
            self._program,
            components,
            components - components[0] + np.cumsum(actions.sizes) - actions.sizes,
            np.zeros(actions.sizes.sum(), dtype=bool),
            np.array([self._observations.low, self._observations.high]),
            not self._physics,
            bool(self._observations.whole[0]),
            bool(core.observation_space.dtype == np.float32),
            np.zeros((n_envs, sizes[0])),
            np.zeros((n_envs, sizes[1])),
            np.zeros(n_envs, dtype=np.int64),
            np.zeros((n_envs, n_dimensions)),
            np.zeros((*noises, n_dimensions)),
            np.zeros(noises, dtype=np.int64),
            compile_randomization(stacks, self._physics, self.wrappers.slips.probabilities),
        )
        if not self.is_current():
            raise StepwiseOnlyError("the environments differ in their functions or in the sizes of their vectors")

    def is_current(self) -> bool:
        sizes = (self.arrays.states.shape[1], self.arrays.parameters.shape[1])
        return all(
            _program_of(stack) == self._program
            and (self._physics or (len(stack.core.state), len(stack.core.parameters)) == sizes)
            for stack in self.stacks
        )

    def points(self) -> np.ndarray:
        return self.arrays.points.copy()

    def _load_core(self, env: int, core: Any) -> None:
        arrays = self.arrays
        if self._physics:
            if core.state is None or getattr(core, "steps_beyond_terminated", None) is not None:
                raise StepwiseOnlyError("the environment is waiting for a reset")
            arrays.states[env, self._physics.n_derived :] = core.state
            arrays.parameters[env] = self._physics.read_parameters(core)
        else:
            arrays.states[env], arrays.parameters[env] = core.vectors()
        arrays.generators[env] = generator_address(core.np_random)
        for layer, noise in enumerate(self.stacks[env].noises):
            arrays.noise_scales[env, layer] = np.ravel(noise.scale)
            arrays.noise_generators[env, layer] = generator_address(noise.generator)
        if wrapper := self.stacks[env].randomization:
            load_draws(arrays.randomization, env, wrapper, self._physics, arrays.parameters[env])

    def _store_core(self, env: int, core: Any) -> None:
        core.state = self.arrays.states[env, self._physics.n_derived if self._physics else 0 :].copy()
        if wrapper := self.stacks[env].randomization:
            store_draws(self.arrays.randomization, env, wrapper)

    def explain(self, error: Exception) -> Exception:
        if isinstance(error, IndexError) and not self._physics:
            return self.stacks[0].core.index_error()
        if isinstance(error, OutsideSpaceError):
            try:
                for stack in self.stacks if not self._physics else ():
                    stack.core.observe()
            except ValueError as clearer:
                return clearer
            return self._observations.refuse(self.arrays.points[np.isfinite(self.arrays.points).all(axis=1).argmin()])
        return error


@implements(interface.reset, Simulators)
def _reset(envs: Simulators, env: int) -> None:
    if len(envs.randomization.generators):
        randomize(envs.randomization, env, envs.parameters[env], envs.noise_scales[env])
    run_reset(envs.program, envs.states[env], envs.parameters[env], envs.generators[env])


@implements(interface.step, Simulators)
def _step(envs: Simulators, env: int, action: int) -> tuple[float, bool]:
    state, parameters = envs.states[env], envs.parameters[env]
    reward, terminated = run_step(envs.program, state, envs.actions[action], parameters, envs.generators[env])
    if not abs(reward) <= _LARGEST_REWARD:
        raise ValueError("The Simulator's step gave a reward that is NaN or infinite. It must be a finite float32.")
    if len(envs.randomization.generators):
        count_step(envs.randomization.draws, env, reward)
    return reward, terminated


@inline
def _as_stored(envs: Simulators, value: float) -> float:
    return np.float64(np.float32(value)) if envs.is_single else value


@implements(interface.observe, Simulators)
def _observe(envs: Simulators, env: int, locator: Locator, previous: int) -> int:
    state, point, bounds, is_inside = envs.states[env], envs.points[env], envs.bounds, True
    for entry in range(len(point)):
        point[entry] = _as_stored(envs, state[entry])
    if envs.is_strict:
        for entry in range(len(state)):
            is_inside &= not np.isnan(state[entry])
        for entry in range(len(point)):
            is_inside &= bounds[_LOW, entry] <= point[entry] <= bounds[_HIGH, entry]
            is_inside &= not envs.is_whole or point[entry] == np.floor(point[entry])
        if not is_inside:
            raise OutsideSpaceError
    for layer in range(envs.noise_scales.shape[1]):
        generator = generator_at(envs.noise_generators[env, layer])
        for entry in range(len(point)):
            scale = envs.noise_scales[env, layer, entry]
            noisy = point[entry] + scale * generator.standard_normal()
            if scale > 0:
                point[entry] = _as_stored(envs, min(max(noisy, bounds[_LOW, entry]), bounds[_HIGH, entry]))
    return locate(locator, point, previous)


@implements(interface.copy_point, Simulators)
def _copy_point(envs: Simulators, env: int, point: np.ndarray) -> None:
    for entry in range(envs.points.shape[1]):
        point[entry] = envs.points[env, entry]


@implements(interface.fill_mask, Simulators)
def _fill_mask(envs: Simulators, env: int, masks: np.ndarray) -> None:
    run_legal(envs.program, envs.states[env], envs.parameters[env], envs.flags)
    has_any = False
    for action in range(masks.shape[1]):
        is_legal = True
        for component in range(envs.mask_places.shape[1]):
            is_legal &= envs.flags[np.uint64(envs.mask_places[action, component])]
        masks[env, action] = is_legal
        has_any |= is_legal
    if not has_any:
        raise ValueError("An action mask has no legal action. Every state that is not terminal needs at least one.")
