"""Packing a `Dataset`: one plan for all its rows, applied straight from its Arrow chunks."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, is_caching_enabled
from datasets.fingerprint import Hasher, validate_fingerprint
from datasets.table import InMemoryTable, MemoryMappedTable, Table
from datasets.utils import tqdm

from arrowpack.core.batches import refuse_transform
from arrowpack.core.columns.assemble import Assembly
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.tokens import refuse_batch_dimension
from arrowpack.core.pack import full_report, report_if_needed
from arrowpack.core.planning.pack_plan import PackPlan, plan_packs
from arrowpack.errors import counting_rows_from
from arrowpack.hf.internals import cache_file, fingerprint_of, selected_rows, set_fingerprint
from arrowpack.hf.map_options import MapOptions
from arrowpack.options import Options
from arrowpack.report import OnReport, Report, deliver_report, report_from_json
from arrowpack.util.atomic import atomically
from arrowpack.util.fingerprint import version

_RECORD_KEY = b"arrowpack.cache"
_PROGRESS_DELAY_SECONDS = 0.5


def pack_map_style(
    dataset: Dataset, options: Options, how: MapOptions, on_report: OnReport | None
) -> Dataset:
    refuse_transform(dataset)
    recipe = Hasher.hash([version(), repr(options), how.batch_size, how.remove_columns])
    fingerprint = how.new_fingerprint or Hasher.hash([fingerprint_of(dataset), recipe])
    validate_fingerprint(fingerprint)

    if how.keep_in_memory or not (dataset.cache_files or how.cache_file_name):
        assembly = _plan(dataset, options, how)
        report_if_needed(assembly, on_report)
        with _progress(assembly, how) as bar:
            packs = assembly.table(lambda share: bar.update(round(share * bar.total) - bar.n))
        table: Table = InMemoryTable(packs)
    else:
        path = Path(how.cache_file_name or cache_file(dataset, fingerprint))
        reuse = (
            is_caching_enabled() if how.load_from_cache_file is None else how.load_from_cache_file
        )
        report = _cached_report(path, recipe) if reuse else None
        if report is None:
            assembly = _plan(dataset, options, how)
            report = full_report(assembly.sequences, assembly.plan)
            deliver_report(report, options, on_report)
            _write(assembly, {"recipe": recipe, "report": asdict(report)}, path, how)
        else:
            deliver_report(report, options, on_report)
        table = MemoryMappedTable.from_file(str(path))

    info = dataset.info.copy()
    info.features = Features.from_arrow_schema(table.schema)
    packed = Dataset(table, info=info, split=dataset.split, fingerprint=fingerprint)
    _copy_format(dataset, packed)
    set_fingerprint(packed, fingerprint)
    return packed


def _plan(dataset: Dataset, options: Options, how: MapOptions) -> Assembly:
    table = dataset.data.table.select(how.kept(dataset.column_names))
    table = table.replace_schema_metadata(dataset.features.arrow_schema.metadata)
    sequences = Sequences(table, options, selected_rows(dataset))
    refuse_batch_dimension(table, sequences.roles.column)

    count, groups = len(sequences.lengths), sequences.groups
    if how.batch_size is None or how.batch_size >= count:
        return Assembly(sequences, sequences.plan())
    plans, start = [], 0
    while start < count:
        stop = min(start + how.batch_size, count)
        if groups is not None:
            stop = int(np.searchsorted(groups.ids, groups.ids[stop - 1], "right"))
        plans.append(_plan_batch(sequences, start, stop))
        start = stop
    return Assembly(sequences, PackPlan.join(plans))


def _plan_batch(sequences: Sequences, start: int, stop: int) -> PackPlan:
    whole = sequences.groups
    groups = whole and whole._replace(
        ids=whole.ids[start:stop], label=lambda row: whole.label(start + row)
    )
    budgets = sequences.budgets and sequences.budgets.take(slice(start, stop))
    options = sequences.options
    prefixes = sequences.find_prefixes(slice(start, stop)) if options.share_prefixes else None
    with counting_rows_from(start):
        plan = plan_packs(sequences.lengths[start:stop], options, groups, budgets, prefixes)
    return replace(plan, pieces=plan.pieces._replace(rows=plan.pieces.rows + start))


def _progress(assembly: Assembly, how: MapOptions) -> tqdm:
    total = len(assembly.plan)
    return tqdm(total=total, desc=how.desc, unit=" packs", delay=_PROGRESS_DELAY_SECONDS)


def _write(assembly: Assembly, record: dict[str, Any], path: Path, how: MapOptions) -> None:
    schema = assembly.sequences.roles.packed
    schema = schema.with_metadata({**schema.metadata, _RECORD_KEY: json.dumps(record)})
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        _progress(assembly, how) as bar,
        atomically(path) as partial,
        pa.OSFile(str(partial), "wb") as file,
        pa.ipc.new_stream(file, schema) as writer,
    ):
        for batch in assembly.batches():
            writer.write_batch(batch)
            bar.update(len(batch))


def _cached_report(path: Path, recipe: str) -> Report | None:
    """The report is kept, so that a cache hit reports dropped tokens as the first run did.

    The recipe is kept too, since a file name that the caller chose doesn't change with the options.
    """
    try:
        with pa.memory_map(str(path)) as file:
            metadata = pa.ipc.open_stream(file).schema.metadata or {}
    except (FileNotFoundError, pa.ArrowInvalid):
        return None
    record = json.loads(metadata.get(_RECORD_KEY, b"{}"))
    return report_from_json(record["report"]) if record.get("recipe") == recipe else None


def _copy_format(source: Dataset, packed: Dataset) -> None:
    """Columns that the format hid stay hidden; added ones are shown."""
    form = source.format
    hidden = set(source.column_names) - set(form["columns"])
    shown = [name for name in packed.column_names if name not in hidden] if hidden else None
    if form["type"] or form["format_kwargs"] or form["output_all_columns"] or hidden:
        packed.set_format(form["type"], shown, form["output_all_columns"], **form["format_kwargs"])
