"""Runs independent jobs on this machine's cores, or on a Dask cluster."""

import asyncio
import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import joblib
from joblib.externals.loky import get_reusable_executor

from sb3_robust.common.extras import require
from sb3_robust.envs.registry import register_specs, registered_specs

_DIED = "the death of its process. Did it run out of memory?"
# Long enough for a cluster to start a worker again.
_PATIENCE_SECONDS = 30
# SB3 draws from NumPy's and torch's global generators, so runs on the threads of one worker would disturb each other.
_ONE_AT_A_TIME = threading.Lock()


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


def _prepare_worker(specs: dict[str, bytes]) -> None:
    register_specs(specs)
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # The children of a SubprocVecEnv do not know it.
        multiprocessing.set_start_method("spawn", force=True)


def _attempt_pickled(job: int, pickled: bytes, specs: dict[str, bytes]) -> Outcome:
    """Were the pool to unpickle the job, a failure would end the worker, and look like a lack of memory."""
    try:
        work = cloudpickle.loads(pickled)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return Outcome(job, None, f"a task that the worker cannot unpickle ({cause}). Can it import all that you use?")
    with _ONE_AT_A_TIME:
        _prepare_worker(specs)
        return _attempt(job, work)


def _pickled(work: Callable[[], Any]) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise ValueError(f"The work cannot be pickled for other processes ({error}). Pass n_jobs=1.") from None


def _in_pool(jobs: dict[int, Callable[[], Any]], n_jobs: int) -> Iterator[Outcome]:
    """A dying worker stops the whole pool and does not say which job killed it. Halving what is left finds out."""
    left = dict(jobs)
    try:
        parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
        attempt = joblib.delayed(partial(_attempt_pickled, specs=registered_specs()))
        for outcome in parallel(attempt(job, _pickled(work)) for job, work in jobs.items()):
            del left[outcome.job]
            yield outcome
    except BrokenExecutor:
        if len(jobs) == 1:
            yield Outcome(next(iter(jobs)), None, _DIED)
        else:
            for half in range(2):
                yield from _in_pool(dict(list(left.items())[half::2]), n_jobs)


def _on_cluster(jobs: Sequence[Callable[[], Any]], scheduler: str) -> Iterator[Outcome]:
    """Dask itself would wait for ever on a cluster that has lost its last worker."""
    require("distributed", "dask")
    from distributed import Client, KilledWorker, wait

    with Client(scheduler, timeout=10) as client:
        attempt = partial(_attempt_pickled, specs=registered_specs())
        left = {client.submit(attempt, job, _pickled(work), pure=False): job for job, work in enumerate(jobs)}
        last_seen = time.monotonic()
        while left and time.monotonic() - last_seen < _PATIENCE_SECONDS:
            with suppress(TimeoutError, asyncio.TimeoutError, CancelledError):
                wait(list(left), timeout=1, return_when="FIRST_COMPLETED")
            for future in [future for future in left if future.done()]:
                job = left.pop(future)
                try:
                    outcome = future.result()
                except KilledWorker:
                    outcome = Outcome(job, None, _DIED)
                except Exception as error:  # The worker lacks the package, or the scheduler has gone.
                    outcome = Outcome(job, None, f"{type(error).__name__}: {error}")
                yield outcome
            with suppress(OSError):
                if client.status == "running" and client.nthreads():
                    last_seen = time.monotonic()
        for job in left.values():
            yield Outcome(job, None, f"no worker on the cluster for {_PATIENCE_SECONDS} seconds. Has its process died?")


def stop_workers(n_jobs: int) -> None:
    """joblib would keep its workers for the next call, and with them the user's modules as they were before an edit."""
    if n_jobs > 1:
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def perform_all(jobs: Sequence[Callable[[], Any]], n_jobs: int, scheduler: str | None) -> Iterator[Outcome]:
    """Each job's outcome, as it finishes."""
    if scheduler is None and joblib.effective_n_jobs(n_jobs) == 1:
        yield from (_attempt(job, work) for job, work in enumerate(jobs))
    elif scheduler is None:
        with joblib.parallel_config(backend="loky", initializer=_leave_with, initargs=(os.getpid(),)):
            yield from _in_pool(dict(enumerate(jobs)), n_jobs)
    elif jobs:
        yield from _on_cluster(jobs, scheduler)
