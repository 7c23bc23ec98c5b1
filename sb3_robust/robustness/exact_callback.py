"""The distance from the exact answer, during training."""

import operator
from typing import SupportsFloat

import numpy as np
from scipy import sparse
from stable_baselines3.common.callbacks import BaseCallback

from sb3_robust.base.online.online_model import OnlineModel
from sb3_robust.common import validation
from sb3_robust.dqn import RobustDQN
from sb3_robust.planning import FiniteMDP, Solution, TDCObjective, evaluate, solve
from sb3_robust.robustness.exact import policy_to_score
from sb3_robust.tdc import RobustTDC


class ExactErrorCallback(BaseCallback):
    """
    Logs under ``exact/`` how far a ``RobustQLearning``, ``RobustTDC`` or ``RobustDQN`` is from the exact answer.

    :param eval_freq: The number of calls between measurements. A call is one step of all environments.
    :param mdp: The problem to solve exactly. By default it is read from the training environment.
    :ivar history: For each key without its prefix, and for "timesteps", the values so far. The first ones are from
        the start of training.
    """

    def __init__(self, eval_freq: int = 10_000, mdp: FiniteMDP | None = None) -> None:
        super().__init__()
        self.eval_freq = validation.whole_number("eval_freq", eval_freq)
        self.mdp = mdp
        self.history: dict[str, list[float]] = {}

    def _on_training_start(self) -> None:
        if not isinstance(self.model, OnlineModel | RobustDQN):
            name = type(self.model).__name__
            raise TypeError(f"ExactErrorCallback is for RobustQLearning, RobustTDC and RobustDQN, not for {name}.")
        self._mdp = self.mdp or FiniteMDP.from_env(self.training_env, use_masking=self.model.use_masking)
        self._asked: tuple[object, ...] = (None,)
        self._objective: TDCObjective | None = None
        self._solution: Solution | None = None
        self._measure()

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq == 0:
            self._measure()
        return True

    def _measure(self) -> None:
        model = self.model
        assert isinstance(model, OnlineModel | RobustDQN)
        # By identity, since a radius may be an array.
        asked = (model.gamma, *model.set_settings.values(), getattr(model, "smoothing", None))
        if any(map(operator.is_not, asked, self._asked)):
            self._asked = asked
            self._objective = None
            self._solution = None
        if isinstance(model, RobustTDC) and model.target_policy is not None:
            measures = self._of_evaluation(model)
        else:
            measures = self._of_control(model)
        self.history.setdefault("timesteps", []).append(self.num_timesteps)
        for key, value in measures.items():
            self.history.setdefault(key, []).append(float(value))
            self.logger.record(f"exact/{key}", float(value))
        self.logger.dump(self.num_timesteps)

    def _objective_of(self, model: RobustTDC) -> TDCObjective:
        assert model.policy.grid is not None  # Its environment has a table.
        indices, values = model.policy.features.of(model.policy.grid.all_points())
        offsets = np.arange(0, indices.size + 1, indices.shape[1])
        shape = (len(indices), model.policy.features.size)
        return TDCObjective(
            self._mdp,
            policy_to_score(model),
            sparse.csr_array((values.ravel(), indices.ravel(), offsets), shape=shape),
            model.gamma,
            model.contamination,
            smoothing=model.smoothing,
            behavior_policy=model.final_behavior(self._mdp.action_mask),
        )

    def _of_evaluation(self, model: RobustTDC) -> dict[str, SupportsFloat]:
        self._objective = self._objective or self._objective_of(model)
        objective = self._objective(model.policy.weights.numpy())
        return {
            "objective": objective.value,
            "gradient_norm_squared": objective.gradient @ objective.gradient,
            "tracking_error": np.linalg.norm(
                model.policy.secondary_weights.numpy() - objective.ideal_secondary_weights
            ),
        }

    def _of_control(self, model: OnlineModel | RobustDQN) -> dict[str, SupportsFloat]:
        settings = {"gamma": model.gamma, "horizon": np.inf, **model.set_settings}
        self._solution = self._solution or solve(self._mdp, **settings)
        certified = evaluate(self._mdp, model, **settings).start_value
        legal = self._mdp.action_mask
        q_values = model.predict_q_values(np.arange(len(legal)), action_masks=legal)
        counted = legal.copy()
        counted[~self._mdp.live] = False
        return {
            "q_error": np.abs(q_values[counted] - self._solution.q_values[counted]).max(),
            "certified_value": certified,
            "optimal_value": self._solution.start_value,
        }
