"""For `verify`: comparing a converted table with what Python's own parser reads from the text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from arrowpack.errors import RowError
from arrowpack.sources.json.columns import parse_line


def compare_with_text(table: pa.Table, lines: Sequence[bytes], selects: bool) -> None:
    for row, (line, found) in enumerate(zip(lines, table.to_pylist(), strict=True)):
        written = parse_line(line, row)
        names = found if selects else {**found, **written}
        for name in names:
            if not _is_same(written.get(name), found.get(name)):
                after = " as another value than the file has. Please report this."
                raise RowError(f"arrowpack read column {name!r} of", row, after)


def _is_same(written: Any, found: Any) -> bool:
    if written == found:
        return True
    if isinstance(written, dict) and isinstance(found, dict):
        return all(_is_same(written.get(key), found.get(key)) for key in {**written, **found})
    if isinstance(written, list) and isinstance(found, list):
        return len(written) == len(found) and all(map(_is_same, written, found))
    if isinstance(written, float) and isinstance(found, float):
        return math.isnan(written) and math.isnan(found)
    return isinstance(written, str) and type(found) is int and int(written) == found
