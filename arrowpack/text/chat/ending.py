"""The end of a rendered chat. It ends once, and as its last turn would in mid-chat."""

from __future__ import annotations

from arrowpack.text.chat.boundaries import Boundaries
from arrowpack.text.chat.messages import Message
from arrowpack.text.tokens.masks import Parts


def ended(
    boundaries: Boundaries, parts: Parts, last: Message, is_trained: bool, eos: str
) -> tuple[Parts, bool]:
    """The parts with their final end, and whether an EOS must still be added.

    `last` is the chat's last turn, and `is_trained` says whether that turn is trained.
    """
    needs_end = not boundaries.closes_turns
    parts = _without_extra_end(parts, eos, needs_end)
    if "tool_calls" in last and (stop := boundaries.unwritten_call_stop):
        next_is_trained = len(parts) % 2 == 1
        return [*parts, stop] if next_is_trained == is_trained else [*parts, "", stop], False
    if is_trained:
        parts = _with_final_eos_trained(parts, eos)
    return parts, needs_end


def _with_final_eos_trained(parts: Parts, eos: str) -> Parts:
    """The chat ends with an EOS of its own, after the stop of its last turn. Phi-3:

    earlier answer:  ...<|end|>
    last answer:     ...<|end|> <|endoftext|>
    """
    ends_untrained = len(parts) % 2 == 1 and len(parts) > 1
    if ends_untrained and parts[-1].strip() == eos:
        return [*parts[:-2], parts[-2] + parts[-1]]
    return parts


def _without_extra_end(parts: Parts, eos: str, needs_end: bool) -> Parts:
    """Remove the whitespace and the repeated EOS that follow the end of the last turn."""
    text = "".join(parts)
    length = length_without_end(text, eos)
    if not needs_end:
        length = length + len(eos) if length < len(text) else len(text.rstrip())
    return _shortened(parts, length)


def length_without_end(text: str, eos: str) -> int:
    """Where a final run of EOS tokens starts. Whitespace may follow each of them."""
    length = len(text)
    while (at := text.rfind(eos, max(length - len(eos) - 64, 0), length)) >= 0:
        if text[at + len(eos) : length].strip():
            break
        length = at
    return length


def _shortened(parts: Parts, length: int) -> Parts:
    kept = []
    for part in parts:
        kept.append(part[:length])
        length -= len(kept[-1])
    return kept
