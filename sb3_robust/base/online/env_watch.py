"""Notices when something else has moved the training environment, as an evaluation on it does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.envs.table_env import TABLE_ENVS
from sb3_robust.envs.vec_envs import local_envs
from sb3_robust.envs.wrappers import is_time_limit, layers_of, read_clock


def _trace_of(layer: Any) -> Callable[[], Any] | None:
    """Reads what a step changes, in a layer whose class is known. Other people's attributes could mean anything."""
    if isinstance(layer, Monitor):
        return layer.get_total_steps
    if is_time_limit(layer):
        return lambda: read_clock(layer)[0]
    if isinstance(layer, TABLE_ENVS):
        return partial(getattr, layer, "s", None)
    return None


class EnvWatch:
    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self._inner = env.unwrapped
        layers = [layer for each in local_envs(env) for layer in layers_of(each)]
        self._traces = [trace for trace in map(_trace_of, layers) if trace]
        self.remember()

    def _read(self) -> list[Any]:
        return [trace() for trace in self._traces]

    def _first_reset_info(self) -> Any:
        return getattr(self._inner, "reset_infos", [None])[0]

    def remember(self) -> None:
        # A VecEnv replaces this object when it resets, which shows even where the layers are in other processes.
        self._reset_info = self._first_reset_info()
        self._values = self._read()

    def has_moved(self) -> bool:
        return self._first_reset_info() is not self._reset_info or self._read() != self._values
