"""Decides whether compiled code can stand in for an environment's wrappers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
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
from sb3_robust.perturbations.push import Push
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
    """The environment itself or, among Python environments, the outermost layer that steps in Python."""
    push: Push | None = None
    counting: tuple[DomainRandomization, ...] = ()
    """The randomizations of a Python environment that lie outside ``core``, and so do not see its steps."""


def _check_core(core: gym.Env) -> None:
    name = type(core).__name__
    if not isinstance(core, _CORES):
        raise StepwiseOnlyError(f"{name} has no transition table, and is no Simulator or known physics")
    if type(core) not in _CORES:
        raise StepwiseOnlyError(f"{name} is a subclass of an environment, and may behave otherwise")
    if core.render_mode == "human":
        raise StepwiseOnlyError("the environment renders every step")


def _check_masks(env: gym.Env, stack: Stack, masks: MaskSource | None) -> None:
    core = stack.core
    if isinstance(core, TableEnv):
        has_masks = core.has_illegal_actions
    else:
        has_masks = hasattr(core, "action_masks")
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
    monitor = None
    clocks = []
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


def _can_be_compiled(fault: object, randomizations: list[DomainRandomization]) -> bool:
    """Of a fault of a Python environment."""
    if isinstance(fault, ActionPerturbation) and (fault.use_masking or fault.has_wrapper_attr("action_masks")):
        return False
    delays = [getattr(fault, "delay", 0)]
    for each in randomizations if getattr(fault, "has_whole_levels", False) else ():
        delays += [each.checked_ranges[target.place].high for target in each.targets if target.thing is fault]
    return max(delays) <= LONGEST_DELAY


def read_python_stack(env: gym.Env) -> Stack:
    """The outer layers that compiled code stands in for. The first other one, and all inside it, step in Python."""
    randomizations = randomizations_in(env)
    for each in randomizations:
        each.adopt_edited_ranges()
    stack = Stack(None, [], [], [], None, [], env.unwrapped)
    for layer in layers_of(env)[:-1]:
        has_same_spaces = layer.observation_space is layer.env.observation_space
        is_plain = has_same_spaces and layer.action_space is layer.env.action_space and not has_own_methods(layer)
        is_ours = is_plain and isinstance(layer, Perturbation) and layer.is_as_written()
        if is_plain and type(layer) is Monitor and stack.monitor is None and not stack.clocks:
            if layer.info_keywords or layer.reset_keywords or not layer.allow_early_resets:
                return stack._replace(core=layer)
            stack = stack._replace(monitor=layer)
        elif is_plain and class_path(layer) in TIME_LIMITS:
            stack.clocks.append(layer)
        elif is_ours and isinstance(layer, DomainRandomization):
            stack = stack._replace(counting=(*stack.counting, layer))
        elif is_ours and isinstance(layer, Push) and stack.push is None:
            stack = stack._replace(push=layer)
        elif is_ours and isinstance(layer, tuple(ACTUATOR_FAULTS)) and _can_be_compiled(layer, randomizations):
            stack.actuators.append(layer)
        elif is_ours and isinstance(layer, tuple(SENSOR_FAULTS)) and _can_be_compiled(layer, randomizations):
            stack.sensors.insert(0, layer)
        elif not (is_ours and isinstance(layer, Setting)) and not (is_plain and class_path(layer) in CHECKERS):
            return stack._replace(core=layer)
    return stack


def read_python_stacks(envs: Sequence[gym.Env]) -> list[Stack]:
    plain = spaces.Box | spaces.Discrete | spaces.MultiDiscrete
    if not (isinstance(envs[0].observation_space, plain) and isinstance(envs[0].action_space, plain)):
        raise StepwiseOnlyError("only Box, Discrete and MultiDiscrete observations and actions are compiled")
    if isinstance(envs[0].action_space, spaces.Box) and envs[0].action_space.dtype not in (np.float32, np.float64):
        raise StepwiseOnlyError(f"the actions are a Box of {envs[0].action_space.dtype}")
    stacks = [read_python_stack(env) for env in envs]
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise StepwiseOnlyError("one environment is listed twice")
    outlines = set()
    for env, stack in zip(envs, stacks, strict=True):
        names = tuple(each.name for randomization in randomizations_in(env) for each in randomization.checked_ranges)
        outlines.add((tuple(map(kind_of, stack.actuators)), tuple(map(kind_of, stack.sensors)), names))
    if len(outlines) > 1:
        raise StepwiseOnlyError("the environments differ in their perturbations")
    return stacks
