"""The wrappers in worker processes. They are noted as data, since the workers may be gone when they are needed."""

from contextlib import suppress
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from sb3_robust.base.in_workers import Workers, call_on_wrappers
from sb3_robust.base.layers import NORMALIZE, REWARDS, Layer, describe, gym_wrappers
from sb3_robust.base.statistics import restore_statistics

_NOTE = "_note_of_layers"


@dataclass
class Note:
    """:ivar is_interrupted: Whether the pipes may hold half a message, so that nothing more can be asked."""

    layers: list[Layer] | None = None
    is_interrupted: bool = False


def _layers_of(env: gym.Env) -> list[Layer]:
    return describe(gym_wrappers(env))


def note_of(workers: Workers) -> Note:
    return vars(workers).setdefault(_NOTE, Note())


def pooled(by_env: list[list[Layer]]) -> list[Layer]:
    """The first environment's layers, with the statistics that each has learned on its own put together."""
    for others in by_env[1:]:
        others = [each for each in others if each.kind in (NORMALIZE, REWARDS)]
        own = [each for each in by_env[0] if each.kind in (NORMALIZE, REWARDS)]
        for layer, other in zip(own, others, strict=False):
            if layer.kind == other.kind:
                layer.settings["statistics"][None].combine(other.settings["statistics"][None])
    return by_env[0] if by_env else []


def _holds_nan(layers: list[Layer]) -> bool:
    statistics = [each for layer in layers for each in layer.settings.get("statistics", {}).values()]
    return not all(np.isfinite(each.var).all() for each in statistics)


def take_note(workers: Workers) -> bool:
    """Ask the workers, if they can answer. Return whether they did."""
    note = note_of(workers)
    are_alive = not workers.closed and all(process.is_alive() for process in workers.processes)
    if workers.waiting or note.is_interrupted or not are_alive:
        return False
    with suppress(EOFError, ConnectionError):
        layers = pooled(call_on_wrappers(workers, _layers_of))
        if _holds_nan(layers) and note.layers is not None:
            restore_statistics(note.layers, workers)
        else:
            note.layers = layers
        return True
    return False
