"""The faults of sensors and actuators in compiled form. Each draws and rounds as its wrapper does."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.kernels.greedy import count_legal, nth_legal
from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.pointers import generator_address, generator_at, integer_below
from sb3_robust.perturbations.actions import ActionSlip, DelayedAction, StuckAction
from sb3_robust.perturbations.actuators import ActionGain, ActionLag, ActionNoise
from sb3_robust.perturbations.observations import DelayedObservation, ObservationBias, ObservationNoise

_NOISE, _BIAS, _GAIN, _SLIP, _STUCK, _LAG, _LATE_ACTION, _LATE_OBSERVATION = range(8)
# Each wrapper's kind, and the attribute that holds its level.
SENSOR_FAULTS: dict[type, tuple[int, str]] = {
    ObservationNoise: (_NOISE, "scale"),
    ObservationBias: (_BIAS, "bias"),
    DelayedObservation: (_LATE_OBSERVATION, "delay"),
}
ACTUATOR_FAULTS: dict[type, tuple[int, str]] = {
    ActionNoise: (_NOISE, "scale"),
    ActionGain: (_GAIN, "gain"),
    ActionSlip: (_SLIP, "probability"),
    StuckAction: (_STUCK, "probability"),
    ActionLag: (_LAG, "time_constant"),
    DelayedAction: (_LATE_ACTION, "delay"),
}
LONGEST_DELAY = 31
_QUEUE = LONGEST_DELAY + 1
_LOW, _HIGH = range(2)


class Faults(NamedTuple):
    """The faults on one side, in the order in which they act on a vector. A discrete action is its index alone."""

    kinds: np.ndarray
    bounds: np.ndarray
    is_single: bool
    """Whether the vector is float32."""
    n_choices: int
    """The number of discrete actions, or 0."""
    vectors: np.ndarray
    """``[env, entry]``: the observation or the action on its way through the faults."""
    levels: np.ndarray
    """``[env, layer, entry]``"""
    generators: np.ndarray
    queues: np.ndarray
    """``[env, layer, slot, entry]``: a ring of the latest vectors."""
    n_queued: np.ndarray
    """``[env, layer]``: how many have gone into it in this episode."""


def kind_of(wrapper: object) -> tuple[int, str]:
    return next(entry for kind, entry in (SENSOR_FAULTS | ACTUATOR_FAULTS).items() if isinstance(wrapper, kind))


class CompiledFaults:
    """
    :param wrappers: For each environment, its faults on one side.
    :param space: That of the vectors which they act on.
    """

    def __init__(self, wrappers: list[list[Any]], space: spaces.Space, is_of_actions: bool) -> None:
        self.wrappers = wrappers
        self._vectors = Observations(space)
        self._choices = None
        if is_of_actions and not isinstance(space, spaces.Box):
            self._choices = Actions(space)
        if self._choices:
            bounds = np.zeros((2, 1))
        else:
            bounds = np.array([self._vectors.low, self._vectors.high])
        shape = (len(wrappers), len(wrappers[0]))
        width = bounds.shape[1]
        self._kinds = [kind_of(wrapper) for wrapper in wrappers[0]]
        self.arrays = Faults(
            np.array([kind for kind, _ in self._kinds], dtype=np.int64),
            bounds,
            bool(space.dtype == np.float32),
            self._choices.n if self._choices else 0,
            np.zeros((len(wrappers), width)),
            np.zeros((*shape, width)),
            np.zeros(shape, dtype=np.int64),
            np.zeros((*shape, _QUEUE, width)),
            np.zeros(shape, dtype=np.int64),
        )

    def load(self, env: int) -> None:
        arrays = self.arrays
        for layer, (wrapper, (kind, level)) in enumerate(zip(self.wrappers[env], self._kinds, strict=True)):
            arrays.levels[env, layer] = np.ravel(getattr(wrapper, level))
            arrays.generators[env, layer] = generator_address(wrapper.generator)
            if kind >= _STUCK:
                arrays.n_queued[env, layer] = len(wrapper.earlier)
                for slot, earlier in enumerate(wrapper.earlier):
                    if self._choices:
                        vector = self._choices.to_indices(earlier)
                    else:
                        vector = np.ravel(earlier)
                    arrays.queues[env, layer, slot] = vector

    def store(self, env: int) -> None:
        for layer, (wrapper, (kind, _)) in enumerate(zip(self.wrappers[env], self._kinds, strict=True)):
            if kind >= _STUCK:
                slots = np.arange(self.arrays.n_queued[env, layer])[-wrapper.earlier.maxlen :] % _QUEUE
                vectors = self.arrays.queues[env, layer, slots]
                wrapper.earlier.clear()
                if self._choices:
                    wrapper.earlier.extend(self._choices.from_indices(vectors[:, 0].astype(np.int64)))
                else:
                    wrapper.earlier.extend(self._vectors.restore(vectors))


@inline
def forget_queues(faults: Faults | None, env: int) -> None:
    if faults is not None:
        for layer in range(len(faults.kinds)):
            faults.n_queued[env, layer] = 0


@inline
def set_level(faults: Faults, env: int, layer: int, only_entry: int, level: float) -> None:
    """:param only_entry: -1 for all."""
    for entry in range(faults.levels.shape[2]):
        if only_entry < 0 or only_entry == entry:
            faults.levels[env, layer, entry] = level


@inline
def _rounded(faults: Faults, value: float) -> float:
    if faults.is_single:
        return np.float64(np.float32(value))
    return value


@inline
def _enqueue(faults: Faults, env: int, layer: int, vector: np.ndarray) -> None:
    for entry in range(len(vector)):
        faults.queues[env, layer, faults.n_queued[env, layer] % _QUEUE, entry] = vector[entry]
    faults.n_queued[env, layer] += 1


@inline
def _recall(faults: Faults, env: int, layer: int, age: int, vector: np.ndarray) -> None:
    for entry in range(len(vector)):
        vector[entry] = faults.queues[env, layer, (faults.n_queued[env, layer] - 1 - age) % _QUEUE, entry]


@inline
def _distort(faults: Faults, env: int, layer: int, vector: np.ndarray) -> None:
    kind = faults.kinds[layer]
    generator = generator_at(faults.generators[env, layer])
    levels = faults.levels[env, layer]
    for entry in range(len(vector)):
        if kind == _GAIN:
            wrong = levels[entry] * vector[entry]
        else:
            wrong = vector[entry] + levels[entry] * (generator.standard_normal() if kind == _NOISE else 1.0)
        low = faults.bounds[_LOW, entry]
        high = faults.bounds[_HIGH, entry]
        if low <= vector[entry] <= high:
            wrong = min(max(wrong, low), high)
        if levels[entry] != (1 if kind == _GAIN else 0):
            vector[entry] = _rounded(faults, wrong)


@inline
def _lag(faults: Faults, env: int, layer: int, vector: np.ndarray) -> None:
    n_queued = faults.n_queued[env, layer]
    for entry in range(len(vector) if n_queued else 0):
        before = faults.queues[env, layer, (n_queued - 1) % _QUEUE, entry]
        kept_share = math.exp(-1 / faults.levels[env, layer, entry])
        vector[entry] = _rounded(faults, vector[entry] + kept_share * (before - vector[entry]))
    _enqueue(faults, env, layer, vector)


@inline
def _slip(faults: Faults, env: int, masks: np.ndarray | None, generator: np.random.Generator) -> None:
    vector = faults.vectors[env]
    if faults.n_choices:
        vector[0] = nth_legal(masks, env, integer_below(generator, count_legal(masks, env, faults.n_choices)))
        return
    for entry in range(len(vector)):
        low = faults.bounds[_LOW, entry]
        high = faults.bounds[_HIGH, entry]
        vector[entry] = _rounded(faults, low + (high - low) * generator.random())


@inline
def apply_faults(faults: Faults, env: int, masks: np.ndarray | None) -> None:
    """Change an environment's row of ``vectors`` in place."""
    vector = faults.vectors[env]
    for layer in range(len(faults.kinds)):
        kind = faults.kinds[layer]
        level = faults.levels[env, layer, 0]
        generator = generator_at(faults.generators[env, layer])
        if kind < _SLIP:
            _distort(faults, env, layer, vector)
        elif kind == _SLIP:
            if generator.random() < level:
                _slip(faults, env, masks, generator)
        elif kind == _STUCK:
            if generator.random() < level and faults.n_queued[env, layer]:
                _recall(faults, env, layer, 0, vector)
            _enqueue(faults, env, layer, vector)
        elif kind == _LAG:
            _lag(faults, env, layer, vector)
        else:
            _enqueue(faults, env, layer, vector)
            if faults.n_queued[env, layer] > level or kind == _LATE_OBSERVATION:
                _recall(faults, env, layer, min(int(level), faults.n_queued[env, layer] - 1), vector)


@inline
def action_played(actuators: Faults | None, env: int, action: int, masks: np.ndarray | None) -> int:
    """The index that comes out of the faults. An action from a Box has the index 0, and is changed in ``vectors``."""
    if actuators is None:  # A test of its own, so that numba drops the rest for None.
        return action
    if len(actuators.kinds) == 0:
        return action
    if actuators.n_choices:
        actuators.vectors[env, 0] = action
    apply_faults(actuators, env, masks)
    if actuators.n_choices:
        return int(actuators.vectors[env, 0])
    return 0
