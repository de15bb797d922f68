"""A slow packer over Python lists, short enough to trust by eye.

A piece is a row number and the places, within that row, of the tokens that it keeps. An item is a
list of pieces that must share a pack: a group, or a single piece.
"""

from types import SimpleNamespace

DEFAULTS = {
    "overflow": "truncate",
    "keep_last": 0,
    "max_sequences": None,
    "group_by": None,
    "seed": None,
}


def settle(chosen):
    o = SimpleNamespace(**{**DEFAULTS, **chosen})
    if o.strategy in ("bfd_split", "wrapped"):
        o.strategy, o.overflow = o.strategy.removesuffix("_split"), "split"
    o.room = o.seq_length // o.align * o.align
    o.aligned = lambda length: length + -length % o.align
    o.size = lambda pieces: sum(o.aligned(len(places)) for _, places in pieces)
    return o


def cut(columns, o):
    lengths = [len(row or []) for row in columns["input_ids"]]
    keys = columns[o.group_by] if o.group_by else [None] * len(lengths)
    groups = []
    for row, length in enumerate(lengths):
        if keys[row] is None or row == 0 or keys[row] != keys[row - 1]:
            groups.append([])
        groups[-1].append((row, list(range(length))))
    whole_groups = [group for group in groups if all(places for _, places in group)]

    items, used = [], 0
    for group in whole_groups:
        if o.overflow == "split":
            [(row, places)] = group
            while places:
                room = o.room - used % o.room if o.strategy == "wrapped" else o.room
                items.append([(row, places[:room])])
                used, places = used + o.size(items[-1]), places[room:]
        elif o.overflow != "drop":
            items.append(truncated(group, o))
        elif o.size(group) <= o.room and len(group) <= (o.max_sequences or len(group)):
            items.append(group)
    return items


def truncated(group, o):
    sizes = [o.aligned(len(places)) for _, places in group]
    while sum(sizes) > o.room:
        last_longest = max(range(len(sizes)), key=lambda member: (sizes[member], member))
        sizes[last_longest] -= o.align
    pieces = []
    for (row, places), size in zip(group, sizes, strict=True):
        tail = size if o.overflow == "truncate_left" else min(o.keep_last, size)
        if size < len(places):
            places = places[: size - tail] + places[len(places) - tail :]
        pieces.append((row, places))
    return pieces


def place(sizes, capacity, strategy, max_sequences=None, weights=None):
    """The numbers of the items in each pack."""
    items, weights = [i for i, size in enumerate(sizes) if size], weights or [1] * len(sizes)
    if strategy in ("bfd", "ffd"):
        items.sort(key=lambda item: -sizes[item])
    packs, open_packs = [], []
    for time, item in enumerate(items):
        fitting = [pack for pack in open_packs if sizes[item] <= pack.room]
        if strategy == "bfd":
            fitting.sort(key=lambda pack: (pack.room, pack.touched))
        elif strategy != "ffd":
            fitting = [pack for pack in fitting if pack is packs[-1]]
        # A pack that is passed over for want of slots is closed.
        while fitting and fitting[0].slots < weights[item]:
            open_packs.remove(fitting.pop(0))
        if not fitting:
            slots = max_sequences or capacity
            fitting = [SimpleNamespace(items=[], room=capacity, slots=slots)]
            packs += fitting
            open_packs += fitting
        pack = fitting[0]
        pack.items.append(item)
        pack.room, pack.slots, pack.touched = (
            pack.room - sizes[item],
            pack.slots - weights[item],
            time,
        )
    return [pack.items for pack in packs]


def plan(items, o):
    """The pieces of each pack. `tight` has no rule to follow, so best fit stands in for it."""
    strategy = "bfd" if o.strategy == "tight" else o.strategy
    sizes, weights = list(map(o.size, items)), list(map(len, items))
    packs = place(sizes, o.room, strategy, o.max_sequences, weights)
    return [[piece for item in pack for piece in items[item]] for pack in packs]


def render(packs, columns, pad_values, o):
    """The packed columns. `pad_values` has an entry for each token column."""

    def per_token(value, pad):
        rows = []
        for pack in packs:
            rows.append([])
            for number, (row, places) in enumerate(pack, 1):
                rows[-1] += [value(number, row, i, at) for i, at in enumerate(places)]
                rows[-1] += [pad] * (-len(places) % o.align)
            rows[-1] += [pad] * (o.seq_length - len(rows[-1]) if o.pad else 0)
        return rows

    def per_piece(value):
        return [[value(row, places) for row, places in pack] for pack in packs]

    result = {}
    for name, values in columns.items():
        if name in pad_values:
            result[name] = per_token(lambda _, row, i, at, v=values: v[row][at], pad_values[name])
        else:
            result[name] = per_piece(lambda row, _, v=values: v[row])
    result["seq_lengths"] = per_piece(lambda _, places: len(places))
    if o.position_ids:
        result["position_ids"] = per_token(lambda _, row, i, at: o.position_start + i, 0)
    if o.pad or o.align > 1:
        result["segment_ids"] = per_token(lambda number, *_: number, 0)
    if o.row_index:
        result[o.row_index] = per_piece(lambda row, _: row)
    return result
