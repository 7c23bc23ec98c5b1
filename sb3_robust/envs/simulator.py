"""A Gymnasium environment from two plain functions, which this package's learners run compiled."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.common.masks import draw_legal, parse_masks
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs import program
from sb3_robust.envs.numba_streams import numba_streams, seed_numba_streams, set_numba_streams
from sb3_robust.envs.program import DivergedError, Program
from sb3_robust.envs.simulator_checks import TrialStep, check_trial, warn_once_of_python
from sb3_robust.kernels.pointers import CompileError, address_of, compile_users, generator_address

# A grid makes hundreds of Simulators from the same functions.
_TRIED: set[Program] = set()
_FAILURES: dict[tuple[object, ...], tuple[list[type], str]] = {}
# A parameter with one of these names is reached only through the dict.
_OWN_ATTRIBUTES = ("state", "parameters", "observations", "actions", "max_episode_steps", "elapsed_steps")
_NO_COMPONENTS = np.zeros(0, dtype=np.int64)
_NO_VECTOR = np.zeros(0)


class Simulator(gym.Env):
    """
    A Gymnasium environment from two plain functions, which numba compiles.

    :param reset: ``reset(state, parameters, rng)`` fills ``state``, a float64 vector that arrives as zeros.
    :param step: ``step(state, action, parameters, rng)`` changes ``state``, and returns ``reward, terminated``.
    :param observation_space: Discrete, MultiDiscrete or Box. The observation is the first entries of the state.
    :param action_space: Discrete; MultiDiscrete, whose actions arrive as int64 vectors; or Box, whose actions arrive
        as flat float64 vectors.
    :param parameters: Numbers by name. They arrive as a vector in this order, and ``ParameterShift`` knows the names.
    :param max_episode_steps: The time limit, if there is one.
    :param legal: ``legal(state, parameters, mask)`` sets the legal actions to True in ``mask``, which arrives as False.
    :param state_size: The length of the state, if it has hidden entries after the observation's.
    :ivar state: The state now.
    :ivar parameters: A dict, whose values may be changed at any time. Each is also an attribute of its own name.
    :ivar whole_parameters: The names of those that were given as ints.
    """

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        parameters: Mapping[str, float] | None = None,
        max_episode_steps: int | None = None,
        legal: Callable[..., None] | None = None,
        state_size: int | None = None,
    ) -> None:
        if not (callable(reset) and callable(step) and (legal is None or callable(legal))):
            raise TypeError("A Simulator takes the functions reset and step first, and then the two spaces.")
        is_known = isinstance(observation_space, spaces.Discrete | spaces.MultiDiscrete | spaces.Box)
        if not is_known or observation_space.dtype == np.float16:
            raise ValueError(f"A Simulator's observations are Discrete, MultiDiscrete or Box, not {observation_space}.")
        if not isinstance(parameters, Mapping | None):
            raise TypeError(f"parameters must be a dict from names to numbers, not {parameters!r:.60}.")
        self.observation_space = observation_space
        self.action_space = action_space
        self.observations = Observations(observation_space)
        if not isinstance(action_space, spaces.Box):
            self.actions = Actions(action_space)
        elif legal is not None:
            raise ValueError("legal needs Discrete or MultiDiscrete actions. With a Box, clip the action in step.")
        self.parameters = {name: _parameter(name, value) for name, value in (parameters or {}).items()}
        self.whole_parameters = {name for name, value in (parameters or {}).items() if _is_count(value)}
        if max_episode_steps is not None:
            max_episode_steps = validation.whole_number("max_episode_steps", max_episode_steps)
        self.max_episode_steps = max_episode_steps
        self.elapsed_steps = 0
        least = self.observations.n_dimensions
        if state_size is None:
            size = least
        else:
            size = validation.whole_number("state_size", state_size, least)
        validation.check_size("The state", size, "Use a smaller state_size.")
        self.state = np.zeros(size)
        self._state_size = size
        self._functions = (reset, step, legal)
        self._names = tuple(self.parameters)
        if isinstance(self.program, str):
            warn_once_of_python(self.program)
        elif self.program not in _TRIED:  # Only functions that compile are sure to have no side effects.
            streams = numba_streams()
            check_trial(self._trial, reset, step, self.vectors()[1])
            set_numba_streams(streams)
            _TRIED.add(self.program)
            self.state = np.zeros(size)
            self.elapsed_steps = 0
            self._np_random = None
            self._np_random_seed = None

    def _trial(self) -> Iterator[TrialStep]:
        """A seeded run with random legal actions."""
        rng = np.random.default_rng(0)
        is_over = True
        self.np_random = rng
        while True:
            if is_over:
                Simulator.reset(self)
            before = self.state.copy()
            _, reward, terminated, truncated, _ = Simulator.step(self, self._random_action(rng))
            is_over = terminated or truncated
            yield TrialStep(before.tolist(), self.state.tolist(), reward, terminated)

    def _random_action(self, rng: np.random.Generator) -> np.ndarray:
        space = self.action_space
        if isinstance(space, spaces.Box):
            return np.clip(rng.normal(size=space.shape), space.low, space.high)
        if self._functions[2]:
            legal = self._action_masks()
        else:
            legal = np.ones(self.actions.n)
        return self.actions.from_indices(draw_legal(parse_masks(legal, self.actions, 1), rng.random(1)))[0]

    @cached_property
    def program(self) -> Program | str:
        """:return: The compiled functions, or the reason that there are none."""
        return compile_program(*self._functions, program.form_of(self.action_space))

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """:return: Those of the parameters, in the order of their vector."""
        return self._names

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_names", ()):
            return self.parameters[name]
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_names", ()) and name not in _OWN_ATTRIBUTES and not hasattr(type(self), name):
            self.parameters[name] = _parameter(name, value)
            vars(self).pop(name, None)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "program"}
        return state | {"_functions": cloudpickle.dumps(self._functions)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _functions=cloudpickle.loads(state["_functions"]))

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """:return: The state and the parameters, as the functions get them."""
        self.state = np.require(self.state, np.float64, ["C", "W"])
        if self.state.shape != (self._state_size,):
            raise ValueError(f"The Simulator's state must have shape ({self._state_size},), not {self.state.shape}.")
        if self.parameters.keys() != set(self._names):
            raise ValueError(f"The Simulator's parameters must stay {list(self._names)}, not {list(self.parameters)}.")
        parameters = np.array([self.parameters[name] for name in self._names], dtype=np.float64)
        parameters.flags.writeable = False
        return self.state, parameters

    def index_error(self) -> IndexError:
        """:return: The error to raise when one of the functions has used an index out of range."""
        is_box = isinstance(self.action_space, spaces.Box)
        if is_box:
            last = f"action {np.prod(self.action_space.shape or 1)}"
        else:
            last = f"mask {self.actions.sizes.sum()}"
        return IndexError(
            f"One of the Simulator's functions used an index out of range. The state has {self._state_size} entries "
            f"(see state_size), the parameters {len(self.parameters)}, and the {last}. "
            "All three are vectors, which take positions and not names. The state holds floats, so as an index "
            "write int(state[0])."
        )

    def _call(self, compiled: Callable[[Program], Any], plain: Callable[[], Any]) -> Any:
        try:
            if isinstance(self.program, str):
                return plain()
            return compiled(self.program)
        except IndexError as error:
            raise self.index_error() from error

    def observe(self) -> np.ndarray | int:
        """:return: The observation now, once it is known to lie in the space."""
        space = self.observation_space
        observations = self.observations
        point = self.state[: observations.n_dimensions]
        if space.dtype == np.float32:
            point = point.astype(np.float32)
        if not program.is_sound_once(
            self.state, point, observations.low, observations.high, bool(observations.whole[0])
        ):
            if np.isnan(self.state).any():
                raise DivergedError(f"The Simulator's state {self.state.tolist()} holds NaN. Check reset and step.")
            if np.isinf(point).any():
                raise DivergedError(str(observations.refuse(point)))
            raise observations.refuse(point)
        if isinstance(space, spaces.Discrete):
            return int(point[0])
        return point.astype(space.dtype).reshape(space.shape)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """
        Start an episode.

        :param seed: Seeds ``rng``, and the ``np.random`` and ``random`` of compiled functions.
        :param options: Ignored.
        :return: The first observation, and an empty info.
        """
        super().reset(seed=seed)
        if seed is not None:
            seed_numba_streams(seed)
        self.state = np.zeros(self._state_size)
        self.elapsed_steps = 0
        (state, parameters) = self.vectors()
        rng = self.np_random
        result = self._call(
            lambda compiled: program.reset_once(compiled.reset, state, parameters, generator_address(rng)),
            lambda: self._functions[0](state, parameters, rng),
        )
        if result is not None:
            raise ValueError("The Simulator's reset must fill state in place, and return nothing.")
        return self.observe(), {}

    def _checked_action(self, action: ArrayLike) -> np.ndarray:
        """As a new flat vector."""
        space = self.action_space
        vector = np.ravel(action)
        if isinstance(space, spaces.Box):
            vector, low, high = (each.astype(np.float64).ravel() for each in (vector, space.low, space.high))
            is_inside = len(vector) == len(low) and program.clip_rounding(vector, low, high)
        else:
            vector = vector.astype(np.int64)
            is_inside = self.actions.holds(vector)
        if is_inside:
            return vector
        raise ValueError(f"The action {action!s} lies outside {space}.")

    def step(self, action: ArrayLike) -> tuple[np.ndarray | int, float, bool, bool, dict[str, Any]]:
        """
        Make a step.

        :param action: One of ``action_space``.
        :return: The observation, the reward, whether the episode terminated, whether it was truncated, and an info.
        """
        (state, parameters) = self.vectors()
        rng = self.np_random
        vector = self._checked_action(action)
        given: int | np.ndarray
        if isinstance(self.action_space, spaces.Discrete):
            given = int(vector[0])
        else:
            given = vector
        if isinstance(self.action_space, spaces.Box):
            whole = _NO_COMPONENTS
            real = vector
        else:
            whole = vector
            real = _NO_VECTOR
        result = self._call(
            lambda compiled: program.step_once(
                compiled.step, compiled.action_form, state, whole, real, parameters, generator_address(rng)
            ),
            lambda: self._functions[1](state, given, parameters, rng),
        )
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(f"The Simulator's step must return (reward, terminated), not {result!r:.60}.")
        if result[1] not in (0, 1):
            raise ValueError(program.NO_FLAG)
        if not math.isfinite(result[0]):
            raise DivergedError(f"The Simulator's step gave the reward {result[0]}. A reward must be finite, not NaN.")
        self.elapsed_steps += 1
        truncated = self.max_episode_steps is not None and self.elapsed_steps >= self.max_episode_steps
        return self.observe(), float(result[0]), bool(result[1]), truncated, {}

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        """:return: A function that gives the legal actions now, as sb3-contrib asks. It exists only with ``legal``."""
        if self._functions[2] is None:
            raise AttributeError("This Simulator has no function legal, so all of its actions are.")
        return self._action_masks

    def _action_masks(self) -> np.ndarray:
        (state, parameters) = self.vectors()
        mask = np.zeros(self.actions.sizes.sum(), dtype=bool)
        legal: Any = self._functions[2]
        result = self._call(
            lambda compiled: program.legal_once(compiled.legal, state, parameters, mask),
            lambda: legal(state, parameters, mask),
        )
        if result is not None:
            raise ValueError("The Simulator's legal must fill mask in place, and return nothing.")
        return mask


def compile_program(
    reset: Callable[..., object], step: Callable[..., object], legal: Callable[..., object] | None, action_form: int
) -> Program | str:
    """Or the reason that numba cannot. A failure takes it as long as a success, so that is remembered too."""
    key = (action_form, *(getattr(function, "__code__", type(function)) for function in (reset, step, legal)))
    failure = _FAILURES.get(key)
    if failure is not None and failure[0] == _what_they_read(reset, step, legal):
        return failure[1]
    addresses = []
    for function, signature in ((reset, program.RESET), (step, program.STEPS[action_form]), (legal, program.LEGAL)):
        try:
            addresses.append(0 if function is None else address_of(compile_users(function, signature), signature))
        except CompileError as error:
            _FAILURES[key] = (_what_they_read(reset, step, legal), str(error))
            return str(error)
    return Program(addresses[0], addresses[1], addresses[2], action_form)


def _what_they_read(*functions: Callable[..., object] | None) -> list[type]:
    """The types of their outer variables. With others, as after a helper has been compiled, they may compile."""
    types = []
    for function in filter(inspect.isfunction, functions):
        outer = inspect.getclosurevars(function)
        types += [type(value) for value in [*outer.nonlocals.values(), *outer.globals.values()]]
    return types


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _parameter(name: str, value: object) -> float:
    if isinstance(value, bool):
        return float(value)
    return validation.number(f"The parameter {name!r}", value)
