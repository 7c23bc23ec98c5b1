"""
What the kernels of robust TDC work on. ``learner.py`` builds it.

A state is a row of a table of sparse features. Each action has a row of theta, and policy evaluation has a single one.
"""

from typing import NamedTuple

import numpy as np

from sb3_robust.base.online.update_interface import MaskMemory
from sb3_robust.kernels.jit import inline
from sb3_robust.tdc.weights import Weights

# The entries of Anchors.counts.
N_ANCHORS, N_SEEN = range(2)
# The first index of LinearArrays.policies.
TARGET, BEHAVIOR = range(2)
NO_ROW = -1
"""Stands for the end of an episode, which has no features."""


class Anchors(NamedTuple):
    """The states over which W is taken: all the live ones, or a reservoir sample of those visited."""

    rows: np.ndarray
    counts: np.ndarray
    any_terminated: np.ndarray
    live: np.ndarray
    """A flag for each state, if all the live ones are anchors. Otherwise empty."""
    tree: np.ndarray
    """With one-hot features and the hard minimum, the live states' stored values. Otherwise empty."""
    has_own_rows: bool
    """Whether an anchor's features are copied into a row of its own, since the state's row will be used again."""
    shares: np.ndarray
    """Scratch: each anchor's value, and then its share of grad W."""
    actions: np.ndarray
    """Scratch: each anchor's best action."""
    lower_bounds: np.ndarray
    """An anchor's value is at least its entry less ``path_length``. Empty unless the features are known to be short."""
    path_length: np.ndarray
    """One number: the lengths of all of theta's steps, summed. No value can have moved by more."""
    last_worst: np.ndarray
    """One number: the anchor that was the worst at the last step."""


class LinearArrays(NamedTuple):
    """The weights, the features and the settings."""

    weights: Weights
    indices: np.ndarray
    features: np.ndarray
    """With ``indices``, a sparse row for each state."""
    legal: np.ndarray | None
    """A mask for each row."""
    mask_memory: MaskMemory | None
    anchors: Anchors
    policies: np.ndarray
    """``[TARGET or BEHAVIOR, state, action]`` probabilities. Empty in control."""
    is_uniform: np.ndarray
    """For the target and the behaviour: whether it spreads evenly over the legal actions."""
    epsilon: np.ndarray
    """In evaluation, the share of random actions mixed into the behaviour at this step. Empty if none ever are."""
    scores: np.ndarray
    """Scratch: ``[1, n_actions]``."""
    gamma: float
    state_contamination: float
    """The weight of W in the target: R under the set "global", and otherwise 0."""
    action_contamination: float
    """The weight of the worst action in V: R under the set "action", and otherwise 0."""
    smoothing: float
    """Rho. Infinite for the hard minimum."""
    regularization: float
    sharing: float
    """The share of a step of one action's weights that every other action's make too."""


@inline
def is_control(arrays: LinearArrays) -> bool:
    return len(arrays.policies) == 0


@inline
def is_dense(arrays: LinearArrays) -> bool:
    """Whether every state touches every weight, so that no action need be sought and no index looked up."""
    return arrays.weights.theta.size == arrays.features.shape[1]
