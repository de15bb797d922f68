"""`Vocabulary`: characters or phonemes, to ids and back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.batches import UNCONVERTIBLE
from arrowpack.core.columns.index import as_numpy, is_list, lengths_of, list_array
from arrowpack.core.columns.validity import check_buffers
from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError
from arrowpack.layouts.ragged import Ragged, row_of_step
from arrowpack.util.arrays import Ints, offsets_of, ranges
from arrowpack.util.jit import kernel, unsigned

_UNKNOWN = -1


class Vocabulary:
    """Gives ids to symbols, such as characters, and turns texts into ids and back.

    The markers get the first ids: `pad`, and then `bos` and `eos` if they are added. The symbols
    follow in sorted order. `len(vocabulary)` is the number of ids. Calling the vocabulary calls
    `collate`.

    A text is a list of symbols, or a string in which each character is a symbol. A flat list of
    strings is read as several texts, unless it can only be one list of symbols.

    >>> vocabulary = Vocabulary("cab")
    >>> vocabulary.encode(["ab", "c"]).to_pylist()
    [[1, 3, 4, 2], [1, 5, 2]]
    >>> ids, lengths = vocabulary.collate(["ab", "c"])
    >>> vocabulary.decode(ids)
    [['a', 'b'], ['c']]

    Args:
        symbols: The symbols, in any order. They may repeat.
        add_bos: Start each text with the `bos` marker.
        add_eos: End each text with the `eos` marker.
        pad: The name of the marker for padding.
        bos: The name of the marker that starts a text.
        eos: The name of the marker that ends a text.

    Attributes:
        symbols: The symbol of each id, markers included.
        pad_id: Always 0.
        bos_id: The id of `bos`, or `None` if it isn't added.
        eos_id: The id of `eos`, or `None` if it isn't added.
    """

    def __init__(
        self,
        symbols: Iterable[str],
        *,
        add_bos: bool = True,
        add_eos: bool = True,
        pad: str = "<pad>",
        bos: str = "<bos>",
        eos: str = "<eos>",
    ) -> None:
        given = (
            symbols.to_pylist() if isinstance(symbols, pa.Array | pa.ChunkedArray) else [*symbols]
        )
        markers = [pad, *[bos] * bool(add_bos), *[eos] * bool(add_eos)]
        for symbol in [*markers, *given]:
            if not isinstance(symbol, str) or not symbol:
                raise InvalidTypeError(f"Expected symbols to be text, but found {symbol!r}.")
        for marker in markers:
            if marker in given or markers.count(marker) > 1:
                raise InvalidValueError(
                    f"Expected each marker to differ from all other symbols, but found {marker!r} "
                    "twice. Leave it out, or rename the marker with pad=, bos= or eos=."
                )
        self.symbols = (*markers, *sorted(set(given)))
        self.pad_id = 0
        self.bos_id = 1 if add_bos else None
        self.eos_id = len(markers) - 1 if add_eos else None
        self._first = len(markers)  # the first id that isn't a marker

        codes = {
            ord(symbol): i
            for i, symbol in enumerate(self.symbols)
            if len(symbol) == 1 and i >= self._first
        }
        self._by_code = np.full(max(codes, default=0) + 2, _UNKNOWN)  # the last is for higher codes
        self._by_code[list(codes)] = list(codes.values())

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, texts: Any) -> pa.Array:
        """Return the ids of each text, with its markers, as an Arrow list array for `pack`.

        Args:
            texts: One text, a list of texts, or an Arrow column.
        """
        ids, lengths = self._encoded(texts, padded=False)
        return Ragged(ids, lengths).to_arrow()

    def collate(self, texts: Any) -> tuple[Ints, NDArray[np.int32]]:
        """Encode texts, and pad them to one length.

        Args:
            texts: One text, a list of texts, or an Arrow column.

        Returns:
            A `(batch, longest)` array of ids, and the lengths. A length counts the markers, but no
            padding.
        """
        ids, lengths = self._encoded(texts, padded=True)
        return ids, lengths.astype(np.int32)

    __call__ = collate

    def collate_ids(self, ids: Any) -> tuple[Ints, NDArray[np.int32]]:
        """Do what `collate` does, for texts that are encoded already.

        Args:
            ids: Rows of ids, with or without their markers and padding.
        """
        values, sizes = self._without_markers(ids)
        result, starts, lengths = self._framed(sizes, padded=True)
        result.reshape(-1)[ranges(starts, sizes)] = values
        return result, lengths.astype(np.int32)

    def decode(self, ids: Any) -> list[list[str]]:
        """Return the symbols of each row, without markers or padding.

        Args:
            ids: Rows of ids.
        """
        values, lengths = self._without_markers(ids)
        symbols = pa.array(self.symbols).take(values)
        return list(
            list_array(pa.large_list(symbols.type), offsets_of(lengths), symbols).to_pylist()
        )

    def _encoded(self, texts: Any, padded: bool) -> tuple[Ints, Ints]:
        import pyarrow.compute as pc

        column = self._column(texts)
        if is_list(column.type):
            sizes, symbols = lengths_of("texts", pa.chunked_array([column])), column.flatten()
            known = pa.array(self.symbols[self._first :], pa.large_string())
            found = pc.index_in(symbols.cast(known.type), known)
            if found.null_count:
                at = found.is_null().index(True).as_py()
                raise _unknown(symbols[at].as_py(), row_of_step(at, sizes))
            result, starts, lengths = self._framed(sizes, padded)
            result.reshape(-1)[ranges(starts, sizes)] = as_numpy(found) + self._first
            return result, lengths

        column = column.cast(pa.large_string())
        result, starts, lengths = self._framed(
            as_numpy(pc.utf8_length(column)).astype(np.int64), padded
        )
        _, offsets, data = column.buffers()
        edges = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset).copy()
        text = np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8)
        row, code = _look_up(text, edges, self._by_code, starts, result.reshape(-1))
        if row >= 0:
            raise _unknown(chr(code), row)
        return result, lengths

    def _column(self, texts: Any) -> pa.Array:
        if isinstance(texts, str) or self._is_one_text(texts):
            texts = [texts]
        try:
            column = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(texts)
        except UNCONVERTIBLE as error:
            raise InvalidTypeError(f"Expected strings or lists of symbols: {error}") from None
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        check_buffers(column, full=True)  # the kernel relies on valid UTF-8
        if column.null_count:
            raise RowError(
                "Expected a text in", column.is_null().index(True).as_py(), ", not null."
            )
        dtype = column.type.value_type if is_list(column.type) else column.type
        if pa.types.is_nested(dtype) or not ("string" in str(dtype) or pa.types.is_null(dtype)):
            raise InvalidTypeError(
                f"Expected strings or lists of symbols, but found {column.type}."
            )
        return column

    def _is_one_text(self, texts: Any) -> bool:
        """Whether this is a list of symbols that can't be read as a list of strings."""
        if not isinstance(texts, list | tuple):
            return False
        known = self.symbols[self._first :]
        if not all(isinstance(item, str) and item in known for item in texts):
            return False
        return not set("".join(texts)) <= set(known)

    def _framed(self, sizes: Ints, padded: bool) -> tuple[Ints, Ints, Ints]:
        """An output with its markers in place, where each row's symbols go in it, and lengths."""
        lengths = sizes + (self._first - 1)
        if padded:
            result = np.zeros((len(lengths), lengths.max(initial=0)), np.int64)
            starts = np.arange(len(lengths)) * result.shape[1]
        else:
            result, starts = np.empty(lengths.sum(), np.int64), offsets_of(lengths)[:-1]
        if self.bos_id is not None:
            result.reshape(-1)[starts] = self.bos_id
            starts = starts + 1
        if self.eos_id is not None:
            result.reshape(-1)[starts + sizes] = self.eos_id
        return result, starts, lengths

    def _without_markers(self, ids: Any) -> Ragged:
        ragged = Ragged.of(list(ids) if isinstance(ids, tuple) else ids)
        values = ragged.values
        if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
            raise InvalidTypeError(f"Expected rows of integer ids, but found {values.dtype}.")
        if (wrong := (values < 0) | (values >= len(self))).any():
            at = int(wrong.argmax())
            before = f"Expected ids from 0 to {len(self) - 1}, but found {values[at]} in"
            raise RowError(before, row_of_step(at, ragged.lengths), ".")
        kept = values >= self._first
        counts = offsets_of(kept.astype(np.int64))[offsets_of(ragged.lengths)]
        return Ragged(values[kept].astype(np.int64), np.diff(counts))


def _unknown(symbol: str | None, row: int) -> RowError:
    return RowError(f"The symbol {symbol!r} in", row, " isn't in the vocabulary. Add or remove it.")


@kernel
def _look_up(
    text: NDArray[np.uint8], edges: Ints, by_code: Ints, starts: Ints, ids: Ints
) -> tuple[int, int]:
    """Decode UTF-8 straight into ids. Returns the row and code of an unknown character, or -1."""
    for row in range(len(starts)):
        at, stop, place = edges[row], edges[row + 1], starts[row]
        while at < stop:
            code = int(text[unsigned(at)])
            at += 1
            if code >= 0xC0:
                more = 1 + (code >= 0xE0) + (code >= 0xF0)
                code &= 0x3F >> more
                for _ in range(more):
                    code = code << 6 | text[at] & 0x3F
                    at += 1
            found = by_code[unsigned(min(code, len(by_code) - 1))]
            if found == _UNKNOWN:
                return row, int(code)
            ids[unsigned(place)] = found
            place += 1
    return -1, 0
