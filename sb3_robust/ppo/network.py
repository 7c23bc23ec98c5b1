"""
The default MLP's arithmetic in kernels: both passes, and Adam.

On networks this small, the overhead of a call of torch or NumPy costs several times what the arithmetic does.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.simd import N_LANES, higher, load, spread, store, tanh, total


class Scale(NamedTuple):
    """How a row's entries are standardised. Zeros, ones and infinity leave them as they are."""

    means: np.ndarray
    factors: np.ndarray
    limits: np.ndarray


class Network(NamedTuple):
    """
    A copy of some linear layers with an activation between them. Rows are padded with zeros to whole lanes.

    ``numbers`` has, for each hidden layer, a row of weights for each input and then a row of biases. For the last
    layer it has a row of weights for each output, a row of biases, and a row for an actor's ``log_std``.
    """

    numbers: np.ndarray
    widths: np.ndarray
    """Of the inputs, of each hidden layer, and of the outputs."""
    first_rows: np.ndarray
    """Where each layer starts in ``numbers``."""
    is_tanh: bool
    scale: Scale
    inputs: np.ndarray
    """``[row, entry]``, standardised."""
    hidden: np.ndarray
    """``[layer, row, unit]``"""
    outputs: np.ndarray
    """``[row, output]``. The gradient of a loss by them takes their place for the backward pass."""


class Gradient(NamedTuple):
    """``numbers`` has the layout of the network's. The others are scratch."""

    numbers: np.ndarray
    errors: np.ndarray
    """``[2, row, unit]``: the gradient by one hidden layer, and by the one before."""
    transposed: np.ndarray


@kernel
def _multiply(left: np.ndarray, right: np.ndarray, width: int, product: np.ndarray) -> None:
    """The first ``width`` columns of ``left @ right``, four rows at a time so that the sums stay in registers."""
    last = len(left) - 1
    for column in range(0, width, N_LANES):
        for first in range(0, len(left), 4):
            second = min(first + 1, last)
            third = min(first + 2, last)
            fourth = min(first + 3, last)
            first_sum = second_sum = third_sum = fourth_sum = spread(0.0)
            for inner in range(left.shape[1]):
                lanes = load(right, inner, column)
                first_sum = first_sum + spread(left[np.uint64(first), inner]) * lanes
                second_sum = second_sum + spread(left[np.uint64(second), inner]) * lanes
                third_sum = third_sum + spread(left[np.uint64(third), inner]) * lanes
                fourth_sum = fourth_sum + spread(left[np.uint64(fourth), inner]) * lanes
            store(product, first, column, first_sum)
            store(product, second, column, second_sum)
            store(product, third, column, third_sum)
            store(product, fourth, column, fourth_sum)


@inline
def put_row(network: Network, place: int, row: np.ndarray) -> None:
    """Standardise as many of a row's entries as the network takes."""
    scale = network.scale
    inputs = network.inputs[place]
    for entry in range(network.widths[0]):
        score = (row[entry] - scale.means[entry]) * scale.factors[entry]
        inputs[entry] = min(max(score, -scale.limits[entry]), scale.limits[entry])


@kernel
def forward(network: Network, n_rows: int) -> None:
    """From the first rows of ``inputs`` to those of ``outputs``."""
    last = len(network.first_rows) - 1
    inputs = network.inputs
    for layer in range(last):
        n_inputs = network.widths[layer]
        weights = network.numbers[network.first_rows[layer] :]
        units = network.hidden[layer]
        _multiply(inputs[:n_rows, :n_inputs], weights, network.widths[layer + 1], units)
        for column in range(0, network.widths[layer + 1], N_LANES):
            biases = load(weights, n_inputs, column)
            for row in range(n_rows):
                sums = load(units, row, column) + biases
                store(units, row, column, tanh(sums) if network.is_tanh else higher(sums, spread(0.0)))
        inputs = units

    weights = network.numbers[network.first_rows[last] :]
    n_outputs = network.widths[-1]
    for output in range(n_outputs):
        for row in range(n_rows):
            sums = spread(0.0)
            for column in range(0, network.widths[last], N_LANES):
                sums = sums + load(inputs, row, column) * load(weights, output, column)
            network.outputs[row, output] = total(sums) + weights[n_outputs, output]


