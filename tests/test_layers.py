"""Imports point one way, and the public API is what the docs say."""

import ast

import pytest

import arrowpack as ap
from tests.helpers import ROOT

# From the bottom up. A module imports from its own part, and from those before it.
PARTS = [
    *["errors", "jit", "intrinsics", "threads", "atomic", "fingerprint", "options", "report"],
    *["planning", "columns", "batches", "layouts", "unpacking", "table", "windows", "stream"],
    *["hf", "torch", "testing", "files", "cli", "__main__", "__init__"],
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


@pytest.mark.parametrize("name", ap.__all__)
def test_each_public_name_is_documented(name):
    pages = (ROOT / "docs" / page for page in ("reference.md", "layouts.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert f"ap.{name}" in text or f"## `{name}`" in text
