"""The global generators of Python, NumPy, numba and torch, which environments and policies may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th

from sb3_robust.envs.numba_streams import numba_streams, seed_numba_streams, set_numba_streams


@contextmanager
def keeping_global_streams() -> Iterator[None]:
    """Put them back afterwards, so that training goes on undisturbed."""
    pythons = random.getstate()
    numpys = np.random.get_state()
    numbas = numba_streams()
    n_devices = th.cuda.device_count() if th.cuda.is_initialized() else 0
    try:
        with th.random.fork_rng(range(n_devices)):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        set_numba_streams(numbas)


def seed_global_streams(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    seed_numba_streams(seed)
    th.default_generator.manual_seed(seed)
    if th.cuda.is_initialized():
        th.cuda.manual_seed_all(seed)
