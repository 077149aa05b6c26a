"""No module of the package imports itself by way of others, wherever the imports stand."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support import ROOT


def imported_modules(text, package, modules):
    """Those of `modules` that a text imports, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{source}.{alias.name}"
                if name in modules:
                    yield name
                elif source in modules:
                    yield source


def imports_of(folder):
    """The imports of each module. The top `__init__` is left out, as its exports are lazy."""
    paths = {}
    for path in sorted(folder.rglob("*.py")):
        name = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    del paths[folder.name]
    imports = {}
    for name, path in paths.items():
        package = ".".join(path.parent.relative_to(folder.parent).parts)
        imports[name] = sorted(imported_modules(path.read_text(encoding="utf-8"), package, paths))
    return imports


def find_cycle(imports):
    """The modules of one cycle, each of which imports the next; empty if there is none."""
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_the_package_has_no_import_cycle():
    imports = imports_of(ROOT / "lnfuse_onnx")
    assert "lnfuse_onnx.graph.graph" in imports["lnfuse_onnx.graph.model"]
    cycle = find_cycle(imports)
    assert not cycle, " imports ".join(cycle)


@pytest.mark.parametrize(
    "text, is_cycle",
    [
        ("import sample.one", True),
        ("from .. import one", True),
        ("from sample.one import name", True),
        ("if TYPE_CHECKING:\n    from ..one import Name", True),
        ("def late():\n    from ..one import name", True),
        ("from .. import __version__\nimport one", False),
    ],
)
def test_a_cycle_is_found_however_it_is_written(tmp_path, text, is_cycle):
    folder = tmp_path / "sample"
    (folder / "inner").mkdir(parents=True)
    (folder / "__init__.py").write_text("from .one import name")
    (folder / "one.py").write_text("from .inner import name")
    (folder / "inner" / "__init__.py").write_text("from .two import name")
    (folder / "inner" / "two.py").write_text(text)
    expected = {"sample.one", "sample.inner", "sample.inner.two"} if is_cycle else set()
    assert set(find_cycle(imports_of(folder))) == expected
