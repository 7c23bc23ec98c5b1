import gc
import os

# Set before NumPy and torch are imported, and inherited by subprocesses.
os.environ.update(OMP_NUM_THREADS="1", MPLBACKEND="Agg", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers")
# numba makes so many objects that frequent collections take a twelfth of the suite's time.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def with_one_log_folder(tmp_path_factory):
    """SB3 would otherwise leave an empty folder in the system's temporary one for each call of learn."""
    os.environ["SB3_LOGDIR"] = str(tmp_path_factory.mktemp("sb3"))
