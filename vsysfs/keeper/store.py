"""The table of named descriptors that a keeper holds: all that must outlive a worker.

The table passes to each worker, to the keeper's own new code at `vsysfs restart`, to a daemon that takes
over, and to systemd. Whoever gets it may be of a later release, so the names below must keep their meaning.
"""

import os
from collections.abc import Iterable, Mapping

from vsysfs.base.channel import Channel, checked
from vsysfs.base.protocol import Go, Keep, decode
from vsysfs.keeper import systemd

CONNECTION = "connection"  # /dev/fuse. The views live for as long as some process holds this
QUEUE = "queue"  # a clone of that, from which the present worker takes its requests
INIT = "init"  # a file with the kernel's first request, which every worker needs
HOME = "home"  # the mount namespace that holds the FUSE mount, if that is private
LOCK = "lock"  # the runtime folder's. Its two sockets are stored under their own names
HOST_SYS, HOST_PROC = "host sys", "host proc"  # under --node, /sys and /proc without the node's view
FILE = "file "  # begins the name of each of the worker's files: see daemon/kept_files.py

OWNER = "owner"  # a pidfd of the command that the daemon was started for
STARTER = "starter"  # a channel to that command, which waits until the daemon serves
USERNS = "userns"  # the user namespace of `run`, by which a user's later runs find it
METRICS = "metrics"  # the socket on which the present worker serves metrics
#: The entries that are passed neither to another daemon nor to systemd.
_PRIVATE = (OWNER, STARTER, USERNS, METRICS)


class Store(dict[str, int]):
    """The table, which owns its descriptors. Use `put` and `drop`, which keep systemd's copy in step."""

    is_in_systemd = False

    def put(self, name: str, fd: int) -> None:
        self.drop(name)
        self[name] = fd
        self._copy_to_systemd([name])

    def drop(self, *names: str) -> None:
        for name in [name for name in names if name in self]:
            os.close(self.pop(name))
            if self.is_in_systemd and name not in _PRIVATE:
                systemd.remove_descriptor(name)

    def share_with_systemd(self) -> None:
        """Keep a copy in systemd's descriptor store from now on, if the unit has one."""
        self.is_in_systemd = systemd.has_descriptor_store()
        self._copy_to_systemd(list(self))  # systemd passes over those that it has already

    def _copy_to_systemd(self, names: Iterable[str]) -> None:
        for name in names:
            if self.is_in_systemd and name not in _PRIVATE:
                systemd.store_descriptor(name, self[name])

    def for_successor(self) -> dict[str, int]:
        return {name: fd for name, fd in self.items() if name not in _PRIVATE}


def send_table(receiver: Channel, table: Mapping[str, int], go: Go) -> None:
    for name, fd in table.items():
        receiver.send(Keep(name), [fd])
    receiver.send(go)


def receive_table(keeper: Channel, timeout: float | None) -> tuple[dict[str, int], Go]:
    """Return what `send_table` has sent. A second descriptor under one name is stored as "NAME 1"."""
    table = {}
    while True:
        fields, fds = keeper.receive(timeout)
        match decode(checked(fields)):
            case Keep(name):
                table.update({f"{name} {place}" if place else name: fd for place, fd in enumerate(fds)})
            case Go() as go:
                return table, go
