"""The number of processes that a user asks for."""

import joblib

from sb3_robust.common import validation


def checked_n_jobs(n_jobs: int) -> int:
    """The number of processes. -1 is one for each core."""
    if validation.whole_number("n_jobs", n_jobs, -1) == 0:
        raise ValueError("n_jobs must be a number of processes, or -1 for one on each core, not 0.")
    return joblib.effective_n_jobs(int(n_jobs))
