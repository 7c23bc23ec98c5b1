"""What keeps the release's promises, and the package's shape."""

import ast
import graphlib
import inspect
import json
import re
import runpy
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numba
import pytest

from helpers import ROOT, run
from sb3_robust.kernels.cache import digest_of_sources, files_with_kernels
from sb3_robust.kernels.sets import SETS

PACKAGE = ROOT / "sb3_robust"
RELEASED = json.loads((ROOT / "tests/released_interface.json").read_text())
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_keeps_its_arguments_in_their_places(path):
    module, _, names = path.partition(":")
    found = import_module(module)
    assert names.partition(".")[0] in found.__all__
    for name in names.split("."):
        # A dataclass has no attribute for a field without a default.
        fields = getattr(found, "__dataclass_fields__", {})
        found = fields[name] if name in fields else getattr(found, name)
    if RELEASED[path] is not None:
        positional, keywords, required = RELEASED[path]
        parameters = inspect.signature(found).parameters
        assert [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD] == positional
        assert set(keywords) <= parameters.keys()
        named = (each for each in parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
        assert {each.name for each in named if each.default is each.empty} <= set(required)


def test_the_kernels_cache_key_changes_with_the_kernels_alone():
    shutil.copytree(PACKAGE, "copy", ignore=shutil.ignore_patterns("__pycache__"))
    with_kernels = files_with_kernels(Path("copy"))
    assert Path("copy/tdc/update.py") in with_kernels and Path("copy/tdc/algorithm.py") not in with_kernels
    for path in Path("copy").rglob("*.py"):
        before = digest_of_sources(Path("copy"))
        path.write_text(path.read_text() + "#")
        assert (digest_of_sources(Path("copy")) != before) == (path in with_kernels)


def test_kernels_use_nothing_from_a_file_outside_the_caches_key():
    def module_of(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    in_key = {module_of(path) for path in files_with_kernels(PACKAGE)}
    outside = []
    for name in in_key:
        origins = {}
        for node in ast.walk(TREES[name]):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sb3_robust"):
                for each in node.names:
                    path = f"{node.module}.{each.name}"
                    origins[each.asname or each.name] = path if path in TREES else node.module
        for function in ast.walk(TREES[name]):
            decorators = " ".join(map(ast.unparse, getattr(function, "decorator_list", [])))
            if re.search(r"\b(kernel|inline|generic|implements|intrinsic)\b", decorators):
                used = {each.id for each in ast.walk(function) if isinstance(each, ast.Name)}
                outside += [(name, each) for each in used if origins.get(each, name) not in in_key]
    assert outside == []


def test_a_kernel_that_another_process_saved_for_other_types_is_not_run(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    Path("twice.py").write_text("from sb3_robust.kernels.jit import kernel\n@kernel\ndef twice(x): return x + x")

    def use():
        twice = runpy.run_path("twice.py", run_name="helpers")["twice"]
        return twice(3), twice(0.75), sum(twice.stats.cache_hits.values())

    assert [use(), use()] == [(6, 1.5, 0), (6, 1.5, 2)]
    for_integers, for_floats = sorted(Path().rglob("*.nbc"))
    shutil.copy(for_integers, for_floats)  # What is left when both processes take the same number.
    assert [use(), use()] == [(6, 1.5, 1), (6, 1.5, 2)]


def test_no_files_import_each_other():
    def imported(node):
        paths = (f"{node.module}.{each.name}" for each in node.names)
        return {path if path in TREES else node.module for path in paths} & TREES.keys()

    graph = {
        name: set().union(*(imported(node) for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)))
        for name, tree in TREES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


# A folder imports only from those before its own line.
FOLDERS = (
    "common",
    "kernels",
    "envs",
    "planning",
    "perturbations",
    "compiled",
    "base",
    "q_learning tdc dqn sac ppo",
    "export",
    "robustness",
    "zoo",
    "cli",
    "__main__",
)


@pytest.mark.parametrize("name", [name for name in TREES if "." in name])
def test_a_folder_imports_only_from_the_folders_before_it(name):
    ranks = {folder: rank for rank, line in enumerate(FOLDERS) for folder in line.split()}
    own, imported = name.split(".")[1], set()
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            imported |= {f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Import):
            imported |= {each.name for each in node.names}
    folders = {path.split(".")[1] for path in imported - {"sb3_robust.__version__"} if path.startswith("sb3_robust.")}
    assert [folder for folder in folders - {own} if ranks[folder] >= ranks[own]] == []


@pytest.mark.parametrize(
    "flags", ["--help", "plan --help", "plan table.csv -o policy.csv", "plan log.csv --gamma 0.9", None]
)
def test_planning_and_help_load_no_torch(flags):
    Path("table.csv").write_text("state,action,next_state,probability,reward\na,go,a,1,1\n")
    Path("log.csv").write_text("state,action,next_state,reward\n" + "a,go,a,1\n" * 40)
    library = "import sb3_robust.planning as p; p.evaluate(p.FiniteMDP.from_env('FrozenLake-v1'), 'uniform')"
    arguments = ["-m", "sb3_robust", *flags.split()] if flags else ["-c", library]
    imports = run(sys.executable, "-X", "importtime", *arguments).stderr
    assert re.search(r"\| +gymnasium\n", imports) and not re.search(r"\| +torch\b", imports)


def test_only_the_sets_own_room_tests_for_a_sets_name():
    for name, tree in TREES.items():
        compared = (part for node in ast.walk(tree) if isinstance(node, ast.Compare) for part in ast.walk(node))
        assert not [part.value for part in compared if isinstance(part, ast.Constant) and part.value in SETS], name
