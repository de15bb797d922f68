"""Printing a decoded pack. Nothing in its text can pass for a boundary, a mark or a colour."""

import unicodedata

from rich.console import Console
from rich.text import Text

from arrowpack.cli.display import counted
from arrowpack.jobs.show import ShownPack, ShownPiece

_START, _END, _MARGIN, _NEWLINE = "⟦", "⟧", "│ ", "↵"
_TRAINED = "black on pale_green3"
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def show_pack(pack: ShownPack, console: Console | None = None) -> None:
    console = console or Console(markup=False, emoji=False, highlight=False)
    in_colour = console.color_system is not None and not console.no_color
    tokens = sum(piece.tokens for piece in pack.pieces)
    padding = f", {pack.padding:,} of padding" if pack.padding else ""
    sizes = f"{counted(len(pack.pieces), 'piece')}, {counted(tokens, 'token')}{padding}"
    title = Text(f"Pack {pack.number:,} of {pack.packs:,}: {sizes}. ", "bold")
    legend = Text("Trained", _TRAINED) if in_colour else Text(f"{_START}Trained{_END}")
    console.print(Text.assemble(title, legend, " tokens are marked."), soft_wrap=True)
    for number, piece in enumerate(pack.pieces):
        carried = "".join(f", {name}={value!r:.60}" for name, value in piece.carried.items())
        if piece.origin is not None:
            carried += f", from {piece.origin[0]}, row {piece.origin[1]}"
        counts = f"{counted(piece.tokens, 'token')}, {piece.tokens_trained:,} trained"
        heading = Text(f"\n── Piece {number}: {counts}{_visible(carried)}", "bold cyan")
        console.print(heading, soft_wrap=True)
        for line in _text(piece, in_colour).split("\n"):
            console.print(Text.assemble((_MARGIN, "cyan"), line), soft_wrap=True)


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
