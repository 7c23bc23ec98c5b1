"""
The robust Bellman operator, and its derivative.

The values have two more entries than there are states: the end of an episode, always 0, and W, the worst state's.
A *sweep* applies the operator once to every state.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.sets import interface as sets
from sb3_robust.kernels.sets.interface import TO_WORST_STATE, Model, Response

FORWARD, BACKWARD = range(2)


class Choices(NamedTuple):
    """The agent's side of a sweep."""

    policy: np.ndarray
    """``[S, A]`` probabilities, or empty to choose actions."""
    held: np.ndarray
    """One flag: whether ``actions`` stay as they are, in place of the best."""
    legal: np.ndarray
    """``[S, A]``: the table's legal actions, less any that a solver has ruled out."""
    q_values: np.ndarray
    actions: np.ndarray
    worst_actions: np.ndarray


class WorstStates(NamedTuple):
    candidates: np.ndarray
    """The indices of the values over which W is the minimum. Empty if the set does not need W."""
    smoothing: float
    """Infinite for the hard minimum."""
    shares: np.ndarray
    """The derivative of W in each candidate's value."""


@inline
def _set_worst_value(worst: WorstStates, values: np.ndarray) -> None:
    if len(worst.candidates) == 0:
        return
    lowest = 0
    for place in range(len(worst.candidates)):
        worst.shares[place] = 0.0
        if values[worst.candidates[place]] < values[worst.candidates[lowest]]:
            lowest = place
    values[-1] = values[worst.candidates[lowest]]
    worst.shares[lowest] = 1.0
    if worst.smoothing < np.inf:
        total = 0.0
        for place in range(len(worst.candidates)):
            worst.shares[place] = math.exp(worst.smoothing * (values[-1] - values[worst.candidates[place]]))
            total += worst.shares[place]
        for place in range(len(worst.candidates)):
            worst.shares[place] /= total
        values[-1] -= math.log(total) / worst.smoothing


@kernel
def sweep(
    uncertainty: Any,
    model: Model,
    choices: Choices,
    worst: WorstStates,
    values: np.ndarray,
    updated: np.ndarray,
    direction: int,
    n_sweeps: int,
    step: float,
) -> None:
    """
    Write the operator's image of ``values`` into ``updated``. If they are one array, this is a Gauss-Seidel sweep.

    Between sweeps, ``values`` move the share ``step`` of the way there.
    """
    n_states, n_actions = choices.q_values.shape
    for count in range(n_sweeps):
        if count:
            for state in range(n_states):
                if step == 1:
                    values[state] = updated[state]
                else:
                    values[state] += step * (updated[state] - values[state])
        _set_worst_value(worst, values)
        updated[-1] = values[-1]
        for position in range(n_states):
            if direction == BACKWARD:
                state = n_states - 1 - position
            else:
                state = position
            row = np.uint64(state)
            diverted = sets.diverted_value(uncertainty, model, values, state)
            highest = -np.inf
            lowest = np.inf
            expected = 0.0
            best_action = 0
            worst_action = 0
            for action in range(n_actions):
                pair = np.uint64(state * n_actions + action)
                q_value = -np.inf
                if choices.legal[row, action]:
                    q_value = sets.backup(uncertainty, model, values, pair, diverted)
                    if q_value > highest:
                        best_action = action
                    if q_value < lowest:
                        worst_action = action
                    highest = max(highest, q_value)
                    lowest = min(lowest, q_value)
                    if len(choices.policy):
                        expected += choices.policy[row, action] * q_value
                choices.q_values[row, action] = q_value
            if choices.held[0]:
                highest = choices.q_values[row, choices.actions[row]]
            else:
                choices.actions[row] = best_action
            choices.worst_actions[row] = worst_action
            intended = expected if len(choices.policy) else highest
            updated[row] = sets.state_value(uncertainty, intended, lowest)


@kernel
def fill_system(
    model: Model,
    response: Response,
    choices: Choices,
    worst: WorstStates,
    gamma: float,
    offsets: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Write I - M as a CSR matrix, where M is the operator's derivative at the last sweep: both players' chain."""
    n_states, n_actions = choices.q_values.shape
    table = model.table
    used = 0
    for state in range(n_states + 2):
        offsets[state] = used
        columns[used] = state
        weights[used] = 1.0
        used += 1
        if state >= n_states:
            continue
        for action in range(n_actions):
            chosen = 1.0 * (action == choices.actions[state])
            if len(choices.policy):
                chosen = choices.policy[state, action]
            share = (1 - response.slip) * chosen + response.slip * (action == choices.worst_actions[state])
            share *= gamma * (1 - response.diverted)
            pair = state * n_actions + action
            if share > 0:
                for entry in range(np.uint64(table.offsets[pair]), np.uint64(table.offsets[pair + 1])):
                    successor = model.successors[entry]
                    probability = response.probabilities[entry]
                    columns[np.uint64(used)] = successor
                    weights[np.uint64(used)] = -share * probability
                    # An entry that is not counted is overwritten by the next, which saves a branch.
                    used += (successor != n_states) & (probability > 0)
        if response.diverted > 0:
            entry = response.diversions[state]
            if entry == TO_WORST_STATE:
                columns[used] = n_states + 1
            else:
                columns[used] = model.successors[entry]
            weights[used] = -gamma * response.diverted
            used += 1
    for place in range(len(worst.candidates)):
        columns[used] = worst.candidates[place]
        weights[used] = -worst.shares[place]
        used += worst.shares[place] > 0
    offsets[n_states + 2] = used
