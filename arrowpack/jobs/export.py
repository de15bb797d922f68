"""The `export` job: packs in another trainer's format."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import as_numpy
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.schema import (
    SEGMENT_IDS,
    SEQ_LENGTHS,
    recorded_tokens,
    require_column,
    streams_in,
)
from arrowpack.errors import Arg, InvalidValueError, RowError, first_few, warn
from arrowpack.exports.base import LARGE_IDS, Export, Read, changes_training, is_large
from arrowpack.exports.bridge import Bridge
from arrowpack.exports.mds import Mds
from arrowpack.exports.megatron import Megatron
from arrowpack.jobs.export_source import common_eod, exportable, schema_to_export
from arrowpack.jobs.runner import Runner
from arrowpack.loading.order import permutation
from arrowpack.sources.base import Tick, Unit, runs_of
from arrowpack.storage.claim import claimed
from arrowpack.storage.manifest import checksum
from arrowpack.storage.outputs import Locations
from arrowpack.storage.pack_reader import PackBatch, PackReader
from arrowpack.storage.packed_output import PackedOutput, require_all_intact
from arrowpack.storage.target import Target
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.checks import column_name, column_names, integer, one_of
from arrowpack.util.threads import map_in_order

FORMATS: dict[str, type[Export]] = {"megatron": Megatron, "bridge": Bridge, "mds": Mds}
_TOKENS_PER_RUN = 1 << 21


def export_packs(
    source: Locations,
    destination: Target,
    format_name: str,
    eod: int | None,
    drop: Sequence[str],
    tokens_as: str | None,
    seed: int | None,
    runner: Runner,
) -> str:
    """Write the packs in this format, and return the settings for the trainer."""
    format_type = FORMATS[one_of("format", format_name, list(FORMATS))]
    drop = column_names("drop", drop)
    for name, value, owner in (("eod", eod, "megatron"), ("tokens_as", tokens_as, "mds")):
        if value is not None and format_name != owner:
            raise InvalidValueError(Arg(name), " applies only to ", Arg("format", owner), ".")
    outputs = exportable(source, destination)
    reader = PackReader.of(*outputs)
    schema = schema_to_export(outputs, drop)
    tokens = recorded_tokens(schema) or []
    export = format_type(
        max(packed.settings.options.seq_length for packed in outputs),
        outputs[0].token_column(schema),
        common_eod(eod, outputs) if format_type is Megatron else None,
        drop,
        None if tokens_as is None else column_name("tokens_as", tokens_as),
    )
    columns = _columns(export, schema, tokens, drop)
    drops_ids = LARGE_IDS in drop
    if seed is not None:
        seed = integer("seed", seed, 0) if _needs_shuffle(outputs) else None
    names = export.files(destination.name)
    targets = {name: destination.parent.child(real) for name, real in names.items()}
    with ExitStack() as stack:
        written = list(targets.values()) or [destination]
        [claim, *_] = [stack.enter_context(claimed(target, inside=False)) for target in written]
        written[-1].require_unused()  # a killed export may have written the others
        require_all_intact(outputs)
        units = reader.units(columns)
        with runner.progress("Exporting", sum(unit.size for unit in units)) as tick:
            batches = partial(_batches, reader, schema, columns, tick)
            read = partial(_encoded, batches, units, seed, export, drops_ids, tick)
            if targets:
                _write_files(export, read, targets)
            else:
                with destination.new_folder(claim.marker.parent.child("export")) as folder:
                    export.write(read, lambda name: folder.child(name).create())
    return export.usage(str(destination))


def _columns(
    export: Export, schema: pa.Schema, tokens: Sequence[str], drop: Sequence[str]
) -> list[str]:
    """The columns that the export reads."""
    needed = [export.column, SEQ_LENGTHS]
    if SEGMENT_IDS not in tokens:
        needed.append(SEGMENT_IDS)
    for name in drop:
        optional = [name for name in schema.names if name not in needed]
        require_column([*optional, LARGE_IDS], name, "drop")
    kept = [name for name in schema.names if name not in drop]
    if export.holds_any_column:
        return kept
    if streams := streams_in(schema):
        raise InvalidValueError(
            f"{export.name} holds one stream of tokens, but the packs have {streams[0]!r} too. "
            "To keep both, pass ",
            Arg("format", "mds"),
            ".",
        )
    carried = [name for name in kept if name not in (*tokens, *needed)]
    if lost := [name for name in carried if changes_training(name)]:
        raise InvalidValueError(
            f"{export.name} holds no values per sequence, so training would ignore "
            f"{first_few(lost)}. To train on every sequence as plain tokens, pass ",
            export.dropping(*lost),
            ".",
        )
    return [name for name in kept if name in (*tokens, *needed)]


def _write_files(export: Export, read: Read, targets: dict[str, Target]) -> None:
    new = [target for target in targets.values() if not target.exists()]

    @contextmanager
    def create(name: str) -> Iterator[BinaryIO]:
        """Open a file to write. If it exists already, it must get the same bytes again."""
        target = targets[name]
        with target.create() as file:
            yield file
            if target not in new:
                file.seek(0)
                with target.open() as earlier:
                    if checksum(earlier) != checksum(file):
                        target.require_unused()

    try:
        export.write(read, create)
    except BaseException:
        for target in new:
            with suppress(OSError):
                target.remove()
        raise


def _batches(
    reader: PackReader, schema: pa.Schema, columns: list[str], tick: Tick, units: list[Unit]
) -> Iterator[PackBatch]:
    """The packs of any output, with the order and the types that the columns have in `schema`."""
    common = pa.schema(map(schema.field, columns), schema.metadata)
    for batch in reader.batches(units, columns, tick):
        if batch.table.schema.equals(common):
            yield batch
        else:
            yield batch._replace(table=batch.table.select(columns).cast(common))


def _encoded(
    batches: Callable[[list[Unit]], Iterator[PackBatch]],
    units: list[Unit],
    seed: int | None,
    export: Export,
    drops_ids: bool,
    tick: Tick,
) -> Iterator[Any]:
    runs = _runs_in_order(units, seed)

    def encode(run: int) -> tuple[list[Any], int]:
        encoded = []
        left_out = 0
        for selection in _selections(batches(runs[run]), seed, run):
            with selection.locating_errors():
                packs = Packs(selection.table())
            if drops_ids:
                large = is_large(as_numpy(packs.unpadded(export.column)))
                has_large = np.logical_or.reduceat(large, offsets_of(packs.fills)[:-1])
                left_out += int(has_large.sum())
                selection = selection._replace(rows=selection.rows[~has_large])
                packs = Packs(selection.table())
            if len(selection.rows):
                with selection.locating_errors():
                    encoded.append(export.encode(packs))
            tick(0, int(packs.fills.sum()))
        return encoded, left_out

    total = 0
    for encoded, left_out in map_in_order(encode, range(len(runs))):
        yield from encoded
        total += left_out
    if total:
        warn(f"Packs left out for an id that {export.name} can't hold: {total:,}.")


def _needs_shuffle(outputs: Sequence[PackedOutput]) -> bool:
    """False if one job shuffled all the packs together, or each job was told not to shuffle."""
    if all(map(_must_keep_order, outputs)):
        return False
    [packed, *others] = outputs
    if others or packed.settings.options.seed is None:
        return True
    return packed.settings.window is not None and packed.report.lower_bound is None


def _must_keep_order(packed: PackedOutput) -> bool:
    options = packed.settings.options
    if packed.is_saved or options.seed is not None:
        return False
    return options.keeps_order or not packed.settings.has_early_defaults


def _runs_in_order(units: list[Unit], seed: int | None) -> list[list[Unit]]:
    """The row groups that are read together."""
    if seed is not None:
        units = [units[number] for number in permutation(len(units), seed, 0)]
    return runs_of(units, _TOKENS_PER_RUN)


class _Selection(NamedTuple):
    """Packs from several batches, in any order."""

    batches: Sequence[PackBatch]
    rows: Ints
    """The numbers of the packs, counted through all the batches."""

    def table(self) -> pa.Table:
        table = pa.concat_tables(batch.table for batch in self.batches)
        is_whole = np.array_equal(self.rows, np.arange(len(table)))
        return table if is_whole else table.take(self.rows)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Give an error about a row of `table` its file, and its number there."""
        try:
            yield
        except RowError as error:
            firsts = offsets_of(np.array([len(batch.table) for batch in self.batches]))
            row = int(self.rows[error.row])
            number = int(np.searchsorted(firsts, row, "right")) - 1
            with self.batches[number].locating_errors():
                raise error.at(row - int(firsts[number])) from None


def _selections(batches: Iterator[PackBatch], seed: int | None, run: int) -> Iterator[_Selection]:
    """The packs of one run: batch by batch, or with a seed, all shuffled together."""
    if seed is None:
        for batch in batches:
            yield _Selection([batch], np.arange(len(batch.table)))
    elif held := list(batches):
        yield _Selection(held, permutation(sum(len(batch.table) for batch in held), seed, run + 1))
