"""The plot of `arrowpack inspect`."""

from pathlib import Path
from typing import Any

from arrowpack.errors import InvalidValueError, import_extra
from arrowpack.jobs.inspect import Inspection
from arrowpack.util.atomic import atomically, writing


def new_figure(path: Path) -> Any:
    """Made before the corpus is read, so that a missing extra or a wrong name fails at once."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidValueError(f"The name of the plot must end in .png, .svg or .pdf: {path}")
    return import_extra("matplotlib.figure", "plot").Figure((11, 4.2), layout="constrained")


def save_plot(figure: Any, inspection: Inspection, path: Path) -> None:
    lengths, filled = figure.subplots(1, 2)
    _draw_lengths(lengths, inspection)
    _draw_outcomes(filled, inspection)
    for axes in (lengths, filled):
        axes.spines[["top", "right"]].set_visible(False)
    with writing(path), atomically(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)


def _draw_lengths(axes: Any, inspection: Inspection) -> None:
    axes.set_title(f"Lengths of {inspection.column}", parse_math=False)
    axes.set(xlabel="Tokens", ylabel="Sequences")
    if not inspection.histogram:
        return
    edges = [bar.shortest for bar in inspection.histogram] + [inspection.histogram[-1].longest + 1]
    axes.stairs([bar.sequences for bar in inspection.histogram], edges, fill=True, color="#7aa6c2")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:,g}")
    for size in {outcome.seq_length for outcome in inspection.outcomes}:
        axes.axvline(size, color="0.3", linestyle=":")
        axes.annotate(
            f"{size:,} ",
            (size, 1),
            xycoords=("data", "axes fraction"),
            rotation=90,
            ha="right",
            va="top",
        )


def _draw_outcomes(axes: Any, inspection: Inspection) -> None:
    axes.set(title="Padding left by each strategy", ylabel="% of all positions")
    axes.set_xlabel("seq_length (and the tokens that truncation would drop)")
    sizes = list(dict.fromkeys(outcome.seq_length for outcome in inspection.outcomes))
    strategies = list(dict.fromkeys(outcome.strategy for outcome in inspection.outcomes))
    for number, strategy in enumerate(strategies):
        outcomes = [outcome for outcome in inspection.outcomes if outcome.strategy == strategy]
        width = 0.85 / len(strategies)
        centres = [
            sizes.index(outcome.seq_length) + (number + 0.5) * width - 0.425 for outcome in outcomes
        ]
        bars = axes.bar(
            centres, [100 * (1 - outcome.efficiency) for outcome in outcomes], width, label=strategy
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    dropped = {
        size: max(
            outcome.tokens_dropped for outcome in inspection.outcomes if outcome.seq_length == size
        )
        for size in sizes
    }
    labels = [f"{size:,}\n({dropped[size] / max(inspection.tokens, 1):.1%})" for size in sizes]
    axes.set_xticks(range(len(sizes)), labels, fontsize=9)
    if strategies:
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
