"""The manifest of a replayed host: facts that its files cannot hold, such as device numbers.

It is a JSON file beside sys/, and may be absent.
"""

import errno
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from vsysfs.base.errors import BadInput, describe
from vsysfs.base.json_size import most_values
from vsysfs.base.nodes import is_device_number
from vsysfs.host.tree import Tree
from vsysfs.host.vpd import VpdFacts

NAME = "vsysfs-host.json"
VERSION = 1
MAX_BYTES = 128 << 20
MAX_VALUES = 1_500_000  # more paths than MAX_BYTES has room for


def parse_rdev(text: str) -> int:
    """A device number written `major:minor`. Raises ValueError."""
    major, minor = map(int, text.split(":"))
    if not is_device_number(major, minor):
        raise ValueError(f"{text} is no device number")
    return os.makedev(major, minor)


def _names(value: object) -> frozenset[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise TypeError
    return frozenset(value)


def _read_errors(value: Mapping[str, object]) -> dict[str, int]:
    codes = {name: code for code, name in errno.errorcode.items()}
    return {
        path: codes.get(name, errno.EIO) for name, paths in value.items() for path in sorted(_names(paths))
    }


def _vpd_facts(value: Mapping[str, Any]) -> VpdFacts:
    bridge, card = value.get("nvlink_bridge", False), value.get("card")
    if not (isinstance(bridge, bool) and isinstance(card, int | None)):
        raise TypeError
    return VpdFacts(bridge, card)


#: Each key's reader, and what it takes.
_KEYS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "read_errors": (_read_errors, 'lists of paths by errno name, such as {"EINVAL": ["a/b"]}'),
    "dev_nodes": (
        lambda nodes: {path: parse_rdev(text) for path, text in nodes.items()},
        'major:minor by path, such as {"nvidia0": "195:0"}',
    ),
    "addressed": (_names, "a list of interface names"),
    "true_modes": (lambda flag: bool([False, True].index(flag)), "true or false"),
    "vpd": (
        lambda facts: {address: _vpd_facts(known) for address, known in facts.items()},
        'facts by address, such as {"0000:05:00.0": {"nvlink_bridge": true, "card": 0}}',
    ),
}


@dataclass(frozen=True)
class Manifest:
    #: The errno of each file that opens but cannot be read, by its path below sys/.
    read_errors: Mapping[str, int] = field(default_factory=dict)
    #: Character devices by their path below /dev; None if they were not recorded.
    dev_nodes: Mapping[str, int] | None = None
    #: The interfaces that have an IP address; None if they were not recorded.
    addressed: frozenset[str] | None = None
    true_modes: bool = True
    #: What was derived from the VPD of functions, by address. The VPD itself is never saved.
    vpd: Mapping[str, VpdFacts] = field(default_factory=dict)

    def encode(self) -> bytes:
        # Errors go by name, because their numbers differ between CPU architectures.
        errors: dict[str, list[str]] = {}
        for path, code in self.read_errors.items():
            errors.setdefault(errno.errorcode.get(code, "EIO"), []).append(path)
        nodes = {path: f"{os.major(n)}:{os.minor(n)}" for path, n in (self.dev_nodes or {}).items()}
        fields = {
            "version": VERSION,
            "true_modes": self.true_modes,
            "addressed": None if self.addressed is None else sorted(self.addressed),
            "dev_nodes": None if self.dev_nodes is None else nodes,
            "read_errors": errors,
            "vpd": {address: asdict(facts) for address, facts in self.vpd.items()},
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
            data = top.read(NAME, size)
            if most_values(data) > MAX_VALUES:
                raise ValueError(f"it has more than {MAX_VALUES:,} values")
            fields = json.loads(data)
            if not isinstance(fields, dict):
                raise ValueError("it holds no JSON object")
            if fields.get("version") != VERSION:
                raise BadInput(
                    f"{shown}: {NAME} has version {fields.get('version')!r}, "
                    f"and this vsysfs reads version {VERSION}"
                )
            known = {}
            for key, (read, form) in _KEYS.items():
                try:
                    if fields.get(key) is not None:
                        known[key] = read(fields[key])
                except (ValueError, TypeError, AttributeError):
                    raise ValueError(f"`{key}` must be {form}") from None
            return cls(**known)
        except (OSError, ValueError, RecursionError) as error:
            raise BadInput(f"{shown}: {NAME} is damaged: {describe(error)}") from None
