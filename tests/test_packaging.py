import os
import shutil
import sys
import zipfile
from pathlib import Path

from helpers import ROOT, run
from sb3_robust import RobustQLearning


def test_a_wheel_built_from_the_sdist_is_whole_and_trains_where_nothing_can_be_cached():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "logs", "results"))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    [wheel] = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("installed")
    modules = {path.relative_to(ROOT) for path in (ROOT / "sb3_robust").rglob("*.py")}
    assert all(Path("installed", name).exists() for name in [*modules, "sb3_robust/py.typed"])

    # Files where the cache folders would go stop even root from writing them.
    for folder in {path.parent for path in Path("installed").rglob("*.py")}:
        (folder / "__pycache__").touch()
    environment = {**os.environ, "PYTHONPATH": "installed", "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    result = run(sys.executable, "-m", "sb3_robust", "train", "--env", "Taxi-v4", "-n", "5000", env=environment)
    assert "installed/sb3_robust/zoo_configs/robust_q.yml" in result.stdout
    assert RobustQLearning.load("logs/robust_q/Taxi-v4_1/Taxi-v4.zip").num_timesteps == 5000
