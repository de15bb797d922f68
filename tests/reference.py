"""A slow packer over Python lists, short enough to trust by eye.

A piece is a row number and the places, within that row, of the tokens that it keeps.
"""


def cut(lengths, capacity, strategy, overflow, keep_last):
    pieces, used = [], 0
    for row, length in enumerate(lengths):
        places = list(range(length))
        while places and (strategy == "wrapped" or overflow == "split"):
            room = capacity - used % capacity if strategy == "wrapped" else capacity
            pieces.append((row, places[:room]))
            used += len(places[:room])
            places = places[room:]
        if length > capacity and overflow in (None, "truncate"):
            places = places[: capacity - keep_last] + places[length - keep_last :]
        elif length > capacity and overflow == "truncate_left":
            places = places[-capacity:]
        elif length > capacity and overflow == "drop":
            places = []
        if places:
            pieces.append((row, places))
    return pieces


def place(sizes, capacity, strategy, max_sequences=None):
    """The numbers of the items in each pack."""
    items = [item for item, size in enumerate(sizes) if size]
    if strategy in ("bfd", "ffd"):
        items.sort(key=lambda item: -sizes[item])
    packs, rooms, touched = [], [], []
    for time, item in enumerate(items):
        fitting = [
            number
            for number, pack in enumerate(packs)
            if sizes[item] <= rooms[number] and len(pack) != max_sequences
        ]
        if strategy == "bfd":
            fitting.sort(key=lambda number: (rooms[number], touched[number]))
        elif strategy != "ffd":
            fitting = [number for number in fitting if number == len(packs) - 1]
        if not fitting:
            fitting = [len(packs)]
            packs.append([])
            rooms.append(capacity)
            touched.append(None)
        packs[fitting[0]].append(item)
        rooms[fitting[0]] -= sizes[item]
        touched[fitting[0]] = time
    return packs


def pack(
    columns,
    tokens,
    seq_length,
    strategy="bfd",
    *,
    overflow=None,
    keep_last=0,
    position_ids=True,
    position_start=0,
    row_index=None,
    max_sequences=None,
):
    """`columns` is a dict of lists, and `tokens` names the token columns among them."""
    if strategy == "bfd_split":
        strategy, overflow = "bfd", "split"
    lengths = [len(row or []) for row in columns[tokens[0]]]
    pieces = cut(lengths, seq_length, strategy, overflow, keep_last)
    sizes = [len(places) for _, places in pieces]
    packs = [
        [pieces[i] for i in pack] for pack in place(sizes, seq_length, strategy, max_sequences)
    ]

    def per_token(value):
        return [[value(row, at, i) for row, kept in p for i, at in enumerate(kept)] for p in packs]

    def per_piece(value):
        return [[value(row, kept) for row, kept in p] for p in packs]

    result = {}
    for name, values in columns.items():
        if name in tokens:
            result[name] = per_token(lambda row, at, _, values=values: values[row][at])
        else:
            result[name] = per_piece(lambda row, _, values=values: values[row])
    result["seq_lengths"] = per_piece(lambda _, kept: len(kept))
    if position_ids:
        result["position_ids"] = per_token(lambda _, __, i: position_start + i)
    if row_index:
        result[row_index] = per_piece(lambda row, _: row)
    return result
