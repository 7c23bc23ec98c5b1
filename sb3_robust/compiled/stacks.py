"""Decides whether compiled code can stand in for an environment's wrappers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from sb3_robust.common.classes import class_path, has_own_methods
from sb3_robust.compiled.faults import ACTUATOR_FAULTS, LONGEST_DELAY, SENSOR_FAULTS, kind_of
from sb3_robust.compiled.physics import PHYSICS
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.envs.perturbation import ActionPerturbation, Perturbation
from sb3_robust.envs.simulator import Simulator
from sb3_robust.envs.table_env import TABLE_ENVS, TableEnv
from sb3_robust.envs.wrappers import CHECKERS, TIME_LIMITS, is_time_limit, layers_of
from sb3_robust.perturbations.actions import ActionSlip
from sb3_robust.perturbations.parameters.keywords import Keyword
from sb3_robust.perturbations.randomization import DomainRandomization, randomizations_in
from sb3_robust.perturbations.setting import Setting, Target

_COMPILED = (*SENSOR_FAULTS, *ACTUATOR_FAULTS, Setting)
_CORES: Any = (*TABLE_ENVS, *PHYSICS, Simulator)


class StepwiseOnlyError(Exception):
    """Its text is the reason."""


class Stack(NamedTuple):
    """The layers of one environment that keep state or draw numbers, in the order in which they act."""

    monitor: Monitor | None
    clocks: list[Any]
    actuators: list[Any]
    sensors: list[Any]
    randomization: Any
    """The DomainRandomization, or None."""
    targets: list[Target]
    """What that draws. New ranges make new targets, and so another stack."""
    core: Any


def _check_core(core: Any) -> None:
    name = type(core).__name__
    if not isinstance(core, _CORES):
        raise StepwiseOnlyError(f"{name} has no transition table, and is no Simulator or known physics")
    if type(core) not in _CORES:
        raise StepwiseOnlyError(f"{name} is a subclass of an environment, and may behave otherwise")
    if core.render_mode == "human":
        raise StepwiseOnlyError("the environment renders every step")


def _check_masks(env: gym.Env, stack: Stack, masks: MaskSource | None) -> None:
    core = stack.core
    has_masks = core.has_illegal_actions if isinstance(core, TableEnv) else hasattr(core, "action_masks")
    if masks is MaskSource.METHOD:
        if getattr(env.get_wrapper_attr("action_masks"), "__self__", None) is not core or "action_masks" in vars(core):
            raise StepwiseOnlyError("action_masks() has been added or replaced")
    elif has_masks:
        raise StepwiseOnlyError("the environment has illegal actions, and the model does not read them")
    # A fault that reads no masks has use_masking=False, and one that reads the infos has True.
    for fault in stack.actuators:
        if isinstance(fault, ActionPerturbation) and fault.use_masking not in (None, masks is not None):
            raise StepwiseOnlyError(f"{type(fault).__name__} and the model differ in use_masking")


def _check_faults(stack: Stack, masks: MaskSource | None) -> None:
    for fault in stack.actuators + stack.sensors:
        name = type(fault).__name__
        if fault in stack.sensors and isinstance(stack.core, TABLE_ENVS):
            raise StepwiseOnlyError(f"{name} is not compiled for a table")
        if fault in stack.actuators and not isinstance(fault, ActionSlip) and masks is not None:
            raise StepwiseOnlyError(f"{name} is not compiled where some actions are illegal")
        if fault.has_whole_levels:
            drawn = stack.randomization.targets if stack.randomization else []
            delays = [
                stack.randomization.checked_ranges[target.place].high for target in drawn if target.thing is fault
            ]
            if max([fault.delay, *delays]) > LONGEST_DELAY:
                raise StepwiseOnlyError(f"{name} is compiled only up to {LONGEST_DELAY} steps")


def _read_stack(env: gym.Env, masks: MaskSource | None) -> Stack:
    for each in randomizations_in(env):
        each.adopt_edited_ranges()
    layers = layers_of(env)
    monitor, clocks = None, []
    perturbations: list[Any] = []
    for layer in layers:
        name = type(layer).__name__
        if has_own_methods(layer):
            raise StepwiseOnlyError(f"{name} has had its step, its reset or another method replaced")
        if layer is layers[-1]:
            _check_core(layer)
            if is_time_limit(layer):
                clocks.append(layer)
        elif type(layer) is Monitor and monitor is None and not clocks:
            if layer.info_keywords or layer.reset_keywords:
                raise StepwiseOnlyError("Monitor records extra keywords")
            monitor = layer
        elif class_path(layer) in TIME_LIMITS:
            clocks.append(layer)
        elif isinstance(layer, Perturbation) and isinstance(layer, _COMPILED) and layer.is_as_written():
            perturbations.append(layer)
        elif class_path(layer) not in CHECKERS:
            raise StepwiseOnlyError(f"the wrapper {name} is not part of the standard Monitor(TimeLimit(env))")
    randomizations = [each for each in perturbations if isinstance(each, DomainRandomization)]
    randomization = randomizations[0] if randomizations else None
    if len(randomizations) > 1 or (randomization and isinstance(layers[-1], TABLE_ENVS)):
        raise StepwiseOnlyError("only a single DomainRandomization of a Simulator or of known physics is compiled")
    actuators = [each for each in perturbations if isinstance(each, tuple(ACTUATOR_FAULTS))]
    sensors = [each for each in reversed(perturbations) if isinstance(each, tuple(SENSOR_FAULTS))]
    targets = list(randomization.targets) if randomization else []
    stack = Stack(monitor, clocks, actuators, sensors, randomization, targets, layers[-1])
    for target in targets:
        if isinstance(target.thing, Keyword):
            raise StepwiseOnlyError(f"the environment is made again for each draw of {target.name}")
    _check_faults(stack, masks)
    if env.observation_space is not stack.core.observation_space or env.action_space is not stack.core.action_space:
        raise StepwiseOnlyError("a wrapper has spaces of its own")
    _check_masks(env, stack, masks)
    return stack


def read_stacks(envs: Sequence[gym.Env], masks: MaskSource | None) -> list[Stack]:
    stacks = [_read_stack(env, masks) for env in envs]
    if len({id(stack.core) for stack in stacks}) < len(stacks):
        raise StepwiseOnlyError("one environment is listed twice")

    def outline(stack: Stack) -> tuple[Any, ...]:
        core = stack.core
        kind = isinstance(core, TABLE_ENVS) or type(core)
        n_ranges = stack.randomization and (len(stack.randomization.checked_ranges), len(stack.randomization.targets))
        faults = [*map(kind_of, stack.actuators)], [*map(kind_of, stack.sensors)]
        return kind, faults, n_ranges, core.observation_space, core.action_space

    first = outline(stacks[0])
    if any(outline(stack) != first for stack in stacks[1:]):
        raise StepwiseOnlyError("the environments differ in their kinds, spaces or perturbations")
    return stacks
