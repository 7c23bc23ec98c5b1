"""A Markov decision process, written down in full."""

from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import sparse
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_robust.common import validation
from sb3_robust.common.policy_table import policy_table
from sb3_robust.common.schedules import class_path
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs.table import Table, check_table, parse_toy_text
from sb3_robust.envs.table_env import TableEnv, read_table, why_no_table
from sb3_robust.planning.chains import reachable
from sb3_robust.rollout.eligibility import CHECKERS, TIME_LIMITS

_ONLY_WATCHING = (
    *CHECKERS,
    "stable_baselines3.common.monitor.Monitor",
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
)


class FiniteMDP:
    """
    States and actions are numbered from 0. Make one with :meth:`from_env`, :meth:`from_arrays` or :meth:`from_table`.

    :ivar max_episode_steps: The time limit, or None. The discounted solvers ignore it, as a learner does.
    """

    def __init__(self, _table: Table, max_episode_steps: int | None = None) -> None:
        if not isinstance(_table, Table):
            raise TypeError("Make a FiniteMDP with FiniteMDP.from_env, from_arrays or from_table.")
        self._table = _table
        if max_episode_steps is not None:
            max_episode_steps = validation.whole_number("max_episode_steps", max_episode_steps)
        self.max_episode_steps = max_episode_steps

    @classmethod
    def from_env(cls, env: str | gym.Env | VecEnv) -> "FiniteMDP":
        """
        Read FrozenLake, CliffWalking, Taxi or what :meth:`to_env` made, with this package's perturbations.

        :param env: An environment, its id, or a DummyVecEnv, whose first environment is read.
        """
        if isinstance(env, VecEnv):
            if type(env) is not DummyVecEnv:
                raise ValueError(f"The table cannot be read through a {type(env).__name__}. Pass the environment.")
            env = env.envs[0]
        layer: Any = gym.make(env) if isinstance(env, str) else env
        if reason := why_no_table(layer.unwrapped):
            raise ValueError(
                f"{reason}. If you know its table, write it down with FiniteMDP.from_arrays or from_table."
            )
        limits, perturbations = [], []
        while isinstance(layer, gym.Wrapper):
            if class_path(layer) in TIME_LIMITS:
                limits.append(vars(layer)["_max_episode_steps"])
            elif hasattr(layer, "_perturb_mdp"):
                perturbations.append(layer._perturb_mdp)
            elif class_path(layer) not in _ONLY_WATCHING:
                raise ValueError(
                    f"The wrapper {type(layer).__name__} may depart from the environment's table. "
                    "If it does not, pass env.unwrapped."
                )
            layer = layer.env
        mdp = cls(read_table(layer), min(limits, default=None))
        for perturb in reversed(perturbations):
            mdp = perturb(mdp)
        return mdp

    @classmethod
    def from_table(cls, table: Any, start_distribution: Any, max_episode_steps: int | None = None) -> "FiniteMDP":
        """
        :param table: Gymnasium's form, ``table[s][a] = [(probability, next_state, reward, terminated), ...]``.
        :param start_distribution: ``[S]`` probabilities.
        """
        return cls(_normalised(parse_toy_text(table, start_distribution)), max_episode_steps)

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        start_distribution: Any = None,
        terminal: Any = None,
        max_episode_steps: int | None = None,
    ) -> "FiniteMDP":
        """
        :param transitions: ``[S, A, S]`` probabilities, or a SciPy sparse ``[S * A, S]`` with the rows ``s * A + a``.
        :param rewards: ``[S, A]``, or ``[S, A, S]`` if they depend on the next state.
        :param start_distribution: ``[S]`` probabilities. By default, uniform over the states that are not terminal.
        :param terminal: ``[S]`` booleans. Entering such a state ends the episode, and its own rows are not read.
        """
        rewards = validation.finite_array("rewards", rewards)
        if rewards.ndim < 2 or rewards.shape[2:] not in ((), rewards.shape[:1]) or rewards.size == 0:
            raise ValueError(f"rewards must have shape (S, A) or (S, A, S), not {rewards.shape}.")
        n_states, n_actions = rewards.shape[:2]
        shape = (n_states * n_actions, n_states)
        if not sparse.issparse(transitions):
            dense = validation.finite_array("transitions", transitions, (n_states, n_actions, n_states))
            transitions = dense.reshape(shape)
        if transitions.shape != shape:
            raise ValueError(f"Sparse transitions must have shape {shape}, not {transitions.shape}.")
        terminal = np.zeros(n_states, dtype=bool) if terminal is None else np.asarray(terminal)
        if terminal.shape != (n_states,) or not np.isin(terminal, (0, 1)).all():
            raise ValueError(f"terminal must hold one boolean for each of the {n_states} states.")
        terminal = terminal.astype(bool)
        if start_distribution is None:
            start_distribution = ~terminal / max(np.count_nonzero(~terminal), 1)
        start = validation.probabilities("start_distribution", start_distribution, (n_states,))

        is_over = np.repeat(terminal, n_actions)
        over = np.flatnonzero(is_over)
        stay = sparse.csr_array((np.ones(len(over)), (over, over // n_actions)), shape=shape)
        matrix = sparse.diags_array(1.0 - is_over) @ sparse.csr_array(transitions, dtype=np.float64) + stay
        matrix.sort_indices()
        offsets, reached = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
        pairs = np.repeat(np.arange(shape[0]), np.diff(offsets))
        earned = rewards.ravel()[pairs] if rewards.ndim == 2 else rewards.reshape(shape)[pairs, reached]
        earned[is_over[pairs]] = 0.0
        table = Table(n_actions, offsets, matrix.data, reached, earned, terminal[reached], start)
        return cls(_normalised(check_table(table)), max_episode_steps)

    def to_env(self, max_episode_steps: int | None = None) -> gym.Env:
        """A Gymnasium environment that ``learn`` can run compiled. By default it has the MDP's own time limit."""
        env, limit = TableEnv(self._table), self.max_episode_steps if max_episode_steps is None else max_episode_steps
        if limit is None:
            return env
        return gym.wrappers.TimeLimit(env, validation.whole_number("max_episode_steps", limit))

    @property
    def n_states(self) -> int:
        return self._table.n_states

    @property
    def n_actions(self) -> int:
        return self._table.n_actions

    @property
    def start_distribution(self) -> np.ndarray:
        return self._table.start_distribution.copy()

    @cached_property
    def live(self) -> np.ndarray:
        """``[S]`` booleans: the states that can be reached from a start state without terminating."""
        table = self._table
        moves = self._continuing
        by_state = sparse.csr_array(
            (moves.data, moves.indices, moves.indptr[:: self.n_actions]), shape=(self.n_states, self.n_states)
        )
        return reachable(by_state, table.start_distribution)

    @cached_property
    def _continuing(self) -> sparse.csr_array:
        """``[S * A, S]``: the probability of each next state, with the episode going on."""
        table = self._table
        weights = table.probabilities * ~table.terminated
        shape = (self.n_states * self.n_actions, self.n_states)
        matrix = sparse.csr_array((weights, table.next_states, table.offsets), shape=shape, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    @cached_property
    def _mean_rewards(self) -> np.ndarray:
        return self._table.sum_by_pair(self._table.probabilities * self._table.rewards).reshape(-1, self.n_actions)

    @cached_property
    def _ending(self) -> np.ndarray:
        """``[S, A]``: the probability of terminating."""
        return self._table.sum_by_pair(self._table.probabilities * self._table.terminated).reshape(-1, self.n_actions)

    @property
    def _can_end(self) -> bool:
        return bool(self._ending[self.live].any())

    def _policy_table(self, policy: Any, name: str = "policy") -> np.ndarray:
        states, actions = spaces.Discrete(self.n_states), spaces.Discrete(self.n_actions)
        return policy_table(name, policy, Observations(states), Actions(actions))

    def __repr__(self) -> str:
        return (
            f"FiniteMDP({self.n_states} states, {self.n_actions} actions, max_episode_steps={self.max_episode_steps})"
        )


def _normalised(table: Table) -> Table:
    """Remove the slack that the checks allow, which float32 tables need."""
    totals = table.sum_by_pair(table.probabilities)
    return table._replace(
        probabilities=table.probabilities / totals[table.pairs()],
        start_distribution=table.start_distribution / table.start_distribution.sum(),
    )
