"""
The adversary's action: the corner of the action box that the critics value lowest.

Actions are scaled to [-1, 1] here, as the critics see them.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch as th
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import PyTorchObs

MAX_DIMENSIONS_TO_TRY_ALL = 2
N_RANDOM_CORNERS = 3

QFunction = Callable[[th.Tensor], th.Tensor]
"""From ``[n_candidates, n, n_dimensions]`` actions to their ``[n_candidates, n]`` values."""


def _q_functions(critic: ContinuousCritic, observations: PyTorchObs) -> list[QFunction]:
    """Each critic at a batch of observations, whose features are extracted once for all candidates."""
    if type(critic).forward is ContinuousCritic.forward:
        features = critic.extract_features(observations, critic.features_extractor)

        def q_values(index: int, candidates: th.Tensor) -> th.Tensor:
            inputs = th.cat([features.expand(len(candidates), -1, -1), candidates], dim=2)
            return critic.q_networks[index](inputs.flatten(0, 1)).view(candidates.shape[:2])
    else:

        def q_values(index: int, candidates: th.Tensor) -> th.Tensor:
            return th.stack([critic(observations, actions)[index][:, 0] for actions in candidates])

    return [partial(q_values, index) for index in range(critic.n_critics)]


def _downhill_corner(q_values: QFunction, center: th.Tensor) -> th.Tensor:
    """
    The corner that a critic's gradient at the center of the box points away from.

    If Q is a sum of parabolas, one in each dimension, that is the worst corner. At the policy's own action the
    gradient says less, since the policy has climbed to where there is none.
    """
    with th.enable_grad():
        [gradient] = th.autograd.grad(q_values(center.requires_grad_()).sum(), center)
    return th.where(gradient > 0, -1.0, 1.0)


def _first_tensor(observations: PyTorchObs) -> th.Tensor:
    if isinstance(observations, dict):
        return next(iter(observations.values()))
    return observations


def worst_action(
    critic: ContinuousCritic, observations: PyTorchObs, generator: th.Generator | None = None
) -> tuple[th.Tensor, th.Tensor]:
    """
    Of some corners, the one with the lowest mean over the critics.

    In one or two dimensions all are tried. In more, there are 2 ** n_dimensions, so four are: three random ones, and
    the one that lies downhill from the center.

    :param generator: If given, it draws the same random corners for every observation.
    :return: ``[n, n_dimensions]`` actions, and their ``[n, 1]`` values by the lower of the critics.
    """
    first = _first_tensor(observations)
    n_rows = len(first)
    n_dimensions = get_action_dim(critic.action_space)
    device = first.device
    q_functions = _q_functions(critic, observations)
    if n_dimensions <= MAX_DIMENSIONS_TO_TRY_ALL:
        corners = th.tensor(list(itertools.product((-1.0, 1.0), repeat=n_dimensions)), device=device)
        candidates = corners.unsqueeze(1).expand(-1, n_rows, -1)
    else:
        n_draws = n_rows if generator is None else 1
        bits = th.randint(2, (N_RANDOM_CORNERS, n_draws, n_dimensions), generator=generator, device=device)
        corners = bits.expand(-1, n_rows, -1) * 2.0 - 1.0
        center = th.zeros_like(corners[:1])
        candidates = th.cat([_downhill_corner(q_functions[0], center), corners])
    values = th.stack([q_values(candidates) for q_values in q_functions], dim=2)
    worst = values.mean(dim=2).argmin(dim=0)
    rows = th.arange(n_rows, device=device)
    return candidates[worst, rows], values[worst, rows].amin(dim=1, keepdim=True)
