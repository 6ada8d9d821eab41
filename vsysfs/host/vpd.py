"""Reads a card's vital product data (VPD), which alone identifies NVLink bridges and Data Direct pairs.

Only root may read it. It holds serial numbers, so only the facts that are derived from it leave this module.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vsysfs.host.inventory import Function

if TYPE_CHECKING:
    from vsysfs.host.tree import Tree

#: How long to wait for all functions together. It is slow: firmware hands the VPD out four bytes at a time.
READ_SECONDS = 2.0
_MAX_BYTES = 8192
_NAME_TAG, _READ_ONLY_TAG, _LARGE_TAG = 0x82, 0x90, 0x80
_NVLINK_BRIDGE_MARK = b"SMDL=SW_MNG"
_CARD_KEYWORD = b"V3"


@dataclass(frozen=True)
class VpdFacts:
    nvlink_bridge: bool = False
    #: The same number for all functions of one card, whichever PCI domains they are in.
    card: int | None = None


class VpdReader:
    """Reads each function's VPD once, in a thread of its own. Any thread may ask it."""

    def __init__(self, saved: Mapping[str, VpdFacts] | None = None, seconds: float = READ_SECONDS) -> None:
        """`saved` holds a capture's facts, by address."""
        self._saved = saved or {}
        self._seconds = seconds
        self._lock = threading.Lock()
        # By the address and the inode number of `vpd`, which is another for a card that was plugged in again.
        self._reads: dict[tuple[str, int], _Read] = {}
        self._last: list[_Read] = []

    @property
    def has_late_facts(self) -> bool:
        """Whether to call `facts` again, because a read that it missed has finished or may soon finish."""
        return any(read.is_late for read in self._last)

    def facts(self, sys: "Tree", functions: Iterable[Function], *, wait: bool = True) -> dict[str, VpdFacts]:
        """Return the known facts of these functions, by address. With `wait`, wait until the deadline."""
        found, reads = {}, {}
        with self._lock:
            for function in functions:
                address, path = function.address, f"{function.path}/vpd"
                if address in self._saved:
                    found[address] = self._saved[address]
                    continue
                with contextlib.suppress(OSError):
                    key = address, sys.lstat(path).st_ino
                    if key not in self._reads:
                        self._reads[key] = _Read(sys, path, self._seconds)
                    reads[address] = self._reads[key]
            self._last = list(reads.values())
        cards: dict[bytes, int] = {}
        for address, read in reads.items():
            if fields := read.result(wait):
                card = fields.get(_CARD_KEYWORD)
                found[address] = VpdFacts(
                    nvlink_bridge=any(_NVLINK_BRIDGE_MARK in value for value in fields.values()),
                    card=cards.setdefault(card, len(cards)) if card else None,
                )
        return found


class _Read:
    """Reads one VPD in a thread. If that is stuck it is left running, and a late result is still used."""

    def __init__(self, sys: "Tree", path: str, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._fields: dict[bytes, bytes] = {}
        self._missed = False  # the last `result` was empty
        # Not an executor's thread: the interpreter would wait for that at exit.
        self._thread = threading.Thread(target=self._run, args=(sys, path), daemon=True)
        self._thread.start()

    def _run(self, sys: "Tree", path: str) -> None:
        with contextlib.suppress(OSError):
            self._fields = dict(_read_only_fields(sys.read(path, _MAX_BYTES, wait=True)))

    @property
    def is_late(self) -> bool:
        under_way = self._thread.is_alive() and time.monotonic() < self._deadline
        return self._missed and (under_way or bool(self._fields))

    def result(self, wait: bool) -> dict[bytes, bytes]:
        if wait:
            self._thread.join(max(self._deadline - time.monotonic(), 0))
        fields = self._fields
        self._missed = not fields
        return fields


def _read_only_fields(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield keywords and values. VPD is a row of tagged parts, of which the product's name is the first."""
    if data[:1] != bytes([_NAME_TAG]):
        return
    while len(data) >= 3 and data[0] & _LARGE_TAG:
        end = 3 + int.from_bytes(data[1:3], "little")
        fields = data[3:end] if data[0] == _READ_ONLY_TAG else b""
        while len(fields) >= 3 and len(fields) >= (size := 3 + fields[2]):
            yield fields[:2], fields[3:size].strip(b"\0 ")
            fields = fields[size:]
        data = data[end:]
