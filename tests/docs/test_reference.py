"""The generated pages are current, and everything public has a description."""

import ast
import re
import runpy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT, need


@pytest.fixture(scope="module")
def script():
    need("torch")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "reference.py")))


@pytest.mark.parametrize("width", ["40", "200"])
def test_the_pages_are_current(script, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", width)
    for path, text in script.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run scripts/reference.py."


def test_no_description_names_a_file_that_the_wheel_lacks(script):
    for path in script.pages():
        text = re.sub(r"\]\(.*?\)|<!--.*-->", "", path.read_text(encoding="utf-8"))
        assert not re.findall(r"docs/|examples/|scripts/|\w\.md", text)


def test_no_message_names_a_page_of_the_docs():
    for path in (ROOT / "arrowpack").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                assert "docs/" not in str(node.value), path


def no_docstring():
    pass


def new_parameter(rows, width):
    """Do something.

    Args:
        rows: The rows.
    """


def removed_parameter():
    """Do something.

    Args:
        rows: The rows.
    """


def unnamed_options(**options):
    """Do something."""


@dataclass
class NewField:
    """A result.

    Attributes:
        rows: The rows.
    """

    rows: int
    width: int


class NewMethod:
    """A class."""

    def __init__(self):
        pass

    def read(self):
        pass


class NewProperty:
    """A class."""

    def __init__(self):
        pass

    @property
    def width(self):
        pass


@pytest.mark.parametrize(
    ("thing", "named"),
    [
        (no_docstring, "no_docstring"),
        (new_parameter, "width"),
        (removed_parameter, "rows"),
        (unnamed_options, "options"),
        (NewField, "width"),
        (NewMethod, "read"),
        (NewProperty, "width"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_missing_description_is_an_error(script, thing, named):
    with pytest.raises(script.UndescribedError, match=named):
        list(script.names_page("Module", [thing]))
