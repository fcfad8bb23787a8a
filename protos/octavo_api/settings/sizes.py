"""Reads numbers that have a unit, such as `32k` and `4GiB`."""

import re
from fractions import Fraction

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([kmgt])(ib?|b)?|b)", re.IGNORECASE)
_PREFIXES = "kmgt"


def parse_size(text: str) -> int | None:
    """Returns the number that a size stands for, rounded down, or None if the text is not a size.

    A lone letter is read as vLLM reads it: `k` is 1000 and `K` is 1024. In any case of letters,
    `KB` is 1000, and `KiB` or `Ki` is 1024. The same holds for M, G and T.
    """
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    number, prefix, suffix = match.groups("")
    is_binary = suffix.lower().startswith("i") if suffix else prefix.isupper()
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if is_binary else 1000) ** power)
