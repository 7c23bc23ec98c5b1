"""A Python process that calls functions on an object of its own. Both ends of the pipe are here."""

import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle

_SECONDS_TO_CLOSE = 5
# multiprocessing would run the user's script again in the worker, or fork their engine and its threads.
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"


def _send(file: IO[bytes], message: object) -> None:
    """As bytes within a pickle, so that one which cannot be opened leaves the pipe in order."""
    pickle.dump(cloudpickle.dumps(message), file)
    file.flush()


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:  # Its class takes other arguments than it keeps.
        return RuntimeError(f"{type(error).__name__}: {error}")


def serve() -> None:
    """The first function makes the object, and the others get it. It ends when the pipe does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not get into the replies.
    held = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            message = pickle.load(sys.stdin.buffer)
            try:
                function, arguments = pickle.loads(message)
                if held is None:
                    held = function(*arguments)
                    _send(replies, (None, None))
                else:
                    _send(replies, (function(held, *arguments), None))
            except Exception as error:
                _send(replies, (_portable(error), traceback.format_exc()))
    if held is not None:
        held.close()


class Worker:
    """The parent's end."""

    def __init__(self) -> None:
        variables = {"OMP_NUM_THREADS": "1", **os.environ}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-c", _START], stdin=pipe, stdout=pipe, env=variables)
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests = self._process.stdin
        self._replies = self._process.stdout
        pickle.dump(sys.path, self._requests)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def _has_died(self) -> RuntimeError:
        return RuntimeError(
            f"A worker process has died, with the exit code {self._process.wait()}. Did it run out of memory, or did "
            "the environment's engine crash? The model keeps what it has learned."
        )

    def ask(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        try:
            _send(self._requests, (function, arguments))
        except BrokenPipeError:
            raise self._has_died() from None
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(
                f"The environment cannot be pickled for other processes ({error}). Pass n_jobs=1."
            ) from None

    def answer(self) -> Any:
        """The function's result. What it raised is raised here."""
        try:
            result, where = pickle.loads(pickle.load(self._replies))
        except (EOFError, pickle.UnpicklingError):
            raise self._has_died() from None
        if where is not None:
            raise result from RuntimeError(f"In a worker process:\n{where}")
        return result

    def stop(self, at_once: bool) -> None:
        with suppress(OSError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if at_once else _SECONDS_TO_CLOSE)
        self._process.kill()
        self._process.wait()
        self._replies.close()
