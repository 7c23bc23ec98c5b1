"""What RobustPPO chooses for the settings that it is not given."""

import math
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space

from sb3_robust.base.robust_model import DEFAULT_CONTAMINATION
from sb3_robust.common import validation

WITHOUT_RANGES: dict[str, Any] = {
    "learning_rate": 3e-4,
    "n_steps": 2048,
    "batch_size": 64,
    "n_epochs": 10,
    "contamination": DEFAULT_CONTAMINATION,
    "normalize": True,
    "history": 0,
    "traces": (),
    "privileged_critic": False,
}
WITH_RANGES: dict[str, Any] = {
    "learning_rate": "lin_3e-3",
    "batch_size": 512,
    "n_epochs": 4,
    "contamination": 0.0,
    "normalize": True,
    "history": 2,
    "traces": (6, 30),
    "privileged_critic": True,
}
PARAMETER_ADVERSARY = 0.5
LOG_STD_INIT = -0.5
_STEPS_IN_A_ROLLOUT = 4096
_N_BATCHES = 8
# A memory of one-hot codes of more values would be mostly zeros.
_MOST_VALUES_TO_REMEMBER = 256
_NO_MEMORY = {"history": 0, "traces": ()}


class _NothingDrawn(dict[str, tuple[float, float]]):
    def __reduce__(self) -> str:
        return "NOTHING_DRAWN"  # A copy is this object itself.


NOTHING_DRAWN = _NothingDrawn()
"""As ``ranges``, this very object asks for the defaults that go with ranges, in the nominal environment."""


def why_no_own_policy(policy: object, observation_space: spaces.Space, policy_kwargs: Mapping[str, Any]) -> str | None:
    """Why ``HistoryPolicy`` cannot stand for the policy that is asked for, or None if it can."""
    if isinstance(observation_space, spaces.Dict):
        parts = list(observation_space.values())
    else:
        parts = [observation_space]
    if any(map(is_image_space, parts)):
        return "do not support images. Stack those with VecFrameStack"
    is_default = policy in ("MlpPolicy", "MultiInputPolicy", ActorCriticPolicy, MultiInputActorCriticPolicy)
    if not is_default or "features_extractor_class" in policy_kwargs:
        return (
            'need "MlpPolicy" or "MultiInputPolicy", with no features_extractor_class. For a policy of your own, use '
            "VecNormalize and VecFrameStack"
        )
    return None


def steps_of_each(n_envs: int) -> int:
    """In a rollout, with ranges."""
    multiple = _N_BATCHES // math.gcd(n_envs, _N_BATCHES)  # So that the rollout falls into equal batches.
    return multiple * math.ceil(_STEPS_IN_A_ROLLOUT / n_envs / multiple)


def _batch_size_for(n_rollout_steps: int) -> int:
    """Near the usual one. A last batch of a few steps would get a whole step of Adam."""
    n_batches = max(round(n_rollout_steps / WITH_RANGES["batch_size"]), 1)
    return max(math.ceil(n_rollout_steps / n_batches), 2)


def defaults_for(
    policy: object, observation_space: spaces.Space, n_envs: int, given: Mapping[str, Any]
) -> dict[str, Any]:
    """:param given: The constructor's arguments."""
    ranges = given["ranges"]
    if ranges is None:
        defaults = dict(WITHOUT_RANGES)
    else:
        defaults = WITH_RANGES | {"n_steps": steps_of_each(n_envs)}
        n_steps = validation.whole_number("n_steps", given["n_steps"] or defaults["n_steps"])
        defaults["batch_size"] = _batch_size_for(n_steps * n_envs)
    if ranges is NOTHING_DRAWN:
        defaults["privileged_critic"] = False
    if given["rollout_buffer_class"] is not None:
        defaults |= _NO_MEMORY | {"privileged_critic": False}
    if why_no_own_policy(policy, observation_space, given["policy_kwargs"] or {}):
        return defaults | _NO_MEMORY | {"privileged_critic": False, "normalize": False}
    is_discrete = isinstance(observation_space, spaces.Discrete | spaces.MultiDiscrete)
    if is_discrete and get_flattened_obs_dim(observation_space) > _MOST_VALUES_TO_REMEMBER:
        defaults |= _NO_MEMORY
    return defaults
