"""Writes the policy of ``RobustQLearning`` or ``RobustTDC`` as CSV, in the form that the planner reads back."""

import math
import os
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.common.spaces import Observations
from sb3_robust.kernels.scaling import Grid
from sb3_robust.kernels.tables.layout import Labels
from sb3_robust.planning.mdp.model_actions import sorted_key_order
from sb3_robust.planning.mdp.policy_files import write_policy
from sb3_robust.planning.mdp.readers.headers import plain_name, usual_name

Columns = dict[str, Sequence[object]]

_ACTION = "action"


def _numbered(name: str, count: int) -> list[str]:
    if count == 1:
        return [name]
    return [f"{name}_{index}" for index in range(count)]


def _is_reserved(name: str) -> bool:
    """Whether the reader of policies would take it for another column than a state's."""
    return usual_name(name) == _ACTION or plain_name(name) in ("step", "value") or name.startswith(_ACTION)


def _coordinate_names(observations: Observations) -> list[str]:
    """A Dict's go by its keys, with a prefix where one could be taken for another column or for another key's."""
    if not isinstance(observations.space, spaces.Dict):
        return _numbered("state", observations.n_dimensions)
    names = [name for key, part in observations.space.items() for name in _numbered(key, math.prod(part.shape or ()))]
    if len(set(names)) < len(names):
        return [f"state_{index}_{name}" for index, name in enumerate(names)]
    return [f"state_{name}" if _is_reserved(name) else name for name in names]


def _state_columns(grid: Grid, states: np.ndarray) -> Columns:
    """A bin is given by its edges."""
    columns: Columns = {}
    names = _coordinate_names(grid.observations)
    points = grid.points_of(states)
    (lows, highs) = grid.edges_of(states)
    for dimension in sorted_key_order(grid.observations):
        name = names[dimension]
        if grid.observations.discrete[dimension]:
            columns[name] = points[:, dimension].astype(np.int64).tolist()
        else:
            columns |= {f"{name}_from": lows[:, dimension].tolist(), f"{name}_to": highs[:, dimension].tolist()}
    return columns


def write_rows(
    path: str | os.PathLike[str],
    policy: ArrayPolicy,
    labels: Labels,
    states: np.ndarray,
    actions: np.ndarray | None,
    values: np.ndarray,
) -> None:
    """
    :param states: The indices of the states to write, each with its action's index and its value.
    :param actions: None leaves their columns out.
    """
    assert policy.grid is not None
    if labels.states is None:
        columns = _state_columns(policy.grid, states)
    else:
        columns = {"state": [*map(labels.state, states)]}
    if actions is not None and labels.states is not None:
        columns["action"] = [*map(labels.action, actions)]
    elif actions is not None:
        components = policy.actions.from_indices(actions).reshape(len(actions), len(policy.actions.sizes))
        columns.update(zip(_numbered("action", components.shape[1]), components.T.tolist(), strict=True))
    write_policy(path, {**columns, "value": values.tolist()}, None)
