"""Chooses how to train, by training candidates and scoring them under the shifts or the ranges that are feared."""

import copy
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd
from matplotlib.figure import Figure
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_robust.base.robust_model import RobustModel
from sb3_robust.common import validation
from sb3_robust.common.files import csv_of_frame, write_bytes
from sb3_robust.common.processes import checked_n_jobs
from sb3_robust.kernels.sets import BALLS, CONTAMINATION_SETS
from sb3_robust.kernels.sets.action import ActionSet
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.ppo import RobustPPO
from sb3_robust.robustness.outcomes import SUCCESS_RATE
from sb3_robust.robustness.plots import new_figure
from sb3_robust.robustness.policies import Policy
from sb3_robust.robustness.scoring import Costs, Scoring, Success, checked_costs
from sb3_robust.robustness.selection.criteria import score_policy
from sb3_robust.robustness.selection.evidence import both_rounds_in_words, draw_evidence, summary, table_in_words
from sb3_robust.robustness.selection.runner import Runner
from sb3_robust.robustness.selection.study import Study, checked_criterion, checked_trainings
from sb3_robust.robustness.selection.variants import NO_SET, ORDINARY, Variant
from sb3_robust.robustness.selection.verdict import BASELINE, Variants, advice, eligible, finalists, gain, verdict
from sb3_robust.robustness.shifts import read_shifts
from sb3_robust.robustness.sources import EnvSource, Perturb, checked_levels, env_maker
from sb3_robust.robustness.worst_case import most_episodes

_SIZES_FOR_LEVELS = (0.02, 0.1, 0.2, 0.3)
_SIZES_FOR_RANGES = (0.1, 0.3)


