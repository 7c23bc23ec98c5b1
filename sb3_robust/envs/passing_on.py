"""Tells from a wrapper's source whether it hands actions and observations on as they are. Nothing is run."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable

_INNER_CALLS = [
    f"{inner}.{method}" for inner in ("self.env", "self.venv", "super()") for method in ("step", "step_wait", "reset")
]


def _is_inner_call(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in _INNER_CALLS


def _first_of(node: ast.expr) -> ast.expr:
    """The observation among a step's results, or all of the results if they have one name."""
    return node.elts[0] if isinstance(node, ast.Tuple) else node


def _count_writes(function: ast.AST, name: str) -> int:
    """How often a variable, or an entry of it, is assigned."""
    count = 0
    for node in ast.walk(function):
        if isinstance(node, ast.Name | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            count += ast.unparse(node).partition("[")[0] == name
    return count


@functools.cache
def passes_on(method: Callable[..., object]) -> bool:
    """Whether a ``step`` or ``reset`` plainly gives the action to one inner step, and returns its observation."""
    try:
        [function] = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    nodes = list(ast.walk(function))
    calls = [node for node in nodes if isinstance(node, ast.Call) and _is_inner_call(node)]
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While | ast.ListComp)]
    if not isinstance(function, ast.FunctionDef) or len(calls) != 1:
        return False
    if any(calls[0] in ast.walk(loop) for loop in loops):
        return False
    if function.name == "step":
        action = function.args.args[-1].arg
        if [ast.unparse(argument) for argument in calls[0].args] != [action] or _count_writes(function, action):
            return False

    untouched = [ast.unparse(calls[0])]
    for node in nodes:
        if isinstance(node, ast.Assign) and node.value is calls[0]:
            name = ast.unparse(_first_of(node.targets[0]))
            if _count_writes(function, name) == 1:
                untouched.append(name)
    returned = [node.value for node in nodes if isinstance(node, ast.Return)]
    return all(value is not None and ast.unparse(_first_of(value)) in untouched for value in returned)
