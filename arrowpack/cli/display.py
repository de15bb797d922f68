"""Printing results in a terminal."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich import box
from rich.bar import Bar
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from arrowpack.cli.messages import printable
from arrowpack.report import SPLIT_CHATS, Report
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.listing import Source
from arrowpack.storage.packed_output import PackedOutput, has_splits, unfinished
from arrowpack.storage.settings import SPLITS

if TYPE_CHECKING:
    from arrowpack.jobs.inspect import Inspection, Outcome, StoredJob
    from arrowpack.jobs.show import ShownPack, ShownPiece
    from arrowpack.jobs.verify.check import Verification

_START, _END, _MARGIN, _NEWLINE = "⟦", "⟧", "│ ", "↵"
_SHARED_MARGIN = "┆ "
_WORTH_SHARING = 0.1
_TRAINED = "black on pale_green3"
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def say(what: RenderableType = "", *, stderr: bool = False) -> None:
    """Column names and paths are users' text, so nothing is read as markup."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if isinstance(what, str):
        console.print(printable(what), soft_wrap=True)
    else:
        console.print(what)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _percent(share: float) -> str:
    """Show 100% only if it is exact."""
    return f"{share if share == 1 else min(share, 0.9999):.2%}"


def show_report(report: Report) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(justify="right")
    table.add_column()
    counts = {
        "empty": report.sequences_empty,
        "truncated": report.sequences_truncated,
        "split": report.sequences_split,
        "dropped": report.sequences_dropped,
        "with no trained token": report.sequences_untrained,
    }
    notes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    for name, rows in report.row_formats.items():
        table.add_row("Rows", f"{rows:,}", f"as {name}")
    if report.rows_skipped:
        table.add_row(
            "Rows skipped", f"{report.rows_skipped:,}", "see bad_rows in the stored report"
        )
    table.add_row("Sequences", f"{report.sequences:,}", notes)
    table.add_row("Packs", f"{report.packs:,}", f"of {report.seq_length:,} tokens")
    table.add_row("Tokens in", f"{report.tokens_in:,}")
    table.add_row("Tokens out", f"{report.tokens_out:,}")
    table.add_row("Tokens dropped", f"{report.tokens_dropped:,}")
    if report.tokens_shared:
        stored = report.tokens_out - report.tokens_shared
        table.add_row("Tokens shared", f"{report.tokens_shared:,}", f"so {stored:,} are stored")
    if report.tokens_trained not in (None, report.tokens_out):
        table.add_row("Tokens trained", f"{report.tokens_trained:,}")
    table.add_row("Efficiency", _percent(report.efficiency))
    for name, use in report.budgets.items():
        cut = f", {counted(use.sequences_truncated, 'sequence')} truncated" * bool(
            use.sequences_truncated
        )
        notes = f"of {use.capacity:,} used; {use.total_out:,} kept, {use.total_dropped:,} dropped"
        table.add_row(f"Budget {printable(name)}", _percent(use.efficiency), notes + cut)
    say(table)
    if report.column is not None and not report.row_formats:
        say(f"The tokens are the column {report.column!r}")
    if report.columns_unread:
        say(f"Columns not read: {', '.join(map(repr, report.columns_unread))}")
    if report.eos_token is not None:
        say(f"Text without a chat template ends with {report.eos_token!r}; see --eos-token")
    for what, count in report.notes.items():
        say(f"Note {what!r}: {count:,}")
    if SPLIT_CHATS in report.notes and not report.tokens_shared:
        say(
            "The sequences of a split chat repeat its earlier turns. To store and train those only "
            "once, pass --share-prefixes."
        )
    if report.lower_bound is not None:
        say(_quality(report.packs, report.lower_bound))


def show_job(report: Report, destination: str, task: str | None = None) -> None:
    show_report(report)
    folder = Source.parse(destination)
    if task is not None:
        say(f"Task {task} is done. The counts above are those of its own parts.")
        if not report.sequences:
            say("It had no rows: there are more tasks than parts. A lower --shard-size makes more.")
        if folder.child(UNFINISHED).exists():
            say(str(unfinished(folder)))
            return
        say(f"The job in {folder} is finished.")
    for name in SPLITS if has_splits(folder) else ():
        split = PackedOutput.open(folder.child(name)).report
        sequences, packs = counted(split.sequences, "sequence"), counted(split.packs, "pack")
        say(f"{name}: {sequences}, {counted(split.tokens_out, 'token')}, {packs}")


def show_stored(job: StoredJob) -> None:
    say(job.path)
    if job.options is None:
        packs = counted(job.report.packs, "pack")
        pieces = counted(job.report.sequences, "piece")
        tokens = counted(job.report.tokens_out, "token")
        say(f"Saved packs: {packs}, {pieces}, {tokens}. The longest has {job.report.seq_length:,}.")
        return
    show_report(job.report)
    options = {
        **job.options,
        **(text if isinstance(text := job.options["transform"], dict) else {}),
        "transform": None,
    }
    say(
        "Options: "
        + ", ".join(
            f"{name}={value!r:.80}"
            for name, value in options.items()
            if value not in (None, [], {})
        )
    )


def show_total(jobs: Sequence[StoredJob]) -> None:
    packs = counted(sum(job.report.packs for job in jobs), "pack")
    tokens = counted(sum(job.report.tokens_out for job in jobs), "token")
    say(f"In all {len(jobs):,} outputs: {packs}, {tokens}")


def _quality(packs: int, lower_bound: int) -> str:
    gap = packs - lower_bound
    quality = f"at most {gap:,} above the optimum" if gap else "optimal"
    return f"{counted(packs, 'pack')}, {quality}"


