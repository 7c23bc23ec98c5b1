"""Compiled evaluation: the default MLP plays an episode with its most likely actions."""

from typing import Any

import numpy as np

from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.interface import ELAPSED
from sb3_robust.compiled.playing import Player
from sb3_robust.compiled.simulators import Simulators
from sb3_robust.kernels.jit import kernel
from sb3_robust.ppo.network import Actor, evaluate, take_most_likely
from sb3_robust.ppo.rows import Layout, Scale, carry_past, play, start_past, write_observation


@kernel
def _play(
    actor: Actor,
    layout: Layout,
    scale: Scale,
    envs: Simulators,
    clocks: np.ndarray,
    row: np.ndarray,
    action: np.ndarray,
    point: np.ndarray,
    n_steps: int,
    total: float,
) -> tuple[float, bool]:
    write_observation(layout, scale, point, row)
    if clocks[0, ELAPSED] == 0:
        start_past(layout, envs, 0, row)
    for _ in range(n_steps):
        evaluate(actor, row)
        take_most_likely(actor.head, actor.outputs[-1], action)
        carry_past(layout, envs, actor.head, row, action, row)
        reward, terminated = play(envs, 0, actor.head, action)
        write_observation(layout, scale, envs.sensors.vectors[0], row)
        clocks[0, ELAPSED] += 1
        total += reward
        if terminated:
            return total, True
    return total, False


def network_player(policy: Any, scale: Scale, handover: Handover) -> Player:
    """Or a ``StepwiseOnlyError``."""
    envs = handover.envs
    layout = Layout.of(policy, envs)._replace(n_ranges=0)
    actor = Actor.of(policy)
    row = np.zeros(layout.width, np.float32)
    action = np.zeros(len(actor.head.log_std) + len(actor.head.n_choices), np.float32)
    return Player(handover, _play, (actor, layout, scale, envs.arrays, envs.clocks, row, action))
