"""Characters that are put into a chat before rendering, to find its parts again afterwards.

They are Unicode noncharacters, which are reserved for such use. No token is made of them.
"""

import re

OPEN, CLOSE, NUMBER_END = "\ufdd0", "\ufdd1", "\ufdd2"
"""Around the text of message 3: `OPEN 3 NUMBER_END text CLOSE 3 NUMBER_END`."""
BREAK = "\ufdd3"
"""Inside a string of the data, so that a search for the template's own string skips it."""
MARK_START, MARK_END = "\ufdd4", "\ufdd5"
"""What `{% generation %}` and `{% endgeneration %}` write."""
SLOT = "\ufdd6"
"""Around a message's number, in place of its text."""
QUOTE = "\ufdd7"
"""Inside a special token that is to be tokenised as ordinary text. It stays until then."""

ANY = re.compile("[\ufdd0-\ufdd7]")
NUMBERED = re.compile(f"([{OPEN}{CLOSE}])([0-9]+){NUMBER_END}")
_TEMPORARY = re.compile(f"[{OPEN}{CLOSE}][0-9]+{NUMBER_END}|[{BREAK}{MARK_START}{MARK_END}]")


def wrapped(text: str, number: int) -> str:
    return f"{OPEN}{number}{NUMBER_END}{text}{CLOSE}{number}{NUMBER_END}"


def broken(text: str, pattern: re.Pattern[str], sentinel: str = BREAK) -> str:
    """With a sentinel after the first character of each match."""
    return pattern.sub(lambda found: found[0][0] + sentinel + found[0][1:], text)


def removed(text: str) -> str:
    return _TEMPORARY.sub("", text)
