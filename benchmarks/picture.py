"""The picture in the README."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import ms
from benchmarks.shapes import SHAPES

COLOURS = {"TRL": "#b5b5b5", "NumPy copy": "#8fb3cc", "arrowpack": "#1f5f8b"}


def draw(seconds: dict[tuple[str, str], float], path: Path) -> None:
    """`seconds` has the time of each of `COLOURS` on each shape."""
    figure = Figure((9, 1.9), layout="constrained")
    for axes, shape in zip(figure.subplots(1, len(SHAPES), sharey=True), SHAPES, strict=True):
        times = [seconds[name, shape.name] for name in COLOURS]
        bars = axes.barh(list(COLOURS), times, color=list(COLOURS.values()))
        axes.bar_label(bars, [ms(one) for one in times], padding=3)
        axes.set(xlim=(0, 1.45 * max(times)), xticks=[], ylim=(2.5, -0.5))
        axes.set_title(f"{shape.rows:,} {shape.name} rows", loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=130)
