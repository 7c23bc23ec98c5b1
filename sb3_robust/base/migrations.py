"""
Brings what an earlier release saved up to today's format. See docs/guides/saved-models.md.

Each step is frozen once its format is released: it describes files that exist.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch as th


class Step(NamedTuple):
    """What a format added to the one before."""

    settings: dict[str, object]
    tensors: dict[str, th.Tensor]


AS_IN_PPO: dict[str, object] = {
    "normalize": False,
    "traces": (),
    "parameter_adversary": 0.5,
    "n_jobs": 1,
    "_ranges": None,
    "_n_envs_asked": None,
    "_has_usual_rollouts": False,
    "_log_std_init": None,
}
"""The settings that format 4 added to RobustPPO, as SB3's own PPO would have them."""

_STEPS = {
    2: Step(
        # Format 1 read no masks, and scaled by the raw Box even under VecNormalize.
        {
            "radius": None,
            "set_kwargs": None,
            "use_masking": False,
            "_last_masks": None,
            "_labels": (None, None),
            "_normalized_keys": (),
        },
        {
            "action_masks": th.zeros((0, 0), dtype=th.bool),
            "masks_known": th.zeros(0, dtype=th.bool),
            "ball_keys": th.zeros((0, 4), dtype=th.int64),
            "ball_rewards": th.zeros((0, 2), dtype=th.float64),
        },
    ),
    # Earlier formats say nothing of the wrappers that the model learned in. The rest keeps the defaults of their time.
    3: Step(
        {
            "_wrapping": None,
            "visit_horizon": 1.0,
            "sharing": 0.0,
            "_learns_raw_rewards": False,
            "_reward_scale": 1.0,
            "_default_features": {},
            "_may_stray": False,
        },
        {"reading_fit": th.zeros((0, 0), dtype=th.float64), "readings": th.zeros((0, 0), dtype=th.float64)},
    ),
    # Earlier models of RobustPPO scale nothing themselves, and remember whole observations.
    4: Step(AS_IN_PPO | {"_keeps_changes": False}, {}),
}
FORMAT_VERSION = max(_STEPS)


def added_settings(version: int) -> dict[str, Any]:
    """The attributes that a model saved in this format lacks."""
    later = [step.settings for number, step in _STEPS.items() if number > version]
    return {name: value for settings in later for name, value in settings.items()} | {"format_version": FORMAT_VERSION}


def with_added_tensors(state: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict names no version, so one that lacks all that a format added is taken to be from before it."""
    upgraded = dict(state)
    for step in _STEPS.values():
        added = {name: tensor for name, tensor in step.tensors.items() if name in wanted}
        if added.keys().isdisjoint(state):
            upgraded.update(added)
    return upgraded
