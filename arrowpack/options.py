"""The packing options that every entry point shares.

To add one: declare it in `Options`, repeat its type in `Keywords`, and run `scripts/reference.py`.
Its flag, its place in docstrings and its entry in manifests follow from the declaration.
`--help` loads this module, so it imports nothing slow.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypedDict, get_args

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError
from arrowpack.util.checks import boolean, column_name, column_names, integer, one_of, token_count
from arrowpack.util.declare import Declaration, checked, declarations, option

if TYPE_CHECKING:
    from arrowpack.util.arrays import Ints

Strategy = Literal["bfd", "ffd", "tight", "sequential", "wrapped", "bfd_split", "balanced"]
Overflow = Literal["truncate", "truncate_left", "split", "drop", "error"]

STRATEGIES: tuple[str, ...] = get_args(Strategy)
OVERFLOWS: tuple[str, ...] = get_args(Overflow)
MAX_SEQ_LENGTH = 1 << 24
MAX_BUDGETS = 8  # with `seq_length`
INT32_MAX = (1 << 31) - 1
NO_LIMIT = 1 << 62
"""A count that no input reaches. Adding a real count to it doesn't overflow 64 bits."""
IGNORE_INDEX = -100
DEFAULT_WINDOW = 1 << 23
DEFAULT_SEED = 0

# The groups under which options are listed.
PLANNING = "Planning"
LONG_SEQUENCES = "Long sequences"
INPUT_COLUMNS = "Input columns"
ADDED_COLUMNS = "Added columns"
PADDING = "Padding"


class Keywords(TypedDict, total=False):
    """The keyword form of `Options`, for type checkers, which can't derive it."""

    column: str | None
    overflow: Overflow | None
    keep_last: int
    position_ids: bool
    position_start: int
    carry: Sequence[str]
    row_index: str | None
    max_sequences: int | None
    group_by: str | None
    align: int
    pad: bool
    pad_values: Mapping[str, Any] | None
    seed: int | None
    multiple_of: int
    budgets: Mapping[str, int] | None
    share_prefixes: bool


def parse_window(name: str, window: Any) -> int | None:
    """A number of tokens, or None for `"all"`."""
    if not isinstance(window, str) or not window.isalpha():
        return token_count(name, window, 1 << 60)
    if window != "all":
        raise InvalidValueError(Arg(name), f" must be a number of tokens or 'all', not {window!r}.")
    return None


