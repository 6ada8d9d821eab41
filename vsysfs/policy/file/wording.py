"""Helpers that word the messages about a policy or a host."""

import difflib
from collections.abc import Iterable, Sequence

Place = tuple[str | int, ...]  # the keys and list positions that lead to a value
MAX_QUOTED = 60  # characters


class Mistake(ValueError):
    """Says what is wrong with a value. `at` leads to the part of it that is wrong.

    The loader adds the file and the line.
    """

    def __init__(self, problem: str, *at: str | int) -> None:
        super().__init__(problem)
        self.at: Place = at


def quoted(value: object) -> str:
    """Return a user's value for a message: short and on one line."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    text = str(value)
    return repr(text if len(text) <= MAX_QUOTED else text[: MAX_QUOTED - 3] + "...")


def listed(names: Sequence[str], most: int = 40) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more if names else "none"


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def near_match(word: object, known: Iterable[str]) -> str:
    """Return "; did you mean ...?" with the one of `known` that is like `word`, or "" if none is."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower()[:100], by_lower, n=1)
    return f"; did you mean '{by_lower[close[0]]}'?" if close else ""
