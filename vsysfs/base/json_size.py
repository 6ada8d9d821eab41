"""Estimates the memory that JSON will need before it is parsed.

Its length is a poor guide: the three bytes `[],` become 64 in memory.
"""


def most_values(data: bytes) -> int:
    """Return an upper bound on the number of values in JSON."""
    return 1 + sum(map(data.count, (b",", b"[", b"{")))
