"""Compiled scoring: the default MLP plays episodes with its most likely actions."""

from typing import NamedTuple

import numpy as np

from sb3_robust.compiled.interface import ELAPSED
from sb3_robust.compiled.simulators import Simulators, play_action
from sb3_robust.kernels.jit import kernel
from sb3_robust.ppo.losses import Actor, take_most_likely
from sb3_robust.ppo.network import forward, put_row
from sb3_robust.ppo.rows import (
    Layout,
    ZScores,
    command_action,
    continue_row,
    encode_action,
    start_row,
    write_observation,
)


class Pilot(NamedTuple):
    """An actor with its memory of some episodes that are played side by side."""

    actor: Actor
    layout: Layout
    scores: ZScores
    rows: np.ndarray
    """``[2, env, entry]``: those of the even steps, and of the odd ones."""
    action: np.ndarray
    action_codes: np.ndarray

    @staticmethod
    def of(actor: Actor, layout: Layout, scores: ZScores) -> "Pilot":
        n_envs = len(actor.network.inputs)
        return Pilot(
            actor,
            layout,
            scores,
            rows=np.zeros((2, n_envs, layout.width), np.float32),
            action=np.zeros(len(layout.n_choices) + layout.action_terms.shape[1], np.float32),
            action_codes=np.zeros((n_envs, layout.n_action_features), np.float32),
        )


@kernel
def act_in_all(pilot: Pilot, observations: np.ndarray, commands: np.ndarray, step: int) -> None:
    """:param step: The number of steps that the episodes have had."""
    layout = pilot.layout
    for env in range(len(observations)):
        row = pilot.rows[step % 2, env]
        write_observation(layout, pilot.scores, observations[env], row)
        if step == 0:
            start_row(layout, observations[env], row)  # The actor sees no draw, so no position is read.
        else:
            continue_row(layout, pilot.rows[1 - step % 2, env], pilot.action_codes[env], row)
        put_row(pilot.actor.network, env, row)
    forward(pilot.actor.network, len(observations))
    for env in range(len(observations)):
        take_most_likely(pilot.actor, env, pilot.action)
        encode_action(layout, pilot.action, pilot.action_codes[env])
        command_action(layout, pilot.action, commands[env])


@kernel
def play_simulator(
    pilot: Pilot, envs: Simulators, clocks: np.ndarray, point: np.ndarray, n_steps: int, total: float
) -> tuple[float, bool]:
    """Go on from the observation at ``point``. Return the rewards added to ``total``, and whether it terminated."""
    for entry in range(len(point)):
        envs.sensors.vectors[0, entry] = point[entry]
    for _ in range(n_steps):
        act_in_all(pilot, envs.sensors.vectors, envs.actuators.vectors, clocks[0, ELAPSED])
        reward, terminated = play_action(envs, 0)
        clocks[0, ELAPSED] += 1
        total += reward
        if terminated:
            return total, True
    return total, False
