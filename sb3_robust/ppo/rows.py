"""In kernels: the row that a network sees, and an action's way into an environment. It mirrors ``HistoryPolicy``."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_robust.compiled import interface as compiled_envs
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.simulators import CompiledSimulators, Simulators, sense
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.kernels.jit import inline
from sb3_robust.perturbations.draws import standard_position
from sb3_robust.ppo.network import Head
from sb3_robust.ppo.policy import action_scales
from sb3_robust.ppo.quick_update import why_no_plain_mlp

_LOW, _HIGH = range(2)


class Layout(NamedTuple):
    n_values: np.ndarray
    """For each coordinate of a discrete observation, the length of its one-hot code. It is empty for a Box."""
    n_features: int
    history: int
    action_scales: np.ndarray
    n_ranges: int

    @staticmethod
    def of(policy: Any, envs: CompiledEnvs) -> "Layout":
        """Or a ``StepwiseOnlyError``, if kernels cannot play the policy in these environments."""
        if reason := why_no_plain_mlp(policy):
            raise StepwiseOnlyError(reason)
        if not isinstance(envs, CompiledSimulators):
            raise StepwiseOnlyError("networks are compiled on Simulators and known physics, not on tables")
        if np.any(getattr(policy.action_space, "start", 0)):
            raise StepwiseOnlyError("the actions do not start at 0")
        space = policy.observation_space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and not np.any(space.start):
            n_values = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        elif isinstance(space, spaces.Box) and space.dtype != np.uint8:
            n_values = np.zeros(0, np.int64)
        else:
            raise StepwiseOnlyError(f"observations from {space} are not compiled")
        history, n_ranges = getattr(policy, "history", 0), getattr(policy, "n_ranges", 0)
        return Layout(n_values, int(policy.features_dim), history, action_scales(policy.action_space), n_ranges)

    @property
    def width(self) -> int:
        return self.n_features + self.history * (self.n_features + len(self.action_scales)) + self.n_ranges


class Scale(NamedTuple):
    """How observations are normalised. Zeros, ones and infinity leave them as they are."""

    means: np.ndarray
    deviations: np.ndarray
    limit: float

    @staticmethod
    def none(n_dimensions: int) -> "Scale":
        return Scale(np.zeros(n_dimensions), np.ones(n_dimensions), np.inf)


@inline
def _write_one_hot(values: np.ndarray, n_values: np.ndarray, codes: np.ndarray) -> None:
    first = 0
    for entry in range(len(n_values)):
        for value in range(n_values[entry]):
            codes[first + value] = value == values[entry]
        first += n_values[entry]


@inline
def write_observation(layout: Layout, scale: Scale, point: np.ndarray, row: np.ndarray) -> None:
    if len(layout.n_values):
        _write_one_hot(point, layout.n_values, row)
    else:
        for entry in range(len(point)):
            score = (point[entry] - scale.means[entry]) / scale.deviations[entry]
            row[entry] = min(max(score, -scale.limit), scale.limit)


@inline
def start_past(layout: Layout, envs: Simulators, env: int, row: np.ndarray) -> None:
    """Fill the rest of an episode's first row."""
    first_action, first_range = (layout.history + 1) * layout.n_features, len(row) - layout.n_ranges
    for entry in range(layout.n_features, first_range):
        row[entry] = row[entry - layout.n_features] if entry < first_action else 0
    for name in range(layout.n_ranges):
        row[first_range + name] = standard_position(envs.randomization.draws, env, name)


@inline
def _clipped(envs: Simulators, action: np.ndarray, entry: int) -> float:
    return min(max(action[entry], envs.actuators.bounds[_LOW, entry]), envs.actuators.bounds[_HIGH, entry])


@inline
def carry_past(
    layout: Layout, envs: Simulators, head: Head, before: np.ndarray, action: np.ndarray, row: np.ndarray
) -> None:
    """Fill all of a row but its observation, from the row before and the agent's action there. The two may be one."""
    first_action, first_range = (layout.history + 1) * layout.n_features, len(row) - layout.n_ranges
    for entry in range(len(row) - 1, layout.n_features - 1, -1):
        shift = 0 if entry >= first_range else len(layout.action_scales) if entry >= first_action else layout.n_features
        row[entry] = before[max(entry - shift, 0)]
    if layout.history:
        _write_one_hot(action, head.n_choices, row[first_action:])
        for entry in range(len(head.log_std)):
            row[first_action + entry] = np.float32(_clipped(envs, action, entry)) / layout.action_scales[entry]


@inline
def play(envs: Simulators, env: int, head: Head, action: np.ndarray) -> tuple[float, bool]:
    """Make a step, and look at the environment. Return the reward, and whether it terminated."""
    index = 0
    for entry in range(len(head.n_choices)):
        index = index * head.n_choices[entry] + int(action[entry])
    for entry in range(len(head.log_std)):
        envs.actuators.vectors[env, entry] = _clipped(envs, action, entry)
    reward, terminated = compiled_envs.step(envs, env, index, None)
    sense(envs, env)
    return reward, terminated
