"""Random trees of sequences, and naive twins of all that reads or plans them."""

import numpy as np
from hypothesis import strategies as st

OFF = {"completion_mask": 0, "labels": -100, "shift_labels": -100}


@st.composite
def tree_rows(draw, max_rows=14, longest=12):
    """Rows that copy a part of an earlier row, so some are duplicates or prefixes of others."""
    rows = {"input_ids": [], "completion_mask": [], "group": []}
    for number in range(draw(st.integers(1, max_rows))):
        earlier = draw(st.sampled_from([[], *rows["input_ids"]]))
        start = earlier[: draw(st.integers(0, longest))]
        ids = (start + draw(st.lists(st.integers(1, 3), max_size=5)))[:longest] or [1]
        trained = draw(st.integers(0, 3) | st.integers(0, len(ids)))
        rows["input_ids"].append(ids)
        rows["completion_mask"].append([int(at >= len(ids) - trained) for at in range(len(ids))])
        rows["group"].append(rows["group"][-1] if number and draw(st.booleans()) else number)
    return rows


def chats(count, seed=0):
    """A sequence for each turn, which repeats the turns before it. All have one system prompt."""
    random = np.random.default_rng(seed)
    rows = {"input_ids": [], "completion_mask": [], "chat": []}
    for chat in range(count):
        history = list(range(1, 11))
        for _ in range(random.integers(1, 6)):
            question, answer = (random.integers(20, 99, random.integers(1, 6)) for _ in range(2))
            history = history + question.tolist()
            rows["input_ids"].append(history + answer.tolist())
            rows["completion_mask"].append([0] * len(history) + [1] * len(answer))
            rows["chat"].append(chat)
            history = history + answer.tolist()
    return rows


def common(left, right):
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))


def limit(mask):
    """How many tokens come before the token before the first target."""
    return max([*mask, 1].index(1) - 1, 0)


def sequences_in(pack):
    """The token columns of each sequence of a tree pack, by the rule of the stored format."""
    width = len(pack["tree_input_ids"])
    names = [name for name in pack if len(pack[name]) == width and "_lengths" not in name]
    sequences, start = [{name: [] for name in names}], 0
    for stored, shared in zip(pack["seq_lengths"], pack["prefix_lengths"], strict=True):
        before = sequences[-1]
        assert shared <= len(before["tree_input_ids"])
        prefixes = {n: [OFF[n]] * shared if n in OFF else before[n][:shared] for n in names}
        sequences.append({n: prefixes[n] + pack[n][start : start + stored] for n in names})
        start += stored
    return sequences[1:]


def naive_plan(ids, limits, capacity, max_pieces, waiting):
    """The walk of `best_fit_in_tree`, as a recursion. Each pack is its stored size and its rows."""

    def packs_below(rows, depth, parent_depth):
        branches = {}
        for row in rows:
            branches.setdefault(tuple(ids[row][depth : depth + 1]) or row, []).append(row)
        packs = []
        for first, *others in branches.values():
            if others:
                deeper = min(common(ids[first], ids[other]) for other in others)
                packs += packs_below([first, *others], deeper, depth)
            else:
                packs.append({"rows": [first], "size": len(ids[first]), "forgone": 0})

        def shared(pack):
            return min(limits[pack["rows"][0]], depth)

        kept, hosts = [], []  # the hosts in the order in which they last changed
        for pack in sorted(packs, key=lambda pack: (shared(pack), -pack["size"], pack["rows"][0])):
            size = pack["size"] - shared(pack)
            pack["forgone"] = max(pack["forgone"], shared(pack))
            fitting = []
            if depth == 0 or pack["forgone"] - parent_depth > waiting * size:
                pack["forgone"] = 0
                fitting = [host for host in hosts[::-1] if host["size"] + size <= capacity]
                fitting = [host for host in fitting if len(host["rows"]) < max_pieces]
            for host in sorted(fitting, key=lambda host: -host["size"]):
                hosts.remove(host)
                if len(host["rows"]) + len(pack["rows"]) <= max_pieces:
                    host["rows"] += pack["rows"]
                    host["size"] += size
                    hosts.append(host)
                    break
            else:
                kept.append(pack)
                hosts.append(pack)
        return kept

    return [pack["rows"] for pack in packs_below(range(len(ids)), 0, -1)]
