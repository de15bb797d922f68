"""Each message that the page quotes, in a line that starts with `>`, is one of arrowpack's."""

import ast
import re

import pytest

from tests.helpers import ROOT

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
QUOTES = re.findall(r"^> (.*)", PAGE, re.MULTILINE)
VALUE = "…"


def strings_in(node):
    """The strings of some code, without its docstrings. Each value in an f-string is `VALUE`."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            texts = (part.value if isinstance(part, ast.Constant) else VALUE for part in parts)
            yield re.sub(f"{VALUE}+", VALUE, "".join(texts))
    for child in ast.iter_child_nodes(node):
        yield from strings_in(child)


@pytest.fixture(scope="module")
def messages():
    files = (ROOT / "arrowpack").rglob("*.py")
    return {text for file in files for text in strings_in(ast.parse(file.read_bytes()))}


def is_among(quote, messages):
    """The message may start or end elsewhere, since its code may join several strings."""
    words = quote.strip(f"{VALUE} ")
    return any(words in message for message in messages)


def test_each_quoted_message_is_in_the_code(messages):
    assert len(QUOTES) >= 25
    assert [quote for quote in QUOTES if not is_among(quote, messages)] == []


@pytest.mark.parametrize(
    "quote",
    [
        "This needs many rows at once. Pass batch=True to map.",  # one word differs
        "Base of every error that arrowpack raises.",  # a docstring
    ],
)
def test_other_words_are_not_taken_for_a_message(messages, quote):
    assert not is_among(quote, messages)
