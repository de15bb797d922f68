"""What a packed Parquet file says about the job that wrote it. See docs/format.md."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from arrowpack.columns.schema import FORMAT_VERSION, require_known_format
from arrowpack.errors import NewerFormatError
from arrowpack.report import Report, report_from_json
from arrowpack.storage.settings import Settings

_JOB_KEY, _REPORT_KEY = "arrowpack.job", "arrowpack.report"


class Footer(NamedTuple):
    settings: Settings
    report: Report
    inputs: str | None
    """A digest of the inputs, if the file is a job's whole output."""
    part: str | None
    """The part's key, if the file is a part."""


def with_job(schema: pa.Schema, settings: Settings, **identity: str) -> pa.Schema:
    """`identity` is `inputs` or `part`."""
    job = {"format_version": FORMAT_VERSION, "options": settings.to_json(), **identity}
    job["splits_files"] = settings.splits_files
    return schema.with_metadata({**schema.metadata, _JOB_KEY: json.dumps(job)})


def report_entry(report: Report) -> dict[str, Any]:
    return {_REPORT_KEY: asdict(report)}


def read_footer(path: Path | str, filesystem: pafs.FileSystem | None = None) -> Footer | None:
    """None if the file is damaged, or arrowpack didn't write it."""
    try:
        metadata = pq.read_metadata(path, filesystem=filesystem).metadata
        job = json.loads(metadata[_JOB_KEY.encode()])
        require_known_format(job["format_version"])
        settings = Settings.from_json(job["options"], job.get("splits_files") is True)
        report = report_from_json(json.loads(metadata[_REPORT_KEY.encode()]))
    except NewerFormatError as error:
        raise NewerFormatError(f"{path}: {error}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException):
        return None
    return Footer(settings, report, job.get("inputs"), job.get("part"))
