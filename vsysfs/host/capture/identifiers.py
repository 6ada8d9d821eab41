"""Replaces what identifies a machine. Equal values stay equal, and a GUID or GID still follows its MAC."""

import dataclasses
import ipaddress
import os
import re
import secrets
import uuid
from collections.abc import Callable

from vsysfs.host.capture.collect import Snapshot

_ADDRESS_FILE = re.compile(r".*/(net/[^/]+/address|node_guid|sys_image_guid|gids/\d+)")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}", re.IGNORECASE)
# How udev and rdma_rename make a name from a MAC or a GUID: enx..., rocex...
_NAMED_AFTER = re.compile(r"(?<=[a-z]x)([0-9a-f]{16}|[0-9a-f]{12})(?![0-9a-f])")
_HEX = re.compile(r"[0-9a-f]{12,}", re.IGNORECASE)
_DOTTED = re.compile(r"(?<![0-9])[0-9]{1,3}(\.[0-9]{1,3}){3}(?![0-9])")
_CPU_SERIAL = re.compile(r"^(Serial\s*: )(.+)$", re.MULTILINE)
_KFD_SERIAL = re.compile(r"^((?:unique|hive)_id )([1-9][0-9]*)$", re.MULTILINE)
_LINK_LOCAL = bytes.fromhex("fe80000000000000")
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


def anonymize(snapshot: Snapshot) -> Snapshot:
    new = _Replacements()
    # Addresses come first, so that they are known when they turn up in a name.
    addresses = {
        p: new.address_file(data) for p, data in snapshot.files.items() if _ADDRESS_FILE.fullmatch(p)
    }
    files = {new.path(p): addresses.get(p) or new.content(p, data) for p, data in snapshot.files.items()}
    return dataclasses.replace(
        snapshot,
        folders=[new.path(path) for path in snapshot.folders],
        files=files,
        writable={new.path(path) for path in snapshot.writable},
        links={new.path(path): new.path(text) for path, text in snapshot.links.items()},
        read_errors={new.path(path): code for path, code in snapshot.read_errors.items()},
        addressed=frozenset(map(new.path, snapshot.addressed)),
    )