@dataclass(frozen=True)
class Choice:
    """
    What :func:`choose` returns. ``print`` gives the advice and the evidence.

    :ivar settings: The algorithm's keywords that won, such as ``{"uncertainty_set": "action", "contamination": 0.2}``.
        They are empty for an algorithm that has no R.
    :ivar model: Trained as chosen: the best of the fresh seeds. Its environment has the wrappers that it trained in.
    :ivar advice: The reason, in words.
    :ivar evidence: A row for each candidate and seed, with its ``worst``, ``mean`` and ``unshifted`` return, its
        successes and costs, and its return at each point. The ``baseline`` has rows too.
    :ivar confirmation: The same for the finalists and the ``baseline`` on fresh seeds. These rows decide.
    :ivar randomization: None, or the keywords of the :class:`DomainRandomization` to train under.
    :ivar gain_over_baseline: The 95% interval of the chosen way's gain over the ``baseline``, or None without one.
    :ivar failures: A sentence for each run that failed.
    """

    settings: dict[str, Any]
    model: BaseAlgorithm
    advice: str
    evidence: pd.DataFrame = field(repr=False)
    confirmation: pd.DataFrame = field(repr=False)
    randomization: dict[str, Any] | None
    gain_over_baseline: tuple[float, float] | None
    failures: list[str]
    _study: Study = field(repr=False)
    _variants: Variants = field(repr=False)

    def __str__(self) -> str:
        table = both_rounds_in_words(self._study, self.evidence, self.confirmation)
        return "\n\n".join([self.advice, table, *self.failures])

    def plot(self) -> Figure:
        """
        Draw every candidate's scores.

        :return: The Matplotlib figure.
        """
        return draw_evidence(new_figure(), self._study, self.evidence)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write every candidate's scores, in the columns of a sweep's ``sweep.csv``.

        :param path: The CSV file.
        """
        write_bytes(Path(path), csv_of_frame(summary(self._study, self.evidence, self._variants)))


def _sizes(algorithm: Any, candidates: Mapping[Any, Iterable[float]] | None, has_ranges: bool) -> list[Variant]:
    """The ordinary learner, and the sets and sizes to compare with it. Nothing, where there is no R to choose."""
    is_robust = isinstance(algorithm, type) and issubclass(algorithm, RobustModel)
    if isinstance(algorithm, type) and not is_robust:
        if candidates:
            raise TypeError(f"{algorithm.__name__} has no uncertainty set to choose. Leave out candidates.")
        return []
    if candidates is None:
        if not is_robust:
            return []
        if has_ranges and issubclass(algorithm, RobustPPO):  # Beside the ranges, the action adversary only costs.
            return [ORDINARY]
        names = [name for name in algorithm.uncertainty_sets if name in CONTAMINATION_SETS]
        if has_ranges:
            candidates = {ActionSet.name: _SIZES_FOR_RANGES}
        else:
            candidates = dict.fromkeys(names, _SIZES_FOR_LEVELS)
    if not isinstance(candidates, Mapping):
        raise TypeError('candidates must be a dict from sets to sizes, like {"action": [0.1, 0.2], "kl": [0.05]}.')
    sizes = {name: checked_levels(each).tolist() for name, each in candidates.items()}
    variants = [Variant(name, size) for name in sizes for size in dict.fromkeys(sizes[name]) if size]
    if not (variants or has_ranges):
        raise ValueError("candidates holds no size above 0, so there is nothing to compare with R = 0.")
    return [ORDINARY, *variants]


def _default_policy(algorithm: type[BaseAlgorithm], make_env: Callable[[], gym.Env]) -> str:
    with make_env() as env:
        is_dict = isinstance(env.observation_space, gym.spaces.Dict)
    names = list(algorithm.policy_aliases)
    return next((name for name in names if is_dict and name.startswith("MultiInput")), names[0])


def _build(
    algorithm: Any, settings: dict[str, Any], total_timesteps: int, study: Study, variant: Variant, seed: int
) -> tuple[BaseAlgorithm, dict[str, Any]]:
    def make_env() -> gym.Env:
        return study.training_env(variant, study.shifts.make_env())

    settings = copy.deepcopy(settings) | study.settings(variant) | study.range_keywords(variant)
    if not (variant.uncertainty_set in BALLS and BALLS[variant.uncertainty_set].uses_distance):
        settings.pop("set_kwargs", None)
    if study.passes_ranges:
        model = algorithm(env=make_env, seed=seed, **settings)
    elif isinstance(algorithm, type):
        model = algorithm(env=make_env(), seed=seed, **settings)
    else:
        model = algorithm(make_env, seed, **settings)
    if not isinstance(model, BaseAlgorithm) or model.env is None:
        raise TypeError(f"As a function, algorithm must return an SB3 model with its environment, not {model!r:.60}.")
    return model, {"total_timesteps": total_timesteps, "log_interval": None}


@contextmanager
def _kept_in(folder: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Without a folder, the runs go to a temporary one, which stays only if the work is cut short."""
    path = Path(tempfile.mkdtemp(prefix="sb3_robust_choose_") if folder is None else folder)
    message = f"Finished runs are kept in {path}. After an interruption, pass that as folder to go on."
    print(message, flush=True)
    try:
        yield path
    except BaseException as error:
        if folder is None and not any(path.iterdir()):
            path.rmdir()
        elif isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt(message) from error
        else:
            print(message, file=sys.stderr)
        raise
    if folder is None:
        shutil.rmtree(path)


def _nothing_to_choose(runner: Runner, evidence: pd.DataFrame) -> ValueError:
    if runner.failures:
        return ValueError(f"Too many runs failed to choose. {runner.failures[0]}")
    return ValueError(
        "No way of training that was asked for keeps within max_cost and has only finite returns, with no NaN. Raise "
        f"max_cost, add trainings, or narrow the shifts.\n{table_in_words(runner.study, evidence)}"
    )


def _with_baseline(rows: pd.DataFrame, baseline_rows: list[dict[str, object]]) -> pd.DataFrame:
    return pd.DataFrame(rows.to_dict("records") + baseline_rows)


def _rows_of_baseline(baseline: Policy, study: Study, seeds: range) -> list[dict[str, object]]:
    """It meets the episodes of the runs with these seeds."""
    if baseline is None:
        return []
    scorings = [replace(study.scoring, seed=seed) for seed in seeds]
    return [
        {"candidate": BASELINE, "seed": each.seed, **score_policy(baseline, study.shifts, each)} for each in scorings
    ]