@kernel
def evaluate(network: Network, rows: np.ndarray, first_outputs: np.ndarray) -> None:
    """For any number of rows, such as a critic's values."""
    for first in range(0, len(rows), len(network.inputs)):
        n_rows = min(len(network.inputs), len(rows) - first)
        for place in range(n_rows):
            put_row(network, place, rows[first + place])
        forward(network, n_rows)
        for place in range(n_rows):
            first_outputs[first + place] = network.outputs[place, 0]


@inline
def _through_activation(network: Network, layer: int, errors: np.ndarray, n_rows: int, by_biases: np.ndarray) -> None:
    """Turn the gradient by a hidden layer's outputs into that by its sums, and add that up for its biases."""
    for column in range(0, network.widths[layer + 1], N_LANES):
        sums = spread(0.0)
        for row in range(n_rows):
            outputs = load(network.hidden[layer], row, column)
            if network.is_tanh:
                slopes = spread(1.0) - outputs * outputs
            else:
                slopes = outputs > spread(0.0)
            error = load(errors, row, column) * slopes
            store(errors, row, column, error)
            sums = sums + error
        store(by_biases, 0, column, sums)


@kernel
def backward(network: Network, gradient: Gradient, n_rows: int) -> None:
    """From the gradient of a loss by ``outputs``, which has taken their place, to that by the weights and biases."""
    last = len(network.first_rows) - 1
    n_outputs = network.widths[-1]
    first = network.first_rows[last]
    by_outputs = network.outputs[:n_rows, :n_outputs]
    inputs = network.hidden[last - 1] if last > 0 else network.inputs
    _multiply(by_outputs.T, inputs, network.widths[last], gradient.numbers[first:])
    for output in range(n_outputs):
        by_bias = 0.0
        for row in range(n_rows):
            by_bias += by_outputs[row, output]
        gradient.numbers[first + n_outputs, output] = by_bias
    if last > 0:
        _multiply(by_outputs, network.numbers[first:], network.widths[last], gradient.errors[(last - 1) % 2])

    for layer in range(last - 1, -1, -1):
        n_inputs = network.widths[layer]
        n_units = network.widths[layer + 1]
        first = network.first_rows[layer]
        errors = gradient.errors[layer % 2]
        _through_activation(network, layer, errors, n_rows, gradient.numbers[first + n_inputs :])
        inputs = network.hidden[layer - 1] if layer > 0 else network.inputs
        _multiply(inputs[:n_rows, :n_inputs].T, errors, n_units, gradient.numbers[first:])
        if layer > 0:
            for unit in range(n_units):
                for entry in range(n_inputs):
                    gradient.transposed[unit, entry] = network.numbers[np.uint64(first + entry), unit]
                for entry in range(n_inputs, gradient.transposed.shape[1]):
                    gradient.transposed[unit, entry] = 0
            _multiply(errors[:n_rows, :n_units], gradient.transposed, n_inputs, gradient.errors[(layer - 1) % 2])


@kernel
def squared_length(numbers: np.ndarray) -> float:
    sums = spread(0.0)
    for row in range(len(numbers)):
        for column in range(0, numbers.shape[1], N_LANES):
            lanes = load(numbers, row, column)
            sums = sums + lanes * lanes
    return total(sums)


@kernel
def adam_step(
    values: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    scale: float,
    rate: float,
    betas: tuple[float, float],
    epsilon: float,
    count: float,
) -> None:
    """As torch's, on flat arrays. ``scale`` multiplies the gradient, and ``count`` includes this step."""
    step_size = np.float32(rate / (1 - betas[0] ** count))
    correction = np.float32(1 / math.sqrt(1 - betas[1] ** count))
    first_share = np.float32(1 - betas[0])
    second_share = np.float32(1 - betas[1])
    for entry in range(len(values)):
        scaled = gradient[entry] * np.float32(scale)
        means[entry] += first_share * (scaled - means[entry])
        squares[entry] += second_share * (scaled * scaled - squares[entry])
        values[entry] -= step_size * means[entry] / (np.sqrt(squares[entry]) * correction + np.float32(epsilon))
