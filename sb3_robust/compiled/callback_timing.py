"""When a callback next has work to do, and how to bring it past steps on which it has none."""

import math
from typing import Any

from stable_baselines3.common import callbacks as sb3

from sb3_robust.common.classes import class_path

_SB3 = "stable_baselines3.common.callbacks"
# Callbacks that fire when their calls reach a multiple of this attribute. By exact class: a subclass may do anything.
_PERIOD_ATTRIBUTES = {
    f"{_SB3}.EvalCallback": "eval_freq",
    f"{_SB3}.CheckpointCallback": "save_freq",
    "sb3_contrib.common.maskable.callbacks.MaskableEvalCallback": "eval_freq",
    "rl_zoo3.callbacks.TrialEvalCallback": "eval_freq",
    "sb3_robust.base.shared_adversary.SharedAdversaryCallback": "eval_freq",
    "sb3_robust.robustness.callbacks.RobustnessCallback": "eval_freq",
    "sb3_robust.robustness.exact_callback.ExactErrorCallback": "eval_freq",
    "sb3_robust.zoo.manager.MaskableTrialEvalCallback": "eval_freq",
}
_EVERY_N_TIMESTEPS = (sb3.EveryNTimesteps, sb3.LogEveryNTimesteps)


def _members(callback: object) -> list[Any]:
    """All that are called on every step. An event's child is not: it meets only real steps, so it may be anything."""
    if isinstance(callback, list):
        return [member for child in callback for member in _members(child)]
    if type(callback) is sb3.CallbackList:
        return [callback, *_members(callback.callbacks)]
    return [] if callback is None else [callback]


def _is_predictable(member: object) -> bool:
    if type(member) is sb3.ConvertCallback:
        return member.callback is None
    known = (sb3.CallbackList, sb3.ProgressBarCallback, sb3.StopTrainingOnMaxEpisodes, *_EVERY_N_TIMESTEPS)
    is_known = type(member) in known or class_path(member) in _PERIOD_ATTRIBUTES
    return is_known and not {"on_step", "_on_step"} & vars(member).keys()


def why_unpredictable(callback: object) -> str | None:
    """Why it is not known when ``callback``, in any form that ``learn`` takes, next fires. None if it is."""
    members = _members(callback)
    for member in members:
        if not _is_predictable(member):
            if type(member) is sb3.ConvertCallback:
                culprit = member.callback
            else:
                culprit = member
            name = getattr(culprit, "__name__", type(culprit).__name__)
            return f"the callback {name} may want every step (inside EveryNTimesteps it would not)"
    if len(set(map(id, members))) < len(members):
        return "the same callback is listed twice"
    return None


def quiet_span(callback: sb3.BaseCallback, num_timesteps: int, n_envs: int) -> tuple[float, float]:
    """How many vector steps may pass, and how many episodes may end, with no callback firing."""
    steps = episodes = math.inf
    for member in _members(callback):
        if type(member) is sb3.StopTrainingOnMaxEpisodes:
            episodes = min(episodes, math.ceil(member._total_max_episodes - member.n_episodes) - 1)
        elif type(member) in _EVERY_N_TIMESTEPS:
            steps = min(steps, math.ceil((member.last_time_trigger + member.n_steps - num_timesteps) / n_envs) - 1)
        elif class_path(member) in _PERIOD_ATTRIBUTES:
            attribute = _PERIOD_ATTRIBUTES[class_path(member)]
            period = getattr(member, attribute)
            if period > 0 or attribute == "save_freq":  # Only evaluation is switched off by 0 or less.
                steps = min(steps, math.ceil(-(member.n_calls + 1) % abs(period)))
    return steps, episodes


def skip_steps(callback: sb3.BaseCallback, n_steps: int, n_episodes: int) -> None:
    """Leave the callbacks as so many quiet calls would have."""
    for member in _members(callback):
        member.n_calls += n_steps
        member.num_timesteps = member.model.num_timesteps
        if type(member) is sb3.StopTrainingOnMaxEpisodes:
            member.n_episodes += n_episodes
        elif type(member) is sb3.ProgressBarCallback:
            member.pbar.update(n_steps * member.model.n_envs)
