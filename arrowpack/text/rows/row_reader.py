"""Reading rows of several formats, and refusing a row of which a part is left."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from arrowpack.core.columns.schema import require_column
from arrowpack.errors import Arg, BadRowError, InvalidValueError, NewerFormatError
from arrowpack.report import EMPTY_PROMPTS, SWITCHED_OFF, note
from arrowpack.text.chat.messages import Chat, arguments_of
from arrowpack.text.options import TextOptions
from arrowpack.text.rows import FORMATS
from arrowpack.text.rows.base import Record, Row, RowFormat, Sample
from arrowpack.text.rows.empty_prompts import lacks_prompt
from arrowpack.text.rows.unread import (
    PROMPTS,
    SAMPLE_COLUMNS,
    WEIGHT,
    first_unread,
    has_weight_zero,
    is_switched_off,
    require_answer,
)
from arrowpack.text.switches import as_flag, is_about_training
from arrowpack.util.long_text import LongText

ARGUMENTS = "chat_template_kwargs"
_OTHER_SAMPLES = {name for kind in FORMATS for name in kind(TextOptions()).required}
"""Naming the columns of one format leaves these out."""


class ReadRow(NamedTuple):
    samples: Sequence[Sample] = ()
    """An empty or switched-off row has none."""
    row_format: str | None = None
    notes: Sequence[str] = ()
    """Keys of `Report.notes`."""


def detect_formats(
    present: Sequence[str], options: TextOptions, files: Iterable[Collection[str]] = ()
) -> tuple[RowFormat, ...]:
    """Those that the rows can have. Pairs mix with no other.

    Naming a column chooses the format of the files that have it. `files` has the columns of each.
    """
    named = options.named_columns()
    for option, name in named.items():
        require_column(present, name, option)
    allowed = [kind(options) for kind in FORMATS if named.keys() <= set(kind.column_options)]
    if not allowed:
        raise InvalidValueError(
            "The named columns belong to different row formats. Pass only ",
            *(Arg("text_column"), ", only ", Arg("messages_column"), ", or only "),
            *(Arg("prompt_column"), " and ", Arg("completion_column"), "."),
        )
    found = [row_format for row_format in allowed if row_format.fits(present)]
    if named and not found:
        found = allowed[-1:]
    if not found:
        raise no_format(present)
    found[0].check_columns(present)
    if found[0].sequences_per_row > 1:
        return (found[0],)
    if not named:
        return tuple(found)
    others = [names for names in files if {*named.values()}.isdisjoint(names)]
    mixable = (kind(options) for kind in FORMATS if kind.sequences_per_row == 1)
    return tuple(
        row_format
        for row_format in mixable
        if row_format == found[0] or any(map(row_format.fits, others))
    )


def no_format(present: Sequence[str]) -> InvalidValueError:
    return InvalidValueError(
        f"The rows have the columns {list(present)!s:.500}. Say which hold the text, with ",
        *(Arg("text_column"), ", ", Arg("prompt_column"), " and ", Arg("completion_column")),
        *(", or ", Arg("messages_column"), ". A CSV file needs a header row."),
    )


def stored_formats(names: str, options: TextOptions) -> tuple[RowFormat, ...]:
    """The formats that a manifest names."""
    known = {kind.name: kind for kind in FORMATS}
    for name in names.split("+"):
        if name not in known:
            raise NewerFormatError(
                f"The job used the row format {name!r}. To read it, upgrade arrowpack."
            )
    return tuple(known[name](options) for name in names.split("+"))


@dataclass(frozen=True)
class RowReader:
    formats: tuple[RowFormat, ...]
    """The first decides the output's columns."""
    present: tuple[str, ...]
    """The columns that any row has, without those that the user left out."""
    variables: frozenset[str] = frozenset()
    """The names that the chat template reads."""

    @cached_property
    def options(self) -> TextOptions:
        return self.formats[0].options

    @cached_property
    def _own_columns(self) -> set[str]:
        return {name for row_format in self.formats for name in row_format.columns}

    @cached_property
    def _watched(self) -> set[str]:
        """The names, in lower case, of the columns that must not be left unread."""
        formats = [row_format(self.options) for row_format in FORMATS]
        names = SAMPLE_COLUMNS.union(*(row_format.columns for row_format in formats))
        if self.formats[0].mask is not None:
            return names
        # A class says nothing about plain text. With a named column, neither does anything else.
        return set() if self.options.named_columns() else names - {"label"}

    @cached_property
    def _chosen_first(self) -> list[RowFormat]:
        return sorted(self.formats, key=lambda row_format: row_format is not self._named_format)

    @cached_property
    def _named_format(self) -> RowFormat | None:
        """The one whose columns the user has named."""
        named = self.options.named_columns().keys()
        for row_format in self.formats:
            if not named.isdisjoint(row_format.column_options):
                return row_format
        return None

    @cached_property
    def _template_columns(self) -> list[str]:
        known = {
            name for kind in FORMATS for name in kind(self.options).columns
        } | self._own_columns
        return [name for name in self.present if name in self.variables and name not in known]

    @cached_property
    def _read(self) -> set[str]:
        for_chats = [ARGUMENTS, *self._template_columns] if self.formats[0].mask else []
        switches = self.options.switches
        return {*self._own_columns, *for_chats, *switches.declared, *{WEIGHT} - switches.ignored}

    @cached_property
    def _checked(self) -> list[str]:
        """The columns that aren't read, and that the user has neither kept nor ignored."""
        left = {*self._read, *self.options.keep, *self.options.ignore_keys}
        return [name for name in self.present if name not in left]

    @cached_property
    def _switch_columns(self) -> list[str]:
        """Those that the user named as switches, and others whose names are about training."""
        declared = [name for name in self.present if name in self.options.switches.declared]
        if not (self._watched and self.options.switches.needs_decisions):
            return declared
        others = (name for name in self._checked if name.strip().lower() not in self._watched)
        return [*declared, *filter(is_about_training, others)]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Those that are read, and those that are checked."""
        watched = (name for name in self._checked if name.strip().lower() in self._watched)
        needed = {*self._read, *watched, *self._switch_columns}
        return tuple(name for name in self.present if name in needed)

    @property
    def unread(self) -> list[str]:
        kept = {part for name in self.options.keep for part in (name, name.partition(".")[0])}
        return [name for name in self.present if name not in self._read | kept]

    def fits(self, names: Collection[str]) -> bool:
        return any(row_format.fits(names) for row_format in self.formats)

    def read(self, record: Record) -> ReadRow:
        row = Row(record)
        if (WEIGHT in row.unread or self._switch_columns) and self._is_switched_off(row):
            return ReadRow(notes=[SWITCHED_OFF])
        samples: list[Sample] = []
        name = None
        notes: Sequence[str] = ()
        for row_format in self._chosen_first:
            if row_format.holds(row):
                samples = row_format.read(row)
                name = row_format.name
                if row_format.mask and lacks_prompt(samples[0], row_format.prompt_column in record):
                    notes = [note(EMPTY_PROMPTS, name)]
                if row.unread and row_format is self._named_format:
                    row.unread -= _OTHER_SAMPLES
                break
        else:
            self._require_empty(row)
        if samples and self.options.train_on != "all":
            require_answer(samples[0])  # an empty answer is a fair one to reject
        if row.unread and samples and isinstance(samples[0], Chat):
            samples = self._with_template_inputs(row, samples)
        if row.unread:
            self._require_all_read(row, samples)
        return ReadRow(samples, name, notes)

    def _is_switched_off(self, row: Row) -> bool:
        names = self._switch_columns
        if WEIGHT in row.unread and WEIGHT not in names and has_weight_zero(row):
            return True
        return is_switched_off(row, names, self.options.switches)

    def _require_empty(self, row: Row) -> None:
        """For a row that has no sample in any format."""
        for row_format in self.formats:
            is_pairs = row_format.sequences_per_row > 1
            if is_pairs and not all(name in row.values for name in row_format.required):
                raise BadRowError("It is no pair, and pairs need a job of their own. Remove it.")
            if is_pairs or not row.unread.isdisjoint(row_format.required):
                row.take_all(row_format.required)
        if not self.fits(row.values):
            missing = next(name for name in self.formats[0].required if name not in row.values)
            raise BadRowError(f"It has no column {missing!r}, and no other sample. Fix the row.")

    def _with_template_inputs(self, row: Row, chats: list[Sample]) -> list[Sample]:
        """A switch among the columns is an argument, since it can change how a turn starts."""
        given = {name: row.take(name) for name in self._template_columns if name in row.unread}
        arguments = {name: value for name, value in given.items() if isinstance(value, bool)}
        columns = {name: value for name, value in given.items() if name not in arguments}
        arguments |= arguments_of(row.take(ARGUMENTS))
        return [
            chat._replace(arguments=arguments, columns=columns) if isinstance(chat, Chat) else chat
            for chat in chats
        ]

    def _require_all_read(self, row: Row, samples: list[Sample]) -> None:
        row.unread -= {*self.options.keep}
        name = first_unread(row, samples)
        if name is not None:
            read = [column for column in self.present if column in self._read - row.unread]
            raise BadRowError(
                f"Column {name!r} may hold a part of the sample, a second sample or a weight, and "
                "it isn't read. ",
                *self._other_readings(row, name),
                "If it is a part of the sample, move its content there. ",
                *("To leave it out, name the columns to read, as in ", Arg("columns", read), ". "),
                *("To carry it along, pass ", Arg("keep", [*self.options.keep, name]), "."),
            )

    def _other_readings(self, row: Row, name: str) -> list[str | Arg]:
        """Advice for the usual ways to mean a row in which this column is left unread."""
        if isinstance(row.values[name], bool | int) and as_flag(row.values[name]) is not None:
            return [*self.options.switches.if_switch(name, "a row")]
        if not isinstance(row.values.get("text"), str | LongText) or self.options.named_columns():
            return []
        advice: list[str | Arg] = ["To train on 'text' alone, pass "]
        advice += Arg("text_column", "text"), ". "
        if name.strip().lower().removesuffix("s") in PROMPTS:
            advice += f"To train on it as the answer to {name!r}, pass ", Arg("prompt_column", name)
            advice += " and ", Arg("completion_column", "text"), ". "
        return advice
