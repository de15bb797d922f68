"""The picture in the README."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import ms
from benchmarks.shapes import SHAPES

PEER, OURS = "#b5b5b5", "#1f5f8b"
PANELS = {
    "Dataset": {"trl.pack_dataset": PEER, "map(ap.pack)": OURS, "ap.pack_dataset": OURS},
    "Table": {"ap.pack": OURS, "A plain copy": PEER},
}


def draw(seconds: dict[tuple[str, str], float], path: Path) -> None:
    """`seconds` has the time of each call in `PANELS` on each shape, on one core."""
    figure = Figure((9, 2.7), layout="constrained")
    grid = figure.subplots(2, len(SHAPES), sharey="row", height_ratios=[3, 2])
    for (label, colours), panels in zip(PANELS.items(), grid, strict=True):
        for axes, shape in zip(panels, SHAPES, strict=True):
            times = [seconds[name, shape.name] for name in colours]
            bars = axes.barh(list(colours), times, color=list(colours.values()))
            axes.bar_label(bars, [ms(one) for one in times], padding=3)
            axes.set(xlim=(0, 1.45 * max(times)), xticks=[], ylim=(len(times) - 0.5, -0.5))
            axes.set_title(f"{label}, {shape.rows:,} {shape.name} rows", loc="left", fontsize=10)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.tick_params(length=0)
    figure.savefig(path, dpi=130)
