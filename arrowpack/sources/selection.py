"""Which files of a folder or glob are read. No file that may hold data is left out in silence."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from arrowpack.errors import InvalidValueError, RowError, first_few
from arrowpack.sources import DOCUMENTS, FLAT_IDS, SHEETS, format_of
from arrowpack.sources.base import CODECS, File, Format, reading
from arrowpack.sources.locations import Listing
from arrowpack.util.threads import map_in_order

_NOT_DATA = {
    *(".py", ".pyc", ".ipynb", ".sh", ".bash", ".bat", ".ps1", ".sbatch", ".slurm", ".r"),
    *(".js", ".ts", ".css", ".rs", ".go", ".c", ".h", ".cpp", ".java", ".scala", ".rb", ".pl"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".jinja", ".model", ".cff", ".bib"),
    *(".log", ".out", ".err", ".lock", ".done", ".dvc"),
    *(".md5", ".sha1", ".sha256", ".sha512", ".sum", ".sig", ".asc"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".bmp", ".ico", ".tif", ".tiff"),
}
"""Scripts, configs, logs, checksums and pictures."""
_PROSE = {".txt", ".md", ".markdown", ".mdx", ".rst", ".tex", ".html", ".htm", ".pdf", ".docx"}
_DATATROVE_NOTES = ".ds.metadata"
# A chapter may be called `authors.md` or `license-to-kill.txt`, so most of these need capitals.
_DESCRIPTION = re.compile(
    r"(?i:readme|licen[cs]e|changelog|requirements(?=\.txt)|checksums?|(md5|sha\d+)sums?"
    r"|makefile|dockerfile|data(set)?[-_]?card)(\.|$)"
    r"|(README|LICEN[CS]E|COPYING|NOTICE|CHANGES|AUTHORS|CITATION|CONTRIBUTING|CODE_OF_CONDUCT"
    r"|DATASHEET|VERSION)([-_.]|$)"
)
SAMPLE_KEYS = frozenset(
    {"input_ids", "text", "messages", "conversations", "completion", "instruction", "chosen"}
    | {"preferred_output"}
)
"""A row of any row format has one of these, unless the user names other columns."""
_READ_SIZES = 1 << 16, 1 << 21, 1 << 26


class _Kind(Enum):
    """A kind of file. Beside another kind, it may be more data, a copy, or notes on the data."""

    TABLE = "tables"
    JSON = "JSON files"
    SHEET = "CSV files"
    DOCUMENT = "documents"
    INDEXED = "files of ids with an index"
    FLAT = "flat files of ids"


def select_files(
    listing: Listing, names: Sequence[str], formats: Sequence[Format], file: Callable[[str], File]
) -> list[str]:
    """The data files among `names`, which are sorted. `file` describes one of them."""
    ignored = _NOT_DATA if DOCUMENTS[0] in formats else _NOT_DATA | _PROSE
    names = [name for name in names if _suffix(name) not in ignored]
    names = [name for name in names if not name.endswith(_DATATROVE_NOTES)]
    kinds: dict[_Kind, list[str]] = {kind: [] for kind in _Kind}
    unreadable = []
    inner_descriptions = []
    for name in names:
        if _is_description(name):
            if "/" in name and format_of(name, formats):
                inner_descriptions.append(name)
        elif format_of(name, formats):
            kinds[_kind_of(name)].append(name)
        else:
            unreadable.append(name)

    companions = {name: _companions(name, file(name)) for name in kinds[_Kind.FLAT]}
    kinds[_Kind.INDEXED] = [name for name, others in companions.items() if others]
    kinds[_Kind.FLAT] = [name for name, others in companions.items() if not others]
    read_too = {other for others in companions.values() for other in others}
    unreadable = [name for name in unreadable if name not in read_too]

    other_data = [name for kind in _Kind if kind is not _Kind.JSON for name in kinds[kind]]
    with_rows = _json_with_rows(kinds[_Kind.JSON], other_data, file)
    # With nothing else in the source, the objects are rows whose columns the user may name.
    if with_rows or other_data or unreadable:
        kinds[_Kind.JSON] = with_rows
    has_only_descriptions = not unreadable and not any(kinds.values())
    if kinds[_Kind.DOCUMENT] or has_only_descriptions:
        # In a tree of documents, `setup/README.md` is a chapter.
        kinds[_Kind.DOCUMENT] = sorted(kinds[_Kind.DOCUMENT] + inner_descriptions)
    found = {kind: kind_names for kind, kind_names in kinds.items() if kind_names}
    if not found:
        return []
    data = [name for kind_names in found.values() for name in kind_names]
    if len(found) > 1:
        rivals = {*data, *unreadable}
        choices = [
            f"for the {kind.value}, {listing.sources_for(kind_names, rivals)}"
            for kind, kind_names in found.items()
        ]
        raise InvalidValueError(
            f"{listing.source} has files of several kinds, and it is unclear which are the data. "
            f"Name one or more of these as sources: {'; '.join(choices)}."
        )
    if unreadable:
        raise InvalidValueError(
            f"{listing.source} has files that may hold data, but that this job can't read: "
            f"{first_few(unreadable)}. Unpack or convert them. Or, to leave them out, name "
            f"{listing.sources_for(data, {*data, *unreadable})} as the source."
        )
    _refuse_copies(listing, data)
    return data


def _companions(name: str, file: File) -> list[str]:
    """The names of the files that are read with this one."""
    folder = file.path.removesuffix(name)
    return [companion.path.removeprefix(folder) for companion in file.companions]


def _refuse_copies(listing: Listing, names: Sequence[str]) -> None:
    """Refuse one name in two forms, as converting or unpacking leaves: `a.jsonl`, `a.jsonl.gz`."""
    firsts: dict[str, str] = {}
    for name in names:
        first = firsts.setdefault(_without_form(name), name)
        if first != name:
            raise InvalidValueError(
                f"{listing.source} has both {first} and {name}, which may hold the same rows. Move "
                f"the copies away, or name {listing.sources_for(_one_form(names), names)} as the "
                "source. To read both, give each as a source."
            )


def _one_form(names: Sequence[str]) -> list[str]:
    return sorted({_without_form(name): name for name in names}.values())


def _without_form(name: str) -> str:
    """The name without the suffixes of compression and format.

    A document keeps its format's suffix, because `a.md` and `a.txt` are two documents.
    """
    path = PurePosixPath(name)
    if path.suffix.lower() in CODECS:
        path = path.with_suffix("")
    return str(path if _kind_of(name) is _Kind.DOCUMENT else path.with_suffix(""))


def _is_description(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(_DESCRIPTION.match(path.name)) and _suffix(name) in {"", *_PROSE}


def _suffix(name: str) -> str:
    """The last suffix that isn't a compression, or a number as in `LICENSE-2.0` or `run.log.1`."""
    suffixes = PurePosixPath(name.lower()).suffixes
    suffixes = [suffix for suffix in suffixes if suffix not in CODECS and not suffix[1:].isdigit()]
    return suffixes[-1] if suffixes else ""


