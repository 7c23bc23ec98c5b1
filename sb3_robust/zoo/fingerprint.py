"""A checksum of an environment's code and behaviour, so that a sweep does not reuse runs from before a change."""

import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from types import ModuleType

import gymnasium as gym

from sb3_robust.envs.wrappers import layers_of
from sb3_robust.perturbations.parameters.probe import digest_of_steps

_INSTALLED = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")


def _is_users(module: ModuleType) -> bool:
    path = vars(module).get("__file__") or ""
    is_installed = any(folder in path for folder in _INSTALLED)
    return Path(path).is_file() and not is_installed and not module.__name__.startswith("sb3_robust")


def _module_of(value: object) -> ModuleType | None:
    """Where a module, a class or a function comes from."""
    return value if inspect.ismodule(value) else sys.modules.get(str(getattr(value, "__module__", None)))


def _source_files(modules: Iterable[ModuleType | None]) -> list[Path]:
    """Those of the modules, and of the user's own modules that they use."""
    found = [
        module for module in dict.fromkeys(modules) if module and Path(vars(module).get("__file__") or "").is_file()
    ]
    for module in found:
        if _is_users(module):
            used = [_module_of(each) for each in list(vars(module).values())]
            found += [each for each in dict.fromkeys(used) if each and _is_users(each) and each not in found]
    return sorted(Path(str(module.__file__)) for module in found if module)


def _steps_of(make_env: Callable[[], gym.Env]) -> str | None:
    with closing(make_env()) as env:
        try:
            return digest_of_steps(env.unwrapped)
        except Exception:  # It needs its wrappers. Training will report a true error.
            return None


def fingerprint(make_env: Callable[[], gym.Env], packages: Iterable[str]) -> str:
    """
    Some seeded steps show a change in a data file or in an imported constant, which the source files do not.

    :param packages: The modules that register the environment.
    """
    with make_env() as env:
        names = [kind.__module__ for layer in layers_of(env) for kind in type(layer).__mro__]
        entry_point = getattr(env.unwrapped.spec, "entry_point", "")
    names += [*packages, entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__]
    sources = b"".join(path.read_bytes() for path in _source_files(map(sys.modules.get, names)))
    steps = _steps_of(make_env)
    is_repeatable = steps == _steps_of(make_env)
    return hashlib.sha256(sources + repr(steps if is_repeatable else None).encode()).hexdigest()


def digest_of_code_named_in(entry: dict[str, object]) -> str:
    """Of the user's modules that a config names, as for a ball or a callback. They must have been imported."""
    modules = (sys.modules.get(name.rpartition(".")[0]) for name in re.findall(r"\w+(?:\.\w+)+", repr(entry)))
    files = _source_files(module for module in modules if module and _is_users(module))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
