"""Reads a mount namespace's table of mounts from /proc/PID/mountinfo."""

import functools
import os
import re
from typing import NamedTuple

FUSE_TYPE = "fuse.vsysfs"
_ESCAPE = re.compile(r"\\([0-7]{3})")
_CONTEXT = re.compile(r',context=("[^"]*"|[^,]*)')  # it is quoted if it holds a comma


class Mount(NamedTuple):
    id: int
    parent: int
    root: str  # the folder of its filesystem that it shows
    point: str
    read_only: bool
    shared: bool
    kind: str
    source: str
    device: int  # as `st_dev` of its files
    label: str = ""  # the SELinux label that the mount gives to all of its files

    @property
    def ours(self) -> bool:
        """Whether vsysfs made it. The source of a tmpfs also names its view, after a colon."""
        return self.source.partition(":")[0] == "vsysfs"


def _unescaped(field: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)


@functools.lru_cache(maxsize=4096)  # the mounter reads the table again after each change
def _parsed(line: str) -> Mount:
    fields = line.split(" ")
    end = fields.index("-", 6)
    names = [fields[3], fields[4], fields[end + 1], fields[end + 2]]
    root, point, kind, source = map(_unescaped, names) if "\\" in line else names
    major, minor = fields[2].split(":")
    read_only, shared = fields[5].startswith("ro"), " shared:" in line.partition(" - ")[0]
    device = os.makedev(int(major), int(minor))
    context = _CONTEXT.search(fields[-1])
    label = _unescaped(context[1].strip('"')) if context else ""
    return Mount(int(fields[0]), int(fields[1]), root, point, read_only, shared, kind, source, device, label)


def read_mounts(path: str = "/proc/self/mountinfo", folder: int | None = None) -> list[Mount]:
    with open(os.open(path, os.O_RDONLY, dir_fd=folder), "rb") as file:
        return [_parsed(line) for line in os.fsdecode(file.read()).split("\n") if line]
