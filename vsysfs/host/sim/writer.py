"""Writes folders, attributes and links the way the kernel's driver core makes them."""

import errno
import hashlib
import itertools
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable

from vsysfs.host import manifest
from vsysfs.host.sim.description import Description

#: This fills every file that only root may read, and `config` past its header, so that tests can find a leak.
ROOT_ONLY = b"<root-only>"


def shuffled(count: int) -> list[int]:
    """The numbers that a driver hands out when devices do not come up in PCI order."""
    return [*range(1, count, 2), *range(0, count, 2)]


class Writer:
    """Writes the files of one simulated host. Paths are relative to its sys/."""

    def __init__(self, folder: str, description: Description) -> None:
        self.description = description
        self.folder = folder
        self.dev_nodes: dict[str, int] = {}
        self.addressed: set[str] = set()
        self._read_errors: dict[str, int] = {}
        self._counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._made = {"", ".."}
        os.makedirs(folder, exist_ok=True)
        os.mkdir(f"{folder}/sys")
        os.chmod(f"{folder}/sys", 0o755)
        self._sys = os.open(f"{folder}/sys", os.O_PATH)

    def close(self) -> None:
        os.close(self._sys)

    def write_manifest(self) -> None:
        facts = manifest.Manifest(self._read_errors, self.dev_nodes, frozenset(self.addressed))
        self.binary(f"../{manifest.NAME}", facts.encode(), 0o644)

    def next(self, counter: str) -> int:
        return next(self._counters[counter])

    def unique(self, label: str, size: int) -> bytes:
        """Bytes for an identifier, the same in every build of this host."""
        return hashlib.shake_128(f"{self.description.hostname} {label}".encode()).digest(size)

    def uuid(self, label: str) -> str:
        return str(uuid.UUID(bytes=self.unique(label, 16)))

    def mac(self) -> bytes:
        """Return a new MAC address. They all come from one block, as a vendor's do."""
        serial = int.from_bytes(self.unique("mac", 2)) << 7
        return b"\xa0\x88\xc2" + (serial + self.next("mac")).to_bytes(3)

    def mkdir(self, path: str) -> None:
        if path not in self._made:
            self.mkdir(path.rpartition("/")[0])
            os.mkdir(path, dir_fd=self._sys)
            os.chmod(path, 0o755, dir_fd=self._sys)  # whatever the umask is
            self._made.add(path)

    def chmod(self, path: str, mode: int) -> None:
        os.chmod(path, mode, dir_fd=self._sys)

    def binary(self, path: str, data: bytes, mode: int = 0o444) -> None:
        self.mkdir(path.rpartition("/")[0])
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self._sys)
        try:
            os.write(fd, data)
            os.fchmod(fd, mode)
        finally:
            os.close(fd)

    def text(self, path: str, value: object, mode: int = 0o444) -> None:
        """Write one attribute. With the value None it opens, but reading it gives EINVAL."""
        if value is None:
            self._read_errors[path] = errno.EINVAL
        self.binary(path, b"" if value is None else f"{value}\n".encode(), mode)

    def attrs(self, folder: str, /, **values: object) -> None:
        for name, value in values.items():
            self.text(f"{folder}/{name}", value)

    def settings(self, folder: str, /, **values: object) -> None:
        """Write attributes that root may change."""
        for name, value in values.items():
            self.text(f"{folder}/{name}", value, 0o644)

    def root_only(self, folder: str, *names: str, mode: int = 0o600) -> None:
        for name in names:
            self.binary(f"{folder}/{name}", ROOT_ONLY + b"\n", mode)

    def write_only(self, folder: str, *names: str) -> None:
        for name in names:
            self.binary(f"{folder}/{name}", b"", 0o200)

    def proc(self, path: str, lines: Iterable[str]) -> None:
        self.text(f"../proc/{path}", "\n".join(lines))

    def link(self, path: str, target: str) -> None:
        """Write a relative link. As in sysfs, it ends with the target's name, even for a folder above."""
        folder = path.rpartition("/")[0]
        self.mkdir(folder)
        self.mkdir(target)
        here, there = folder.split("/"), target.split("/")
        shared = 0
        while shared < min(len(here), len(there) - 1) and here[shared] == there[shared]:
            shared += 1
        os.symlink("../" * (len(here) - shared) + "/".join(there[shared:]), path, dir_fd=self._sys)

    def uevent(self, path: str, lines: Iterable[str] = ()) -> None:
        self.binary(f"{path}/uevent", "".join(f"{line}\n" for line in lines).encode(), 0o644)

    def module(self, name: str, version: str | None = None, uses: Iterable[str] = ()) -> None:
        if f"module/{name}" in self._made:
            return
        self.attrs(f"module/{name}", initstate="live", refcnt=1, coresize=65536)
        self.mkdir(f"module/{name}/holders")
        if version:
            self.attrs(f"module/{name}", version=version)
        for used in uses:
            self.module(used)
            self.link(f"module/{used}/holders/{name}", f"module/{name}")

    def bus_device(
        self, bus: str, path: str, driver: str | None = None, uevent: Iterable[str] = (), module: str = ""
    ) -> None:
        name = path.rpartition("/")[2]
        self.link(f"bus/{bus}/devices/{name}", path)
        self.link(f"{path}/subsystem", f"bus/{bus}")
        self.uevent(path, [f"DRIVER={driver}", *uevent] if driver else uevent)
        if not driver:
            return
        folder = f"bus/{bus}/drivers/{driver}"
        if folder not in self._made:
            module = module or driver.replace("-", "_")
            self.write_only(folder, "bind", "unbind", "uevent")
            self.module(module)
            self.link(f"{folder}/module", f"module/{module}")
            self.link(f"module/{module}/drivers/{bus}:{driver}", folder)
        self.link(f"{folder}/{name}", path)
        self.link(f"{path}/driver", folder)

    def class_device(
        self,
        kind: str,
        name: str,
        parent: str | None,
        node: tuple[str, int, int] | None = None,
        uevent: Iterable[str] = (),
    ) -> str:
        """Makes a device of the class `kind`, and gives its folder. `node` is a path in /dev and a number."""
        path = f"{parent or 'devices/virtual'}/{kind}/{name}"
        self.link(f"class/{kind}/{name}", path)
        self.link(f"{path}/subsystem", f"class/{kind}")
        if parent:
            self.link(f"{path}/device", parent)
        if node:
            dev_path, major, minor = node
            uevent = [f"MAJOR={major}", f"MINOR={minor}", f"DEVNAME={dev_path}", *uevent]
            self.attrs(path, dev=f"{major}:{minor}")
            self.link(f"dev/char/{major}:{minor}", path)
            self.dev_nodes[dev_path] = os.makedev(major, minor)
        self.uevent(path, uevent)
        return path
