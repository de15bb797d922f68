"""What repeats an option's declaration by hand must agree with it."""

import inspect
import pydoc

import pytest

import arrowpack as ap
from arrowpack.jobs.options import ID_FILE_OPTIONS, JOB_OPTIONS, TEXT_FILE_OPTIONS
from arrowpack.options import OPTIONS, Keywords
from arrowpack.text.options import TEXT_OPTIONS
from tests.helpers import python


def test_the_keyword_types_list_every_option():
    assert list(Keywords.__annotations__) == list(OPTIONS)


def test_pack_files_has_every_job_option_with_its_default():
    parameters = inspect.signature(ap.pack_files).parameters.values()
    keywords = {one.name: one.default for one in parameters if one.kind == one.KEYWORD_ONLY}
    options = JOB_OPTIONS | ID_FILE_OPTIONS
    assert keywords == {name: declared.default for name, declared in options.items()}


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (ap.pack, OPTIONS),
        (ap.pack_dataset, OPTIONS),
        (ap.packed_schema, OPTIONS),
        (ap.pack_stream, OPTIONS | {"window": JOB_OPTIONS["window"]}),
        (ap.pack_files, OPTIONS | JOB_OPTIONS | ID_FILE_OPTIONS),
        (ap.prepare, OPTIONS | JOB_OPTIONS | TEXT_OPTIONS | TEXT_FILE_OPTIONS),
        (ap.tokenize, TEXT_OPTIONS | {"columns": JOB_OPTIONS["columns"]}),
    ],
)
def test_help_describes_each_option_with_its_default(function, options):
    text = " ".join(pydoc.plain(pydoc.render_doc(function)).split())
    for name, declared in options.items():
        assert declared.help.endswith("."), name
        assert f"{name}: {declared.description} Default: {declared.default_text}." in text


def test_the_public_names_and_the_commands_work_without_docstrings():
    code = "import arrowpack as ap; print(ap.pack({'input_ids': [[1], [2]]}, 2)['input_ids'])"
    assert python("-OO", "-c", code).stdout == "[[1, 2]]\n"
    assert "--seq-length N" in python("-OO", "-m", "arrowpack", "pack", "--help").stdout
