"""The loops that read Arrow buffers.

A column has many chunks, and none of them is moved. A *location* names one value of one chunk,
as `chunk << INDEX_BITS | index`, so adding to it steps through that chunk. A *run* is a location
and a length. Each kernel takes a table with the address of each chunk's buffer.
"""

import numpy as np
from numpy.typing import NDArray

from arrowpack.util.arrays import Ints
from arrowpack.util.jit import (
    copy_line,
    fence,
    inlined,
    kernel,
    load_byte,
    load_int32,
    load_int64,
    memcpy,
    prefetch,
    stream_line,
    unsigned,
)

INDEX_BITS = 40
INDEX_MASK = (1 << INDEX_BITS) - 1
MAX_CHUNKS = 1 << 63 - INDEX_BITS

CONTIGUOUS: Ints = np.empty(0, np.int64)

_CACHE_LINE = 64
_RUNS_AHEAD = 16
_LONG_RUN = 2048
_BYTES_AHEAD = 512  # from here on the processor's own prefetcher follows the run


@inlined
def _load_offset(address: int, index: int, width: int) -> int:
    return load_int32(address + 4 * index) if width == 4 else load_int64(address + 8 * index)


@inlined
def _load_bit(address: int, index: int) -> int:
    """A bitmap that is absent has every bit set."""
    return load_byte(address + (index >> 3)) >> (index & 7) & 1 if address else 1


@inlined
def _address(addresses: Ints, location: int, width: int) -> int:
    chunk: int = addresses[unsigned(location >> INDEX_BITS)]
    return chunk + (location & INDEX_MASK) * width


@inlined
def _copy_through_caches(to: int, source: int, size: int) -> None:
    """The last line overlaps the one before it. On short runs, that is faster than `memcpy`."""
    if size < _CACHE_LINE or size > _LONG_RUN:
        memcpy(to, source, size)
        return
    for done in range(0, size - _CACHE_LINE, _CACHE_LINE):
        copy_line(to + done, source + done)
    copy_line(to + size - _CACHE_LINE, source + size - _CACHE_LINE)


@inlined
def _copy_past_caches(to: int, source: int, size: int) -> None:
    done = 0
    if size >= _CACHE_LINE:
        done = -to & _CACHE_LINE - 1
        memcpy(to, source, done)
        while done + _CACHE_LINE <= size:
            stream_line(to + done, source + done)
            done += _CACHE_LINE
    memcpy(to + done, source + done, size - done)


@kernel
def index_lists(chunks: Ints, locations: Ints, lengths: Ints) -> int:
    """Find the run of each list; a null's is empty. Returns a row with broken offsets, or -1."""
    row = 0
    for chunk in range(len(chunks)):
        rows, values, width = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        starts, stops = chunks[chunk, 3], chunks[chunk, 4]
        validity, first_bit = chunks[chunk, 5], chunks[chunk, 6]
        for i in range(rows):
            start = stop = 0
            if _load_bit(validity, first_bit + i):
                start, stop = _load_offset(starts, i, width), _load_offset(stops, i, width)
            if start < 0 or stop < start or stop > values:
                return row
            locations[row] = chunk << INDEX_BITS | start
            lengths[row] = stop - start
            row += 1
    return -1


