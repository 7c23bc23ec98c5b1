"""The stepwise rollout: one real step of all environments, and the update."""

from typing import Any

import numpy as np

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.base.vec_env_step import Stepper, last_observation
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.rollout.update_interface import BAD_REWARD, SKIPPED, TERMINATED, Learner, act_in_all, update_from_all


class StepwiseRollout:
    """
    :ivar points: The observations to act from.
    :ivar masks: Their masks, or None.
    :ivar states: What the learner knows them by.
    """

    def __init__(
        self, stepper: Stepper, policy: ArrayPolicy, learner: Learner, stream: np.ndarray, tally: np.ndarray
    ) -> None:
        self.stepper, self._policy, self._learner, self._stream, self._tally = stepper, policy, learner, stream, tally
        n_envs = stepper.env.num_envs
        self._indices, self._rewards = np.zeros(n_envs, dtype=np.int64), np.zeros(n_envs)
        self._all_go_on = np.zeros(n_envs, dtype=np.int8)
        masks = None if stepper.source is None else np.ones((n_envs, policy.actions.n), dtype=bool)
        arrays, indices = learner.arrays, self._indices
        self._act = for_types_of(act_in_all, arrays, indices, masks, 0.0, stream, indices)
        transition = (indices, indices, self._rewards, indices, masks, self._all_go_on)
        self._update = for_types_of(update_from_all, arrays, *transition, 0.0, 0.0, stream, tally)

    def _checked(self, observations: Any) -> np.ndarray:
        points = self._policy.observations.flatten(observations)
        if len(points) != len(self._indices):
            raise ValueError(
                f"The environment gave {points.size} numbers as observations, which does not fit its count and its "
                f"space {self._policy.observation_space}."
            )
        return points

    def stand_at(self, observations: Any, masks: np.ndarray | None) -> None:
        self.points, self.masks = self._checked(observations), masks
        self.states = self._learner.locate(self.points, masks)

    def starts(self, chosen: Any) -> list[list[float]]:
        """Some of the points, each followed by its mask."""
        return (self.points if self.masks is None else np.hstack([self.points, self.masks]))[chosen].tolist()

    def act(self, epsilon: float) -> np.ndarray:
        if not self._act(self._learner.arrays, self.states, self.masks, epsilon, self._stream, self._indices):
            self._learner.make_room(len(self._indices))
        return self._policy.actions.from_indices(self._indices)

    def learn_from(self, result: Any, any_ended: bool, alpha: float, beta: float) -> int:
        """Learn from what the stepper gave for the last actions, and move on. Return the update's status."""
        observations, rewards, dones, infos = result
        points = self._checked(observations)
        masks = self.stepper.next_masks(observations, dones, infos) if self.masks is not None else None
        if any_ended:
            reached, reached_masks, endings = self._episode_endings(points, masks, dones, infos)
            states = self._learner.locate(points, masks)
        else:
            reached = states = self._learner.locate(points, masks)
            reached_masks, endings = masks, self._all_go_on
        self._rewards[:] = rewards
        transition = (self.states, self._indices, self._rewards, reached, reached_masks, endings)
        status = self._update(self._learner.arrays, *transition, alpha, beta, self._stream, self._tally)
        if status == BAD_REWARD:
            raise ValueError(f"The environment gave the rewards {rewards}. A reward must be finite, also as a float32.")
        self.points, self.masks, self.states = points, masks, states
        return status

    def _episode_endings(self, points: np.ndarray, masks: Any, dones: np.ndarray, infos: Any) -> tuple[Any, Any, Any]:
        """The states that the step reached, their masks and their endings. The arguments hold the next starts."""
        points, masks, endings = points.copy(), None if masks is None else masks.copy(), self._all_go_on.copy()
        flatten = self._policy.observations.flatten
        for env in np.flatnonzero(dones).tolist():
            info = infos[env]
            if not info.get("TimeLimit.truncated", False):
                endings[env] = TERMINATED
                if info.get("terminal_observation") is not None:
                    points[env] = flatten(info["terminal_observation"])[0]
                continue
            points[env] = flatten(last_observation(info, self.stepper.env))[0]
            if masks is not None:
                if (mask := self.stepper.last_mask(env, info)) is None:
                    [mask], [is_known] = self._policy.remembered_masks(points[env : env + 1])
                    endings[env] = endings[env] if is_known else SKIPPED
                masks[env] = mask
        return self._learner.locate(points), masks, endings
