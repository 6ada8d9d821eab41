"""What a replayed host's files cannot say for themselves. It lies beside sys/, and may be absent."""

import errno
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from vsysfs.attach.errors import BadInput, describe
from vsysfs.host.tree import Tree

NAME = "vsysfs-host.json"
VERSION = 1
MAX_BYTES = 128 << 20


def parse_rdev(text: str) -> int:
    """A device number written `major:minor`. Raises ValueError."""
    major, minor = map(int, text.split(":"))
    if not (0 <= major < 1 << 12 and 0 <= minor < 1 << 20):
        raise ValueError(f"{text} is no device number")
    return os.makedev(major, minor)


@dataclass(frozen=True)
class Manifest:
    #: The errno of each file that opens but cannot be read, by its path below sys/.
    read_errors: Mapping[str, int] = field(default_factory=dict)
    #: Character devices by their path below /dev; None if they were not recorded.
    dev_nodes: Mapping[str, int] | None = None
    #: The interfaces that have an IP address.
    addressed: frozenset[str] = frozenset()
    true_modes: bool = True

    def encode(self) -> bytes:
        # Errors go by name, because their numbers differ between CPU architectures.
        errors: dict[str, list[str]] = {}
        for path, code in self.read_errors.items():
            errors.setdefault(errno.errorcode.get(code, "EIO"), []).append(path)
        nodes = {path: f"{os.major(n)}:{os.minor(n)}" for path, n in (self.dev_nodes or {}).items()}
        fields = {
            "version": VERSION,
            "true_modes": self.true_modes,
            "addressed": sorted(self.addressed),
            "dev_nodes": None if self.dev_nodes is None else nodes,
            "read_errors": errors,
        }
        return json.dumps(fields, indent=1).encode() + b"\n"

    @classmethod
    def load(cls, top: Tree, shown: str) -> Self:
        """The manifest in `top`, or an empty one. `shown` names the host in messages."""
        if not top.exists(NAME):
            return cls()
        try:
            size = top.lstat(NAME).st_size
            if size > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            fields = json.loads(top.read(NAME, size))
            if fields.get("version") != VERSION:
                raise BadInput(
                    f"{shown}: {NAME} has version {fields.get('version')!r}, "
                    f"and this vsysfs reads version {VERSION}"
                )
            errors, nodes = fields.get("read_errors", {}), fields.get("dev_nodes")
            codes = {name: code for code, name in errno.errorcode.items()}
            return cls(
                {str(path): codes.get(name, errno.EIO) for name, paths in errors.items() for path in paths},
                None if nodes is None else {path: parse_rdev(text) for path, text in nodes.items()},
                frozenset(map(str, fields.get("addressed", ()))),
                bool(fields.get("true_modes", True)),
            )
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise BadInput(f"{shown}: {NAME} is damaged: {describe(error)}") from None
