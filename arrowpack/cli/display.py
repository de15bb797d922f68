"""Results as a person reads them in a terminal."""

from itertools import groupby

from rich import box
from rich.bar import Bar
from rich.console import Console, RenderableType
from rich.table import Table

from arrowpack.files.survey import Survey
from arrowpack.files.verify import Verdict
from arrowpack.report import Report


def say(what: RenderableType = "", *, stderr: bool = False) -> None:
    """Column names and paths are users' text, so nothing is read as markup."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.print(what, soft_wrap=isinstance(what, str))


def show_report(report: Report) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(justify="right")
    table.add_column()
    fates = {
        "empty": report.sequences_empty,
        "truncated": report.sequences_truncated,
        "split": report.sequences_split,
        "dropped": report.sequences_dropped,
        "with no trained token": report.sequences_untrained,
    }
    notes = ", ".join(f"{count:,} {fate}" for fate, count in fates.items() if count)
    table.add_row("Sequences", f"{report.sequences:,}", notes)
    table.add_row("Packs", f"{report.packs:,}", f"of {report.seq_length:,} tokens")
    table.add_row("Tokens in", f"{report.tokens_in:,}")
    table.add_row("Tokens out", f"{report.tokens_out:,}")
    table.add_row("Tokens dropped", f"{report.tokens_dropped:,}")
    table.add_row("Efficiency", f"{report.efficiency:.2%}")
    say(table)
    if report.lower_bound is not None:
        say(f"{report.packs:,} packs, {_quality(report.packs, report.lower_bound)}")


def _quality(packs: int, lower_bound: int) -> str:
    return (
        "optimal" if packs == lower_bound else f"at most {packs - lower_bound:,} above the optimum"
    )


def show_survey(survey: Survey) -> None:
    empty = f" ({survey.sequences_empty:,} empty)" if survey.sequences_empty else ""
    say(f"{survey.column}: {survey.sequences:,} sequences{empty}, {survey.tokens:,} tokens")
    if not survey.histogram:
        return
    words = {"0": "min", "100": "max"}
    percentiles = _table(*(words.get(share, f"{share}%") for share in survey.percentiles))
    percentiles.add_row(*(f"{length:,}" for length in survey.percentiles.values()))
    say(percentiles)

    histogram = _table("Tokens", "Sequences", "")
    most = max(one.sequences for one in survey.histogram)
    for span in survey.histogram:
        bar = Bar(most, 0, span.sequences, width=40, color="cyan")
        histogram.add_row(f"{span.shortest:,}-{span.longest:,}", f"{span.sequences:,}", bar)
    say(histogram)

    for size, outcomes in groupby(survey.outcomes, lambda outcome: outcome.seq_length):
        table = _table(
            f"At {size:,}", "Packs", "Floor", "Filled", "Padding", "Tokens lost", "Rows cut"
        )
        tried = list(outcomes)
        for one in tried:
            counts = (
                f"{count:,}" for count in (one.padding, one.tokens_dropped, one.sequences_cut)
            )
            table.add_row(
                one.strategy,
                f"{one.packs:,}",
                f"{one.lower_bound:,}",
                f"{one.efficiency:.2%}",
                *counts,
            )
        say(table)
        if best := next((one for one in tried if one.strategy == "tight"), None):
            say(f"tight: {best.packs:,} packs, {_quality(best.packs, best.lower_bound)}")


def show_verdict(verdict: Verdict) -> None:
    for problem in verdict.problems:
        say(problem, stderr=True)
    if not verdict.problems:
        say(
            f"Verified: {verdict.packs:,} packs hold each of {verdict.pieces:,} pieces exactly "
            f"once, with {verdict.tokens_out:,} of the source's {verdict.tokens_in:,} tokens."
        )


def _table(*headings: str) -> Table:
    say()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table
