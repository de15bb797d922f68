"""The packing options that every entry point shares.

To add one: declare it in `Options`, repeat its type in `Keywords`, and describe it in
docs/reference/packing.md. Its flag and its entry in manifests follow from the declaration.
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
from arrowpack.util.declare import checked, declarations, option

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
PLANNING, PADDING, COLUMNS = "Planning", "Padding", "Columns"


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


@dataclass(frozen=True)
class Options:
    """How to pack. Equal options give equal packs."""

    seq_length: int
    strategy: Strategy = "bfd"
    column: str | None = option(
        None, column_name, "The column of tokens.", COLUMNS, shown_default="input_ids"
    )
    overflow: Overflow | None = option(
        None,
        partial(one_of, choices=OVERFLOWS),
        f"What to do with a sequence that is too long: {', '.join(OVERFLOWS)}.",
        PLANNING,
        shown_default="an error, but prepare splits plain text",
    )
    keep_last: int = option(
        0, partial(integer, low=0), "How many final tokens truncation keeps.", PLANNING
    )
    position_ids: bool = option(True, boolean, "Add position_ids.", COLUMNS)
    position_start: int = option(
        0, partial(integer, low=0), "The position of each first token.", COLUMNS
    )
    carry: tuple[str, ...] = option(
        (),
        lambda name, value: tuple(sorted(column_names(name, value))),
        "List columns that are per sequence, not per token: a,b.",
        COLUMNS,
    )
    row_index: str | None = option(
        None, column_name, "Add input row numbers under this name.", COLUMNS
    )
    max_sequences: int | None = option(
        None, partial(integer, low=1), "The most pieces in a pack.", PLANNING
    )
    group_by: str | None = option(
        None, column_name, "Keep adjacent rows that are equal in this column in one pack.", PLANNING
    )
    align: int = option(
        1, partial(integer, low=1), "Pad each piece to a multiple of this.", PADDING
    )
    pad: bool = option(False, boolean, "Pad each pack to its full length.", PADDING)
    pad_values: tuple[tuple[str, Any], ...] = option(
        (), _pad_values, "What to pad with.", PADDING, metavar="COLUMN=VALUE"
    )
    seed: int | None = option(
        None,
        partial(integer, low=0),
        "Chooses the order of the packs.",
        PLANNING,
        shown_default=f"{DEFAULT_SEED}; sequential and wrapped keep the input's order",
    )
    multiple_of: int = option(
        1, partial(integer, low=1), "For balanced: the number of packs is a multiple.", PLANNING
    )
    budgets: tuple[tuple[str, int], ...] = option(
        (), _budgets, "Another limit on each pack: labels=448.", PLANNING, metavar="COLUMN=SIZE"
    )
    share_prefixes: bool = option(
        False, boolean, "Make tree packs, which store each shared prefix once.", PLANNING
    )

    needs_targets: bool = False
    """Whether packs with nothing to train are left out. `prepare` sets it; it is no option."""
    cuts_by_default: bool = True
    """Whether to truncate if `overflow` isn't given. A file job doesn't; it is no option."""

    @classmethod
    def parse(cls, seq_length: SupportsIndex, strategy: str, given: Mapping[str, Any]) -> Options:
        """Check what a caller passed. Options that mean the same come out equal."""
        length = integer("seq_length", seq_length, 1, MAX_SEQ_LENGTH)
        one_of("strategy", strategy, STRATEGIES)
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


def _conflict(first: Arg, reason: str, second: Arg, *remedy: str | Arg) -> InvalidValueError:
    advice = remedy or ("Leave one of the two out.",)
    return InvalidValueError(first, f" {reason}, so it can't be used with ", second, ". ", *advice)
