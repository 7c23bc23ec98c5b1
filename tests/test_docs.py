"""
Runs each page's examples in order. Blocks marked ``console`` install things or run for long, and are left out.

A comment after a ``print`` promises a line of its output. So does each line of a ``text`` block after an example.
"""

import ast
import re
import shlex
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

from helpers import ROOT
from sb3_robust.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh|yaml)\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text(encoding="utf-8"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def promise_of(statement, code):
    """The comment after a call of print, which may span several lines."""
    if not ast.get_source_segment(code, statement).startswith("print("):
        return None
    for line in code.splitlines()[statement.lineno - 1 : statement.end_lineno]:
        if "  # " in line:
            return line.partition("  # ")[2]
    return None


def run_python(code, name, scope, capsys):
    lines = []
    for statement in ast.parse(code).body:
        exec(compile(ast.Module([statement], []), name, "exec"), scope)
        printed, promised = capsys.readouterr().out.splitlines(), promise_of(statement, code)
        assert promised is None or promised in printed
        lines += printed
    return lines


def run_commands(code, capsys):
    for line in code.replace("\\\n", "").splitlines():
        program, *flags = shlex.split(line, comments=True)
        assert program == "sb3-robust"
        main(flags)
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("code", ["print(1)  # 2", "print(\n    1\n)  # 2", "print(2)\nprint(1)  # 2"])
def test_a_broken_promise_is_caught(code, capsys):
    with pytest.raises(AssertionError):
        run_python(code, "page", {}, capsys)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_examples_run_without_a_warning_and_print_what_they_say(page, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    scope = {}
    for language, code, shown in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        if language == "yaml":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
            continue
        printed = run_python(code, str(page), scope, capsys) if language == "python" else run_commands(code, capsys)
        words = [line.split() for line in printed]
        assert [line for line in shown.splitlines() if "..." not in line and line.split() not in words] == []
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page == PAGES[0] or f"({name_of(page)})" in PAGES[0].read_text(encoding="utf-8")
