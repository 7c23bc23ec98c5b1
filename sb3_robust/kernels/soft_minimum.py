"""The paper's soft minimum, for diagnostics and planning."""

import numpy as np


def soft_minimum(values: np.ndarray, with_zero: bool, smoothing: float | None) -> tuple[float, np.ndarray]:
    """
    ``-log(sum(exp(-smoothing * values))) / smoothing``, and its derivative in each value.

    :param with_zero: Whether the end of an episode, worth 0, takes part too.
    :param smoothing: None for the hard minimum.
    """
    n_zeros = int(with_zero)
    candidates = np.concatenate([np.zeros(n_zeros), values])
    lowest = candidates.min()
    if smoothing is None:
        shares = (np.arange(len(candidates)) == candidates.argmin()).astype(np.float64)
        return float(lowest), shares[n_zeros:]
    with np.errstate(over="ignore"):
        terms = np.exp(smoothing * (lowest - candidates))
    total = terms.sum()
    return float(lowest - np.log(total) / smoothing), terms[n_zeros:] / total
