"""Simulators and the classic physics in compiled form. Their functions get each environment's own generator."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.compiled import interface
from sb3_robust.compiled.exchange import GOES_ON, TERMINATED, Exchange, count_step_on_clock
from sb3_robust.compiled.faults import CompiledFaults, Faults, action_played, apply_faults, forget_queues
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
from sb3_robust.envs.program import DivergedError, Program, is_sound, run_legal, run_reset, run_step
from sb3_robust.envs.simulator import Simulator
from sb3_robust.kernels.encoders import Locator, OutsideSpaceError, locate
from sb3_robust.kernels.jit import implements, inline, kernel
from sb3_robust.kernels.pointers import generator_address
from sb3_robust.perturbations.draws import Draws, count_step, standard_position

_LARGEST_REWARD = float(np.finfo(np.float32).max)
_MOST_ACTIONS = 1 << 20
_LOW, _HIGH = range(2)


class Simulators(NamedTuple):
    """The arrays from ``states`` on have a row for each environment."""

    program: Program
    actions: np.ndarray
    """The components of each discrete action. For a Box it has one empty row."""
    mask_places: np.ndarray
    """Where each of those stands in what ``legal`` fills."""
    flags: np.ndarray
    """Scratch for ``legal``."""
    is_strict: bool
    """Whether an observation out of bounds is an error. Gymnasium's physics may leave theirs."""
    is_whole: bool
    states: np.ndarray
    parameters: np.ndarray
    generators: np.ndarray
    actuators: Faults
    sensors: Faults
    """Its ``vectors`` are the latest observations."""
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


def _numbering_of(space: spaces.Space) -> tuple[np.ndarray, np.ndarray, int]:
    """Each discrete action's components, where they stand in a mask, and the length of that."""
    if isinstance(space, spaces.Box):
        if space.dtype not in (np.float32, np.float64):
            raise StepwiseOnlyError(f"the actions are a Box of {space.dtype}")
        return np.zeros((1, 0), dtype=np.int64), np.zeros((1, 0), dtype=np.int64), 0
    actions = Actions(space)
    if actions.n > _MOST_ACTIONS:
        raise StepwiseOnlyError(f"there are more than {_MOST_ACTIONS:,} actions")
    components = actions.from_indices(np.arange(actions.n)).reshape(actions.n, -1).astype(np.int64)
    return components, components - components[0] + np.cumsum(actions.sizes) - actions.sizes, int(actions.sizes.sum())


class CompiledSimulators(interface.CompiledEnvs):
    def __init__(self, stacks: list[Stack], masks: MaskSource | None) -> None:
        core = stacks[0].core
        n_envs = len(stacks)
        self._physics = PHYSICS.get(type(core))
        self.kind = "known physics" if self._physics else "a Simulator"
        if masks is MaskSource.INFO:
            raise StepwiseOnlyError("the environment's infos hold no masks")
        self._program = _program_of(stacks[0])
        self._observations = Observations(core.observation_space)
        n_dimensions = self._observations.n_dimensions
        if self._physics:
            usual = (self._physics.n_dimensions, np.float32, spaces.Discrete(self._physics.n_actions))
            if (n_dimensions, core.observation_space.dtype, core.action_space) != usual:
                raise StepwiseOnlyError("the environment's spaces have been changed")
            sizes = self._physics.n_derived + self._physics.n_states, len(self._physics.read_parameters(core))
        else:
            sizes = len(core.state), len(core.parameters)
        components, mask_places, n_flags = _numbering_of(core.action_space)
        super().__init__(stacks, masks, len(components))
        self._sensors = CompiledFaults([stack.sensors for stack in stacks], core.observation_space, False)
        self.arrays = Simulators(
            self._program,
            components,
            mask_places,
            np.zeros(n_flags, dtype=bool),
            not self._physics,
            bool(self._observations.whole[0]),
            np.zeros((n_envs, sizes[0])),
            np.zeros((n_envs, sizes[1])),
            np.zeros(n_envs, dtype=np.int64),
            self._actuators.arrays,
            self._sensors.arrays,
            compile_randomization(stacks, self._physics),
        )
        if stacks[0].randomization:
            ranges = stacks[0].randomization.checked_ranges
        else:
            ranges = []
        self.range_names = [each.name for each in ranges]
        self.exchange = Exchange.between(self._actuators.arrays, self._sensors.arrays, len(ranges))
        if not self.is_current():
            raise StepwiseOnlyError("the environments differ in their functions or in the sizes of their vectors")

    def is_current(self) -> bool:
        sizes = (self.arrays.states.shape[1], self.arrays.parameters.shape[1])
        return all(
            _program_of(stack) == self._program
            and (self._physics or (len(stack.core.state), len(stack.core.parameters)) == sizes)
            for stack in self.stacks
        )

    @property
    def draws(self) -> Draws:
        return self.arrays.randomization.draws

    def load(self) -> None:
        super().load()
        if self.range_names:
            _find_all_positions(self.draws, self.exchange.positions)

    def points(self) -> np.ndarray:
        return self.arrays.sensors.vectors.copy()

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
        self._sensors.load(env)
        if self.stacks[env].randomization:
            load_draws(arrays.randomization, env, self.stacks[env].randomization, self._physics, arrays.parameters[env])

    def _store_core(self, env: int, core: Any) -> None:
        core.state = self.arrays.states[env, self._physics.n_derived if self._physics else 0 :].copy()
        if self.stacks[env].randomization:
            store_draws(self.arrays.randomization, env, self.stacks[env].randomization)
        self._sensors.store(env)

    def explain(self, error: Exception) -> Exception:
        if isinstance(error, IndexError) and not self._physics:
            return self.stacks[0].core.index_error()
        if isinstance(error, OutsideSpaceError):
            try:
                for stack in self.stacks if not self._physics else ():
                    stack.core.observe()
            except ValueError as clearer:
                return clearer
            points = self.points()
            is_finite = np.isfinite(points).all(axis=1)
            refusal = self._observations.refuse(points[is_finite.argmin()])
            if is_finite.all():
                return refusal
            return DivergedError(str(refusal))
        return error


