from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import for_types_of, kernel


class Pair(NamedTuple):
    numbers: np.ndarray
    factor: float


@kernel
def scaled_last(pair):
    return pair.numbers[-1] * pair.factor


def test_a_remembered_kernel_is_never_given_arguments_of_other_types():
    numbers = np.arange(6)
    for pair in [Pair(numbers, 2), Pair(numbers, 0.5), Pair(numbers / 4, 2), Pair(numbers[::2], 2)] * 2:
        assert for_types_of(scaled_last, pair)(pair) == pair.numbers[-1] * pair.factor
