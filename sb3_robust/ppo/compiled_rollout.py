"""Runs the loop of ``loop.py`` over some environments: in this process, or in workers that each have a share."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_robust.base.parallel_envs import ParallelEnvs
from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.python_envs import PythonEnvs
from sb3_robust.compiled.simulators import CompiledSimulators
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.compiled.why_stepwise import handover_of
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.perturbations.draws import Draws
from sb3_robust.ppo.loop import Players, Record, Scratch, between_steps, run_simulators
from sb3_robust.ppo.rows import Layout
from sb3_robust.ppo.vec_normalize import read_normalizer, write_normalizer

# They bound the memory of a run, and how long Ctrl-C waits.
_MOST_TRANSITIONS = 1 << 14
_MOST_ENTRIES = 1 << 21


class Start(NamedTuple):
    """Where a run starts, with a row for each environment."""

    rows: np.ndarray
    observations: np.ndarray


class Run(NamedTuple):
    """What a run has done. After an error, that is the steps before it."""

    record: Record
    infos: list[dict[str, Any]]
    """For SB3's logs: the ``episode`` and the ``is_success`` of episodes that have ended."""
    error: BaseException | None


def most_steps(layout: Layout, n_envs: int) -> int:
    """Of one run."""
    return max(min(_MOST_TRANSITIONS, _MOST_ENTRIES // layout.width) // n_envs, 1)


def _empty_record(layout: Layout, n_steps: int, n_envs: int, n_dimensions: int) -> Record:
    n_action_entries = len(layout.n_choices) + layout.action_terms.shape[1]
    return Record(
        rows=np.zeros((n_steps + 1, n_envs, layout.width), np.float32),
        observations=np.zeros((n_steps + 1, n_envs, n_dimensions)),
        cut_rows=np.zeros((n_steps, n_envs, layout.width), np.float32),
        actions=np.zeros((n_steps, n_envs, n_action_entries), np.float32),
        log_probs=np.zeros((n_steps, n_envs), np.float32),
        raw_rewards=np.zeros((n_steps, n_envs)),
        rewards=np.zeros((n_steps, n_envs), np.float32),
        endings=np.zeros((n_steps, n_envs), np.int8),
    )


class CompiledRollout:
    """
    Loading and storing the environments costs as much as a rollout, so they stay loaded until :meth:`release`.

    :param normalizer: The VecNormalize around the environments, if there is one.
    :ivar range_names: Those of the ranges that the environments draw from.
    :ivar draws: Theirs, if compiled code holds them.
    """

    def __init__(self, handover: Handover, normalizer: VecNormalize | None) -> None:
        envs = handover.envs
        assert isinstance(envs, CompiledSimulators | PythonEnvs)
        self._handover = handover
        self._envs = envs
        self._normalizer = normalizer
        self._record: Record | None = None
        self.kind = envs.kind
        self.range_names = envs.range_names
        self.draws: Draws | None = envs.draws if isinstance(envs, CompiledSimulators) else None
        handover.load()

    def release(self) -> None:
        self._handover.release()

    def _record_from(self, start: Start, layout: Layout, n_steps: int) -> Record:
        record = self._record
        if record is None or len(record.rewards) < n_steps or record.rows.shape[2] != layout.width:
            record = _empty_record(layout, n_steps, *start.observations.shape)
            self._record = record
        record.rows[0] = start.rows
        record.observations[0] = start.observations
        return record

    def run(self, players: Players, layout: Layout, start: Start, n_recent: int) -> Run:
        """
        Make as many steps as the players have noise for. The next run writes over the result.

        :param n_recent: How many episodes the logs keep.
        """
        envs = self._envs
        n_steps, n_envs = players.by_adversary.shape
        record = self._record_from(start, layout, n_steps)
        scratch = Scratch(np.zeros((n_envs, layout.n_action_features), np.float32), np.zeros(1, np.int64))
        normalizer = read_normalizer(self._normalizer, *start.observations.shape)
        arguments = (players, normalizer, layout, record, scratch, envs.exchange)
        error = None
        try:
            with self._handover.explaining_errors():
                if isinstance(envs, PythonEnvs):
                    take_in_and_act = for_types_of(between_steps, *arguments, 0)
                    for step in range(n_steps):
                        take_in_and_act(*arguments, step)
                        envs.step_all()
                    take_in_and_act(*arguments, n_steps)
                else:
                    for_types_of(run_simulators, *arguments, envs.arrays, envs.clocks)(
                        *arguments, envs.arrays, envs.clocks
                    )
        except (Exception, KeyboardInterrupt) as raised:  # The steps before it still count.
            error = raised

        with interrupt_deferred():
            n_made = int(scratch.n_steps[0])
            made = Record(*(array[: n_made + len(array) - len(record.rewards)] for array in record))
            episodes = self._handover.report(made.raw_rewards, np.argwhere(made.endings), n_recent)
            if self._normalizer is not None:
                write_normalizer(self._normalizer, normalizer)
        return Run(made, [{"episode": episode} for episode in episodes] + envs.take_last_infos(), error)


def _describe_share(env: DummyVecEnv) -> tuple[str, list[str]] | str:
    """In a worker: the kind of its environments and their ranges, or why they cannot run compiled."""
    try:
        rollout = CompiledRollout(handover_of(env, for_network=True), None)
    except StepwiseOnlyError as reason:
        return str(reason)
    return rollout.kind, rollout.range_names


def _run_share(env: DummyVecEnv, players: Players, layout: Layout, start: Start, n_recent: int) -> Run:
    """In a worker."""
    rollout = CompiledRollout(handover_of(env, for_network=True), None)
    run = rollout.run(players, layout, start, n_recent)
    if run.error is not None:
        raise run.error
    rollout.release()
    return run


class ParallelRollout:
    """Like :class:`CompiledRollout`. Each worker gets the actors, and makes a whole run with its environments."""

    draws = None

    def __init__(self, env: ParallelEnvs) -> None:
        self._env = env
        for described in env.apply(_describe_share):
            if isinstance(described, str):
                raise StepwiseOnlyError(described)
            self.kind, self.range_names = described

    def release(self) -> None:
        """The workers do that after each run."""

    def run(self, players: Players, layout: Layout, start: Start, n_recent: int) -> Run:
        jobs = []
        for share in self._env.shares:
            own_players = players._replace(
                by_adversary=players.by_adversary[:, share].copy(),
                noise=players.noise[:, share].copy(),
                adversarys_noise=players.adversarys_noise[:, share].copy(),
            )
            jobs.append((own_players, layout, Start(start.rows[share], start.observations[share]), n_recent))
        runs = self._env.apply(_run_share, jobs)
        by_field = zip(*(run.record for run in runs), strict=True)
        record = Record(*(np.concatenate(arrays, axis=1) for arrays in by_field))
        return Run(record, [info for run in runs for info in run.infos], None)