@implements(interface.reset, Simulators)
def _reset(envs: Simulators, env: int) -> None:
    if len(envs.randomization.generators):
        randomize(envs.randomization, env, envs.parameters[env], envs.actuators, envs.sensors)
    forget_queues(envs.actuators, env)
    forget_queues(envs.sensors, env)
    run_reset(envs.program, envs.states[env], envs.parameters[env], envs.generators[env])


@implements(interface.step, Simulators)
def _step(envs: Simulators, env: int, action: int, masks: np.ndarray | None) -> tuple[float, bool]:
    components = envs.actions[action_played(envs.actuators, env, action, masks)]
    state = envs.states[env]
    command = envs.actuators.vectors[env]
    parameters = envs.parameters[env]
    reward, terminated = run_step(envs.program, state, components, command, parameters, envs.generators[env])
    if not abs(reward) <= _LARGEST_REWARD:
        raise DivergedError("The Simulator's step gave a reward that is NaN or infinite. It must be a finite float32.")
    if len(envs.randomization.generators):
        count_step(envs.randomization.draws, env, reward)
    return reward, terminated


@inline
def sense(envs: Simulators, env: int) -> None:
    """Look at an environment once, and leave the observation in its row of ``sensors.vectors``."""
    state = envs.states[env]
    point = envs.sensors.vectors[env]
    bounds = envs.sensors.bounds
    for entry in range(len(point)):
        if envs.sensors.is_single:
            point[entry] = np.float32(state[entry])
        else:
            point[entry] = state[entry]
    if envs.is_strict and not is_sound(state, point, bounds[_LOW], bounds[_HIGH], envs.is_whole):
        raise OutsideSpaceError
    apply_faults(envs.sensors, env, None)


@inline
def _find_positions(draws: Draws, env: int, positions: np.ndarray) -> None:
    for name in range(positions.shape[1]):
        positions[env, name] = standard_position(draws, env, name)


@kernel
def _find_all_positions(draws: Draws, positions: np.ndarray) -> None:
    for env in range(len(positions)):
        _find_positions(draws, env, positions)


@inline
def play_action(envs: Simulators, env: int) -> tuple[float, bool]:
    """Make a step with the action in ``actuators.vectors``, and look at the environment."""
    index = 0
    if envs.actuators.n_choices:
        index = int(envs.actuators.vectors[env, 0])
    reward, terminated = interface.step(envs, env, index, None)
    sense(envs, env)
    return reward, terminated


@inline
def step_all(envs: Simulators, clocks: np.ndarray, exchange: Exchange) -> None:
    """What ``DummyVecEnv.step`` does."""
    for env in range(len(clocks)):
        reward, terminated = play_action(envs, env)
        exchange.rewards[env] = reward
        exchange.endings[env] = TERMINATED if terminated else GOES_ON
        if count_step_on_clock(exchange, clocks, env):
            interface.reset(envs, env)
            sense(envs, env)
            _find_positions(envs.randomization.draws, env, exchange.positions)


@implements(interface.observe, Simulators)
def _observe(envs: Simulators, env: int, locator: Locator, previous: int) -> int:
    sense(envs, env)
    return locate(locator, envs.sensors.vectors[env], previous)


@implements(interface.copy_point, Simulators)
def _copy_point(envs: Simulators, env: int, point: np.ndarray) -> None:
    for entry in range(envs.sensors.vectors.shape[1]):
        point[entry] = envs.sensors.vectors[env, entry]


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
