"""The defaults of ``RobustTDC``'s step settings, which depend on each other and on the features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule

STEP_SETTINGS = ("learning_rate", "secondary_learning_rate", "regularization", "sharing")
_FIRST_STEPS_OF_TILES = {"tiles": 0.6, "partial_tiles": 0.9}
_SHARING_OF_TILES = {"tiles": 0.9, "partial_tiles": 0.98}
Owner = TypeVar("Owner")


@dataclass(frozen=True)
class Task:
    """What the defaults depend on."""

    features: str
    """The name of built-in ones, or "" for a user's own."""
    n_actions: int
    is_evaluation: bool
    has_behavior_policy: bool
    has_learning_rate: bool
    """Whether the user has given one."""


def default_steps(task: Task) -> dict[str, float | Schedule]:
    """A value for each of the ``STEP_SETTINGS``."""
    defaults: dict[str, float | Schedule] = {
        "learning_rate": LinearSchedule(_first_step(task), 0.0, 1.0),
        "secondary_learning_rate": 0.005,
        "regularization": 1.0,
        "sharing": _SHARING_OF_TILES.get(task.features, 0.0),
    }
    if task.has_learning_rate:
        defaults["sharing"] = 0.0
    # A critic that is given its step size makes the paper's update, which is slow to reach a distant value.
    if task.has_learning_rate and task.is_evaluation:
        defaults["secondary_learning_rate"] = 0.05
        defaults["regularization"] = 0.0
    return defaults


def _first_step(task: Task) -> float:
    if task.has_behavior_policy:  # A step is multiplied by a weight, of about the number of actions.
        return min(0.1, 0.5 / task.n_actions)
    if not task.features:  # A user's own may be longer than 1.
        return 0.02 if task.is_evaluation else 0.2
    if task.is_evaluation:
        return 0.3
    return _FIRST_STEPS_OF_TILES.get(task.features, 0.3)


class OnAssignment(Generic[Owner]):
    """An attribute that is read as usual, and whose assignment calls ``assign(owner, name, value)`` to store it."""

    def __init__(self, assign: Callable[[Owner, str, object], None]) -> None:
        self._assign = assign

    def __set_name__(self, owner_class: type, name: str) -> None:
        self._name = name

    def __set__(self, owner: Owner, value: object) -> None:
        self._assign(owner, self._name, value)
