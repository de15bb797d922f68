"""Writing packs as Parquet, with a record in the footer of what the file is."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.atomic import atomically
from arrowpack.columns.index import is_list
from arrowpack.errors import ArrowpackError, FileError, InvalidTypeError

JOB_KEY, REPORT_KEY = "arrowpack.job", "arrowpack.report"
_LEAST_ROW_GROUP_BYTES = 8 << 20


def write_parquet(
    path: Path,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    footer: Callable[[], Mapping[str, Any]] = dict,
) -> None:
    """`path` appears whole or not at all. `footer` is asked once the batches are used up."""
    with (
        writing(path),
        atomically(path, durable=True) as partial,
        pq.ParquetWriter(partial, schema, **_encoding(schema)) as writer,
    ):
        for table in _row_groups(batches):
            writer.write_table(table, row_group_size=len(table))
        writer.add_key_value_metadata({key: json.dumps(value) for key, value in footer().items()})


def _encoding(schema: pa.Schema) -> dict[str, Any]:
    """Encoding is most of a job's time. docs/format.md has the figures behind these choices."""
    wide = [
        f"{field.name}.list.element"
        for field in schema
        if is_list(field.type) and field.type.value_type == pa.int64()
    ]
    return {
        "compression": "zstd",
        "compression_level": 1,
        "use_dictionary": False,
        "write_statistics": False,
        "column_encoding": dict.fromkeys(wide, "DELTA_BINARY_PACKED"),
    }


def require_writable(schema: pa.Schema) -> None:
    """Refuse a type that Parquet has no form for, before any work is done."""
    for field in schema:
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except (pa.ArrowException, OSError) as error:
            raise InvalidTypeError(
                f"Parquet can't store column {field.name!r}: {error}. Leave it out with columns=."
            ) from None


def read_footer(path: Path, key: str) -> Any:
    """What is stored under `key`, or None for a file that arrowpack didn't finish writing."""
    try:
        return json.loads(pq.read_metadata(path).metadata[key.encode()])
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except ArrowpackError:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise FileError(
            f"Can't write {path}: {reason}. Once that is mended, run the same job again."
        ) from None


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= _LEAST_ROW_GROUP_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
