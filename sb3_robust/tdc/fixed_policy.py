"""The target and the behaviour of policy evaluation."""

import io
from typing import Any, cast

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import ConstantSchedule

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.base.robust_model import RobustModel
from sb3_robust.base.wrapping import NORMALIZE, Layer, check_has_statistics, wrapping_of
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs.vec_envs import local_envs
from sb3_robust.kernels.scaling import Grid, Scaling
from sb3_robust.planning.mdp.model_actions import best_actions_of, check_memoryless, check_same_spaces, needs_masks
from sb3_robust.planning.mdp.policies import policy_table, states_that_occur

Frozen = str | np.ndarray | dict[str, bytes]
"""A policy in the form that is saved: "uniform", an ``[S, A]`` table, or a recipe for a network."""
Agent = BaseAlgorithm | BasePolicy
_N_PROBES = 256


def _recipe(model: Agent, network: BasePolicy) -> dict[str, bytes]:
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


def _rebuild(frozen: dict[str, bytes]) -> BasePolicy:
    policy_class, parameters = cloudpickle.loads(frozen["recipe"])
    with th.random.fork_rng(devices=[]):  # Building a network draws its first weights.
        network = policy_class(**parameters)
    network.load_state_dict(th.load(io.BytesIO(frozen["tensors"]), "cpu", weights_only=True))
    return network


def _copy_of(name: str, model: Agent, observations: Observations, actions: Actions) -> dict[str, bytes]:
    """A recipe for the model's policy, once the copy that it makes has been seen to act alike."""
    network = cast(BasePolicy, getattr(model, "policy", model))
    points = np.random.default_rng(0).normal(size=(_N_PROBES, observations.n_dimensions))
    points *= np.geomspace(0.03, 3, _N_PROBES)[:, np.newaxis]
    points = np.where(observations.whole, points.round(), points).clip(observations.low, observations.high)
    legal = None
    if getattr(network, "is_masked", False):
        legal = np.ones((_N_PROBES, actions.n), dtype=bool)
    try:
        frozen = _recipe(model, network)
        copy = _rebuild(frozen)
        own_actions = best_actions_of(name, network, observations, points, legal)
        copied_actions = best_actions_of(name, copy, observations, points, legal)
        is_alike = np.array_equal(own_actions, copied_actions)
    except (TypeError, RuntimeError):
        is_alike = False
    if not is_alike:
        raise ValueError(
            f"{name} cannot be copied: a {type(network).__name__} built from its arguments and weights acts otherwise. "
            "Pass the model and not its policy, or complete the policy's _get_constructor_parameters."
        )
    return frozen


def _same_statistics(first: Layer, second: Layer) -> bool:
    ours = first.scales()
    theirs = second.scales()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in ours)


def _normalization_to_add(name: str, model: Agent, critic: RobustModel) -> list[Layer]:
    """What must be applied to the critic's observations, for the model to see them as it did in training."""
    wrapping = wrapping_of(model)
    theirs = [layer for layer in wrapping or () if layer.kind == NORMALIZE]
    ours = [layer for layer in wrapping_of(critic) or () if layer.kind == NORMALIZE]
    if not ours:
        check_has_statistics(model, theirs)
        return theirs
    is_shared = len(ours) == len(theirs) and all(map(_same_statistics, ours, theirs))
    are_still_changing = getattr(critic.get_vec_normalize_env(), "training", False)
    if (wrapping is not None and not is_shared) or are_still_changing:
        raise ValueError(
            f"The critic's environment normalises observations otherwise than {name} saw them in training. Give the "
            "critic the environment without that wrapper, or the model's own VecNormalize with training=False."
        )
    return []


def freeze(name: str, policy: Any, observations: Observations, actions: Actions, critic: RobustModel) -> Frozen | None:
    """
    What a user gave, in a form that can be saved and that later training of their model does not change.

    That is None, "uniform", a table or, for a model on a Box or one that needs masks, a recipe for its policy.
    """
    is_recipe = isinstance(policy, dict) and isinstance(policy.get("recipe"), bytes)
    if policy is None or is_recipe or (isinstance(policy, str) and policy == "uniform"):
        return policy
    if observations.finite and not needs_masks(policy):
        is_array = isinstance(policy, np.ndarray | list)
        envs = local_envs(critic.env) if critic.env else []
        needed = None if is_array else states_that_occur(envs)
        table = policy_table(name, policy, observations, actions, labels=critic.labels, needed=needed)
        # Normalising a table again could move its last bits, and so change training after a load.
        if is_array and np.shape(policy) == table.shape:
            return np.array(policy, dtype=np.float64)
        return table
    network = getattr(policy, "policy", policy)
    if not hasattr(network, "_get_constructor_parameters"):
        raise ValueError(f'With observations from {observations.space}, {name} must be "uniform" or an SB3 model.')
    check_same_spaces(name, policy, Observations(critic.observation_space), actions)
    check_memoryless(name, policy)
    layers = [tuple(layer) for layer in _normalization_to_add(name, policy, critic)]
    return _copy_of(name, policy, observations, actions) | {"normalization": cloudpickle.dumps(layers)}


class FixedPolicy:
    """Gives the action probabilities of what :func:`freeze` made."""

    def __init__(self, frozen: Frozen, observations: Observations, actions: Actions) -> None:
        self.is_network = isinstance(frozen, dict)
        self.is_uniform = isinstance(frozen, str)
        self._actions = actions
        self._scaling = Scaling(observations)
        if isinstance(frozen, np.ndarray):
            self._table = frozen
            self._grid = Grid(observations)
        elif isinstance(frozen, dict):
            self._network = _rebuild(frozen)
            self._layers: list[Layer] = []
            if "normalization" in frozen:
                self._layers = [Layer(*fields) for fields in cloudpickle.loads(frozen["normalization"])]

    def probabilities(self, points: np.ndarray, legal: np.ndarray | None = None, is_checked: bool = True) -> np.ndarray:
        """
        :param is_checked: Whether an illegal action is an error.
        """
        self._scaling.to_units(points)  # It refuses points outside the space.
        weights = self._weights(points, legal)
        if is_checked and legal is not None and weights[~legal].any():
            raise ValueError("target_policy takes an illegal action here. It must keep to the masks.")
        return weights / weights.sum(axis=1, keepdims=True)

    def _weights(self, points: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        """The probabilities, before they are normalised."""
        if self.is_network:
            return self._network_choices(points, legal)
        if not self.is_uniform:
            return self._table[self._grid.locate(points)]
        if legal is None:
            return np.ones((len(points), self._actions.n))
        return legal

    def _network_choices(self, points: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        """The network's deterministic actions, one-hot."""
        observations = self._scaling.observations
        for layer in self._layers:
            points = observations.flatten(layer.see(observations.restore(points)))
        chosen = best_actions_of("The policy", self._network, observations, points, legal)
        return self._actions.to_indices(chosen)[:, np.newaxis] == np.arange(self._actions.n)