def _pad_values(name: str, given: Any) -> tuple[tuple[str, Any], ...]:
    """As plain JSON values, since they go into manifests and cache keys."""
    try:
        items = () if given is None else given.items()
        plain = json.loads(json.dumps(dict(items), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise InvalidTypeError(
            Arg(name),
            " must map each column to a number, a string or a list, as in "
            f"{{'input_ids': 0}}, not {given!r}.",
        ) from None
    return tuple(sorted(plain.items()))


def _budgets(name: str, given: Any) -> tuple[tuple[str, int], ...]:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidTypeError(
            Arg(name), f" must map columns to capacities, as in {{'labels': 448}}, not {given!r}."
        )
    if given and len(given) >= MAX_BUDGETS:
        raise InvalidValueError(
            *(Arg(name), f" has {len(given)} columns, but the limit is {MAX_BUDGETS - 1}, beside "),
            *(Arg("seq_length"), "."),
        )
    return tuple(
        sorted(
            (column_name(name, column), integer(name, capacity, 1, MAX_SEQ_LENGTH))
            for column, capacity in (given or {}).items()
        )
    )


SEQ_LENGTH = Declaration(
    ...,
    partial(integer, low=1, high=MAX_SEQ_LENGTH),
    PLANNING,
    "The most tokens in a pack.",
    details="From 1 to 2^24.",
)
STRATEGY = Declaration(
    "bfd",
    partial(one_of, choices=STRATEGIES),
    PLANNING,
    'How sequences are assigned to packs: `"bfd"` (best fit, longest first), `"ffd"` (first fit, '
    'longest first), `"tight"` (searches for fewer packs), `"balanced"` (packs of similar size), '
    '`"sequential"` (in input order), `"wrapped"` (joins all sequences, and cuts where a pack is '
    'full) or `"bfd_split"` (best fit, and splits long sequences).',
)
WINDOW = Declaration(
    DEFAULT_WINDOW,
    parse_window,
    PLANNING,
    'How many tokens are read and planned at a time, such as `"8M"`. `"all"` makes one plan for '
    "all rows.",
    details="A larger window can give fewer packs, and needs more memory.",
    metavar="TOKENS",
)
COLUMNS = Declaration(
    None,
    column_names,
    INPUT_COLUMNS,
    "Read only these columns of the input, and leave out all others.",
    details="If the input is text, `prepare` also copies into the packs each named column that it "
    "doesn't tokenise. Without this option, an unused column that may hold a part of the text is "
    "an error.",
    shown_default="all",
)


@dataclass(frozen=True)
class Options:
    """How to pack. Equal options give equal packs."""

    seq_length: int
    strategy: Strategy = "bfd"
    column: str | None = option(
        None,
        column_name,
        INPUT_COLUMNS,
        "For token ids: the one column that holds the ids.",
        details="The plan uses the lengths of this column.",
        shown_default="`input_ids`, or else the first list of integers",
    )
    overflow: Overflow | None = option(
        None,
        partial(one_of, choices=OVERFLOWS),
        LONG_SEQUENCES,
        'What to do with a sequence that is longer than a pack: `"truncate"` (cut off its end), '
        '`"truncate_left"` (cut off its start), `"split"` (make several pieces), `"drop"` (leave '
        'it out) or `"error"`.',
        shown_default="for files, an error, but `prepare` splits plain text; for tables, datasets "
        "and streams, truncate and warn",
        flag_default="an error, but `prepare` splits plain text",
    )
    keep_last: int = option(
        0,
        partial(integer, low=0),
        LONG_SEQUENCES,
        "Truncation keeps this many final tokens, such as 1 for an end token.",
        details="They are kept in every column that has a value for each token.",
    )
    position_ids: bool = option(
        True,
        boolean,
        ADDED_COLUMNS,
        'Add the column `"position_ids"`, which starts again at each piece.',
        details="If the input has a column of that name, that column is packed as it is.",
    )
    position_start: int = option(
        0,
        partial(integer, low=0),
        ADDED_COLUMNS,
        "The position of the first token of each piece. RoBERTa needs 2.",
    )
    carry: tuple[str, ...] = option(
        (),
        lambda name, value: tuple(sorted(column_names(name, value))),
        INPUT_COLUMNS,
        "For token ids: list columns that describe the whole sequence, such as a list of tags. "
        "Other list columns must have one value for each token.",
        details="A carried column gets one entry for each piece. Columns that aren't lists are "
        "always carried. In `prepare`, this option does the same as `keep`.",
    )
    row_index: str | None = option(
        None,
        column_name,
        ADDED_COLUMNS,
        "Add a column of this name, with the input row number of each piece.",
        details="With it, `unpack` can restore the order of the input. `Dataset.map` is refused, "
        "because the numbers would start again in each batch: use `pack_dataset`.",
    )
    max_sequences: int | None = option(
        None,
        partial(integer, low=1),
        PLANNING,
        "The most pieces in a pack. A piece is a sequence, or a part of a split sequence.",
        shown_default="no limit",
    )
    group_by: str | None = option(
        None,
        column_name,
        PLANNING,
        "Adjacent rows with the same value in this column stay in one pack.",
        details="They stay adjacent and in order. A row with a null is in no group.",
    )
    align: int = option(
        1,
        partial(integer, low=1),
        PADDING,
        "Pad each piece to a multiple of this length.",
        details="The plan counts that padding.",
    )
    pad: bool = option(False, boolean, PADDING, "Pad each pack to `seq_length` tokens.")
    pad_values: tuple[tuple[str, Any], ...] = option(
        (),
        _pad_values,
        PADDING,
        'The value that pads each column, as in `pad_values={"input_ids": 0}`. Padding needs a '
        "value for the token ids, but `prepare` takes that value from the tokenizer.",
        metavar="COLUMN=VALUE",
        shown_default="-100 for `labels`, 0 for other numbers, and null for anything else",
    )
    seed: int | None = option(
        None,
        partial(integer, low=0),
        PLANNING,
        "Shuffle the packs with this seed.",
        details="The seed also chooses which sequences of equal length share a pack. With "
        '`"sequential"` and `"wrapped"`, each sequence keeps its neighbours. `seed=None` turns '
        "shuffling off.",
        shown_default=f'{DEFAULT_SEED} for files and streams, except with `"sequential"` or '
        '`"wrapped"`; otherwise no shuffling',
        flag_default=f'{DEFAULT_SEED}, but `"sequential"` and `"wrapped"` keep the input order',
    )
    multiple_of: int = option(
        1,
        partial(integer, low=1),
        PLANNING,
        'With `strategy="balanced"`, the number of packs is a multiple of this number.',
        details="It is an error if that needs more packs than there are sequences or groups.",
    )
    budgets: tuple[tuple[str, int], ...] = option(
        (),
        _budgets,
        PLANNING,
        'More limits on each pack, by column, as in `budgets={"labels": 448}`.',
        details=f"There can be up to {MAX_BUDGETS - 1}. A list column is limited by its length, "
        "and an integer column by its sum.",
        metavar="COLUMN=SIZE",
    )
    share_prefixes: bool = option(
        False,
        boolean,
        PLANNING,
        "Make tree packs. If several sequences start with the same tokens, a tree pack stores "
        "those tokens once.",
    )

    needs_targets: bool = False
    """Whether packs with nothing to train are left out. `prepare` sets it; it is no option."""
    cuts_by_default: bool = True
    """Whether to truncate if `overflow` isn't given. A file job doesn't; it is no option."""

    @classmethod
    def parse(cls, seq_length: SupportsIndex, strategy: str, given: Mapping[str, Any]) -> Options:
        """Check what a caller passed. Options that mean the same come out equal."""
        length = SEQ_LENGTH.check("seq_length", seq_length)
        STRATEGY.check("strategy", strategy)
        values = checked(OPTIONS, given)
        if values.get("max_sequences") and not values.get("budgets"):
            values["max_sequences"] = min(values["max_sequences"], length)
        if strategy in ("wrapped", "bfd_split"):
            if values.get("overflow") not in (None, "split"):
                overflow = Arg("overflow", values["overflow"])
                raise _conflict(Arg("strategy", strategy), "splits long sequences", overflow)
            values["overflow"] = "split"
        values["strategy"] = "bfd" if strategy == "bfd_split" else strategy
        options = cls(length, **values)
        options._refuse_conflicts()
        return options

    @classmethod
    def for_reading_in_order(
        cls, seq_length: SupportsIndex, strategy: str, given: Mapping[str, Any]
    ) -> Options:
        """`parse` for files and streams. Nothing shuffles those later, so the default does."""
        options = cls.parse(seq_length, strategy, given)
        if "seed" in given or options.keeps_order:
            return options
        return replace(options, seed=DEFAULT_SEED)

    def to_json(self) -> dict[str, Any]:
        """What `parse` takes to give these options again."""
        values = {**vars(self), "pad_values": dict(self.pad_values), "budgets": dict(self.budgets)}
        del values["needs_targets"], values["cuts_by_default"]
        return values

    @property
    def truncates(self) -> bool:
        """Whether a long sequence loses its end."""
        return self.overflow in (None, "truncate")

    @property
    def refuses_overflow(self) -> bool:
        """Whether a long sequence is an error."""
        return self.overflow == "error" or (self.overflow is None and not self.cuts_by_default)

    @property
    def keeps_order(self) -> bool:
        return self.strategy in ("sequential", "wrapped")

    @property
    def pads(self) -> bool:
        return self.pad or self.align > 1

    @property
    def capacity_units(self) -> int:
        """A pack's capacity, in units of `align` tokens."""
        return self.seq_length // self.align

    @property
    def max_piece_length(self) -> int:
        return self.capacity_units * self.align

    @property
    def max_pieces(self) -> int:
        """The most pieces in a pack."""
        return self.max_sequences or (NO_LIMIT if self.budgets else self.seq_length)

    def sizes(self, lengths: Ints) -> Ints:
        """Lengths in units of `align` tokens, rounded up."""
        return lengths if self.align == 1 else -(-lengths // self.align)

    def aligned(self, lengths: Ints) -> Ints:
        return lengths if self.align == 1 else self.sizes(lengths) * self.align

    def for_lengths(self, column: str, names: Sequence[str]) -> Options:
        """For a table with only the columns `names`, which is planned but not packed."""
        carry = tuple(name for name in self.carry if name in names)
        padded = [column, *(name for name, _ in self.budgets if name not in carry)]
        pad_values = tuple((name, 0) for name in padded)
        return replace(self, column=column, carry=carry, pad_values=pad_values, row_index=None)

    def for_stream(self, name: str) -> Options:
        """For a second token stream, which is copied like a table of its own."""
        return Options(
            dict(self.budgets)[name],
            column=name,
            overflow=self.overflow,
            keep_last=self.keep_last,
            position_ids=self.position_ids,
            position_start=self.position_start,
            align=self.align,
            pad=self.pad,
            pad_values=((name, dict(self.pad_values).get(name, IGNORE_INDEX)),),
        )

    def require_one_plan(self, window: int | None) -> None:
        """For streams and jobs, whose `window` is None if all rows are planned together."""
        if self.strategy == "balanced" and window is not None:
            raise InvalidValueError(
                Arg("strategy", "balanced"),
                " needs one plan for all rows. Pass ",
                Arg("window", "all"),
                ".",
            )

    def _refuse_conflicts(self) -> None:
        integer("align", self.align, 1, self.seq_length)
        integer("keep_last", self.keep_last, 0, self.seq_length)
        longest = max([self.seq_length, *dict(self.budgets).values()])
        integer("position_start", self.position_start, 0, INT32_MAX - longest)
        if self.keep_last > self.max_piece_length:
            raise InvalidValueError(
                Arg("keep_last", self.keep_last),
                f" is more than the {self.max_piece_length} tokens that a pack holds with ",
                Arg("align", self.align),
                ".",
            )
        if self.share_prefixes:
            self._refuse_conflicts_with_trees()
        if self.multiple_of > 1 and self.strategy != "balanced":
            raise InvalidValueError(Arg("multiple_of"), " needs ", Arg("strategy", "balanced"), ".")
        wrapped, split = Arg("strategy", "wrapped"), Arg("overflow", "split")
        is_wrapped = self.strategy == "wrapped"
        if self.budgets and self.overflow == "split":
            first = wrapped if is_wrapped else split
            raise _conflict(first, "cuts a sequence by one column alone", Arg("budgets"))
        if self.budgets and self.strategy == "balanced":
            raise _conflict(Arg("strategy", "balanced"), "has one capacity", Arg("budgets"))
        if is_wrapped and self.max_sequences is not None:
            remedy = "Use ", Arg("strategy", "sequential"), " with ", split, "."
            raise _conflict(
                wrapped, "cuts only where a pack is full", Arg("max_sequences"), *remedy
            )
        if is_wrapped and self.seed is not None and self.row_index is not None:
            raise InvalidValueError(
                *(wrapped, " can't be used with both ", Arg("seed"), " and ", Arg("row_index")),
                ": after shuffling, the order of a sequence's pieces is unknown. Leave one out.",
            )
        if self.group_by is not None and self.overflow == "split":
            reason = "spreads a sequence over packs"
            if is_wrapped:
                raise _conflict(wrapped, reason, Arg("group_by"))
            raise _conflict(split, f"(or bfd_split) {reason}", Arg("group_by"))

    def _refuse_conflicts_with_trees(self) -> None:
        conflicts = [
            (self.strategy != "bfd", Arg("strategy", self.strategy), "plans by lengths alone"),
            (self.align > 1, Arg("align"), "puts padding between pieces"),
            (self.keep_last > 0, Arg("keep_last"), "cuts out the middle of a sequence"),
            (bool(self.budgets), Arg("budgets"), "plans by several sizes"),
        ]
        for is_set, other, reason in conflicts:
            if is_set:
                raise _conflict(other, reason, Arg("share_prefixes"))


OPTIONS = declarations(Options)
PACKING_OPTIONS = {"seq_length": SEQ_LENGTH, "strategy": STRATEGY, **OPTIONS}
"""With the two that a caller may pass by position."""


def _conflict(first: Arg, reason: str, second: Arg, *remedy: str | Arg) -> InvalidValueError:
    advice = remedy or ("Leave one of the two out.",)
    return InvalidValueError(first, f" {reason}, so it can't be used with ", second, ". ", *advice)
