"""Two large MDPs, and other libraries' solvers for them. Each solver starts from its own ready table."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sb3_robust.planning import FiniteMDP, solve

GAMMA = 0.99
TOLERANCE = 1e-6
_N_ACTIONS = 4
_N_OUTCOMES = 8
Solver = Callable[[], np.ndarray]


class Arrays(NamedTuple):
    transitions: sparse.csr_array
    rewards: np.ndarray


def large_mdp(kind: str, n_states: int) -> Arrays:
    """In "random" an outcome is any state. In "ring" it lies within ten states, so the chain mixes slowly."""
    generator = np.random.default_rng(0)
    n_pairs = n_states * _N_ACTIONS
    pairs = np.repeat(np.arange(n_pairs), _N_OUTCOMES)
    near = (pairs // _N_ACTIONS + generator.integers(-10, 11, len(pairs))) % n_states
    if kind == "ring":
        reached = near
    else:
        reached = generator.integers(n_states, size=len(pairs))
    probabilities = generator.dirichlet(np.ones(_N_OUTCOMES), n_pairs).ravel()
    transitions = sparse.csr_array((probabilities, (pairs, reached)), shape=(n_pairs, n_states))
    return Arrays(transitions, generator.uniform(size=(n_states, _N_ACTIONS)))


def ours(arrays: Arrays, **settings: Any) -> Solver:
    mdp = FiniteMDP.from_arrays(*arrays)
    return lambda: solve(mdp, GAMMA, tolerance=TOLERANCE, **settings).values


def ours_between_bounds(arrays: Arrays) -> Solver:
    mdp = FiniteMDP.from_intervals(0.5 * arrays.transitions, 1.5 * arrays.transitions, arrays.rewards)
    return lambda: solve(mdp, GAMMA, uncertainty_set="interval", tolerance=TOLERANCE).values


def quantecon(arrays: Arrays) -> Solver:
    from quantecon.markov import DiscreteDP

    states, actions = np.divmod(np.arange(arrays.rewards.size), _N_ACTIONS)
    problem = DiscreteDP(arrays.rewards.ravel(), sparse.csr_matrix(arrays.transitions), GAMMA, states, actions)
    # Its values are within half of epsilon.
    return lambda: problem.solve("modified_policy_iteration", epsilon=2 * TOLERANCE, max_iter=10_000).v


def _as_reachability(arrays: Arrays) -> str:
    """Storm has no discount for interval MDPs. So each step stops with 1 - gamma, in a goal as often as it pays."""
    (n_states, _) = arrays.rewards.shape
    matrix = arrays.transitions
    lines = ["@type: MDP", "@parameters", "", "@reward_models", "", "@nr_states", str(n_states + 2)]
    lines += ["@nr_choices", str(arrays.rewards.size + 2), "@model"]
    for pair, reward in enumerate(arrays.rewards.ravel().tolist()):
        state, action = divmod(pair, _N_ACTIONS)
        lines += [f"state {state}{' init' * (state == 0)}"] * (action == 0) + [f"\taction {action}"]
        row = slice(*matrix.indptr[pair : pair + 2])
        for reached, share in zip(matrix.indices[row].tolist(), matrix.data[row].tolist(), strict=True):
            lines.append(f"\t\t{reached} : [{GAMMA * 0.5 * share!r}, {min(GAMMA * 1.5 * share, 1.0)!r}]")
        for stop, share in enumerate(((1 - GAMMA) * reward, (1 - GAMMA) * (1 - reward)), n_states):
            lines.append(f"\t\t{stop} : [{share!r}, {share!r}]")
    for stop, label in enumerate((" goal", ""), n_states):
        lines += [f"state {stop}{label}", "\taction 0", f"\t\t{stop} : [1, 1]"]
    return "\n".join(lines) + "\n"


def storm(arrays: Arrays) -> Solver:
    import stormpy

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.drn")).write_text(_as_reachability(arrays))
        model = stormpy.build_model_from_drn[stormpy.Interval](str(path))
    [question] = stormpy.parse_properties('Pmax=? [F "goal"]')
    environment = stormpy.environments.Environment()
    environment.solver().min_max().method = stormpy.environments.MinMaxMethod.VALUE_ITERATION
    environment.solver().min_max().precision = stormpy.Rational(1e-10)
    options = {"uncertainty_resolution_mode": stormpy.UncertaintyResolutionMode.ROBUST, "environment": environment}

    def run() -> np.ndarray:
        result = stormpy.model_checking(model, question, **options)
        return np.array([result.get_value(state) for state in range(len(arrays.rewards))]) / (1 - GAMMA)

    return run
