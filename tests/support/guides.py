"""The commands in a page of docs/, and what the page says that they print."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Example(NamedTuple):
    command: str
    shown: str

    def check(self, output):
        """Compare `output` with the page's. `...` stands for any text, and any spaces equal any others."""
        pattern = ".*".join(re.escape(" ".join(part.split())) for part in self.shown.split("..."))
        assert re.fullmatch(pattern, " ".join(output.split())), f"$ {self.command}\n{output}"


def examples(page, heading):
    """Return those in one section. A `console` block shows what they print, and an `sh` block does not."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    found = []
    for kind, block in re.findall(r"```(console|sh)\n(.*?)```", section, re.DOTALL):
        if kind == "sh":
            found += [Example(line, "...") for line in block.splitlines()]
        else:
            found += [Example(*step.split("\n", 1)) for step in re.split(r"(?m)^\$ ", block)[1:]]
    assert found
    return found
