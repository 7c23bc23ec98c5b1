"""The objective that robust TDC descends: the mean squared projected robust Bellman error."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_robust.common import validation
from sb3_robust.kernels.sets.global_ import GlobalSet, jump_target
from sb3_robust.kernels.soft_minimum import soft_minimum
from sb3_robust.planning.mdp.chains import chain_of, reachable, stationary_distribution
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP, table_of
from sb3_robust.planning.mdp.policies import check_coverage, probabilities_of

_MAX_FEATURES = 5000


@dataclass(frozen=True)
class Objective:
    """
    The mean squared projected robust Bellman error at some weights.

    :ivar value: ``J = b^T C^-1 b``, with ``C = E[phi phi^T]`` and ``b = E[delta phi]``.
    :ivar gradient: That of J in theta.
    :ivar ideal_secondary_weights: ``C^-1 b``, which omega tracks.
    """

    value: float
    gradient: np.ndarray
    ideal_secondary_weights: np.ndarray


class TDCObjective:
    """
    Called with theta, gives the exact :class:`Objective` of policy evaluation.

    Means are over the states that the behaviour acts from in the long run, under the MDP's time limit. As in the
    learner, the minimum is over the states that the behaviour can reach.

    :param mdp: The problem.
    :param policy: The target, in any form that :func:`evaluate` takes.
    :param features: ``[S, d]``, dense or sparse.
    :param gamma: The discount.
    :param contamination: R of the ``global`` set. None is 0.01.
    :param smoothing: The rho of the soft minimum, or None for the hard one.
    :param behavior_policy: By default, the target.
    """

    def __init__(
        self,
        mdp: FiniteMDP,
        policy: object,
        features: ArrayLike | sparse.sparray | sparse.spmatrix,
        gamma: float = 0.99,
        contamination: float | None = None,
        *,
        smoothing: float | None = None,
        behavior_policy: object = None,
    ) -> None:
        self._gamma = validation.fraction("gamma", gamma)
        self._contamination = GlobalSet(contamination).size
        self._smoothing = validation.positive_or_none("smoothing", smoothing)
        if np.shape(features)[1:] > (_MAX_FEATURES,):
            raise ValueError(f"The exact objective inverts a d by d matrix. Use at most {_MAX_FEATURES} features.")
        if isinstance(features, sparse.sparray | sparse.spmatrix):
            features = features.toarray()
        features = validation.feature_matrix(features, mdp.n_states)
        target = probabilities_of(policy, mdp)
        behavior = target
        if behavior_policy is not None:
            behavior = probabilities_of(behavior_policy, mdp, "behavior_policy")
        check_coverage(target, behavior)

        behavior_chain = chain_of(table_of(mdp), behavior)
        self._chain = chain_of(table_of(mdp), target)
        self._reachable = reachable(behavior_chain.moves, mdp.start_distribution)
        self._can_end = bool(behavior_chain.ending[self._reachable].any())
        shares = stationary_distribution(behavior_chain, mdp.start_distribution, mdp.max_episode_steps)
        self._features = features
        self._weighted_features = shares[:, np.newaxis] * features
        self._inverse_covariance = np.linalg.pinv(features.T @ self._weighted_features, hermitian=True)
        self._next_features = self._chain.moves @ features

    def __call__(self, weights: ArrayLike) -> Objective:
        """
        :param weights: theta, ``[d]``.
        :return: The objective there, with its gradient.
        """
        features = self._features
        gamma = self._gamma
        contamination = self._contamination
        theta = validation.finite_array("weights", np.asarray(weights), features.shape[1:])
        values = features @ theta
        worst, shares = soft_minimum(values[self._reachable], self._can_end, self._smoothing)
        targets = jump_target(gamma, contamination, self._chain.rewards, self._next_features @ theta, worst)
        mean_update = self._weighted_features.T @ (targets - values)
        omega = self._inverse_covariance @ mean_update
        worst_gradient = shares @ features[self._reachable]
        error_gradients = jump_target(gamma, contamination, 0.0, self._next_features, worst_gradient) - features
        value = float(mean_update @ omega)
        gradient = 2 * (self._weighted_features @ omega) @ error_gradients
        return Objective(value, gradient, omega)
