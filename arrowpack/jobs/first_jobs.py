"""Packs as a source: what a job takes over from the jobs that made them, and what it refuses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.errors import Arg, InvalidValueError, Placeholder
from arrowpack.jobs.pack.tokenizer_folders import name_to_store
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.loading.columns import require_one_tokenizer
from arrowpack.options import Options
from arrowpack.report import SPLIT_BEFORE
from arrowpack.sources.base import File
from arrowpack.sources.listing import Source
from arrowpack.sources.parquet import Parquet
from arrowpack.sources.pieces import PackedPieces
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import PART
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.storage.saved_packs import is_packed

_TOKENIZER_KEYS = ("tokenizer", "revision", "tokenizer_sha256", "eos_token")


@dataclass(frozen=True)
class FirstJobs:
    """The finished jobs whose packs are the source of another."""

    outputs: list[PackedOutput]
    columns: list[str]
    """The columns of the pieces that are read."""

    @classmethod
    def of(cls, files: Sequence[File], columns: Sequence[str] | None) -> FirstJobs | None:
        """None if the first file holds no packs. Otherwise all files must."""
        if not _holds_packs(files[0]):
            return None
        outputs: dict[str, PackedOutput] = {}
        parts: set[str] = set()
        for file in files:
            path = _source_of(file)
            is_part = bool(PART.fullmatch(path.name))
            output = path.parent if is_part else path
            if str(output) not in outputs:
                if not _holds_packs(file):
                    raise _mixed(files[0], file)
                packed = outputs[str(output)] = PackedOutput.open(output)
                packed.require_intact(names=())  # each page has a checksum of its own
                parts |= {str(output.child(part.name)) for part in packed.parts}
            if is_part and str(path) not in parts:
                raise InvalidValueError(f"{path} isn't a part of the job in its folder. Move it.")
        schema, _ = PackedPieces().describe(files[0], None)
        assert schema is not None
        return cls(list(outputs.values()), list(columns or schema.names))

    def options(self, options: Options) -> dict[str, Any]:
        """The options that say what the columns are. They hold for the pieces as for the rows."""
        carry = list(options.carry)
        for packed in self.outputs:
            carry += [name for name in packed.settings.options.carry if name in self.columns]
            self._require_budgets(packed, options)
        return {
            "column": options.column or self.outputs[0].settings.options.column,
            "carry": tuple(dict.fromkeys(carry)),
            "group_by": self._group_by(options.group_by),
        }

    def _require_budgets(self, packed: PackedOutput, options: Options) -> None:
        names = [name for name, _ in packed.settings.options.budgets if name in self.columns]
        if any(name not in dict(options.budgets) for name in names):
            budgets = Arg("budgets", dict.fromkeys(names, Placeholder("N")) | dict(options.budgets))
            raise InvalidValueError(
                f"{packed.source} was packed with budgets, so the new packs need them too. ",
                *("Pass ", budgets, "."),
            )

    def _group_by(self, given: str | None) -> str | None:
        """Packing has changed the order of the rows. Only the first job's groups are adjacent."""
        for packed in self.outputs:
            key = packed.settings.options.group_by
            if given not in (None, key):
                raise InvalidValueError(
                    f"{packed.source} wasn't packed with ",
                    *(Arg("group_by", given), ", so those groups are no longer together. "),
                    "Pack the first job's source.",
                )
            if given is not None and given not in self.columns:
                raise InvalidValueError(
                    Arg("group_by", given), " needs that column. Add it to ", Arg("columns"), "."
                )
            if key in self.columns and len(self.outputs) > 1:
                raise InvalidValueError(
                    f"{packed.source} has groups, and another job's groups may have the same "
                    f"{key!r}. Pack each output in a job of its own."
                )
        return key if key in self.columns else None

    def require_usable_row_index(self) -> None:
        """A first job's `row_index` is carried, unless `unpack` would join wrong pieces by it."""
        indexes = self._row_indexes()
        others = Arg("columns", [column for column in self.columns if column not in indexes])
        for name, packed in indexes.items():
            if len(self.outputs) > 1:
                raise InvalidValueError(
                    f"Column {name!r} numbers the rows of {packed.source} alone, so the numbers of "
                    "several jobs would repeat. To leave it out, pass ",
                    *(others, "."),
                )
            if packed.report.sequences_split:
                raise InvalidValueError(
                    f"{packed.source} has {packed.report.sequences_split:,} split sequences, which "
                    f"column {name!r} couldn't join after they are packed again. To join them, run "
                    "unpack first, and pack its rows. To pack the pieces as they are, pass ",
                    *(others, "."),
                )

    def _row_indexes(self) -> dict[str, PackedOutput]:
        """The columns that number the rows of these jobs, or of jobs before them."""
        found = {}
        for packed in self.outputs:
            carried = (packed.settings.repacked or {}).get("row_indexes", ())
            for name in (*carried, packed.settings.options.row_index):
                if name in self.columns:
                    found[name] = packed
        return found

    def record(self) -> dict[str, Any]:
        """What `Settings.repacked` stores. See docs/reference/format.md."""
        require_one_tokenizer(self.outputs)
        tokenizer = next(filter(None, (packed.settings.tokenizer for packed in self.outputs)), {})
        record = {key: tokenizer[key] for key in _TOKENIZER_KEYS if key in tokenizer}
        if record.get("tokenizer"):  # releases up to 0.4 stored a folder's whole path
            record["tokenizer"] = name_to_store(record["tokenizer"], record["tokenizer_sha256"])
        reports = [packed.report for packed in self.outputs]
        split = (report.sequences_split + report.notes.get(SPLIT_BEFORE, 0) for report in reports)
        return record | {"sequences_split": sum(split), "row_indexes": list(self._row_indexes())}


def refuse_packs_among_rows(corpus: Corpus) -> None:
    """With `columns`, such packs would pass for rows, and their sequences would be joined."""
    for file, names in corpus.found_columns.items():
        if SEQ_LENGTHS not in names or not isinstance(file.format, Parquet):
            continue
        if _holds_packs(file):
            raise _mixed(file, corpus.files[0])
        if is_packed(_source_of(file)):
            raise InvalidValueError(
                f"{file.name} has a column {SEQ_LENGTHS!r}, so it is packed already. Run unpack on "
                "it first, or rename that column."
            )


def _holds_packs(file: File) -> bool:
    """Whether a job wrote this file."""
    return isinstance(file.format, Parquet) and read_footer(_source_of(file)) is not None


def _mixed(packs: File, rows: File) -> InvalidValueError:
    return InvalidValueError(
        f"{packs.name} holds the packs of a job, but {rows.name} doesn't. Pack the two kinds in "
        "separate jobs, or run unpack on the packs first."
    )


def _source_of(file: File) -> Source:
    scheme, is_uri, _ = file.name.partition("://")
    return Source(file.filesystem, file.path, scheme + is_uri if is_uri else "")
