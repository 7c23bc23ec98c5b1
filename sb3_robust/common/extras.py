"""Says what to install, where an optional dependency is missing."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ImportError(
            f"This needs {module}, which comes with the extra '{extra}'. "
            f'In a checkout of sb3-robust, run: pip install ".[{extra}]"'
        )


def require_zoo() -> None:
    require("rl_zoo3", "zoo")
