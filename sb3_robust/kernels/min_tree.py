"""The minimum of an array whose entries keep changing: constant time for most changes, logarithmic at worst."""

import numpy as np

from sb3_robust.kernels.jit import inline

# Eight float64 fill a cache line, and only one change in eight touches its parent's minimum.
_FAN_OUT = 8


def empty_tree(n_leaves: int) -> np.ndarray:
    """A heap-ordered tree, root first, with every leaf at infinity."""
    n_parents = max(1, -(-(n_leaves - 1) // (_FAN_OUT - 1)))
    return np.full(n_parents * _FAN_OUT + 1, np.inf)


@inline
def set_leaf(tree: np.ndarray, leaf: int, value: float) -> None:
    node = (len(tree) - 1) // _FAN_OUT + leaf
    while node > 0:
        parent = (node - 1) // _FAN_OUT
        previous = tree[node]
        tree[node] = value
        if min(previous, value) > tree[parent] or previous == value:
            return
        for sibling in range(_FAN_OUT):
            value = min(value, tree[parent * _FAN_OUT + 1 + sibling])
        node = parent
    tree[0] = value


@inline
def lowest_leaf(tree: np.ndarray) -> int:
    n_parents = (len(tree) - 1) // _FAN_OUT
    node = 0
    while node < n_parents:
        node = node * _FAN_OUT + 1
        for _ in range(_FAN_OUT - 1):
            if tree[node] == tree[0]:
                break
            node += 1
    return node - n_parents
