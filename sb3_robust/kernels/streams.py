"""
NumPy's PCG64 generator over four plain words, so that kernels draw without a call.

The agent uses it for its own stream, and the compiled rollout to replay an environment's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.extending import intrinsic

from sb3_robust.kernels.jit import inline

_WORD = 1 << 64
_MULTIPLIER_HIGH = np.uint64(0x2360ED051FC65DA4)
_MULTIPLIER_LOW = np.uint64(0x4385DF649FCCF645)


def read_stream(generator: np.random.BitGenerator) -> np.ndarray:
    """The state and the increment of a PCG64, high words first."""
    state = generator.state["state"]
    state_high, state_low = divmod(state["state"], _WORD)
    increment_high, increment_low = divmod(state["inc"], _WORD)
    return np.array([state_high, state_low, increment_high, increment_low], dtype=np.uint64)


def write_stream(generator: np.random.BitGenerator, stream: np.ndarray) -> None:
    """Move a PCG64 to where ``stream`` stands."""
    state = generator.state
    state["state"]["state"] = int(stream[0]) * _WORD + int(stream[1])
    generator.state = state


def spawn_generator(seed: int | None, *purpose: int) -> np.random.Generator:
    """A generator apart from ``default_rng(seed)``, which is what an environment with the same seed draws from."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=purpose))


@intrinsic
def _high_product(_context: object, left: Any, right: Any) -> Any:
    def generate(
        _target: BaseContext, builder: ir.IRBuilder, _signature: object, words: Sequence[ir.Value]
    ) -> ir.Value:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(words[0], wide), builder.zext(words[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


@inline
def next_word(stream: np.ndarray) -> np.uint64:
    """Advance the 128-bit state by ``state * multiplier + increment``, and fold it into 64 random bits."""
    high = stream[0]
    low = stream[1]
    carry: np.uint64 = _high_product(low, _MULTIPLIER_LOW)  # type: ignore[call-arg]
    high = high * _MULTIPLIER_LOW + low * _MULTIPLIER_HIGH + carry
    low = low * _MULTIPLIER_LOW + stream[3]
    high += stream[2] + np.uint64(low < stream[3])
    stream[0] = high
    stream[1] = low
    folded = high ^ low
    rotation = high >> np.uint64(58)
    return (folded >> rotation) | (folded << ((np.uint64(64) - rotation) & np.uint64(63)))


@inline
def next_uniform(stream: np.ndarray) -> float:
    """What ``Generator.random()`` would give."""
    return np.int64(next_word(stream) >> np.uint64(11)) * 2.0**-53
