"""Where Slurm keeps its configuration files, and how to read them."""

import os
import re
from collections.abc import Callable, Iterable

CONFIG_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/usr/local/etc/slurm")
#: Where slurmd keeps the files that it has fetched from the controller, which it overwrites.
CONFIGLESS = "/run/slurm/conf"
_MAX_INCLUDES = 8


def config_candidates(named: str) -> list[str]:
    """Return the paths at which slurm.conf may be, in order. `named` is SLURM_CONF, or empty."""
    usual = [f"{folder}/slurm.conf" for folder in (*CONFIG_FOLDERS, CONFIGLESS)]
    return [os.path.abspath(named)] if named else usual


def plugstack_path(config: str, lines: Iterable[str]) -> str:
    """Return the path of plugstack.conf, given that of slurm.conf and its lines."""
    settings = re.findall(r'(?i)(?<!\S)PlugStackConfig\s*=\s*"?([^\s"]+)', "\n".join(lines))
    return os.path.join(os.path.dirname(config), settings[-1] if settings else "plugstack.conf")


def config_lines(
    path: str,
    read: Callable[[str], str | None],
    matching: Callable[[str], Iterable[str]],
    depth: int = _MAX_INCLUDES,
) -> list[str]:
    """Return the lines of one of Slurm's files, without comments, and with those that it includes."""
    lines = []
    for line in (line.partition("#")[0] for line in (read(path) or "").replace("\\\n", "").splitlines()):
        if depth and (included := re.fullmatch(r"(?i)\s*include\s+(\S+)\s*", line)):
            for other in matching(os.path.join(os.path.dirname(path), included[1])):
                lines += config_lines(other, read, matching, depth - 1)
        else:
            lines.append(line)
    return lines
