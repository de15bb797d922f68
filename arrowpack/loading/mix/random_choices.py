"""Random choices that are the same on every machine and in every release."""

import hashlib
import math

from arrowpack.storage.manifest import digest


def random_below(count: int, *key: object) -> int:
    """A number in `range(count)` that depends only on the key."""
    return int(digest(*key), 16) % count


def permutation(count: int, *key: object) -> list[int]:
    """An order of `range(count)` that depends only on the key."""
    stream = hashlib.shake_128(digest(*key).encode()).digest(8 * count)
    return sorted(range(count), key=lambda at: stream[8 * at : 8 * at + 8])


def stride(count: int, *key: object) -> int:
    """A step that visits all of `range(count)`, with any visits in a row spread evenly over it.

    That needs small terms in the continued fraction of `step / count`. Without a key they are all
    1, which is the golden ratio. With one, each is 1 or 2.
    """
    bits = random_below(1 << 64, *key) if key else 0
    numerator, denominator = 0, 1
    for place in range(64):
        term = 1 + (bits >> place & 1)
        numerator, denominator = denominator, term * denominator + numerator
    near = count * numerator // denominator
    steps = [step for step in range(max(near - 32, 1), near + 33) if math.gcd(step, count) == 1]
    return min(steps, key=lambda step: (_sum_of_terms(step, count), abs(step - near)))


def _sum_of_terms(step: int, count: int) -> int:
    """The sum of the terms in the continued fraction of `step / count`."""
    total = 0
    while count:
        total += step // count
        step, count = count, step % count
    return total
