"""The columns that switch a whole row off, or that look as if they do."""

from __future__ import annotations

from collections.abc import Sequence

from arrowpack.errors import BadRowError
from arrowpack.text.rows.base import Row
from arrowpack.text.switches import KNOWN, Switches, as_flag, is_measure, is_negative

WEIGHT = "weight"


def is_switched_off(row: Row, names: Sequence[str], switches: Switches) -> bool:
    """Take these columns from the row. One that the user hasn't decided on may be an error."""
    values = {name: row.take(name) for name in names if name in row.unread}
    declared = {name: value for name, value in values.items() if name in switches.declared}
    if switches.any_says_off(declared):
        return True
    for name, value in values.items():
        if name not in declared:
            _require_no_switch(name, value, switches)
    return False


def has_weight_zero(row: Row) -> bool:
    """In a CSV file, the weight is text."""
    return row.values.get(WEIGHT) in (0, "0", "0.0")


def _require_no_switch(name: str, value: object, switches: Switches) -> None:
    flag = as_flag(value)
    if flag is None:
        if isinstance(value, list) and not any(isinstance(item, str) for item in value):
            raise BadRowError(
                f"Column {name!r} may say which parts of the sample are trained. If it does, "
                "replace it with 'train': false on turns or text parts. ",
                *switches.if_metadata(name),
            )
        return
    is_on = flag is not KNOWN[name] if name in KNOWN else flag and not is_negative(name)
    if not (is_on or is_measure(name, value)):
        raise BadRowError(
            f"Column {name!r} is {value!r:.80}, and may be a switch that says what is trained. ",
            *switches.if_switch(name, "a row"),
            *switches.if_metadata(name),
        )
