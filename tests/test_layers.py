"""Imports point one way, and private names stay private."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from tests.helpers import ROOT, python

# From the bottom up. A module imports from its own part, and from those before it.
PARTS = [
    *["errors", "util", "options", "report", "core", "layouts", "sources", "exports"],
    *["storage", "loading", "text", "hf", "torch", "testing", "jobs", "api", "cli"],
    *["__main__", "__init__"],
]
CORE_PARTS = [
    *["planning", "columns", "batches", "unpack", "pack", "windows", "stream_input", "stream"],
    "__init__",
]
TORCH_INTERNALS = ROOT / "arrowpack" / "torch" / "internals"
MODULES = sorted((ROOT / "arrowpack").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    ("package", "parts"), [(["arrowpack"], PARTS), (["arrowpack", "core"], CORE_PARTS)]
)
def test_imports_point_down(package, parts):
    folder = ROOT.joinpath(*package)
    for path in folder.rglob("*.py"):
        part = path.relative_to(folder).parts[0].removesuffix(".py")
        for names in imports(path):
            if names[: len(package)] == package:
                assert parts.index(names[len(package)]) <= parts.index(part), (path, names)
            assert (part, names[0]) != ("planning", "pyarrow"), path


def test_no_two_classes_share_a_name():
    nodes = (node for path in MODULES for node in ast.parse(path.read_text(encoding="utf-8")).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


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


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def test_no_modules_import_each_other():
    """Not even inside a function, or only for types. A package's `__init__` may list its parts."""
    modules = {module_name(path): path for path in MODULES}
    imported = {
        name: {".".join(names[:end]) for names in imports(path) for end in (-1, None)} & {*modules}
        for name, path in modules.items()
    }
    graphlib.TopologicalSorter(imported).prepare()


@pytest.mark.parametrize("module", ["text.encoder", "text.rows.row_reader", "text.chat.renderer"])
def test_a_worker_can_import_a_module_before_the_public_names(module):
    assert python("-c", f"import arrowpack.{module}").returncode == 0


def test_batching_knows_no_model_and_no_trainer():
    for path in (ROOT / "arrowpack" / "torch" / "collate" / "batching").glob("*.py"):
        used = {
            ".".join(names[2:4]) for names in imports(path) if names[:2] == ["arrowpack", "torch"]
        }
        assert used <= {"collate.batching", "collate.results"}, path


@pytest.mark.parametrize("part", ["jobs", "loading", "storage", "text", "torch"])
def test_no_module_reads_the_private_fields_of_another(part):
    for path in {*(ROOT / "arrowpack" / part).rglob("*.py")} - {*TORCH_INTERNALS.glob("*.py")}:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        defined |= {getattr(node, "attr", None) or getattr(node, "id", None) for node in stored}
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)} - defined
        assert not [name for name in used if re.match("_(?!_|replace$)", name)], path
