"""Files in which a marker separates the documents: flat ids, or text with a separator.

Such a file is cut into units of equal length, without reading it. Whoever reads a unit moves both
of its ends forward to a marker. So each document is in exactly one unit, however long it is.

    file      a a | b b b b b b b b | c | d d
    units     <--0--><--1--><--2--><---3---->
    rows      a b    none   none   c d
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field

import pyarrow as pa

from arrowpack.sources.base import File, Format, Unit, reading


@dataclass(frozen=True)
class MarkedFormat(Format):
    """A format whose units are ranges of places in a file. A place is an id, or a byte."""

    _rows_before: dict[str, dict[int, int]] = field(
        default_factory=dict, compare=False, repr=False, kw_only=True
    )
    """The answers of `first_row` so far, by file and place."""

    @abstractmethod
    def next_start(self, file: File, places: range) -> int | None:
        """The start of the document after the first marker in `places`, if they have one."""

    def span(self, unit: Unit, length: int) -> range:
        """The places of a unit's documents, in a file of `length` places."""
        assert unit.extent is not None
        start = self.next_start(unit.file, unit.extent) if unit.extent.start else 0
        if start is None:
            return range(0)
        stop = self.next_start(unit.file, range(unit.extent.stop, length))
        return range(start, length if stop is None else stop)

    def first_row(self, unit: Unit) -> int:
        """Count the documents before the unit. Only a message or `verify` needs that."""
        place = unit.extent.start if unit.extent else 0
        known = self._rows_before.setdefault(unit.file.name, {0: 0})
        if place not in known:
            start = max(earlier for earlier in list(known) if earlier < place)
            between = unit._replace(extent=range(start, place))
            with reading(unit.file):
                batches = self.read([between], pa.schema([]), True)
                known[place] = known[start] + sum(len(batch.table) for batch in batches)
        return known[place]


def equal_units(file: File, length: int, unit_size: int | None, per_token: int = 1) -> list[Unit]:
    """The units of a file of `length` places, of which `per_token` make about one token."""
    step = max(length, 1) if unit_size is None else unit_size * per_token
    extents = (range(start, min(start + step, length)) for start in range(0, length, step))
    return [
        Unit(file, -(-len(extent) // per_token), number, extent=extent)
        for number, extent in enumerate(extents)
    ]
