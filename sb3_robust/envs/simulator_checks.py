"""Tries a Simulator's functions, for mistakes that would otherwise train without an error."""

import dis
import warnings
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

_STEPS_TO_CHANGE = 1000
# From words in numba's error to what mends it.
_ADVICE = {
    "not a plain function": "Pass a function made with def, and give it its numbers through parameters.",
    "<class 'function'>": "Decorate the functions that it calls with numba.njit.",
    "Untyped global name": "It may read only numbers, arrays and compiled functions from outside. Use parameters.",
    "<class 'dict'>": "Keep its numbers in parameters or in an array, and not in a dict.",
    "No conversion from": "step must return (reward, terminated), and reset and legal must return nothing.",
    "readonly array": "It must not change parameters or the action. Keep what changes in the state.",
    "NumPyRandomGeneratorType": "numba lacks that method of rng. Use random, uniform, normal, integers or poisson.",
}
_USUAL_ADVICE = "Use only the parts of Python, math and NumPy that numba supports."
_WARNED: set[str] = set()


class TrialStep(NamedTuple):
    before: list[float]
    after: list[float]
    reward: float
    terminated: bool


def _rebinds_state(function: Callable[..., object]) -> bool:
    """Whether it assigns to its first argument. The bytecode shows that where there is no source, as at a prompt."""
    code = getattr(function, "py_func", function).__code__
    for before, instruction in pairwise(dis.get_instructions(code)):
        is_in_place = before.opname.startswith("INPLACE") or (before.opname == "BINARY_OP" and "=" in before.argrepr)
        # Newer Pythons join a store with the next instruction, and give both of their names.
        if isinstance(instruction.argval, tuple) and instruction.argval:
            stored = instruction.argval[0]
        else:
            stored = instruction.argval
        if instruction.opname.startswith("STORE_FAST") and stored == code.co_varnames[0] and not is_in_place:
            return True
    return False


def _lost_state(name: str) -> ValueError:
    return ValueError(
        f"The Simulator's {name} assigns to state itself, which leaves the environment's array as it was. "
        "Write state[:] = ... instead."
    )


def check_trial(
    trial: Callable[[], Iterator[TrialStep]],
    reset: Callable[..., None],
    step: Callable[..., object],
    parameters: np.ndarray,
) -> None:
    """:param trial: Starts the same seeded run each time."""
    try:
        ones = np.ones(len(next(trial()).before))
        if _rebinds_state(reset):
            reset(ones, parameters, np.random.default_rng(0))
        never_moves = all(each.before == each.after for each in islice(trial(), _STEPS_TO_CHANGE))
    except Exception:  # The real run reports it, in its place.
        return
    if _rebinds_state(reset) and (ones == 1).all():
        raise _lost_state("reset")
    if _rebinds_state(step) and never_moves:
        raise _lost_state("step")


def warn_once_of_python(reason: str) -> None:
    """:param reason: Why numba cannot compile the functions."""
    if reason not in _WARNED:
        _WARNED.add(reason)
        advice = next((text for words, text in _ADVICE.items() if words in reason), _USUAL_ADVICE)
        warnings.warn(f"{reason} The Simulator runs as Python, and trains stepwise. {advice}", stacklevel=3)
