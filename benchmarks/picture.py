"""The picture in the README."""

from pathlib import Path

from matplotlib.figure import Figure

PEER, OURS = "#b5b5b5", "#1f5f8b"
WAYS = {
    "Padded to the longest": PEER,
    "Packs alone": PEER,
    "Batches of equal lengths": PEER,
    "Packs with enable_packing": OURS,
}


def draw(rates: dict[str, list[float]], path: Path) -> None:
    """For each panel, `rates` has the tokens per second of each of `WAYS`."""
    figure = Figure((9.5, 2.1), layout="constrained")
    figure.suptitle("A training step: real tokens per second, on one CPU thread", x=0.01, ha="left")
    for axes, title in zip(figure.subplots(1, len(rates), sharey=True), rates, strict=True):
        bars = axes.barh(list(WAYS), rates[title], color=list(WAYS.values()))
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates[title]], padding=3)
        axes.set(xlim=(0, 1.4 * max(rates[title])), xticks=[], ylim=(len(WAYS) - 0.5, -0.5))
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=130)
