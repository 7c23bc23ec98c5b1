"""Runs independent jobs on this machine's cores, or on a Dask cluster."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, NamedTuple

import joblib

from sb3_robust.common.extras import require


class Outcome(NamedTuple):
    job: int
    result: Any
    error: str | None


def _leave_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers, so each watches for that itself."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _attempt(job: int, work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(job, work(), None)
    except Exception as error:  # Whatever one job does, the others go on.
        return Outcome(job, None, f"{type(error).__name__}: {error}")


def _in_pool(jobs: dict[int, Callable[[], Any]], n_jobs: int, death: type[Exception]) -> Iterator[Outcome]:
    """A dying worker stops the whole pool and does not say which job killed it. Halving what is left finds out."""
    left = dict(jobs)
    try:
        parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
        for outcome in parallel(joblib.delayed(_attempt)(*job) for job in jobs.items()):
            del left[outcome.job]
            yield outcome
    except death:
        if len(jobs) == 1:
            yield Outcome(next(iter(jobs)), None, "the death of its process. Did it run out of memory?")
        else:
            for half in range(2):
                yield from _in_pool(dict(list(left.items())[half::2]), n_jobs, death)


def perform_all(jobs: Sequence[Callable[[], Any]], n_jobs: int, scheduler: str | None) -> Iterator[Outcome]:
    """Each job's outcome, as it finishes."""
    if scheduler is None:
        with joblib.parallel_config(backend="loky", initializer=_leave_with, initargs=(os.getpid(),)):
            yield from _in_pool(dict(enumerate(jobs)), n_jobs, BrokenExecutor)
        return
    require("distributed", "dask")
    from distributed import Client, KilledWorker

    with Client(scheduler, timeout=10), joblib.parallel_config(backend="dask"):
        yield from _in_pool(dict(enumerate(jobs)), -1, KilledWorker)