def show_inspection(inspection: Inspection) -> None:
    empty = f" ({inspection.sequences_empty:,} empty)" if inspection.sequences_empty else ""
    sequences, tokens = (
        counted(inspection.sequences, "sequence"),
        counted(inspection.tokens, "token"),
    )
    say(f"{inspection.column}: {sequences}{empty}, {tokens}")
    if not inspection.histogram:
        return
    words = {"0": "min", "100": "max"}
    percentiles = _table(*(words.get(share, f"{share}%") for share in inspection.percentiles))
    percentiles.add_row(*(f"{length:,}" for length in inspection.percentiles.values()))
    say(percentiles)

    histogram = _table("Tokens", "Sequences", "")
    most = max(group.sequences for group in inspection.histogram)
    for group in inspection.histogram:
        bar = Bar(most, 0, group.sequences, width=40, color="cyan")
        histogram.add_row(f"{group.shortest:,}-{group.longest:,}", f"{group.sequences:,}", bar)
    say(histogram)

    for size, outcomes in groupby(inspection.outcomes, lambda outcome: outcome.seq_length):
        table = _table(
            f"At {size:,}", "Packs", "Lower bound", "Filled", "Padding", "Tokens lost", "Rows cut"
        )
        tried = list(outcomes)
        for name in tried[0].budgets:
            table.add_column(f"{printable(name)} filled", justify="right", overflow="fold")
            table.add_column(f"{printable(name)} lost", justify="right", overflow="fold")
        for outcome in tried:
            table.add_row(*_outcome_cells(outcome))
        say(table)
        if best := next((outcome for outcome in tried if outcome.strategy == "tight"), None):
            say(f"tight: {_quality(best.packs, best.lower_bound)}")
        if tried[0].strategy == "tree":
            say(f"tree: {counted(tried[0].tokens_shared, 'token')} shared, not stored")
    if (sharing := inspection.sharing) is not None and sharing.share >= _WORTH_SHARING:
        say()
        say(
            f"In the first {counted(sharing.sequences, 'sequence')}, {sharing.share:.0%} of the "
            "tokens repeat another's prefix. To see how few tree packs hold them, pass "
            "--share-prefixes."
        )


def _outcome_cells(outcome: Outcome) -> list[str]:
    cells = [outcome.strategy, f"{outcome.packs:,}", f"{outcome.lower_bound:,}"]
    cells.append(_percent(outcome.efficiency))
    for count in (outcome.padding, outcome.tokens_dropped, outcome.sequences_cut):
        cells.append(f"{count:,}")
    for use in outcome.budgets.values():
        cells += [_percent(use.efficiency), f"{use.total_dropped:,}"]
    return cells


def show_verification(result: Verification) -> None:
    for problem in result.problems:
        say(problem, stderr=True)
    if not result.problems:
        pieces, packs = counted(result.pieces, "piece"), counted(result.packs, "pack")
        say(
            f"Verified: {pieces} in {packs}, each exactly once, with {result.tokens_out:,} of the "
            f"source's {result.tokens_in:,} tokens."
        )


def _table(*headings: str) -> Table:
    say()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def show_pack(pack: ShownPack, console: Console | None = None) -> None:
    """Nothing in the pack's text can pass for a boundary, a mark or a colour."""
    console = console or Console(markup=False, emoji=False, highlight=False)
    in_colour = console.color_system is not None and not console.no_color
    tokens = sum(piece.tokens for piece in pack.pieces)
    padding = f", {pack.padding:,} of padding" if pack.padding else ""
    shared = _and_shared(sum(piece.tokens_shared for piece in pack.pieces))
    sizes = f"{counted(len(pack.pieces), 'piece')}, {counted(tokens, 'token')}{shared}{padding}"
    title = Text(f"Pack {pack.number:,} of {pack.packs:,}: {sizes}. ", "bold")
    legend = Text("Trained", _TRAINED) if in_colour else Text(f"{_START}Trained{_END}")
    console.print(Text.assemble(title, legend, " tokens are marked."), soft_wrap=True)
    for number, piece in enumerate(pack.pieces):
        carried = "".join(f", {name}={value!r:.60}" for name, value in piece.carried.items())
        if piece.origin is not None:
            carried += f", from {piece.origin[0]}, row {piece.origin[1]}"
        shared = _and_shared(piece.tokens_shared)
        counts = f"{counted(piece.tokens, 'token')}{shared}, {piece.tokens_trained:,} trained"
        heading = Text(f"\n── Piece {number}: {counts}{_visible(carried)}", "bold cyan")
        console.print(heading, soft_wrap=True)
        if piece.tokens_shared:
            note = f"{_SHARED_MARGIN}Starts as piece {number - 1} does, up to: "
            line = Text.assemble((note, "cyan"), (_visible(piece.shared_end), "dim"))
            console.print(line, soft_wrap=True)
        for line in _text(piece, in_colour).split("\n"):
            console.print(Text.assemble((_MARGIN, "cyan"), line), soft_wrap=True)


def _and_shared(tokens: int) -> str:
    return f" stored and {tokens:,} shared" if tokens else ""


def _text(piece: ShownPiece, in_colour: bool) -> Text:
    text = Text()
    for run, is_trained in piece.runs:
        # In colour, a line break needs a character to show whether it is trained.
        shown = (_NEWLINE * in_colour + "\n").join(map(_visible, run.split("\n")))
        if is_trained and not in_colour:
            shown = _START + shown + _END
        text.append(shown, _TRAINED if is_trained else None)
    return text


def _visible(text: str) -> str:
    """Control characters, and the characters that mark trained text, become escapes."""
    return "".join(
        character.encode("unicode_escape").decode()
        if character in (_START, _END) or unicodedata.category(character) in _INVISIBLE
        else character
        for character in text
    )
