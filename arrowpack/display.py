"""Results as a person reads them in a terminal."""

from rich.console import Console
from rich.table import Table

from arrowpack.report import Report


def console(*, stderr: bool = False) -> Console:
    """Column names and paths are users' text, so nothing is read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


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
    console().print(table)
