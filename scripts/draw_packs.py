"""Draw docs/images/packs.png and boundaries.png, from packs that arrowpack makes."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import arrowpack as ap

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
COLOURS = "#8ecae6", "#ffcf70", "#8fd19e", "#f4a6a0", "#c9b6e4", "#f6bd8b", "#a8dadc"
PADDING, WRONG, INK = "#ececec", "#d1495b", "#1f3b57"
LENGTHS, SEQ_LENGTH = (5, 12, 3, 8, 4, 9, 7), 16


def draw_rows(axes: Axes, title: str, rows: list[list[int]]) -> None:
    """Each token is the number of its sequence."""
    for y, row in enumerate(rows):
        colours = [COLOURS[number] for number in row] + [PADDING] * (SEQ_LENGTH - len(row))
        axes.barh(y, 1, 0.8, left=np.arange(SEQ_LENGTH), color=colours, edgecolor="white")
        for x, number in enumerate(row):
            axes.text(x + 0.5, y, chr(ord("A") + number), ha="center", va="center", size=8)
    padding = 1 - sum(map(len, rows)) / (len(rows) * SEQ_LENGTH)
    axes.set_title(f"{len(rows)} {title}, {padding:.0%} padding", size=11, color=INK, loc="left")
    axes.set(xlim=(0, SEQ_LENGTH), ylim=(len(LENGTHS) - 0.5, -0.5))
    axes.set_axis_off()


def draw_packs() -> None:
    rows = [[number] * length for number, length in enumerate(LENGTHS)]
    figure = Figure((8.4, 2.2), layout="constrained")
    before, between, after = figure.subplots(1, 3, width_ratios=(8, 1.3, 8))
    draw_rows(before, "padded rows", rows)
    draw_rows(after, "packs", ap.pack({"input_ids": rows}, SEQ_LENGTH)["input_ids"])
    arrow = {"arrowstyle": "-|>", "color": INK, "linewidth": 2}
    between.annotate("", (1, 0.785), (0, 0.785), arrowprops=arrow)
    between.set_axis_off()
    figure.savefig(IMAGES / "packs.png", dpi=130)


def draw_boundaries() -> None:
    [pack] = ap.pack({"input_ids": [[0] * 4, [1] * 3, [2] * 2]}, 9)["input_ids"]
    numbers = np.array(pack)
    is_earlier = np.tri(len(pack), dtype=bool)
    is_same = numbers[:, None] == numbers
    right = np.where(is_earlier & is_same, 2 + numbers, 0)
    wrong = np.where(is_earlier & ~is_same, 1, right)
    titles = "Without boundaries: wrong", "With boundaries: right"
    names = [chr(ord("A") + number) for number in pack]
    figure = Figure((6.4, 3.2), layout="constrained")
    colours = ListedColormap([PADDING, WRONG, *COLOURS[:3]])
    for axes, title, seen in zip(figure.subplots(1, 2), titles, (wrong, right), strict=True):
        axes.pcolormesh(seen, cmap=colours, vmin=0, vmax=4, edgecolor="white")
        axes.set_title(title, size=11, color=INK)
        axes.set_xticks(np.arange(len(pack)) + 0.5, names)
        axes.set_yticks(np.arange(len(pack)) + 0.5, names)
        axes.set(xlabel="sees this token", ylabel="This token", aspect=1, ylim=(len(pack), 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(IMAGES / "boundaries.png", dpi=130)


if __name__ == "__main__":
    draw_packs()
    draw_boundaries()