def _kind_of(name: str) -> _Kind:
    if format_of(name, DOCUMENTS):
        return _Kind.DOCUMENT
    if format_of(name, SHEETS):
        return _Kind.SHEET
    if format_of(name, FLAT_IDS):
        return _Kind.FLAT
    return _Kind.JSON if _suffix(name) == ".json" else _Kind.TABLE


def _json_with_rows(
    names: Sequence[str], other_data: Sequence[str], file: Callable[[str], File]
) -> list[str]:
    """The JSON files that hold rows, unlike a description such as `dataset_info.json`.

    The columns of the other data decide in doubtful cases.
    """

    def has_rows(name: str, columns: Sequence[str] = ()) -> bool:
        content = _only_object(file(name))
        return content is None or _holds_rows(content, columns)

    answers = dict(zip(names, map_in_order(has_rows, names), strict=True))
    data = [*other_data, *(name for name in names if answers[name])]
    doubtful = [name for name in names if not answers[name]]
    if data and doubtful:
        columns = _columns_of(file(data[0]))
        second_answers = map_in_order(lambda name: has_rows(name, columns), doubtful)
        answers.update(zip(doubtful, second_answers, strict=True))
    return [name for name in names if answers[name]]


def may_hold_rows(file: File) -> bool:
    """Whether a data file is more than a description, such as a report in JSON."""
    content = _only_object(file) if _kind_of(file.path) is _Kind.JSON else None
    return content is None or _holds_rows(content, ())


def _columns_of(file: File) -> list[str]:
    try:
        with reading(file):
            return file.format.column_names(file) or []
    except RowError:  # the job reports it, with its row
        return []


def _only_object(file: File) -> dict[str, Any] | None:
    """The file's content if that is one object, of up to 64 MiB. No more is read than needed."""
    data = b""
    with reading(file), file.open() as raw:
        stream = pa.input_stream(raw, compression=file.codec)
        for size in _READ_SIZES:
            data += stream.read(size - len(data))
            text = data.decode("utf-8-sig", errors="replace").strip()
            if not text.startswith("{"):
                return None
            try:
                value, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                continue
            if end < len(text):
                return None
            if len(data) < size:
                return dict(value)
    return None


def _holds_rows(content: dict[str, Any], columns: Collection[str]) -> bool:
    """Whether an object is a row, or wraps rows as `{"data": [...]}` does.

    `columns` are the columns of the data files beside it.
    """
    if _is_row(content, columns):
        return True
    values = content.values()
    has_rows_by_id = bool(values) and all(_is_row(value, columns) for value in values)
    return has_rows_by_id or any(_is_row(_first_item(value), columns) for value in values)


def _first_item(value: Any) -> Any:
    if isinstance(value, dict):
        return next(iter(value.values()), None)
    return value[0] if isinstance(value, list) and value else None


def _is_row(value: Any, columns: Collection[str]) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key for key, item in value.items() if _may_be_data(item)}
    if keys & SAMPLE_KEYS:
        return True
    shared = value.keys() & {*columns}
    is_alike = len(shared) == len(columns) or 2 * len(shared) >= len(value)
    return is_alike and bool(keys & shared)


def _may_be_data(value: Any) -> bool:
    if isinstance(value, dict):  # pandas writes a column as {"0": ..., "1": ...}
        return str(next(iter(value), "")).isdigit()
    return isinstance(value, str | list)
