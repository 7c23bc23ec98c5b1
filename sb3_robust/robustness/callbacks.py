"""Robustness curves during training."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common import logger
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_robust.base.saving import load_for_playing, saving
from sb3_robust.base.wrapping import wrapping_of
from sb3_robust.common import validation
from sb3_robust.common.files import check_writable
from sb3_robust.envs.global_streams import keeping_global_streams
from sb3_robust.perturbations.actions import ActionSlip
from sb3_robust.robustness.curves import RobustnessCurve, curve_of
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Scoring
from sb3_robust.robustness.shifts import at_levels
from sb3_robust.robustness.sources import EnvSource, Perturb, checked_levels, env_maker, name_of_perturbation


class RobustnessCallback(BaseCallback):
    """
    Logs the return at each level of a perturbation, and draws the curve in TensorBoard. Works with any SB3 model.

    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param perturbation: Any ``(env, level) -> env``, such as :class:`ActionSlip`.
    :param levels: The levels to play at.
    :param n_eval_episodes: The number of episodes at each level.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 50,000.
    :param seed: Of the episodes, which are the same at every evaluation.
    :param verbose: 1 prints each new best.
    :param eval_freq: The number of calls between evaluations. As in SB3, a call is one step of all environments.
    :param best_model_save_path: A folder for ``best_robust_model.zip``, the model whose lowest mean return is highest.
        A model that is already there is scored first, and stays until it is beaten.
    :param already_wrapped: As for :func:`robustness_curve`.
    :ivar last_curve: The latest :class:`RobustnessCurve`, or None.
    :ivar best_worst_return: The highest lowest mean return so far.
    """

    def __init__(
        self,
        env: EnvSource,
        perturbation: Perturb = ActionSlip,
        levels: Iterable[float] = (0.0, 0.1, 0.2),
        n_eval_episodes: int = 20,
        eval_freq: int = 10_000,
        *,
        best_model_save_path: str | os.PathLike[str] | None = None,
        max_episode_steps: int | None = None,
        seed: int = 0,
        verbose: int = 0,
        already_wrapped: bool = False,
    ) -> None:
        super().__init__(verbose)
        self.levels = checked_levels(levels).tolist()
        self.eval_freq = validation.whole_number("eval_freq", eval_freq)
        self.last_curve: RobustnessCurve | None = None
        self.best_worst_return = -np.inf
        self._name = name_of_perturbation(perturbation)
        self._shifts = at_levels(env_maker(env), {self._name: (perturbation, self.levels)})
        self._scoring = Scoring(n_eval_episodes, seed, max_episode_steps, True, None, already_wrapped)
        self._path = None if best_model_save_path is None else Path(best_model_save_path, "best_robust_model.zip")

    def _curve(self, model: BaseAlgorithm) -> RobustnessCurve:
        with Scorer(model, self._shifts, self._scoring) as scorer:
            return curve_of(scorer, self._name, self.levels)

    def _on_training_start(self) -> None:
        wrapping_of(self.model)  # This starts to watch the wrappers of unknown kind.
        if self._path is None:
            return
        check_writable(self._path)
        if self._path.exists():
            try:
                with keeping_global_streams():  # Loading a model seeds them.
                    earlier = self._curve(load_for_playing(type(self.model), self._path))
            except Exception as error:  # SB3 fails in many ways on another algorithm's file.
                raise ValueError(
                    f"{self._path} holds a model that cannot be scored here ({error}). So that it is not written "
                    "over, give best_model_save_path another folder."
                ) from error
            self.best_worst_return = max(self.best_worst_return, float(earlier.means.min()))

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        curve = self.last_curve = self._curve(self.model)
        for level, mean in zip(self.levels, curve.means.tolist(), strict=True):
            self.logger.record(f"robustness/return_at_{level:g}", mean)
        worst = float(curve.means.min())
        self.logger.record("robustness/worst_return", worst)
        figure = Figure(figsize=(5, 3.5), layout="constrained")
        curve.plot(figure.subplots())
        self.logger.record("robustness/curve", logger.Figure(figure, False), exclude=("stdout", "log", "json", "csv"))
        self.logger.dump(self.num_timesteps)
        if worst > self.best_worst_return:
            self.best_worst_return = worst
            if self.verbose >= 1:
                print(f"New best worst-case return: {worst:.4g}")
            if self._path is not None:
                with saving(self.model, self._path) as file:
                    self.model.save(file)
        return True
