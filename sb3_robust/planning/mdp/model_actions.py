"""Asks any SB3 model for its deterministic actions."""

from typing import Any

import numpy as np

from sb3_robust.common.classes import inherits_from
from sb3_robust.common.masks import Predictor, allowing_unknown_masks, takes_masks
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.planning.mdp.policy_files import PolicyByStep

# A network sees states one-hot, so a batch takes its size times the number of states.
_BATCH = 512


def check_same_spaces(name: str, model: object, observations: Observations, actions: Actions) -> None:
    wanted = (observations.space, actions.space)
    found = (getattr(model, "observation_space", wanted[0]), getattr(model, "action_space", wanted[1]))
    if found != wanted:
        raise ValueError(f"{name} was made for the spaces {found}, not for {wanted}. Pass one for this environment.")


def is_recurrent(model: Any) -> bool:
    network = getattr(model, "policy", model)
    if inherits_from(network, "torch.nn.modules.module.Module"):
        layers = network.children()
    else:
        layers = ()
    # A features extractor may hold a recurrent layer too, but only a policy's own carries a state between steps.
    has_recurrent_layer = any(inherits_from(layer, "torch.nn.modules.rnn.RNNBase") for layer in layers)
    return has_recurrent_layer or bool(getattr(network, "past_width", 0))


def needs_masks(model: object) -> bool:
    """Whether it is one of sb3-contrib's maskable models or policies, which do not remember masks."""
    network = getattr(model, "policy", model)
    return any(kind.__name__ == "MaskableActorCriticPolicy" for kind in type(network).__mro__)


def check_memoryless(name: str, model: object) -> None:
    if getattr(model, "actions_by_step", None) is not None or isinstance(model, PolicyByStep):
        raise ValueError(f"{name} has a horizon, so its action depends on the step. Solve without one for this use.")
    if is_recurrent(model):
        raise ValueError(
            f"{name} is recurrent: its action depends on the episode so far, so no table or exact score describes it. "
            "Play it with robustness_curve."
        )


def best_actions_of(
    name: str, model: Predictor, observations: Observations, points: np.ndarray, legal: np.ndarray | None
) -> np.ndarray:
    """A model's deterministic actions, among the ``legal`` ones if it can be told them."""
    check_memoryless(name, model)
    chosen = []
    for rows in (slice(first, first + _BATCH) for first in range(0, len(points), _BATCH)):
        if legal is not None and takes_masks(model):
            masks = {"action_masks": legal[rows]}
        else:
            masks = {}
        with allowing_unknown_masks():
            actions, memory = model.predict(observations.restore(points[rows]), deterministic=True, **masks)
        if memory is not None:
            raise ValueError(f"{name} is recurrent: its predict returns a state. Play it with robustness_curve.")
        chosen.append(actions)
    return np.concatenate(chosen)


def sorted_key_order(observations: Observations) -> np.ndarray:
    """The coordinates in the order that labels have them, which for a Dict is that of its sorted keys."""
    parts = getattr(observations.space, "spaces", None)
    if not isinstance(parts, dict):
        return np.arange(observations.n_dimensions)
    return np.argsort([key for key, part in parts.items() for _ in range(int(np.prod(part.shape)))], kind="stable")
