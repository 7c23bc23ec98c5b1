"""Masks of legal actions, as users and sb3-contrib write them."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.common.spaces import Actions

MASK_KEY = "action_mask"
"""Where an info holds a mask, as Taxi's does, or a Dict observation, as PettingZoo's do."""


_ALLOWS_UNKNOWN = ContextVar("allows_unknown_masks", default=False)


def parse_masks(masks: ArrayLike, actions: Actions, n_rows: int) -> np.ndarray:
    """``[n_rows, n_actions]`` booleans. A MultiDiscrete space may also give its components' masks end to end."""
    widths = {actions.n, int(actions.sizes.sum())}
    try:
        array = np.asarray(masks)
    except ValueError:
        array = np.zeros(0)
    shapes = [shape for width in widths for shape in ((width,), (n_rows, width))]
    if array.shape not in shapes:
        raise ValueError(
            f"An action mask for {actions.space} must have the shape ({min(widths)},), and a batch one for each "
            f"observation ({n_rows}), but the shape is {array.shape}."
        )
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"An action mask must hold True or False for each action, not {masks!r:.80}.")
    legal = np.empty((n_rows, array.shape[-1]), dtype=bool)
    legal[:] = array
    if len(actions.sizes) > 1 and legal.shape[1] == actions.sizes.sum():
        legal, *others = np.split(legal, np.cumsum(actions.sizes)[:-1], axis=1)
        for other in others:
            legal = (legal[:, :, np.newaxis] & other[:, np.newaxis]).reshape(n_rows, legal.shape[1] * other.shape[1])
    if not legal.any(axis=1).all():
        raise ValueError("An action mask has no legal action. Every state that is not terminal needs at least one.")
    return legal


def has_mask_part(observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    """Whether the observations are Dicts that hold a mask of these actions."""
    part = None
    if isinstance(observation_space, spaces.Dict):
        part = observation_space.spaces.get(MASK_KEY)
    if part is None or not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete):
        return False
    actions = Actions(action_space)
    return part.shape in ((actions.n,), (actions.sizes.sum(),))


def masks_or_unknown(masks: ArrayLike, actions: Actions) -> np.ndarray:
    """:func:`parse_masks` for any number of rows, where one that allows nothing is no error, and stays all False."""
    rows = np.atleast_2d(np.asarray(masks))
    legal = np.zeros((len(rows), actions.n), dtype=bool)
    is_known = rows.any(axis=1)
    legal[is_known] = parse_masks(rows[is_known], actions, int(is_known.sum()))
    return legal


def best_legal(q_values: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """For each row, the legal action of highest value. The lowest wins a tie."""
    return without_illegal(q_values, legal).argmax(axis=1)


def without_illegal(q_values: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    if legal is None:
        return q_values
    return np.where(legal, q_values, -np.inf)


def draw_legal(legal: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """For each row, the legal action that a number in [0, 1) picks."""
    counts = legal.cumsum(axis=1)
    return (counts > (uniforms * counts[:, -1])[:, np.newaxis]).argmax(axis=1)


class Predictor(Protocol):
    """Anything with SB3's ``predict``, which may take more arguments."""

    @property
    def predict(self) -> Callable[..., tuple[np.ndarray, object]]: ...


def takes_masks(model: Predictor) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters


def refuse_without_masks() -> ValueError:
    return ValueError(
        "This model learned with legal actions, and cannot remember them for a Box of observations. Pass action_masks "
        "to predict, as sb3-contrib's evaluate_policy and MaskableEvalCallback do, or load it with use_masking=False."
    )


@contextmanager
def allowing_unknown_masks() -> Iterator[None]:
    """For a table of a model's actions in all states, of which many can never be reached."""
    token = _ALLOWS_UNKNOWN.set(True)
    try:
        yield
    finally:
        _ALLOWS_UNKNOWN.reset(token)


def known_masks(remembered: np.ndarray) -> np.ndarray:
    """Masks to predict with. A remembered one that allows nothing is not known."""
    is_unknown = ~remembered.any(axis=1, keepdims=True)
    if is_unknown.any() and not _ALLOWS_UNKNOWN.get():
        raise ValueError(
            "This model learned with legal actions, but knows no mask for this observation. Pass action_masks to "
            "predict, as sb3-contrib's evaluate_policy and MaskableEvalCallback do, or load it with use_masking=False."
        )
    return remembered | is_unknown


def warn_of_changed_mask() -> None:
    warnings.warn(
        "The action mask of a state has changed, so the observation does not hold all that decides what is legal. "
        "The model remembers the latest. Put what the mask depends on into the observation.",
        stacklevel=2,
    )
