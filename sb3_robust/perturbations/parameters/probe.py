"""Plays a few seeded steps in copies of an environment, to see whether a parameter changes anything."""

import copy
import hashlib
import pickle
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar

import gymnasium as gym
import numpy as np

from sb3_robust.perturbations.parameters import find_parameter, mujoco_model
from sb3_robust.perturbations.parameters.base import Parameter

_N_EPISODES, _N_STEPS = 3, 30
_OVERWRITTEN = "the environment's reset overwrites it. Shift what reset takes it from."
_IS_ON = ContextVar("is_on", default=True)


@contextmanager
def without_probes() -> Iterator[None]:
    """For making more environments like one that has been checked."""
    token = _IS_ON.set(False)
    try:
        yield
    finally:
        _IS_ON.reset(token)


def digest_of_steps(core: gym.Env) -> str:
    """A checksum of the observations, rewards and endings under seeded random actions, legal ones if it has masks."""
    actions, results = copy.deepcopy(core.action_space), []
    actions.seed(0)
    has_masks = hasattr(core, "action_masks") and isinstance(actions, gym.spaces.Discrete)
    for seed in range(_N_EPISODES):
        results.append(copy.deepcopy(core.reset(seed=seed)[0]))
        for _ in range(_N_STEPS):
            masks = [np.array(core.action_masks(), dtype=np.int8)] if has_masks else []  # type: ignore[attr-defined]
            observation, reward, terminated, truncated, _ = core.step(actions.sample(*masks))
            results.append((copy.deepcopy(observation), reward, terminated, truncated))
            if terminated or truncated:
                break
    return hashlib.sha256(pickle.dumps(results)).hexdigest()


def _play_a_copy(parameter: Parameter, value: float | None) -> tuple[str, bool]:
    """The steps' checksum, and whether a reset has undone the value."""
    with closing(copy.deepcopy(parameter.core)) as core, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mujoco_model.copy_model(parameter.core, core)
        vars(core)["render_mode"] = None
        if value is None:
            return digest_of_steps(core), False
        copied = find_parameter(core, parameter.name)
        copied.write(value)
        core.reset(seed=0)
        is_undone = copied.read() != copied.written
        return digest_of_steps(core), is_undone


def _why_idle(parameter: Parameter, values: list[float]) -> str | None:
    if parameter.is_known_to_matter or not _IS_ON.get():
        return parameter.why_idle()
    try:
        nominal, _ = _play_a_copy(parameter, None)
    except Exception:  # It cannot be copied, or played without its wrappers. Then nothing can be said.
        return None
    played = []
    for value in values:
        try:
            played.append(_play_a_copy(parameter, value))
        except Exception as error:
            hint = ' If it must be whole, end its range with "int".' if isinstance(parameter.nominal, int) else ""
            raise ValueError(
                f"With {parameter.name} at {value:g}, the environment fails with {type(error).__name__}: {error}.{hint}"
            ) from error
    if any(is_undone for _, is_undone in played):
        return _OVERWRITTEN
    if all(digest == nominal for digest, _ in played):
        return (
            "some seeded steps went alike with and without it. Unless it matters only later in an episode, it is "
            "read once when the environment is built, or something else overrules it, as a contact takes the larger "
            "of two frictions."
        )
    return None


def warn_if_idle(parameter: Parameter, values: Iterable[float]) -> None:
    """Call it before any of the values is written. One that the environment cannot step with is refused."""
    shifted = [value for value in values if value != parameter.nominal]
    if shifted and (reason := _why_idle(parameter, shifted)):
        warnings.warn(f"Shifting {parameter.name} changes nothing: {reason}", stacklevel=3)


@contextmanager
def watching_reset(parameters: Iterable[Parameter]) -> Iterator[None]:
    """Around a reset. A subclass or a wrapper may overwrite even a parameter that is known to matter."""
    before = [(parameter, parameter.read()) for parameter in parameters if parameter.is_known_to_matter]
    yield
    for parameter, value in before:
        if parameter.read() != value:
            warnings.warn(f"Shifting {parameter.name} changes nothing: {_OVERWRITTEN}", stacklevel=3)
