"""The game between the agent and the adversary: an MDP, a set and perhaps a policy, ready to be swept."""

import numpy as np
from scipy import sparse
from tqdm import tqdm

from sb3_robust.kernels.jit import for_types_of
from sb3_robust.kernels.sets.interface import TO_WORST_STATE, Model, Plan
from sb3_robust.planning.solvers.bellman import BACKWARD, FORWARD, Choices, WorstStates, fill_system, sweep

_EPSILON = float(np.finfo(np.float64).eps)
# Where all numbers lie within this factor of each other, one bound on the rounding serves every state.
_SIMILAR = 100


class Game:
    """
    :param candidates: The indices of the values over which W is the minimum: see ``bellman``.
    :param policy: ``[S, A]`` probabilities, or None for the best actions.
    :param bar: Counts the sweeps.
    """

    def __init__(
        self,
        plan: Plan,
        model: Model,
        gamma: float,
        candidates: np.ndarray,
        policy: np.ndarray | None = None,
        smoothing: float | None = None,
        bar: tqdm | None = None,
    ) -> None:
        self.plan = plan
        self.model = model
        self.gamma = gamma
        self._bar = bar
        table = plan.table
        n_states = table.n_states
        self.n_states = n_states
        self.chooses = policy is None
        if policy is None:
            policy = np.zeros((0, 0))
        self.choices = Choices(
            policy=np.ascontiguousarray(policy, dtype=np.float64),
            held=np.zeros(1, dtype=bool),
            legal=table.legal(),
            q_values=np.empty((n_states, table.n_actions)),
            actions=np.zeros(n_states, dtype=np.int64),
            worst_actions=np.zeros(n_states, dtype=np.int64),
        )
        self.worst = WorstStates(candidates, smoothing or np.inf, np.zeros(len(candidates)))
        self.updated = self.zeros()
        self._operands = (plan.uncertainty, model, self.choices, self.worst)
        self._sweep = for_types_of(sweep, *self._operands, self.updated, self.updated, FORWARD, 1, 1.0)

        # The probabilities were normalised by a sum, and the backup is another. Each term of both may round.
        self._n_roundings = model.most_outcomes + 4
        if not self.chooses:
            self._n_roundings += table.n_actions
        self._soft_minimum_rounding = 0.0
        if smoothing is not None:
            self._soft_minimum_rounding = _EPSILON * len(candidates) / smoothing
        sizes = np.abs(model.mean_rewards)
        self.smallest_reward = float(sizes.min(where=sizes > 0, initial=model.largest_reward))

        # The arrays of the CSR matrix that `system` fills.
        most_entries = len(table.rewards) + 2 * n_states + len(candidates) + 4
        self._weights = np.empty(most_entries)
        self._columns = np.empty(most_entries, dtype=np.int32)
        self._offsets = np.empty(n_states + 3, dtype=np.int32)

    def zeros(self) -> np.ndarray:
        """Values of 0: for the states, the end of an episode, and W."""
        return np.zeros(self.n_states + 2)

    def _run(self, values: np.ndarray, updated: np.ndarray, direction: int, n_sweeps: int, step: float) -> None:
        self._sweep(*self._operands, values, updated, direction, n_sweeps, step)
        if self._bar is not None:
            self._bar.update(n_sweeps)

    def residual(self, values: np.ndarray) -> np.ndarray:
        """``T V - V``. Afterwards ``updated``, the choices and the plan's response are those of ``T V``."""
        self._run(values, self.updated, FORWARD, 1, 1.0)
        return self.updated - values

    def iterate(self, values: np.ndarray, n_sweeps: int, step: float = 1.0) -> np.ndarray:
        """Value iteration in place, up to the last sweep, whose :meth:`residual` is returned."""
        batch = max(1, 20_000_000 // self.sweep_cost)  # Ctrl-C is heard between batches.
        for done in range(0, n_sweeps - 1, batch):
            self._run(values, self.updated, FORWARD, min(batch, n_sweeps - 1 - done), step)
            if step == 1:
                values[:] = self.updated
            else:
                values += step * (self.updated - values)
        return self.residual(values)

    def gauss_seidel(self, values: np.ndarray) -> None:
        """Sweep in place both ways, which carries news along a whole corridor of states at once."""
        for direction in (BACKWARD, FORWARD):
            self._run(values, values, direction, 1, 1.0)

    @property
    def sweep_cost(self) -> int:
        """Roughly, in nanoseconds. Limits on work use this, not a clock, so that results are repeatable."""
        n_terms = len(self.plan.table.rewards) + self.choices.q_values.size
        cost_of_a_term = 30 if self.has_ball else 1
        return n_terms * cost_of_a_term + 30

    @property
    def has_ball(self) -> bool:
        return len(self.plan.search_errors) > 0

    def chosen_pairs(self) -> np.ndarray:
        """``[S, A]`` booleans: what the agent played in the last sweep."""
        if not self.chooses:
            return self.choices.policy > 0
        return self.choices.actions[:, np.newaxis] == np.arange(self.plan.table.n_actions)

    def open_pairs(self) -> np.ndarray:
        """``[S, A]`` booleans: what the agent may play."""
        if self.chooses and not self.choices.held[0]:
            return self.choices.legal
        return self.chosen_pairs()

    def scales(self) -> np.ndarray:
        """The size of each value after the last sweep, or that of the smallest reward if it is greater."""
        return np.maximum(np.abs(self.updated), self.smallest_reward)

    def rounding(self, values: np.ndarray) -> float:
        """The most by which the last sweep of ``values`` may be off."""
        scale = max(values.max(), -values.min()) + self.model.largest_reward
        search_error = self.plan.search_errors.max(initial=0)
        return float(self._n_roundings * _EPSILON * scale + search_error + self._soft_minimum_rounding)

    def local_rounding(self, values: np.ndarray) -> np.ndarray:
        """The same for each state. A huge penalty counts only in the states whose value it may enter."""
        n_states = self.n_states
        table = self.plan.table
        response = self.plan.response
        sizes = np.abs(values)
        if sizes.max() + self.model.largest_reward <= _SIMILAR * self.scales()[:n_states].min():
            return np.full(len(values), self.rounding(values))
        terms = np.abs(table.rewards) + sizes[self.model.successors]
        # A ball's probabilities have an absolute error, so each outcome that it weighs counts in full.
        weights = table.probabilities
        if self.has_ball:
            weights = (table.probabilities + response.probabilities) > 0
        by_pair = table.sum_by_pair(weights * terms) + self.smallest_reward
        errors = self._n_roundings * _EPSILON * by_pair
        if self.has_ball:
            errors += self.plan.search_errors
        errors = errors.reshape(n_states, -1)
        q_values = self.choices.q_values
        if self.chooses:
            may_be_best = q_values + errors >= (q_values - errors).max(axis=1, keepdims=True)
            may_be_played = (may_be_best & self.open_pairs()) | self.chosen_pairs()
            by_state = errors.max(axis=1, where=may_be_played, initial=0.0)
        else:
            by_state = (errors * self.choices.policy).sum(axis=1)
        by_state += response.slip * errors.max(axis=1) + self._soft_minimum_rounding
        if response.diverted:
            diverted = np.where(response.diversions == TO_WORST_STATE, sizes[-1], terms[response.diversions])
            by_state += self._n_roundings * _EPSILON * response.diverted * diverted
        return np.append(by_state, [0.0, 0.0])

    def system(self, gamma: float) -> sparse.csr_array:
        """``I - M`` at the last sweep. The next call overwrites it."""
        weights = self._weights
        columns = self._columns
        offsets = self._offsets
        fill_system(self.model, self.plan.response, self.choices, self.worst, gamma, offsets, columns, weights)
        # The constructor would copy them.
        system = sparse.csr_array((self.n_states + 2, self.n_states + 2))
        system.data = weights[: offsets[-1]]
        system.indices = columns[: offsets[-1]]
        system.indptr = offsets
        return system
