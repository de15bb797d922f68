"""Reading rows of several formats, and noting what is left of each row."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from arrowpack import notes
from arrowpack.columns.schema import require_column
from arrowpack.errors import Arg, BadRowError, InvalidValueError, NewerFormatError
from arrowpack.text.chat.messages import Chat, arguments_of, strings_in
from arrowpack.text.options import TextOptions
from arrowpack.text.rows import FORMATS
from arrowpack.text.rows.base import Completion, Record, Row, RowFormat, Sample

FORMAT = "format"
"""The kind of note that counts a row's format."""
_ARGUMENTS = "chat_template_kwargs"
_READ_ELSEWHERE = (
    *("prompts", "completions", "query", "question", "context", "response", "answer", "documents"),
    *("conversation", "segments", "image", "images", "videos", "audios", "label", "kto_tag"),
    *("rejected_response", "rejected_messages", "preferred_output", "non_preferred_output"),
    *("margin", "loss_scale"),
)
"""Columns that TRL, axolotl, LLaMA-Factory, ms-swift or OpenAI read as part of a sample."""


def detect_formats(
    present: Sequence[str], options: TextOptions, files: Iterable[Collection[str]] = ()
) -> tuple[RowFormat, ...]:
    """Those that the rows can have. Pairs mix with no other.

    Naming a column chooses the format of the files that have it. `files` has the columns of each.
    """
    named = options.named_columns()
    for option, name in named.items():
        require_column(present, name, option)
    allowed = [one(options) for one in FORMATS if named.keys() <= set(one.column_options)]
    if not allowed:
        raise InvalidValueError(
            "Name the columns of one row format: messages, prompt and completion, or text."
        )
    found = [one for one in allowed if one.fits(present)] or allowed[-1:] * bool(named)
    if not found:
        raise no_format(present)
    found[0].check_columns(present)
    if found[0].sequences_per_row > 1:
        return (found[0],)
    if not named:
        return tuple(found)
    others = [names for names in files if {*named.values()}.isdisjoint(names)]
    mixable = (one(options) for one in FORMATS if one.sequences_per_row == 1)
    return tuple(one for one in mixable if one == found[0] or any(map(one.fits, others)))


def no_format(present: Sequence[str]) -> InvalidValueError:
    return InvalidValueError(
        f"The rows have the columns {list(present)!s:.500}. Say which hold the text, with ",
        *(Arg("text_column"), ", ", Arg("prompt_column"), " and ", Arg("completion_column")),
        *(", or ", Arg("messages_column"), ". A CSV file must start with its header, and have "),
        "commas between its cells; a TSV file tabs.",
    )


def stored_formats(names: str, options: TextOptions) -> tuple[RowFormat, ...]:
    """The formats that a manifest names."""
    known = {one.name: one for one in FORMATS}
    for name in set(names.split("+")) - known.keys():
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

    @property
    def options(self) -> TextOptions:
        return self.formats[0].options

    @cached_property
    def _own_columns(self) -> set[str]:
        return {name for one in self.formats for name in one.columns}

    @cached_property
    def _others(self) -> list[RowFormat]:
        """The formats that a row might also fit, unless the user has chosen."""
        has_chosen = self.options.named_columns() and len(self.formats) == 1
        return [] if has_chosen else [one(self.options) for one in FORMATS]

    @cached_property
    def _chosen_first(self) -> list[RowFormat]:
        named = self.options.named_columns().keys()
        return sorted(self.formats, key=lambda one: named.isdisjoint(one.column_options))

    @cached_property
    def _template_columns(self) -> list[str]:
        known = {name for one in FORMATS for name in one(self.options).columns} | self._own_columns
        return [name for name in self.present if name in self.variables and name not in known]

    @cached_property
    def _read(self) -> set[str]:
        for_chats = [_ARGUMENTS, *self._template_columns] if self.formats[0].mask else []
        return {*self._own_columns, *for_chats}

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Those that are read, and those that would be worth a warning."""
        watched = {*_READ_ELSEWHERE, *(name for one in self._others for name in one.columns)}
        if self.formats[0].mask is None:  # a class label says nothing about plain text
            watched = watched - {"label"} if self._others else set()
        wanted = self._read | watched - {*self.options.keep}
        return tuple(name for name in self.present if name in wanted)

    @property
    def unread(self) -> list[str]:
        kept = {part for name in self.options.keep for part in (name, name.partition(".")[0])}
        return [name for name in self.present if name not in self._read | kept]

    def fits(self, names: Collection[str]) -> bool:
        return any(one.fits(names) for one in self.formats)

    def samples(self, record: Record, noted: list[str]) -> list[Sample]:
        """The samples of a row. Its format, and what is left of it, are added to `noted`."""
        row = Row(record)
        for found in self._chosen_first:
            if found.holds(row):
                samples = found.read(row)
                noted.append(f"{FORMAT}: {found.name}")
                break
        else:
            samples = self._without_sample(row)
        if row.unread and isinstance(samples[0], Chat):
            samples = self._with_template_inputs(row, samples)
        if row.unread:
            self._note_rest(row, found, samples, noted)
        return samples

    def _without_sample(self, row: Row) -> list[Sample]:
        for one in self.formats:
            if one.sequences_per_row > 1 and not one.fits(row.values):
                raise BadRowError("It is no pair, and pairs need a job of their own. Remove it.")
            if one.sequences_per_row > 1 or not row.unread.isdisjoint(one.required):
                one.required_values(row)
        if not self.fits(row.values):
            missing = next(name for name in self.formats[0].required if name not in row.values)
            raise BadRowError(f"It has no column {missing!r}, and no other sample. Fix the row.")
        return [Completion("", "")]

    def _with_template_inputs(self, row: Row, chats: list[Sample]) -> list[Sample]:
        """A switch among the columns is an argument, since it can change how a turn starts."""
        given = {name: row.take(name) for name in self._template_columns if name in row.unread}
        arguments = {name: value for name, value in given.items() if isinstance(value, bool)}
        columns = {name: value for name, value in given.items() if name not in arguments}
        arguments |= arguments_of(row.take(_ARGUMENTS))
        return [
            one._replace(arguments=arguments, columns=columns) if isinstance(one, Chat) else one
            for one in chats
        ]

    def _note_rest(
        self, row: Row, used: RowFormat, samples: list[Sample], noted: list[str]
    ) -> None:
        row.unread -= {*self.options.keep}
        for other in self._others:
            if other.name != used.name and other.holds(row) and other.fits(row.values):
                noted.append(notes.note(notes.FORMATS, f"{used.name} and {other.name}"))
                row.unread -= {*other.required}
        text = "\n".join(strings_in([[*one] for one in samples])) if row.unread else ""
        for name in row.unread:
            value = row.values[name]
            if not (isinstance(value, str) and value.strip() in text):  # else it is only a copy
                noted.append(notes.note(notes.COLUMN, name))
