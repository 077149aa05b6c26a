"""Who may import whom: the package table of docs/development.md, enforced."""

import ast
import re
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

NAME = "lnfuse_onnx"
SOURCE = ROOT / NAME
TOP_LEVEL = "top level"
LIBRARY_HOMES = {
    "onnxruntime": ("execute/providers/",),
    "onnx_graphsurgeon": ("passes/fuse/emit/", "api.py"),
}


def read_table():
    """For each row, the names that stand in backquotes under "Job" and under "May import"."""
    page = (ROOT / "docs" / "development.md").read_text(encoding="utf-8")
    table = page.split("| Package | Job | May import |\n|---|---|---|\n")[1].split("\n\n")[0]
    jobs, allowed = {}, {}
    for row in table.splitlines():
        package, job, imports = (cell.strip() for cell in row.strip("|").split("|"))
        package = package.strip("`/")
        jobs[package] = set(re.findall("`(.+?)`", job))
        allowed[package] = set(re.findall("`(.+?)`", imports))
    return jobs, allowed


JOBS, ALLOWED = read_table()
PACKAGES = [package for package in ALLOWED if package != TOP_LEVEL]


def imported(text, package):
    """The line and the full name of every import in a module of `package`, wherever it stands."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.name
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield node.lineno, f"{module}.{alias.name}"


def imports_under(folder):
    """The place and the dotted parts of every import in the modules under a folder."""
    for path in sorted(folder.rglob("*.py")):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for line, name in imported(path.read_text(encoding="utf-8"), package):
            yield f"{path.relative_to(SOURCE).as_posix()}:{line}", name.split(".")


def test_every_way_to_write_an_import_is_seen():
    text = """
import lnfuse_onnx.files.load as loading
from .. import report
from . import sibling
if TYPE_CHECKING:
    from ..verify.checks import Verification
def late():
    import onnxruntime
"""
    assert {name for _, name in imported(text, "lnfuse_onnx.graph")} == {
        "lnfuse_onnx.files.load",
        "lnfuse_onnx.report",
        "lnfuse_onnx.graph.sibling",
        "lnfuse_onnx.verify.verifier.Verification",
        "onnxruntime",
    }


def test_the_table_has_every_package_and_no_other():
    folders = {path.relative_to(SOURCE).parts[0] for path in SOURCE.glob("*/**/*.py")}
    assert folders == set(PACKAGES)


def test_the_last_row_has_every_loose_module_and_no_other():
    modules = {path.name for path in SOURCE.glob("*.py")} - {"__init__.py", "__main__.py"}
    assert list(JOBS)[-1] == TOP_LEVEL
    assert modules == JOBS[TOP_LEVEL]


def test_a_package_may_import_only_those_above_it():
    for index, package in enumerate(PACKAGES):
        assert ALLOWED[package] <= set(PACKAGES[:index])


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_the_table_allows(package):
    allowed = {package, *ALLOWED[package]}
    forbidden = []
    for place, (library, *inner) in imports_under(SOURCE / package):
        if library == NAME and not allowed.intersection(inner[:1]):
            forbidden.append(f"{place} imports {'.'.join(inner) or NAME}")
    assert forbidden == []


@pytest.mark.parametrize("library", LIBRARY_HOMES)
def test_a_library_is_imported_only_in_its_home(library):
    places = [place for place, parts in imports_under(SOURCE) if parts[0] == library]
    assert places
    assert [place for place in places if not place.startswith(LIBRARY_HOMES[library])] == []
