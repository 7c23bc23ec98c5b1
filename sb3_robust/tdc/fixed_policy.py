"""The target and the behaviour of policy evaluation."""

import io
from typing import Any

import cloudpickle
import numpy as np
import torch as th

from sb3_robust.common import validation
from sb3_robust.common.policy_table import check_same_spaces, policy_table
from sb3_robust.common.scaling import Grid, Scaling
from sb3_robust.common.spaces import Actions, Observations


def freeze(name: str, policy: Any, observations: Observations, actions: Actions) -> Any:
    """
    What a user gave, in a form that can be saved and that later training of their model does not change.

    That is None, "uniform", a table or, for a model on a Box, a dict from which its policy can be built again.
    """
    if policy is None or isinstance(policy, dict):
        return policy
    if isinstance(policy, str):
        return validation.one_of(f"As text, {name}", policy, ("uniform",))
    if observations.finite:
        table = policy_table(name, policy, observations, actions)
        # Normalising a table again could move its last bits, and so change training after a load.
        return np.array(policy, dtype=np.float64) if np.shape(policy) == table.shape else table
    network = getattr(policy, "policy", policy)
    if not hasattr(network, "_get_constructor_parameters"):
        raise ValueError(f'With observations from {observations.space}, {name} must be "uniform" or an SB3 model.')
    check_same_spaces(name, network, observations, actions)
    tensors = io.BytesIO()
    th.save(network.state_dict(), tensors)
    recipe = cloudpickle.dumps((type(network), network._get_constructor_parameters()))
    return {"recipe": recipe, "tensors": tensors.getvalue()}


class FixedPolicy:
    """Gives the action probabilities of what :func:`freeze` made."""

    def __init__(self, frozen: Any, observations: Observations, actions: Actions) -> None:
        self._frozen, self._actions = frozen, actions
        self._scaling = Scaling(observations)
        self._grid = Grid(observations) if isinstance(frozen, np.ndarray) else None
        self._network = None
        if isinstance(frozen, dict):
            policy_class, parameters = cloudpickle.loads(frozen["recipe"])
            with th.random.fork_rng(devices=[]):  # Building a network draws its first weights.
                self._network = policy_class(**parameters)
            self._network.load_state_dict(th.load(io.BytesIO(frozen["tensors"]), "cpu", weights_only=True))

    def probabilities(self, points: np.ndarray) -> np.ndarray:
        if self._grid is not None:
            rows = self._frozen[self._grid.locate(points)]
            return rows / rows.sum(axis=1, keepdims=True)
        self._scaling.to_units(points)
        n_actions = self._actions.n
        if self._network is None:
            return np.full((len(points), n_actions), 1 / n_actions)
        chosen, _ = self._network.predict(self._scaling.observations.restore(points), deterministic=True)
        return (self._actions.to_indices(chosen)[:, np.newaxis] == np.arange(n_actions)).astype(np.float64)
