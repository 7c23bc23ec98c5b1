"""Compiled code that calls ``np.random`` or ``random`` draws from two generators of numba's own."""

from importlib import import_module

_helperlib = import_module("numba._helperlib")

State = tuple[int, list[int]]


def _addresses() -> tuple[int, int]:
    """Each thread has its own."""
    return _helperlib.rnd_get_np_state_ptr(), _helperlib.rnd_get_py_state_ptr()


def seed_numba_streams(seed: int) -> None:
    for offset, address in enumerate(_addresses()):
        _helperlib.rnd_seed(address, (2 * seed + offset) % 2**32)


def numba_streams() -> list[State]:
    return [_helperlib.rnd_get_state(address) for address in _addresses()]


def set_numba_streams(states: list[State]) -> None:
    for address, state in zip(_addresses(), states, strict=True):
        _helperlib.rnd_set_state(address, state)
