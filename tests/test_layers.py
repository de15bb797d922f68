"""Imports point one way, and the public API is what the docs say."""

import ast
import re

import pytest

import arrowpack as ap
from tests.helpers import ROOT

# From the bottom up. A module imports from its own part, and from those before it.
PARTS = [
    *["errors", "util", "options", "report", "planning", "columns", "batches", "layouts"],
    *["unpacking", "table", "windows", "stream", "formats", "storage", "loading", "text"],
    *["hf", "torch", "testing", "jobs", "api", "cli", "__main__", "__init__"],
]
MODULES = sorted((ROOT / "arrowpack").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    for path in MODULES:
        part = path.relative_to(ROOT / "arrowpack").parts[0].removesuffix(".py")
        for package, *inside in imports(path):
            if package == "arrowpack":
                assert PARTS.index(inside[0]) <= PARTS.index(part), (path, inside)
            assert (part, package) != ("planning", "pyarrow"), path


def test_private_names_of_datasets_are_used_in_one_module():
    for path in (ROOT / "arrowpack" / "hf").glob("*.py"):
        names = [name for names in imports(path) if names[0] == "datasets" for name in names]
        names += [
            node.attr
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        ]
        private = [name for name in names if re.match("_(?!_|replace$)", name)]
        assert bool(private) == (path.name == "internals.py"), (path, private)


@pytest.mark.parametrize("name", ap.__all__)
def test_each_public_name_is_documented(name):
    pages = (ROOT / "docs" / page for page in ("reference.md", "layouts.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert re.search(rf"`ap\.{name}\b|^## `{name}`$", text, re.MULTILINE)
