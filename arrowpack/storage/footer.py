"""What a packed Parquet file says about the job that wrote it. See docs/reference/format.md."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.core.columns.schema import format_version, require_known_format
from arrowpack.errors import FileError, NewerFormatError
from arrowpack.report import Report, report_from_json
from arrowpack.sources.listing import Source
from arrowpack.storage.settings import Settings

_JOB_KEY = "arrowpack.job"
_REPORT_KEY = "arrowpack.report"


class Footer(NamedTuple):
    settings: Settings
    report: Report
    inputs: str | None
    """A digest of the inputs, if the file is a job's whole output."""
    part: str | None
    """The part's key, if the file is a part."""
    schema: pa.Schema
    input_rows: list[tuple[str, int]]


def with_job(schema: pa.Schema, settings: Settings, **identity: Any) -> pa.Schema:
    """The schema with the job's settings in its metadata.

    For a part, `identity` is `part`. For a whole output, it is `inputs` and any `input_rows`.
    """
    version = format_version(settings.options)
    job = {"format_version": version, "options": settings.to_json(), **identity}
    job["splits_files"] = settings.splits_files
    job["rules"] = settings.rules
    return schema.with_metadata({**schema.metadata, _JOB_KEY: json.dumps(job)})


def report_entry(report: Report) -> dict[str, Any]:
    return {_REPORT_KEY: asdict(report)}


def footer_bytes(file: BinaryIO) -> bytes:
    """The end of a Parquet file: its metadata, the metadata's size, and `PAR1`."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 8, 0))
    tail = file.read()
    length = int.from_bytes(tail[:4], "little") + 8
    if not tail.endswith(b"PAR1") or length > size:
        return b""
    file.seek(size - length)
    return file.read()


def had_report(footer: bytes) -> bool:
    """Whether a job wrote this footer, even if damage has hit the report's key or its value.

    A program that reads packs and writes them again keeps the schema's metadata, but no report.
    """
    return _REPORT_KEY.encode() in footer or b'"tokens_dropped":' in footer


def read_footer(path: Source) -> Footer | None:
    """The file's footer. None if the file is missing or damaged, or arrowpack didn't write it."""
    try:
        with path.open() as file:
            stored = footer_bytes(file)
    except FileNotFoundError:
        return None
    except OSError as error:  # a failed request must not make a finished part look damaged
        raise FileError(f"Can't read {path}: {error}") from None
    try:
        parquet = pq.ParquetFile(pa.BufferReader(stored))
        schema = parquet.schema_arrow
        metadata = parquet.metadata.metadata
        job = json.loads(metadata[_JOB_KEY.encode()])
        require_known_format(job["format_version"])
        settings = Settings.from_json(
            job["options"], job.get("splits_files") is True, job.get("rules")
        )
        report = report_from_json(json.loads(metadata[_REPORT_KEY.encode()]))
    except NewerFormatError as error:
        raise NewerFormatError(f"{path}: {error}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException):
        return None
    return Footer(
        settings, report, job.get("inputs"), job.get("part"), schema, job.get("input_rows", [])
    )
