"""Tells the user's own code from that of libraries."""

import sys
import sysconfig
from types import CodeType

_INSTALLED = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")


def is_users(module_name: str | None) -> bool:
    """A script or a notebook counts too."""
    if module_name is None or module_name.startswith("sb3_robust") or module_name in sys.builtin_module_names:
        return False
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not any(folder in path for folder in _INSTALLED)


def nested_code(code: CodeType) -> list[CodeType]:
    """That of a function, and of the functions and comprehensions within it."""
    found = [code]
    for each in found:
        found += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    return found
