"""`Report`: what happened to every sequence and token."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from arrowpack.errors import Advice, Arg, InvalidValueError, warn
from arrowpack.options import NO_LIMIT, Options
from arrowpack.util.checks import integer

# The kinds of note. A key of `Report.notes` is a kind, or what `note` makes of one.
PADDING = "padding tokens that the attention mask marks"
TURN_KEY = "turn key"
SWITCHED_OFF = "rows that the data switches off"
DROPPED_REASONING = "turns whose reasoning is dropped"
SPLIT_CHATS = "chats that are split to train their reasoning"
LAST_TURNS = "chats whose untrained last turns are left out"
EMPTY_PROMPTS = "rows with an empty prompt"
EQUAL_PAIRS = "pairs with equal sides"
UNTRAINED_PACKS = "packs with no trained token"
SPLIT_BEFORE = "sequences that an earlier job split, whose pieces stay apart"
LEFT_OUT_PACKS = "packs that are left out, with no trained token"


def note(kind: str, name: object) -> str:
    """The key of a note that names something, such as `"turn key: score"`."""
    return f"{kind}: {name!s:.80}"


@dataclass(frozen=True)
class BudgetUse:
    """How much of one budget was used. `Report.budgets` holds one for each budget.

    The unit is tokens, or whatever the column counts.

    Attributes:
        capacity: The limit for one pack.
        total_in: The total in the input.
        total_out: The total in the packs.
        sequences_truncated: Sequences that were truncated to fit this budget.
        efficiency: The share of `packs * capacity` that is used.
    """

    capacity: int
    total_in: int = 0
    total_out: int = 0
    sequences_truncated: int = 0
    efficiency: float = 1.0

    @property
    def total_dropped(self) -> int:
        """The part of `total_in` that is in no pack."""
        return self.total_in - self.total_out

    def __add__(self, other: BudgetUse) -> BudgetUse:
        if other.capacity != self.capacity:
            raise InvalidValueError(
                f"Reports for budgets of {self.capacity} and {other.capacity} don't add up."
            )
        return replace(self, **{name: vars(self)[name] + vars(other)[name] for name in _USES})


_USES = ("total_in", "total_out", "sequences_truncated")


@dataclass(frozen=True)
class BadRow:
    """A row that `max_bad_rows` skipped. `Report.bad_rows` lists them.

    Attributes:
        file: The file that holds the row.
        row: The number of the row in that file, from 0.
        cause: Why the row can't be used.
    """

    file: str
    row: int
    cause: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """What happened to every sequence and token of the input.

    `tokens_in == tokens_out + tokens_dropped` always holds. Padding counts in none of the three.
    Reports add up with `+`.

    `==` ignores `tokens_trained`, `sequences_with_special_tokens`, and the fields from `column` on.

    Attributes:
        seq_length: The most tokens in a pack.
        sequences: The rows that went in.
        packs: The rows that came out.
        tokens_in: The tokens of the input.
        tokens_out: The tokens in the packs.
        tokens_dropped: The tokens of the input that are in no pack.
        tokens_shared: The part of `tokens_out` that tree packs don't store, because an earlier
            piece has the same tokens.
        efficiency: How full the packs are: `(tokens_out - tokens_shared) / (packs * seq_length)`.
            It is 1 if there is no pack.
        sequences_empty: Sequences that were empty or null. They give no piece.
        sequences_truncated: Sequences that lost tokens to fit into a pack.
        sequences_split: Sequences that became several pieces.
        sequences_dropped: Sequences that were left out whole.
        sequences_untrained: Pieces in which `labels` and the loss masks leave no token to train on.
        tokens_trained: Tokens in the packs that no loss mask excludes. `None` if a part of the
            output has format version 1, which doesn't store this count.
        sequences_with_special_tokens: With `special_tokens="control"`, the rows in which the string
            of a special token became that token.
        lower_bound: A proven minimum: no packing of these pieces has fewer packs. `None` unless the
            input was planned as a whole.
        budgets: A `BudgetUse` for each column in the option `budgets`. The counts of tokens above
            are only for `column`.
        column: The column that was read as the tokens.
        row_formats: From `prepare`: how many rows were read in each row format.
        columns_unread: From `prepare`: the columns of the input that were not read.
        eos_token: From `prepare`: the token that ended text without a chat template.
        notes: Counts of what else was left out, such as padding in the input, or a key of a chat's
            turns: `{"turn key: score": 40}`.
        rows_skipped: How many rows `max_bad_rows` skipped. They don't count in `sequences`.
        bad_rows: A `BadRow` for each skipped row.
    """

    seq_length: int
    sequences: int = 0
    packs: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_dropped: int = field(init=False)
    tokens_shared: int = 0
    efficiency: float = field(init=False)
    sequences_empty: int = 0
    sequences_truncated: int = 0
    sequences_split: int = 0
    sequences_dropped: int = 0
    sequences_untrained: int = 0
    tokens_trained: int | None = field(default=0, compare=False)
    sequences_with_special_tokens: int | None = field(default=0, compare=False)
    lower_bound: int | None = None
    budgets: dict[str, BudgetUse] = field(default_factory=dict, hash=False)
    column: str | None = field(default=None, compare=False)
    row_formats: dict[str, int] = field(default_factory=dict, compare=False)
    columns_unread: list[str] = field(default_factory=list, compare=False)
    eos_token: str | None = field(default=None, compare=False)
    notes: dict[str, int] = field(default_factory=dict, compare=False)
    rows_skipped: int = field(init=False, compare=False)
    bad_rows: list[BadRow] = field(default_factory=list, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens_dropped", self.tokens_in - self.tokens_out)
        object.__setattr__(self, "rows_skipped", len(self.bad_rows))
        filled = fill_ratio(self.tokens_out - self.tokens_shared, self.packs, self.seq_length)
        object.__setattr__(self, "efficiency", filled)
        budgets = {
            name: replace(use, efficiency=fill_ratio(use.total_out, self.packs, use.capacity))
            for name, use in self.budgets.items()
        }
        object.__setattr__(self, "budgets", budgets)

    def __add__(self, other: Report) -> Report:
        if other.seq_length != self.seq_length:
            raise InvalidValueError(
                f"Reports for seq_length {self.seq_length} and {other.seq_length} don't add up."
            )
        sums = {name: getattr(self, name) + getattr(other, name) for name in _COUNTS}
        for name in _LATER_COUNTS:
            counts = getattr(self, name), getattr(other, name)
            sums[name] = None if None in counts else sum(counts)
        for name in _TALLIES:
            sums[name] = _added(getattr(self, name), getattr(other, name))
        sums["bad_rows"] = self.bad_rows + other.bad_rows
        sums["columns_unread"] = list(dict.fromkeys(self.columns_unread + other.columns_unread))
        sums["column"] = self.column or other.column
        sums["eos_token"] = self.eos_token or other.eos_token
        # Two parts might share packs, so their bounds don't add up.
        bounds = [report.lower_bound for report in (self, other) if report.sequences]
        bound = bounds[0] if len(bounds) == 1 else None
        budgets = self.budgets | other.budgets
        for name in self.budgets.keys() & other.budgets.keys():
            budgets[name] += self.budgets[name]
        return Report(seq_length=self.seq_length, lower_bound=bound, budgets=budgets, **sums)


_LATER_COUNTS = "tokens_trained", "sequences_with_special_tokens"
"""Not in format 1. They are left out of `==`, so that comparisons written for 0.1.0 still hold."""
_COUNTS = [
    f.name
    for f in fields(Report)
    if f.init and f.compare and f.name not in ("seq_length", "lower_bound", "budgets")
]
_TALLIES = "row_formats", "notes"

OnReport = Callable[[Report], object]


def _added(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    """The counts above 0, sorted by key."""
    keys = sorted(first.keys() | second.keys())
    return {key: count for key in keys if (count := first.get(key, 0) + second.get(key, 0)) > 0}


def fill_ratio(tokens: int, packs: int, seq_length: int) -> float:
    """With no packs, nothing is wasted, so the ratio is 1."""
    return tokens / (packs * seq_length) if packs else 1.0


def summed(reports: Iterable[Report], options: Options) -> Report:
    budgets = {name: BudgetUse(capacity) for name, capacity in options.budgets}
    return sum(reports, Report(seq_length=options.seq_length, budgets=budgets))


def report_from_json(stored: Mapping[str, Any]) -> Report:
    """The inverse of `dataclasses.asdict`."""
    stored = {"tokens_shared": 0, **stored}  # formats 1 and 2 share nothing
    optional = {"lower_bound": stored["lower_bound"]}
    optional |= {name: stored.get(name) for name in _LATER_COUNTS}
    counts: dict[str, Any] = {name: integer(name, stored[name], 0, NO_LIMIT) for name in _COUNTS}
    for name, value in optional.items():
        counts[name] = None if value is None else integer(name, value, 0, NO_LIMIT)
    counts["budgets"] = {
        name: BudgetUse(
            integer("capacity", use["capacity"], 1), *(integer(key, use[key], 0) for key in _USES)
        )
        for name, use in dict(stored.get("budgets", {})).items()
    }
    for name in _TALLIES:
        counts[name] = {
            key: integer(name, count, 0) for key, count in dict(stored.get(name, {})).items()
        }
    counts["bad_rows"] = [BadRow(**bad_row) for bad_row in stored.get("bad_rows", ())]
    counts["columns_unread"] = list(stored.get("columns_unread", ()))
    counts["column"] = stored.get("column")
    counts["eos_token"] = stored.get("eos_token")
    report = Report(seq_length=integer("seq_length", stored["seq_length"], 1), **counts)
    # These follow from the others. They are taken as stored, so that `verify` can check them.
    object.__setattr__(
        report, "rows_skipped", integer("rows_skipped", stored.get("rows_skipped", 0), 0)
    )
    object.__setattr__(
        report, "tokens_dropped", integer("tokens_dropped", stored["tokens_dropped"], 0)
    )
    object.__setattr__(report, "efficiency", float(stored["efficiency"]))
    return report


def _warn_of_spoiled_rows(notes: Mapping[str, int], options: Options, again: Advice) -> None:
    drop = Arg("overflow", "drop")
    if pairs := notes.get(EQUAL_PAIRS):
        warn(
            "Truncation left the two sides of a pair equal, so it teaches nothing. Pairs: "
            f"{pairs:,}. Raise ",
            *(Arg("seq_length"), ", or pass ", drop, ".", *again),
        )
    if packs := notes.get(UNTRAINED_PACKS):
        # bfd_split and wrapped split by themselves, and wrapped splits at any seq_length.
        is_wrapped = options.strategy == "wrapped"
        whole = Arg("strategy", "sequential" if is_wrapped else options.strategy)
        warn(
            f"Splitting left packs with no trained token: {packs:,}. A batch of only those has no "
            "loss, or NaN. To keep each answer with its prompt, pass ",
            *(whole, " with ", drop, " or with a higher ", Arg("seq_length"), ".", *again),
        )


def deliver_report(
    report: Report, options: Options, on_report: OnReport | None, again: Advice = ()
) -> None:
    """Give the report to the caller, and warn of losses that the caller didn't choose.

    `again` says what else the caller must do to pack with other options.
    """
    if on_report is not None:
        on_report(report)
    _warn_of_spoiled_rows(report.notes, options, again)
    if options.overflow is not None:
        return
    losses = [
        (
            Arg("seq_length", report.seq_length),
            report.sequences_truncated,
            report.tokens_dropped,
            report.tokens_in,
        )
    ]
    for name, use in report.budgets.items():
        limit = Arg("budgets", {name: use.capacity})
        losses.append((limit, use.sequences_truncated, use.total_dropped, use.total_in))
    other = Arg("overflow", "split"), " to keep them"
    if options.group_by is not None or options.budgets:
        what = "sequences" if options.group_by is None else "groups"
        other = Arg("overflow", "drop"), f" to leave out such {what}"
    untrained = (
        f" Sequences left with no trained token: {report.sequences_untrained:,}."
        if report.sequences_untrained
        else ""
    )
    for limit, truncated, dropped, tokens in losses:
        if dropped:
            warn(
                *(f"Truncating {truncated:,} of {report.sequences:,} sequences to fit ", limit),
                f" dropped {dropped:,} of {tokens:,} tokens.{untrained} Pass ",
                *(*other, ", or ", Arg("overflow", "truncate"), " to accept the loss.", *again),
            )
