"""What repeats an option's declaration by hand must agree with it."""

import inspect
import re

import pytest

import arrowpack as ap
from arrowpack.jobs.options import ID_FILE_OPTIONS, JOB_OPTIONS
from arrowpack.options import OPTIONS, Keywords
from arrowpack.text.options import TEXT_OPTIONS
from tests.helpers import ROOT


def test_the_keyword_types_list_every_option():
    assert list(Keywords.__annotations__) == list(OPTIONS)


def test_pack_files_has_every_job_option_with_its_default():
    parameters = inspect.signature(ap.pack_files).parameters.values()
    keywords = {one.name: one.default for one in parameters if one.kind == one.KEYWORD_ONLY}
    options = JOB_OPTIONS | ID_FILE_OPTIONS
    assert keywords == {name: declared.default for name, declared in options.items()}


@pytest.mark.parametrize(("options", "page"), [(OPTIONS, "packing.md"), (TEXT_OPTIONS, "text.md")])
def test_each_option_has_a_row_in_the_docs(options, page):
    text = (ROOT / "docs/reference" / page).read_text(encoding="utf-8")
    for name in options:
        assert re.search(rf"^\| [^|]*`{name}`", text, re.MULTILINE), name
