"""The compiled loop: the actors act, the environments step, and what follows becomes the next rows."""

from typing import NamedTuple

import numpy as np

from sb3_robust.compiled.exchange import GOES_ON, TRUNCATED, Exchange
from sb3_robust.compiled.simulators import Simulators, step_all
from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.ppo.losses import Actor, sample
from sb3_robust.ppo.network import forward, put_row
from sb3_robust.ppo.rows import Layout, command_action, continue_row, encode_action, start_row, write_observation
from sb3_robust.ppo.vec_normalize import Normalizer, count_observations, normalize_rewards


class Players(NamedTuple):
    """The arrays are ``[step, env]``. They are drawn beforehand, so that no share of the environments changes them."""

    agent: Actor
    adversary: Actor
    by_adversary: np.ndarray
    """Whether the action adversary plays that step."""
    noise: np.ndarray
    """What ``sample`` takes for the agent."""
    adversarys_noise: np.ndarray


class Record(NamedTuple):
    """``[step, env]``. ``rows`` and ``observations`` have one step more, and their first is given."""

    rows: np.ndarray
    observations: np.ndarray
    """As the environments gave them."""
    cut_rows: np.ndarray
    """Where an episode is truncated, the row that it would have gone on from."""
    actions: np.ndarray
    log_probs: np.ndarray
    raw_rewards: np.ndarray
    rewards: np.ndarray
    """As the VecEnv gives them."""
    endings: np.ndarray


class Scratch(NamedTuple):
    action_codes: np.ndarray
    """``[env, entry]``: the agent's last action, as the memory holds it."""
    n_steps: np.ndarray
    """One entry: how many vector steps are complete. It survives an error in a user's function."""


@inline
def _act(players: Players, layout: Layout, record: Record, scratch: Scratch, exchange: Exchange, step: int) -> None:
    rows = record.rows[step]
    actions = record.actions[step]
    for env in range(len(rows)):
        put_row(players.agent.network, env, rows[env])
    forward(players.agent.network, len(rows))
    for env in range(len(rows)):
        record.log_probs[step, env] = sample(players.agent, env, players.noise[step, env], actions[env])
        # A deployed policy cannot know that its action was replaced, so it remembers its own.
        encode_action(layout, actions[env], scratch.action_codes[env])
        if players.by_adversary[step, env]:
            put_row(players.adversary.network, 0, rows[env])
            forward(players.adversary.network, 1)
            noise = players.adversarys_noise[step, env]
            record.log_probs[step, env] = sample(players.adversary, 0, noise, actions[env])
        command_action(layout, actions[env], exchange.actions[env])


@inline
def _observe(
    normalizer: Normalizer, layout: Layout, record: Record, scratch: Scratch, exchange: Exchange, step: int
) -> None:
    count_observations(normalizer, exchange.observations)
    for env in range(len(exchange.rewards)):
        ending = exchange.endings[env]
        record.endings[step, env] = ending
        record.raw_rewards[step, env] = exchange.rewards[env]
        record.rewards[step, env] = exchange.rewards[env]
        for entry in range(exchange.observations.shape[1]):
            record.observations[step + 1, env, entry] = exchange.observations[env, entry]

        row = record.rows[step + 1, env]
        write_observation(layout, normalizer.scores, exchange.observations[env], row)
        if ending != GOES_ON:
            start_row(layout, exchange.positions[env], row)
        if ending == TRUNCATED:
            row = record.cut_rows[step, env]
            write_observation(layout, normalizer.scores, exchange.last_observations[env], row)
        if ending in (GOES_ON, TRUNCATED):
            continue_row(layout, record.rows[step, env], scratch.action_codes[env], row)
    normalize_rewards(normalizer, record.rewards[step], record.endings[step])
    scratch.n_steps[0] = step + 1


@kernel
def between_steps(
    players: Players,
    normalizer: Normalizer,
    layout: Layout,
    record: Record,
    scratch: Scratch,
    exchange: Exchange,
    step: int,
) -> None:
    """Take in what the step before has given, and choose the actions of this one."""
    if step > 0:
        _observe(normalizer, layout, record, scratch, exchange, step - 1)
    if step < len(players.by_adversary):
        _act(players, layout, record, scratch, exchange, step)


@kernel
def run_simulators(
    players: Players,
    normalizer: Normalizer,
    layout: Layout,
    record: Record,
    scratch: Scratch,
    exchange: Exchange,
    envs: Simulators,
    clocks: np.ndarray,
) -> None:
    for step in range(len(players.by_adversary) + 1):
        if step > 0:
            step_all(envs, clocks, exchange)
        between_steps(players, normalizer, layout, record, scratch, exchange, step)
