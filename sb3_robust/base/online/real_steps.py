"""The arrays and the kernels with which the table and TDC make a real step of a VecEnv."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.base.online.update_interface import (
    BAD_REWARD,
    DIVERGED,
    SKIPPED,
    TERMINATED,
    Learner,
    act_in_all,
    update_from_all,
)
from sb3_robust.base.vec_env_step import Stepper, last_observation
from sb3_robust.common.spaces import refuse_rewards
from sb3_robust.kernels.jit import for_types_of


class Reached(NamedTuple):
    """What a step led to in each environment, before any reset."""

    states: np.ndarray
    masks: np.ndarray | None
    endings: np.ndarray


class RealSteps:
    """
    Calls the same ``act`` and ``update`` as the compiled loop does.

    :ivar points: The observations to act from, as rows of numbers.
    :ivar states: The integers by which the update knows those.
    """

    points: np.ndarray
    states: np.ndarray

    def __init__(
        self, policy: ArrayPolicy, learner: Learner, stepper: Stepper, stream: np.ndarray, tally: np.ndarray
    ) -> None:
        self.learner = learner
        self.stepper = stepper
        self.stream = stream
        self._policy = policy
        self._tally = tally
        n_envs = stepper.env.num_envs
        self._actions = np.zeros(n_envs, dtype=np.int64)
        self._rewards = np.zeros(n_envs)
        self._all_go_on = np.zeros(n_envs, dtype=np.int8)
        if stepper.source is None:
            masks = None
        else:
            masks = np.ones((n_envs, policy.actions.n), dtype=bool)
        indices = self._actions
        self._act = for_types_of(act_in_all, learner.arrays, indices, masks, 0.0, stream, indices)
        transitions = (indices, indices, self._rewards, indices, masks, self._all_go_on)
        self._update = for_types_of(update_from_all, learner.arrays, *transitions, 0.0, 0.0, stream, tally)

    def _points_of(self, observations: object) -> np.ndarray:
        points = self._policy.observations.flatten(observations)
        if len(points) != len(self._actions):
            raise ValueError(
                f"The environment gave {points.size} numbers as observations, which does not fit its count and its "
                f"space {self._policy.observation_space}."
            )
        return points

    def start_from(self, observations: object, masks: np.ndarray | None) -> None:
        self.points = self._points_of(observations)
        self.states = self.learner.locate(self.points, masks)

    def act(self, masks: np.ndarray | None, epsilon: float) -> np.ndarray:
        """An action for each environment."""
        has_room = self._act(self.learner.arrays, self.states, masks, epsilon, self.stream, self._actions)
        if not has_room:
            self.learner.make_room(len(self._actions))
        return self._policy.actions.from_indices(self._actions)

    def update(
        self,
        observations: object,
        masks: np.ndarray | None,
        rewards: np.ndarray,
        ended: dict[int, dict[str, Any]],
        step_sizes: Sequence[float],
    ) -> bool:
        """
        Learn from what followed the last actions. Return False if learning has diverged.

        :param ended: The info of each environment whose episode has ended. Its observation is the next one's first.
        :param step_sizes: Alpha and beta.
        """
        points = self._points_of(observations)
        if ended:
            reached = self._reached_before_resets(points, masks, ended)
            states = self.learner.locate(points, masks)
        else:
            states = self.learner.locate(points, masks)
            reached = Reached(states, masks, self._all_go_on)
        self._rewards[:] = rewards
        transitions = (self.states, self._actions, self._rewards, *reached)
        status = self._update(self.learner.arrays, *transitions, *step_sizes, self.stream, self._tally)
        if status == BAD_REWARD:
            raise refuse_rewards(rewards)
        self.points = points
        self.states = states
        return status != DIVERGED

    def _reached_before_resets(
        self, points: np.ndarray, masks: np.ndarray | None, ended: dict[int, dict[str, Any]]
    ) -> Reached:
        points = points.copy()
        masks = None if masks is None else masks.copy()
        endings = self._all_go_on.copy()
        flatten = self._policy.observations.flatten
        for env, info in ended.items():
            if not info.get("TimeLimit.truncated", False):
                endings[env] = TERMINATED
                if info.get("terminal_observation") is not None:
                    points[env] = flatten(info["terminal_observation"])[0]
                continue
            points[env] = flatten(last_observation(info, self.stepper.env))[0]
            if masks is None:
                continue
            mask = self.stepper.last_mask(env, info)
            if mask is None:
                mask = self._policy.remembered_masks(points[env : env + 1])[0]
            masks[env] = mask
            if not mask.any():
                endings[env] = SKIPPED
        return Reached(self.learner.locate(points), masks, endings)
