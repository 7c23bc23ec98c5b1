"""The paper's soft minimum, for diagnostics and planning."""

import numpy as np


def soft_minimum(values: np.ndarray, with_zero: bool, smoothing: float | None) -> tuple[float, np.ndarray]:
    """
    ``-log(sum(exp(-smoothing * values))) / smoothing``, and its derivative in each value.

    :param with_zero: Whether the end of an episode, worth 0, takes part too.
    :param smoothing: None for the hard minimum.
    """
    candidates = np.concatenate([np.zeros(int(with_zero)), values])
    lowest = candidates.min()
    if smoothing is None:
        shares = (np.arange(len(candidates)) == candidates.argmin()).astype(np.float64)
        return float(lowest), shares[int(with_zero) :]
    with np.errstate(over="ignore"):
        terms = np.exp(smoothing * (lowest - candidates))
    return float(lowest - np.log(terms.sum()) / smoothing), terms[int(with_zero) :] / terms.sum()
