"""Prints the commands' output.

Text is never read as markup, and a name is never cut short. Colour is used only on a terminal, and never
under NO_COLOR.
"""

import json
import os
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from vsysfs.base.text import printable, say

Cell = str | Text


def styled(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))


def print_json(**fields: object) -> None:
    """Print what `--json` gives: an object with these fields and the version of their format."""
    print_plain(json.dumps({"version": 1, **fields}, indent=2))


def print_plain(text: str) -> None:
    # Flush now, so that typer sees a closed pipe and ends quietly. At exit, Python would print an error.
    print(text, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


class Screen:
    """Prints lines, paragraphs and tables on standard output, fitted to the terminal's width."""

    def __init__(self) -> None:
        plain = bool(os.environ.get("NO_COLOR"))
        self._console = Console(soft_wrap=True, color_system=None if plain else "auto")
        self.width = self._console.width
        self.ascii_only = self._console.options.ascii_only

    def line(self, *parts: Cell) -> None:
        text = Text.assemble(*map(_as_text, parts))
        text.rstrip()
        if self.ascii_only:
            text.plain = text.plain.encode("ascii", "replace").decode()
        self._console.print(text)

    def heading(self, title: str) -> None:
        self.line()
        self.line(styled(title, "bold"))

    def paragraph(self, text: str, lead: Cell = "") -> None:
        """Print `lead` and then `text`, wrapped between words and indented as far as `lead` reaches."""
        room = max(min(self.width, 100) - len(lead), 20)
        for part in textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False):
            self.line(lead, part)
            lead = " " * len(lead)

    def table(self, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Print a table, with a dash for None. Columns that do not fit go into a further table below."""
        grid = [[styled(title, "bold") for title in head], *([*map(_as_text, row)] for row in rows)]
        widths = [max(row[column].cell_len for row in grid) for column in range(len(head))]
        pages: list[list[int]] = [[0]]
        for column in range(1, len(head)):
            if len(pages[-1]) > 1 and sum(widths[c] + 2 for c in pages[-1]) + widths[column] > self.width:
                pages.append([0])
            pages[-1].append(column)
        for page in pages:
            if page is not pages[0]:
                self.line()
            for row in grid:
                self.line(*(row[c] + " " * (widths[c] - row[c].cell_len + 2) for c in page))


def _as_text(cell: object) -> Text:
    return cell if isinstance(cell, Text) else styled("-" if cell is None else str(cell))
