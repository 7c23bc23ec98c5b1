"""Tries a Simulator's functions, for mistakes that would otherwise train without an error."""

import dis
import warnings
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

RULES = "Draw only from rng, and change the state in place, as state[:] = ... does."
_STEPS_TO_REPEAT, _STEPS_TO_CHANGE = 20, 1000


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
        stored = (
            instruction.argval[0]
            if isinstance(instruction.argval, tuple) and instruction.argval
            else instruction.argval
        )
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
        first = list(islice(trial(), _STEPS_TO_REPEAT))
        is_repeatable = first == list(islice(trial(), _STEPS_TO_REPEAT))
        ones = np.ones(len(first[0].before))
        if _rebinds_state(reset):
            reset(ones, parameters, np.random.default_rng(0))
        never_moves = all(each.before == each.after for each in islice(trial(), _STEPS_TO_CHANGE))
    except Exception:  # The real run reports it, in its place.
        return
    if _rebinds_state(reset) and (ones == 1).all():
        raise _lost_state("reset")
    if _rebinds_state(step) and never_moves:
        raise _lost_state("step")
    if not is_repeatable:
        warnings.warn("The Simulator draws from np.random or random, so no seed repeats a run. Use rng.", stacklevel=3)
