"""How episodes are played and judged, and what is kept of each."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sb3_robust.common import validation

DEFAULT_CAP = 50_000
MAX_EPISODES = 10_000_000
_USUAL_KEYS_OF_SUCCESS = ("is_success", "success")

Info = dict[str, Any]
Success = float | str | Callable[[Info], bool] | None
"""The least return that counts, a key of the last info, or a function of that info."""
Costs = str | Iterable[str] | None
"""Keys of the info, each of which is summed over an episode."""


class Episode(NamedTuple):
    total: float
    """The return, or NaN if it was not finite or the simulation diverged."""
    was_capped: bool = False
    ending: int = 0
    """A checksum of the last observation."""
    is_success: float = math.nan
    """1 or 0, or NaN where nothing tells."""
    costs: tuple[float, ...] = ()
    """The sum of each key of ``Scoring.costs``, or NaN if no info of the episode held it."""


def checked_costs(costs: Costs) -> tuple[str, ...]:
    if isinstance(costs, str):
        return (costs,)
    if isinstance(costs, Iterable):
        keys = list(costs)
    else:
        keys = costs or []
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f'costs must be a list of keys of the info, like ["overheated"], not {costs!r:.60}.')
    return tuple(dict.fromkeys(keys))


def cost_column(key: str) -> str:
    """In a DataFrame of episodes."""
    return f"cost {key}"


@dataclass(frozen=True)
class Scoring:
    """
    How episodes are played.

    :ivar deterministic: With None, a critic plays its target policy, and any other model its best actions.
    :ivar search: Whether the worst point of some ranges is looked for beyond the grid.
    :ivar plays_tables: Whether episodes are played where the mean is exact, for their quantiles and successes.
    :ivar ranks_by_success: Whether the worst point is where fewest episodes succeed, before where returns are lowest.
    """

    n_episodes: int
    seed: int = 0
    max_episode_steps: int | None = None
    deterministic: bool | None = None
    success: Success = None
    already_wrapped: bool = False
    search: bool = True
    plays_tables: bool = True
    costs: tuple[str, ...] = ()
    ranks_by_success: bool = False

    def __post_init__(self) -> None:
        checked = vars(self)
        checked["n_episodes"] = validation.whole_number("n_eval_episodes", self.n_episodes, 1, MAX_EPISODES)
        checked["seed"] = validation.whole_number("seed", self.seed, 0)
        if self.max_episode_steps is not None:
            checked["max_episode_steps"] = validation.whole_number("max_episode_steps", self.max_episode_steps)
        if self.success is not None and not self.is_success_in_info:
            checked["success"] = validation.number("success", self.success)

    @property
    def is_success_in_info(self) -> bool:
        """Whether the user has said that the info tells of a success."""
        return isinstance(self.success, str) or callable(self.success)

    @property
    def reads_infos(self) -> bool:
        return self.is_success_in_info or bool(self.costs)

    def cap(self, time_limit: int | None) -> int:
        """The most steps of an episode."""
        return self.max_episode_steps or time_limit or DEFAULT_CAP

    def judge(self, total: float, info: Info) -> float:
        """Whether an episode with this return and this last info has succeeded."""
        if isinstance(self.success, float):
            return float(total >= self.success)
        if math.isnan(total):
            return math.nan if self.success is None else 0.0
        if callable(self.success):
            try:
                return float(bool(self.success(info)))
            except KeyError as error:
                raise ValueError(f"success reads the key {error}, and the last info holds {list(info)}.") from None
        for key in _USUAL_KEYS_OF_SUCCESS if self.success is None else [self.success]:
            if info.get(key) is not None:
                return float(bool(info[key]))
        return math.nan
