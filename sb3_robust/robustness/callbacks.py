"""Robustness during training."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.robustness.curves import RobustnessCurve, curve_of
from sb3_robust.robustness.outcomes import SUCCESS_RATE, outcomes_of, unknown_keys, unknown_keys_in_words
from sb3_robust.robustness.scorer import Scorer, portable
from sb3_robust.robustness.scoring import Costs, Scoring, Success, checked_costs
from sb3_robust.robustness.shifts import Shifts, at_levels, over_ranges
from sb3_robust.robustness.sources import EnvSource, Perturb, checked_levels, env_maker, name_of_perturbation
from sb3_robust.robustness.uniform import samples_of
from sb3_robust.robustness.workers import perform_all, stop_workers
from sb3_robust.robustness.worst_case import find_worst

_USUAL_LEVELS = (0.0, 0.1, 0.2)
_CALLS_BETWEEN_CURVES = 10_000
# With ranges, it asks so often in a run whether there is time to evaluate. That may take this share of training.
_N_CHANCES = 20
_SHARE_OF_TIME = 0.16
# By the number of ranges: the levels of each or, for more than two, the Sobol points beside the corners.
_POINTS = {1: 7, 2: 4}
_N_UNIFORM_POINTS = 32


class _Evaluation(NamedTuple):
    figures: dict[str, float]
    """By the names that they are logged under."""
    curve: RobustnessCurve | None
    problem: str
    """Says which keys no info has held, if any."""


def _evaluate(open_model: Callable[[], object], shifts: Shifts, scoring: Scoring) -> _Evaluation:
    with Scorer(open_model(), shifts, scoring) as scorer:
        worst = None
        curve = None
        if shifts.ranges:
            worst = find_worst(scorer)
            figures = {"worst_return": worst.mean}
        else:
            [name] = shifts.perturbations
            curve = curve_of(scorer, name, [level for [(_, level)] in shifts.points])
            figures = {f"return_at_{level:g}": mean for level, mean in zip(curve.levels, curve.means, strict=True)}
            figures["worst_return"] = float(curve.means.min())
        figures["mean_return"] = float(samples_of(scorer).mean())
        if scorer.has_successes() or scoring.costs:
            worst = worst or find_worst(scorer)
            outcomes = outcomes_of(scorer, worst, scorer.has_successes() or scoring.success is not None, {})
            for name, row in outcomes.iterrows():
                label = name if name == SUCCESS_RATE else f"cost_{name}"
                figures[label] = row["mean"]
                figures[f"worst_{label}"] = row["worst"]
        unknown = unknown_keys([scorer])
        problem = ""
        if unknown:
            problem = unknown_keys_in_words(unknown, scorer.keys_of_infos())
    return _Evaluation(figures, curve, problem)


class RobustnessCallback(BaseCallback):
    """
    Logs the worst and the mean return over some ranges, or at the levels of a perturbation, under ``robustness/``.
    It works with any SB3 model.

    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param perturbation: In place of ``ranges``: any ``(env, level) -> env``. By default :class:`ActionSlip`. Its curve
        is also drawn in TensorBoard.
    :param levels: Those of the perturbation. By default 0, 0.1 and 0.2.
    :param n_eval_episodes: At each level or point. By default 20 with levels, and 2 with ranges.
    :param eval_freq: The number of calls between evaluations. As in SB3, a call is one step of all environments. With
        levels the default is 10,000. With ranges it evaluates at the end, and up to 20 times in all, as the clock
        allows within a fifth of the training time. Give a number where the moments must repeat.
    :param ranges: As for :class:`DomainRandomization`. It plays a coarse grid of them, with no search.
    :param relative: Whether a parameter's range multiplies its value.
    :param success: As for :func:`robustness_grid`. It then logs ``success_rate`` and ``worst_success_rate``.
    :param costs: As for :func:`robustness_grid`. It then logs ``cost_KEY`` and ``worst_cost_KEY``.
    :param best_model_save_path: A folder for ``best_robust_model.zip``, the model whose worst return is highest. A
        model that is already there is scored first, and stays until it is beaten.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 50,000.
    :param seed: Of the episodes, which are the same at every evaluation.
    :param verbose: 1 prints each new best.
    :param already_wrapped: As for :func:`robustness_curve`.
    :ivar last_curve: With levels, the latest :class:`RobustnessCurve`. Otherwise None.
    :ivar best_worst_return: The highest worst return so far. It chose the model, so score that again to report it.
    """

    def __init__(
        self,
        env: EnvSource,
        perturbation: Perturb | None = None,
        levels: Iterable[float] | None = None,
        n_eval_episodes: int | None = None,
        eval_freq: int | None = None,
        *,
        ranges: RangesByName | None = None,
        relative: bool = False,
        success: Success = None,
        costs: Costs = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        max_episode_steps: int | None = None,
        seed: int = 0,
        verbose: int = 0,
        already_wrapped: bool = False,
    ) -> None:
        super().__init__(verbose)
        if ranges is None:
            self.levels = checked_levels(_USUAL_LEVELS if levels is None else levels).tolist()
            perturbation = perturbation or ActionSlip
            self._shifts = at_levels(env_maker(env), {name_of_perturbation(perturbation): (perturbation, self.levels)})
        elif perturbation is None and levels is None:
            shifts = over_ranges(env_maker(env), ranges, relative, None)
            shifts = shifts.with_ranges(shifts.ranges, _POINTS.get(len(shifts.varying), 2))
            self._shifts = replace(shifts, n_uniform_points=_N_UNIFORM_POINTS)
        else:
            raise ValueError('Pass ranges or a perturbation, not both. "action_slip" and the like can be ranges.')
        if n_eval_episodes is None:
            n_eval_episodes = 20 if ranges is None else 2
        self._goes_by_the_clock = ranges is not None and eval_freq is None
        self.eval_freq = validation.whole_number("eval_freq", _CALLS_BETWEEN_CURVES if eval_freq is None else eval_freq)
        self.last_curve: RobustnessCurve | None = None
        self.best_worst_return = -np.inf
        self._scoring = Scoring(
            n_eval_episodes, seed, max_episode_steps, True, success, already_wrapped, False, costs=checked_costs(costs)
        )
        if best_model_save_path is None:
            self._path = None
        else:
            self._path = Path(best_model_save_path, "best_robust_model.zip")
        # Where copies share an engine, scoring beside them would disturb the episodes that are being trained on.
        self._needs_a_process = not self._shifts.are_envs_independent
        self._problem: str | None = None

    def _evaluation_of(self, model: BaseAlgorithm) -> _Evaluation:
        if not self._needs_a_process:
            return _evaluate(lambda: model, self._shifts, self._scoring)
        [outcome] = perform_all([partial(_evaluate, portable(model), self._shifts, self._scoring)], 2, None)
        if outcome.error is not None:
            raise ValueError(f"RobustnessCallback failed in its own process with {outcome.error}")
        return outcome.result

    def _on_training_start(self) -> None:
        wrapping_of(self.model)  # This starts to watch the wrappers of unknown kind.
        self._first_step = self.model.num_timesteps
        self._last_evaluated = self._first_step
        self._seconds_of_evaluations: list[float] = []
        self._n_steps_to_go = max(self.model._total_timesteps - self._first_step, 1)
        if self._goes_by_the_clock:
            self.eval_freq = max(self._n_steps_to_go // (_N_CHANCES * self.training_env.num_envs), 1)
        if self._path is not None:
            check_writable(self._path)
            self._score_earlier_model(self._path)
        self._start_time = time.perf_counter()

    def _score_earlier_model(self, path: Path) -> None:
        if not path.exists():
            return
        try:
            with keeping_global_streams():  # Loading a model seeds them.
                earlier = self._evaluation_of(load_for_playing(type(self.model), path))
        except Exception as error:  # SB3 fails in many ways on another algorithm's file.
            raise ValueError(
                f"{path} holds a model that cannot be scored here ({error}). So that it is not written "
                "over, give best_model_save_path another folder."
            ) from error
        self.best_worst_return = max(self.best_worst_return, earlier.figures["worst_return"])

    def _has_time(self) -> bool:
        """The evaluations so far, this one and the last must fit into their share, and be spread over the run."""
        progress = (self.num_timesteps - self._first_step) / self._n_steps_to_go
        if not self._seconds_of_evaluations:
            return progress >= 0.25
        spent = sum(self._seconds_of_evaluations)
        latest = self._seconds_of_evaluations[-1]
        training = time.perf_counter() - self._start_time - spent
        return progress < 1 - 0.5 / _N_CHANCES and spent + latest * (1 + progress) <= _SHARE_OF_TIME * training

    def _on_step(self) -> bool:
        is_due = self.n_calls % self.eval_freq == 0
        if is_due and (not self._goes_by_the_clock or self._has_time()):
            self._evaluate_and_keep()
        return True

    def _on_training_end(self) -> None:
        if self._goes_by_the_clock and self.model.num_timesteps > self._last_evaluated:
            self._evaluate_and_keep()
        if self._needs_a_process:
            stop_workers(2)

    def _evaluate_and_keep(self) -> None:
        start = time.perf_counter()
        evaluation = self._evaluation_of(self.model)
        self._log(evaluation)
        worst = evaluation.figures["worst_return"]
        if worst > self.best_worst_return:
            self.best_worst_return = worst
            if self.verbose >= 1:
                print(f"New best worst-case return: {worst:.4g}")
            if self._path is not None:
                with saving(self.model, self._path) as file:
                    self.model.save(file)
        self._last_evaluated = self.model.num_timesteps
        self._seconds_of_evaluations.append(time.perf_counter() - start)

    def _log(self, evaluation: _Evaluation) -> None:
        if evaluation.problem and self._problem is None:  # An error would end the training, and the key may yet show.
            warnings.warn(evaluation.problem, stacklevel=2)
        self._problem = evaluation.problem
        for name, figure in evaluation.figures.items():
            self.logger.record(f"robustness/{name}", float(figure))
        self.last_curve = evaluation.curve
        if evaluation.curve is not None:
            picture = Figure(figsize=(5, 3.5), layout="constrained")
            evaluation.curve.plot(picture.subplots())
            self.logger.record("robustness/curve", logger.Figure(picture, False), ("stdout", "log", "json", "csv"))
        self.logger.dump(self.model.num_timesteps)