class _Replacements:
    """Gives each identifier a new value, and the same one each time.

    New values are counted or random. A hash of a MAC or an IP address could be undone by trying them all.
    """

    def __init__(self) -> None:
        self._tag = secrets.token_bytes(2)  # keeps a new value from being another device's old one
        self._tables: dict[str, dict[bytes, bytes]] = {}
        self._known: dict[str, str] = {}  # MACs and GUIDs in hex, and dotted IP addresses
        self._names: dict[str, str] = {}

    def _lookup(self, kind: str, old: bytes, make: Callable[[int], bytes]) -> bytes:
        table = self._tables.setdefault(kind, {})
        if old not in table:
            table[old] = make(len(table) + 1)
        return table[old]

    def address_file(self, data: bytes) -> bytes:
        text = os.fsdecode(data).strip("\0\n ")
        try:
            old = bytes.fromhex(text.replace(":", ""))
        except ValueError:
            old = b""
        return f"{self._address(old).hex(':', 2 if text[4:5] == ':' else 1)}\n".encode() if data else b""

    def _address(self, old: bytes) -> bytes:
        if not any(old):
            return old
        match len(old):
            case 4:  # a tunnel's
                return self._ipv4(old)
            case 8:
                return self._guid(old)
            case 16:
                return self._gid(old)
            case 20:  # IPoIB: flags and a queue pair, then the port's GID
                return old[:4] + self._gid(old[4:])
        return self._opaque(old)

    def _opaque(self, old: bytes) -> bytes:
        size = len(old)
        new = self._lookup(
            "hardware", old, lambda n: (b"\x02" + self._tag + n.to_bytes(max(size - 3, 3)))[-size:]
        )
        self._known[old.hex()] = new.hex()
        return new

    def _guid(self, old: bytes) -> bytes:
        """Return a new GUID. Most are a MAC with two bytes in the middle, and so follow the new MAC.

        One in the EUI-64 form also has a bit flipped.
        """
        flip = {b"\xff\xfe": 2, b"\x03\x00": 0}.get(old[3:5])
        if flip is None:
            return self._opaque(old) if any(old) else old
        mac = self._address(bytes([old[0] ^ flip]) + old[1:3] + old[5:])
        new = bytes([mac[0] ^ flip]) + mac[1:3] + old[3:5] + mac[3:]
        self._known[old.hex()] = new.hex()
        return new

    def _gid(self, old: bytes) -> bytes:
        if old.startswith(_MAPPED_IPV4):
            return _MAPPED_IPV4 + self._ipv4(old[12:])
        prefix = old[:8]
        if prefix != _LINK_LOCAL:
            prefix = self._lookup("prefix", prefix, lambda n: bytes.fromhex("20010db8") + n.to_bytes(4))
        return prefix + self._guid(old[8:])

    def _ipv4(self, old: bytes) -> bytes:
        """Return a new IPv4 address. Those of one /24 stay in one, as RoCE chooses GIDs by subnet."""
        if old.startswith(b"\xa9\xfe"):  # link-local ones stay link-local
            new = self._lookup("link-local", old, lambda n: b"\xa9\xfe" + (n % 65536).to_bytes(2))
        else:
            subnet = self._lookup("subnet", old[:3], lambda n: ((240 << 16) + n).to_bytes(3))
            new = self._lookup(subnet.hex(), old, lambda n: subnet + bytes([n % 256]))
        self._known[str(ipaddress.IPv4Address(old))] = str(ipaddress.IPv4Address(new))
        return new

    def _serial(self, old: str) -> str:
        return self._lookup("serial", os.fsencode(old.strip()), lambda n: b"SERIAL%04d" % n).decode()

    def _decimal_serial(self, old: str) -> str:
        return str(
            int.from_bytes(self._lookup("decimal", os.fsencode(old), lambda _: secrets.token_bytes(8)))
        )

    def _uuid(self, match: re.Match[str]) -> str:
        return str(
            uuid.UUID(bytes=self._lookup("uuid", uuid.UUID(match[0]).bytes, lambda _: uuid.uuid4().bytes))
        )

    def _hex_run(self, match: re.Match[str]) -> str:
        """Replace a known MAC or GUID anywhere in a run of hex digits, which may include nearby letters."""
        run = match[0]
        for size in (16, 12):
            for start in range(len(run) - size + 1):
                if new := self._known.get(run[start : start + size].lower()):
                    return run[:start] + new + run[start + size :]
        return run

    def _text(self, text: str) -> str:
        for match in _NAMED_AFTER.finditer(text):  # its interface may have another address by now
            self._address(bytes.fromhex(match[0]))
        text = _UUID.sub(self._uuid, text)
        text = _MAC.sub(lambda match: self._address(bytes.fromhex(match[0].replace(":", ""))).hex(":"), text)
        text = _DOTTED.sub(lambda match: self._known.get(match[0], match[0]), text)
        return _HEX.sub(self._hex_run, text)

    def path(self, path: str) -> str:
        names = path.split("/")
        for name in names:
            if name not in self._names:
                self._names[name] = self._text(name)
        return "/".join(self._names[name] for name in names)

    def content(self, path: str, data: bytes) -> bytes:
        folder, name = os.path.split(path)
        text = os.fsdecode(data)
        if name in ("config", "resource") or not data:
            return data
        if name == "node_desc":  # free text, which usually starts with the host's name
            text = f"host {self.path(os.path.basename(folder))}\n"
        elif name == "serial":
            text = f"{self._serial(text)}\n"
        elif name == "xgmi_hive_id":
            text = f"{self._decimal_serial(text.strip())}\n"
        elif "/kfd/topology/" in path:
            text = _KFD_SERIAL.sub(lambda match: match[1] + self._decimal_serial(match[2]), text)
        elif name == "cpuinfo":
            text = _CPU_SERIAL.sub(lambda match: match[1] + self._serial(match[2]), text)
        else:
            text = self._text(text)
        return os.fsencode(text)
