"""The one runner. It trains and scores variants on this machine's cores or on a cluster, and keeps each run."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import pandas as pd
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from tqdm.auto import tqdm

from sb3_robust import __version__
from sb3_robust.base.saving import load_for_playing, saved_bytes
from sb3_robust.base.shared_adversary import SharedAdversaryCallback, adversaries_in
from sb3_robust.base.statistics import restore_statistics
from sb3_robust.base.wrapping import wrapping_of
from sb3_robust.common.files import check_writable, write_bytes
from sb3_robust.robustness.outcomes import SUCCESS_RATE, check_keys_are_held
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.selection.criteria import CRITERIA, score_policy
from sb3_robust.robustness.selection.fingerprint import digest, fingerprint
from sb3_robust.robustness.selection.study import Study
from sb3_robust.robustness.selection.variants import NOMINAL, Variant
from sb3_robust.robustness.workers import perform_all, stop_workers

# The suffixes of a run's files. The model is written last, so its file shows that the run is whole.
_NORMALIZER = "vecnormalize.pkl"
_MODEL = "zip"


Build = Callable[[Variant, int], tuple[Any, dict[str, Any]]]
"""From a variant and a seed to an untrained model and the keywords of its ``learn``. It goes to the workers."""


def _perform(
    build: Build, study: Study, variant: Variant, seed: int, kept: bytes | None
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """A run's new files, and its scores. It may be on another machine, so it touches no file."""
    n_threads = th.get_num_threads()
    files = {}
    th.set_num_threads(1)  # The last bits of a sum depend on the number of threads.
    try:
        set_random_seed(seed)
        model, learning = build(variant, seed)
        with closing(model.get_env()):
            if kept is None:
                wrapping_of(model)  # This starts to watch the wrappers of unknown kind.
                if adversaries_in(model.get_env()):
                    shared = [SharedAdversaryCallback()]
                else:
                    shared = []
                callbacks = [each for each in learning.pop("callback", []) if type(each) is not SharedAdversaryCallback]
                model.learn(callback=callbacks + shared or None, **learning)
                if model.get_vec_normalize_env():
                    files[_NORMALIZER] = cloudpickle.dumps(model.get_vec_normalize_env())
                files[_MODEL] = saved_bytes(model)
            else:
                model = load_for_playing(type(model), io.BytesIO(kept))
            return files, score_policy(model, study.shifts, replace(study.scoring, seed=seed))
    finally:
        th.set_num_threads(n_threads)


def _check_criterion_and_keys(study: Study, scorer: Scorer) -> None:
    check_keys_are_held([scorer])
    if study.criterion == SUCCESS_RATE and study.scoring.success is None:
        scorer.score(study.shifts.points)
        if not scorer.has_successes():
            raise ValueError("To choose by the success rate, pass success: a least return, or a key of the info.")


class Runner:
    """
    Trains and scores what its folder does not hold yet. Making one checks every setting, and trains nothing.

    :param identity: All that decides what is learned, apart from the environment, the variant and the seed.
    :ivar variants: Those that have been asked for so far, by their labels.
    :ivar failures: A sentence for each run that failed.
    """

    def __init__(self, build: Build, identity: Any, study: Study, n_jobs: int, scheduler: str | None) -> None:
        self.study = study
        self._build = build
        self._n_jobs = n_jobs
        self._scheduler = scheduler
        self.variants: dict[str, Variant] = {}
        self.failures: list[str] = []
        self.n_runs = self.n_reused = 0
        for variant in study.sizes:
            model, _ = build(variant, 0)
            with closing(model.get_env()), Scorer(model, study.shifts, study.scoring) as scorer:
                saved_bytes(model)
                if variant == study.sizes[0]:
                    _check_criterion_and_keys(study, scorer)
        self._training = digest(__version__, identity, fingerprint(study.shifts.make_env))
        shifts = study.shifts
        self._scoring = digest(shifts.points, shifts.ranges, shifts.perturbations, study.scoring, list(CRITERIA))

    @contextmanager
    def working_in(self, folder: Path, n_seeds: int, progress_bar: bool) -> Iterator[None]:
        check_writable(folder / "run")
        self._folder = folder
        self._bar = tqdm(total=n_seeds * self.study.most_variants(), unit="run", smoothing=0, disable=not progress_bar)
        try:
            yield
            self._bar.total = self._bar.n
        finally:
            self._bar.close()
            stop_workers(self._n_jobs)

    def path(self, variant: Variant, seed: int, suffix: str = _MODEL) -> Path:
        """Its name changes with every setting, so that a kept run is never taken for another."""
        perturbations = [self.study.shifts.perturbations.get(name) for name, _ in variant.point]
        checksum = digest(self._training, tuple(variant), self.study.randomization(variant), perturbations)
        if variant.training == NOMINAL:
            training = ""
        else:
            training = f"_{variant.training}"
        name = f"{variant.name}_{variant.size:g}{training}_seed{seed}_{checksum}"
        return self._folder / f"{name.replace('/', '-')}.{suffix}"

    def load(self, variant: Variant, seed: int) -> BaseAlgorithm:
        """A finished run's model, with the wrappers that it trained in."""
        untrained, _ = self._build(variant, seed)
        model = type(untrained).load(self.path(variant, seed), env=untrained.get_env(), device=untrained.device)
        restore_statistics(wrapping_of(model) or [], untrained.get_env())
        return model

    def _job(self, variant: Variant, seed: int, model: Path) -> Callable[[], Any]:
        kept = model.read_bytes() if model.exists() else None
        self.n_reused += kept is not None
        return partial(_perform, self._build, self.study, variant, seed, kept)

    def run(self, variants: list[Variant], seeds: Sequence[int]) -> pd.DataFrame:
        """The evidence: a row for each run that finished, now or earlier."""
        self.variants |= {self.study.label(variant): variant for variant in variants}
        models = {(variant, seed): self.path(variant, seed) for variant in variants for seed in seeds}
        scores = {run: path.with_suffix(f".{self._scoring}.json") for run, path in models.items()}
        waiting = [run for run in models if not (models[run].exists() and scores[run].exists())]
        self.n_runs += len(models)
        self.n_reused += len(models) - len(waiting)
        self._bar.total -= len(models) - len(waiting)  # They would spoil the estimate of the time left.
        for outcome in perform_all([self._job(*run, models[run]) for run in waiting], self._n_jobs, self._scheduler):
            run = variant, seed = waiting[outcome.job]
            if outcome.error is None:
                files, row = outcome.result
                for suffix, content in files.items():
                    write_bytes(models[run].with_suffix(f".{suffix}"), content)
                write_bytes(scores[run], json.dumps(row, default=float).encode())
            else:
                self.failures.append(
                    f"The run of {self.study.label(variant)} on seed {seed} failed with {outcome.error}"
                )
                self._bar.write(self.failures[-1])
            self._bar.update()
        rows = [
            {"candidate": self.study.label(variant), "seed": seed, **json.loads(path.read_bytes())}
            for (variant, seed), path in scores.items()
            if path.exists()
        ]
        if rows:
            return pd.DataFrame(rows)
        return pd.DataFrame(columns=["candidate", "seed"])

    def run_all(self, seeds: Sequence[int]) -> pd.DataFrame:
        """Every variant of the study."""
        first = self.run(self.study.first_variants(), seeds)
        later = self.run(self.study.later_variants(first), seeds)
        if later.empty:
            return first
        return pd.concat([first, later], ignore_index=True)
