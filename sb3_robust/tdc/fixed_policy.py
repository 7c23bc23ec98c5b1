"""The target and the behaviour of policy evaluation."""

import io
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.utils import ConstantSchedule

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.base.wrapping import NORMALIZE, Layer, check_has_statistics, wrapping_of
from sb3_robust.common.scaling import Grid, Scaling
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs.vec_envs import local_envs
from sb3_robust.mdp.model_actions import best_actions_of, check_memoryless, check_same_spaces, needs_masks
from sb3_robust.mdp.policies import policy_table, states_that_occur

Frozen = str | np.ndarray | dict[str, bytes]
_N_PROBES = 256


def _recipe(model: Any, network: Any) -> dict[str, bytes]:
    # What a policy tells of itself leaves some arguments out, such as share_features_extractor.
    arguments = network._get_constructor_parameters()
    if not isinstance(network, ArrayPolicy):
        arguments |= getattr(model, "policy_kwargs", {})
    if not getattr(network, "share_features_extractor", True):
        arguments["share_features_extractor"] = False
    if "lr_schedule" in arguments:
        arguments["lr_schedule"] = ConstantSchedule(0.0)  # A bound method would bring the whole network along.
    tensors = io.BytesIO()
    th.save(network.state_dict(), tensors)
    return {"recipe": cloudpickle.dumps((type(network), arguments)), "tensors": tensors.getvalue()}


def _rebuild(frozen: dict[str, bytes]) -> Any:
    policy_class, parameters = cloudpickle.loads(frozen["recipe"])
    with th.random.fork_rng(devices=[]):  # Building a network draws its first weights.
        network = policy_class(**parameters)
    network.load_state_dict(th.load(io.BytesIO(frozen["tensors"]), "cpu", weights_only=True))
    return network


def _copy_of(name: str, model: Any, observations: Observations, actions: Actions) -> dict[str, bytes]:
    """A recipe for the model's policy, once the copy that it makes has been seen to act alike."""
    network = getattr(model, "policy", model)
    points = np.random.default_rng(0).normal(size=(_N_PROBES, observations.n_dimensions))
    points *= np.geomspace(0.03, 3, _N_PROBES)[:, np.newaxis]
    points = np.where(observations.whole, points.round(), points).clip(observations.low, observations.high)
    legal = np.ones((_N_PROBES, actions.n), dtype=bool) if getattr(network, "is_masked", False) else None
    try:
        frozen = _recipe(model, network)
        own, copied = (best_actions_of(name, each, observations, points, legal) for each in (network, _rebuild(frozen)))
        is_alike = np.array_equal(own, copied)
    except (TypeError, RuntimeError):
        is_alike = False
    if not is_alike:
        raise ValueError(
            f"{name} cannot be copied: a {type(network).__name__} built from its arguments and weights acts otherwise. "
            "Pass the model and not its policy, or complete the policy's _get_constructor_parameters."
        )
    return frozen


def _same_statistics(first: Layer, second: Layer) -> bool:
    ours, theirs = first.scales(), second.scales()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in ours)


def _normalization_to_add(name: str, model: Any, critic: Any) -> list[Layer]:
    """What must be applied to the critic's observations, for the model to see them as it did in training."""
    wrapping = wrapping_of(model)
    theirs = [layer for layer in wrapping or () if layer.kind == NORMALIZE]
    ours = [layer for layer in wrapping_of(critic) or () if layer.kind == NORMALIZE]
    if not ours:
        check_has_statistics(model, theirs)
        return theirs
    is_shared = len(ours) == len(theirs) and all(map(_same_statistics, ours, theirs))
    if (wrapping is not None and not is_shared) or getattr(critic.get_vec_normalize_env(), "training", False):
        raise ValueError(
            f"The critic's environment normalises observations otherwise than {name} saw them in training. Give the "
            "critic the environment without that wrapper, or the model's own VecNormalize with training=False."
        )
    return []


def freeze(name: str, policy: Any, observations: Observations, actions: Actions, critic: Any) -> Frozen | None:
    """
    What a user gave, in a form that can be saved and that later training of their model does not change.

    That is None, "uniform", a table or, for a model on a Box or one that needs masks, a recipe for its policy.
    """
    is_recipe = isinstance(policy, dict) and isinstance(policy.get("recipe"), bytes)
    if policy is None or is_recipe or (isinstance(policy, str) and policy == "uniform"):
        return policy
    if observations.finite and not needs_masks(policy):
        envs = local_envs(critic.env) if critic.env else []
        needed = None if isinstance(policy, np.ndarray | list) else states_that_occur(envs)
        table = policy_table(name, policy, observations, actions, labels=critic.labels, needed=needed)
        # Normalising a table again could move its last bits, and so change training after a load.
        is_table = isinstance(policy, np.ndarray | list) and np.shape(policy) == table.shape
        return np.array(policy, dtype=np.float64) if is_table else table
    network = getattr(policy, "policy", policy)
    if not hasattr(network, "_get_constructor_parameters"):
        raise ValueError(f'With observations from {observations.space}, {name} must be "uniform" or an SB3 model.')
    check_same_spaces(name, policy, Observations(critic.observation_space), actions)
    check_memoryless(name, policy)
    layers = [tuple(layer) for layer in _normalization_to_add(name, policy, critic)]
    return _copy_of(name, policy, observations, actions) | {"normalization": cloudpickle.dumps(layers)}


class FixedPolicy:
    """Gives the action probabilities of what :func:`freeze` made."""

    def __init__(self, frozen: Any, observations: Observations, actions: Actions) -> None:
        self._frozen, self._actions = frozen, actions
        self._scaling = Scaling(observations)
        self._grid = Grid(observations) if isinstance(frozen, np.ndarray) else None
        self.is_network, self.is_uniform = isinstance(frozen, dict), isinstance(frozen, str)
        self._network = _rebuild(frozen) if self.is_network else None
        has_layers = self.is_network and "normalization" in frozen
        self._layers = [Layer(*fields) for fields in cloudpickle.loads(frozen["normalization"])] if has_layers else []

    def probabilities(self, points: np.ndarray, legal: np.ndarray | None = None, is_checked: bool = True) -> np.ndarray:
        """
        :param is_checked: Whether an illegal action is an error.
        """
        self._scaling.to_units(points)
        if self._grid is not None:
            weights = self._frozen[self._grid.locate(points)]
        elif self.is_uniform:
            weights = np.ones((len(points), self._actions.n)) if legal is None else legal
        else:
            observations = self._scaling.observations
            for layer in self._layers:
                points = observations.flatten(layer.see(observations.restore(points)))
            chosen = best_actions_of("The policy", self._network, observations, points, legal)
            weights = self._actions.to_indices(chosen)[:, np.newaxis] == np.arange(self._actions.n)
        if is_checked and legal is not None and weights[~legal].any():
            raise ValueError("target_policy takes an illegal action here. It must keep to the masks.")
        return weights / weights.sum(axis=1, keepdims=True)