def _conclude(runner: Runner, evidence: pd.DataFrame, fresh: pd.DataFrame) -> Choice:
    study = runner.study
    chosen = verdict(study, fresh, runner.variants, evidence)
    if chosen is None:
        raise _nothing_to_choose(runner, fresh)
    variant = runner.variants[chosen]
    rows = fresh[fresh["candidate"] == chosen]
    seed = int(rows.loc[rows[study.criterion].idxmax(), "seed"])
    has_baseline = (fresh["candidate"] == BASELINE).any()
    return Choice(
        study.settings(variant),
        runner.load(variant, seed),
        advice(study, fresh, runner.variants, chosen),
        evidence,
        fresh,
        study.randomization(variant),
        gain(fresh, study.criterion, chosen, BASELINE)[1:] if has_baseline else None,
        runner.failures,
        study,
        runner.variants,
    )


def choose(
    algorithm: type[BaseAlgorithm] | Callable[..., BaseAlgorithm],
    env: EnvSource,
    perturbation: Perturb | Mapping[Perturb, Iterable[float]] | None = None,
    levels: Iterable[float] | None = None,
    total_timesteps: int = 500_000,
    *,
    ranges: RangesByName | None = None,
    relative: bool = False,
    points: int | None = None,
    trainings: Iterable[str] | None = None,
    criterion: str | None = None,
    candidates: Mapping[Any, Iterable[float]] | None = None,
    max_cost: float | None = None,
    n_seeds: int = 5,
    seed: int = 0,
    n_eval_episodes: int | None = None,
    n_jobs: int = -1,
    scheduler: str | None = None,
    progress_bar: bool = True,
    baseline: Policy = None,
    folder: str | os.PathLike[str] | None = None,
    search: bool = True,
    max_episode_steps: int | None = None,
    already_wrapped: bool = False,
    success: Success = None,
    costs: Costs = None,
    **settings: Any,
) -> Choice:
    """
    Train each candidate on several seeds, score it under what is feared, and say which to use.

    The best candidate is trained again on fresh seeds, and so are the plain ways: R = 0 trained with no shift, and
    randomized or at the level that hurts most. The highest mean of these finalists is chosen, unless a plainer one is
    within its noise and within 5%. A finalist is not chosen if ``trainings`` left it out, if an episode diverged, if
    most of its runs failed, or if it exceeds ``max_cost``. With levels, training under the shift is only a yardstick,
    unless the algorithm has no R.

    A gain is shown if its 95% interval over seeds lies above 0. The interval is widened for the number of finalists,
    and to at least 1% of the returns. If it could hide a gain of 10%, the advice says that the seeds are too few.
    Every setting is checked, and the number of runs printed, before any training.

    :param algorithm: Any SB3 class, or a function ``(make_env, seed, **settings) -> model`` that builds an untrained
        model, as for several environments or VecNormalize. A function has no R to choose without ``candidates``,
        and with those gets ``uncertainty_set`` and ``contamination`` as keywords.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param perturbation: In place of ``ranges``: any ``(env, level) -> env``, or a dict from several to their levels.
        The candidates then train with no shift, and one baseline trains at the level that hurts most.
    :param levels: Those of the perturbation.
    :param total_timesteps: Of each run.
    :param ranges: As for :class:`DomainRandomization`. Each model is scored by :func:`robustness_grid`.
    :param relative: Whether a parameter's range multiplies its value.
    :param points: The size of the grid, as for :func:`robustness_grid`.
    :param trainings: With ranges, the ways of training to compare. By default all of "nominal", "randomized",
        "adversary" (randomized, with ``adversary=0.5``) and "worst_point" (that of the nominal models). RobustPPO gets
        the ranges as its own ``ranges``, with the defaults that go with those, and by default tries the first three.
    :param criterion: "worst" or "mean" return, or "success_rate". By default "worst" with ranges, and else "mean".
    :param candidates: From sets to sizes. With ranges, the default is ``{"action": [0.1, 0.3]}``, and none for
        RobustPPO. With levels, it is the algorithm's contamination sets at 0.02, 0.1, 0.2 and 0.3.
    :param max_cost: The most return that a candidate may give up when nothing is shifted.
    :param n_seeds: For each candidate, and again for the fresh runs.
    :param seed: The first of ``2 * n_seeds`` seeds.
    :param n_eval_episodes: At each point or level. By default 20 with ranges, and 100 with levels.
    :param n_jobs: The number of processes on this machine. -1 is one for each core.
    :param scheduler: The address of a Dask cluster to use instead.
    :param progress_bar: Whether to show the runs done, and the time left.
    :param baseline: Your present policy, in any form that :func:`robustness_curve` takes, such as a plain function.
    :param folder: Where to keep each finished run. The same call then goes on where it stopped.
    :param search: With ranges, whether to search on from the lowest points of each model's grid.
    :param max_episode_steps: The cap on a scored episode. By default the time limit or, without one, 50,000.
    :param already_wrapped: As for :func:`robustness_curve`.
    :param success: As for :func:`robustness_grid`. The evidence then has each candidate's ``success_rate`` over
        the whole, and its ``worst success_rate`` at its worst point.
    :param costs: As for :func:`robustness_grid`. The evidence then has ``cost KEY`` and ``worst cost KEY``.
    :param settings: The algorithm's other arguments. ``set_kwargs`` goes only to the sets that take it.
    :return: The settings, the way of training and a trained model, with the evidence.
    """
    if not callable(algorithm) or (isinstance(algorithm, type) and not issubclass(algorithm, BaseAlgorithm)):
        raise TypeError(f"algorithm must be an SB3 class, or a function that builds a model, not {algorithm!r:.60}.")
    sizes = _sizes(algorithm, candidates, ranges is not None)
    clash = settings.keys() & {"uncertainty_set", "contamination", "radius"}
    if sizes and clash:
        raise TypeError(f'choose sets {min(clash)} itself. To narrow it, pass candidates={{"action": [0.1, 0.2]}}.')
    passes_ranges = isinstance(algorithm, type) and issubclass(algorithm, RobustPPO)
    if passes_ranges and "parameter_adversary" in settings:
        raise TypeError('choose sets parameter_adversary itself. To narrow it, pass trainings=["adversary"].')
    ordinary = NO_SET
    if not sizes:
        sizes = [ORDINARY]
        ordinary = "your model"
        if isinstance(algorithm, type):
            ordinary = algorithm.__name__
    n_seeds = validation.whole_number("n_seeds", n_seeds, 2)
    seed = validation.whole_number("seed", seed, 0)
    total_timesteps = validation.whole_number("total_timesteps", total_timesteps)
    n_jobs = checked_n_jobs(n_jobs)
    shifts = read_shifts(env_maker(env), perturbation, levels, ranges, relative, points)
    criterion = checked_criterion(criterion, shifts)
    scoring = Scoring(
        shifts.default_episodes if n_eval_episodes is None else n_eval_episodes,
        max_episode_steps=max_episode_steps,
        success=success,
        already_wrapped=already_wrapped,
        search=search,
        plays_tables=success is not None or bool(costs) or criterion == SUCCESS_RATE,
        costs=checked_costs(costs),
    )
    trainings = checked_trainings(trainings, shifts, passes_ranges)
    study = Study(shifts, scoring, sizes, trainings, criterion, max_cost, ordinary, passes_ranges)
    if passes_ranges and not shifts.ranges:
        settings = {"history": 0, "traces": (), **settings}  # With one world to train in, there is none to tell apart.
    if isinstance(algorithm, type):
        settings = {"policy": _default_policy(algorithm, shifts.make_env), **settings}
    identity = (algorithm, settings, total_timesteps)
    runner = Runner(partial(_build, *identity, study), identity, study, n_jobs, scheduler)

    first_seeds = range(seed, seed + n_seeds)
    fresh_seeds = range(seed + n_seeds, seed + 2 * n_seeds)
    n_runs = n_seeds * study.most_variants()
    print(
        f"choose will make at most {n_runs:,} runs of {total_timesteps:,} steps, and score each on at most "
        f"{most_episodes(shifts, scoring):,} episodes.",
        flush=True,
    )
    baseline_on_first = _rows_of_baseline(baseline, study, first_seeds)
    baseline_on_fresh = _rows_of_baseline(baseline, study, fresh_seeds)
    with _kept_in(folder) as path, runner.working_in(path, n_seeds, progress_bar):
        evidence = runner.run_all(first_seeds)
        if eligible(study, evidence, runner.variants).empty:
            raise _nothing_to_choose(runner, evidence)
        fresh = runner.run(finalists(study, evidence, runner.variants), fresh_seeds)
        return _conclude(runner, _with_baseline(evidence, baseline_on_first), _with_baseline(fresh, baseline_on_fresh))
