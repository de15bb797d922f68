"""Draw docs/images/tree.png, from the tree pack that arrowpack makes of two small chats."""

from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import arrowpack as ap

CONTEXT, TRAINED, SHARED, INK = "#d9e4ec", "#8fd19e", "#ffffff", "#1f5f8b"
LENGTHS = {"system prompt": 9, "ask": 4, "think": 5, "reply": 4}
SEQUENCES = {
    "chat A, turn 1": ["system prompt", "ask A1", "think A1", "reply A1"],
    "chat A, turn 2": ["system prompt", "ask A1", "reply A1", "ask A2", "think A2", "reply A2"],
    "chat B, turn 1": ["system prompt", "ask B1", "think B1", "reply B1"],
}
PARTS = list(dict.fromkeys(part for parts in SEQUENCES.values() for part in parts))


def tokenised(parts: list[str]) -> tuple[list[int], list[int]]:
    """All tokens of a part have the part's number. The last two parts are trained."""
    ids, mask = [], []
    for place, part in enumerate(parts):
        length = LENGTHS.get(part) or LENGTHS[part.split()[0]]
        ids += [PARTS.index(part)] * length
        mask += [int(place >= len(parts) - 2)] * length
    return ids, mask


def draw_tokens(axes: Axes, x: float, y: float, ids: list[int], colours: list[str]) -> None:
    for (part, colour), run in groupby(zip(ids, colours, strict=True)):
        width = len(list(run))
        line = ":" if colour == SHARED else "-"
        axes.barh(y, width, 0.7, left=x, color=colour, edgecolor=INK, linewidth=0.7, linestyle=line)
        if width > 2:
            ink = "#999999" if colour == SHARED else "black"
            axes.text(x + width / 2, y, PARTS[part], ha="center", va="center", size=7.5, color=ink)
        x += width


def main() -> None:
    ids, masks = zip(*map(tokenised, SEQUENCES.values()), strict=True)
    rows = {"input_ids": list(ids), "assistant_masks": list(masks), "name": list(SEQUENCES)}
    pack = {name: packs[0] for name, packs in ap.pack(rows, 64, share_prefixes=True).items()}
    figure = Figure((10, 2.9), layout="constrained")
    axes = figure.subplots()
    start = 0
    pieces = zip(pack["name"], pack["seq_lengths"], pack["prefix_lengths"], strict=True)
    for y, (name, stored, shared) in enumerate(pieces):
        row = rows["name"].index(name)
        colours = [SHARED] * shared + [(CONTEXT, TRAINED)[on] for on in masks[row][shared:]]
        draw_tokens(axes, 0, y, ids[row], colours)
        draw_tokens(axes, start, 3.7, pack["tree_input_ids"][start:][:stored], colours[shared:])
        axes.plot([start, start], [3.2, 5.1], color=INK, linewidth=1.5)
        axes.text(
            start + 0.5, 4.7, f"{name}\nstores {stored}, shares {shared}", va="center", size=8
        )
        start += stored
    legend = "green: trained\nblue: not trained\ndotted: shared, so not stored"
    axes.text(start, 1, legend, ha="right", va="center", size=9)
    axes.set(xlim=(-0.2, start + 0.2), ylim=(5.2, -0.6), xticks=[])
    axes.set_yticks([0, 1, 2, 3.7], [*pack["name"], "one tree pack"], size=9)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(Path(__file__).resolve().parents[1] / "docs/images/tree.png", dpi=130)


if __name__ == "__main__":
    main()