@kernel
def copy_bytes(
    addresses: Ints,
    width: int,
    locations: Ints,
    lengths: Ints,
    targets: Ints,
    destinations: Ints,
    bypass_caches: bool,
) -> None:
    """Copy each run of `width`-byte values to its destination, a location in `targets`.

    If the destinations are `CONTIGUOUS`, the runs follow one another in the first target.
    """
    to, last = targets[0], len(lengths) - 1
    for run in range(len(lengths)):
        ahead = run + _RUNS_AHEAD if run + _RUNS_AHEAD < last else last
        location, size = locations[unsigned(ahead)], lengths[unsigned(ahead)] * width
        # The processor foresees a run that follows the last one. Any other would wait for memory.
        if location != locations[ahead - 1] + lengths[ahead - 1]:
            source = _address(addresses, location, width)
            stop = source + (size if size < _BYTES_AHEAD else _BYTES_AHEAD)
            for line in range(source & -_CACHE_LINE, stop, _CACHE_LINE):
                prefetch(line)
        if len(destinations):
            to = _address(targets, destinations[unsigned(ahead)], width)
            prefetch(to)
            prefetch(to + size - 1)
            if not bypass_caches:  # then the lines between those two are read too
                for line in range(_CACHE_LINE, _BYTES_AHEAD, _CACHE_LINE):
                    prefetch(to + min(line, size - 1))
            to = _address(targets, destinations[unsigned(run)], width)

        source = _address(addresses, locations[unsigned(run)], width)
        size = lengths[unsigned(run)] * width
        if bypass_caches:
            _copy_past_caches(to, source, size)
        else:
            _copy_through_caches(to, source, size)
        to += size
    fence()


@inlined
def _equal_bytes(left: int, right: int, size: int) -> int:
    """How many of the first `size` bytes at two addresses are equal."""
    done = 0
    while done + _CACHE_LINE <= size:
        difference = 0
        for word in range(done, done + _CACHE_LINE, 8):
            difference |= load_int64(left + word) ^ load_int64(right + word)
        if difference:
            break
        done += _CACHE_LINE
    while done < size and load_byte(left + done) == load_byte(right + done):
        done += 1
    return done


@kernel
def match_runs(
    addresses: Ints,
    locations: Ints,
    other_addresses: Ints,
    other_locations: Ints,
    width: int,
    starts: Ints,
    stops: Ints,
) -> None:
    """Lower each stop to the first value, from its start on, in which the two runs differ."""
    for run in range(len(stops)):
        ahead = min(run + _RUNS_AHEAD, len(stops) - 1)
        prefetch(_address(addresses, locations[ahead] + starts[ahead], width))
        start = starts[run]
        left = _address(addresses, locations[run] + start, width)
        right = _address(other_addresses, other_locations[run] + start, width)
        stops[run] = start + _equal_bytes(left, right, (stops[run] - start) * width) // width


@kernel
def copy_bits(bitmaps: Ints, locations: Ints, lengths: Ints, target: NDArray[np.uint8]) -> None:
    """Concatenate runs of bits in a zeroed `target`. A bitmap is an address and a first bit."""
    filled = 0
    for run in range(len(lengths)):
        chunk = locations[run] >> INDEX_BITS
        address, bit = bitmaps[chunk, 0], bitmaps[chunk, 1] + (locations[run] & INDEX_MASK)
        stop = bit + lengths[run]
        while bit < stop:
            # Copy up to the end of the source's byte or the target's, whichever is first.
            count = min(8 - (bit & 7), 8 - (filled & 7), stop - bit)
            byte = load_byte(address + (bit >> 3)) if address else 255
            target[filled >> 3] |= (byte >> (bit & 7) & (1 << count) - 1) << (filled & 7)
            bit += count
            filled += count


@kernel
def copy_offsets(
    chunks: Ints,
    width: int,
    locations: Ints,
    lengths: Ints,
    offsets: Ints,
    inner_locations: Ints,
    inner_lengths: Ints,
) -> bool:
    """Follow runs of strings or lists to the runs of what they hold, and write new offsets.

    A chunk is the address of its offsets and the size of what they point into. Returns whether all
    offsets were valid.
    """
    item = offsets[0] = 0
    for run in range(len(lengths)):
        chunk, index = locations[run] >> INDEX_BITS, locations[run] & INDEX_MASK
        first = start = _load_offset(chunks[chunk, 0], index, width) if lengths[run] else 0
        for i in range(index + 1, index + 1 + lengths[run]):
            stop = _load_offset(chunks[chunk, 0], i, width)
            if start < 0 or stop < start or stop > chunks[chunk, 1]:
                return False
            offsets[item + 1] = offsets[item] + stop - start
            start = stop
            item += 1
        inner_locations[run] = chunk << INDEX_BITS | first
        inner_lengths[run] = start - first
    return True
