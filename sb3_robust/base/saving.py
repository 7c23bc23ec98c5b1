"""SB3's zip, with a format version and written atomically. See docs/guides/saved-models.md."""

import io
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.migrations import FORMAT_VERSION
from sb3_robust.base.wrapping import with_wrapping_recorded
from sb3_robust.common.files import replacing

Location = str | os.PathLike[str] | io.BufferedIOBase
Model = TypeVar("Model", bound=BaseAlgorithm)


def zip_path(path: str | os.PathLike[str]) -> Path:
    """Where SB3 would save: ``.zip`` is added to a name that has no suffix."""
    if Path(path).suffix:
        return Path(path)
    return Path(f"{Path(path)}.zip")


@contextmanager
def saving(model: BaseAlgorithm, location: Location) -> Iterator[io.BufferedIOBase]:
    """The file for any SB3 model's ``save``. It is written whole or not at all, and holds the model's wrapping."""
    with with_wrapping_recorded(model):
        if isinstance(location, str | os.PathLike):
            with replacing(zip_path(location)) as file:
                yield file
        else:
            yield location


def read_whole(location: Location) -> tuple[io.BytesIO, dict[str, Any], str]:
    """The file's bytes, its JSON part and its name, once it is known to be whole. Nothing is unpickled."""
    if isinstance(location, str | os.PathLike):
        name = str(location)
        with open_path(zip_path(name) if Path(name).is_dir() else name, "r", suffix="zip") as file:
            content = io.BytesIO(file.read())
    else:
        name = "The file"
        content = io.BytesIO()
        location.seek(0)
        shutil.copyfileobj(location, content)
    try:
        with zipfile.ZipFile(content) as archive:
            if archive.testzip() is not None or "policy.pth" not in archive.namelist():
                raise zipfile.BadZipFile
            header = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError):
        raise ValueError(
            f"{name} is cut off, damaged or not a saved model. Copy it again, or use an earlier checkpoint."
        ) from None
    return content, header, name


def check_is_from(algorithm: str, header: dict[str, Any], name: str) -> None:
    """Refuse a file, by its JSON part, unless this algorithm saved it in a format that is known."""
    if "format_version" not in header:
        raise ValueError(f"{name} was not saved by {algorithm}. Load it with the SB3 algorithm that saved it.")
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {header['format_version']}, newer than the {FORMAT_VERSION} that this release "
            "reads. Upgrade sb3-robust."
        )
    if header["algorithm"] != algorithm:
        raise ValueError(f"{name} holds a {header['algorithm']}, not a {algorithm}. Use {header['algorithm']}.load.")


def saved_bytes(model: BaseAlgorithm) -> bytes:
    """Any SB3 model's file, with its wrapping."""
    content = io.BytesIO()
    with with_wrapping_recorded(model):
        model.save(content)
    return content.getvalue()


def load_for_playing(algorithm: type[Model], location: Location, env: VecEnv | None = None) -> Model:
    """On the CPU, and with no replay buffer to speak of. That of HER would ask for an environment."""
    no_buffer: dict[str, object] = {
        "buffer_size": 1,
        "replay_buffer_class": None,
        "replay_buffer_kwargs": {},
        "optimize_memory_usage": False,
    }
    custom_objects = None
    if issubclass(algorithm, OffPolicyAlgorithm):
        custom_objects = no_buffer
    return algorithm.load(location, env, "cpu", custom_objects)  # type: ignore[arg-type]
