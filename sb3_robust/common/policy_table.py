"""A fixed policy on a finite space, as a table of probabilities."""

from typing import Any

import numpy as np

from sb3_robust.common import validation
from sb3_robust.common.scaling import Grid
from sb3_robust.common.spaces import Actions, Observations

# A network sees states one-hot, so a batch takes its size times the number of states.
_BATCH = 512


def check_same_spaces(name: str, model: Any, observations: Observations, actions: Actions) -> None:
    wanted = (observations.space, actions.space)
    found = (getattr(model, "observation_space", wanted[0]), getattr(model, "action_space", wanted[1]))
    if found != wanted:
        raise ValueError(f"{name} was made for the spaces {found}, not for {wanted}. Pass one for this environment.")


def policy_table(name: str, policy: Any, observations: Observations, actions: Actions) -> np.ndarray:
    """``[S, A]`` probabilities from the same, from "uniform", from ``[S]`` action indices or from an SB3 model."""
    grid = Grid(observations)
    shape = (grid.n_states, actions.n)
    validation.check_size(f"The table of {name}", shape[0] * shape[1], "Use fewer states or actions.")
    if isinstance(policy, str):
        validation.one_of(f"As text, {name}", policy, ("uniform",))
        return np.full(shape, 1 / actions.n)
    if hasattr(policy, "predict"):
        check_same_spaces(name, policy, observations, actions)
        batches = np.split(grid.all_points(), range(_BATCH, grid.n_states, _BATCH))
        chosen = [policy.predict(observations.restore(batch), deterministic=True)[0] for batch in batches]
        policy = actions.to_indices(np.concatenate(chosen))
    array = validation.finite_array(name, policy)
    if array.shape != shape[:1]:
        return validation.probabilities(name, array, shape)
    table = (array[:, np.newaxis] == np.arange(actions.n)).astype(np.float64)
    if not table.any(axis=1).all():
        raise ValueError(f"{name} must hold whole actions from 0 to {actions.n - 1}, or have shape {shape}.")
    return table


def check_coverage(target: np.ndarray, behavior: np.ndarray) -> None:
    if ((target > 0) & (behavior == 0)).any():
        raise ValueError(
            "behavior_policy must cover target_policy, but it never takes an action that the target does. "
            'Use behavior_policy="uniform", or mix in random actions.'
        )
