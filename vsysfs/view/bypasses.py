"""Chooses a view's bypasses, which give unchanged parts of a served folder back to the kernel.

A *cover* is a mount of a folder of the view. A *bypass* is a mount of a real folder or file, in its own place
on top of a cover. Each can lie within the other, to any depth.

A view is still right where a bypass is left out. The job then loses only what the daemon cannot imitate:
root's access, `poll`, and being recognised as sysfs by libudev. Paths are relative to /sys.
"""

import os
import posixpath
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.mounts.plan import FolderId
from vsysfs.view.covers import Served, Setting
from vsysfs.view.origins import Origins
from vsysfs.view.paths import SLOTS, follow
from vsysfs.view.rules import Rules
from vsysfs.view.view import View

#: Each bypass costs a mount whenever a job starts, and a line for every program that reads the mount table.
MAX_BYPASSES = 512


class Mounts(NamedTuple):
    covers: list[str]  # some of these folders may not exist
    bypasses: dict[str, FolderId]


def lay_out(view: View, served: Served, setting: Setting) -> Mounts:
    """Return the mounts by which the daemon serves just these folders."""
    finder = _Finder(view, served, setting)
    found: dict[str, FolderId] = {}
    for folder in sorted(served.filtered):
        if finder.shows(folder) and not any(above in served.whole for above in _upwards(folder)):
            found.update(finder.bypasses_in(folder))
    found.update(finder.below_hidden_functions())
    own = tuple(f"{path}/" for path in _own_folders(view))
    by_rank = sorted(
        found, key=lambda path: (not f"{path}/".startswith(own), not path.startswith("devices/pci"))
    )
    bypasses = {path: found[path] for path in sorted(by_rank[:MAX_BYPASSES])}
    return Mounts(outermost({*served.filtered, *served.whole}, bypasses), bypasses)


def outermost(folders: Collection[str], bypasses: Collection[str] = ()) -> list[str]:
    """Return the served folders that need a cover of their own, because no other cover serves them."""

    def needs_cover(folder: str) -> bool:
        mounted = (
            above for above in _upwards(posixpath.dirname(folder)) if above in folders or above in bypasses
        )
        return next(mounted, None) not in folders

    return sorted(filter(needs_cover, folders))


def _own_folders(view: View) -> Iterator[str]:
    """The folders of the assigned devices."""
    yield from (device.function.path for device in view.scope.devices if device.function)
    yield from view.scope.rdma_folders


def _upwards(path: str) -> Iterator[str]:
    """A path, and the folders above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]


class _Finder:
    def __init__(self, view: View, served: Served, setting: Setting) -> None:
        self._view, self._served, self._setting = view, served, setting
        self._tree = view.netns_sysfs if view.netns_sysfs and view.host.live else view.host.sys
        self._rules = Rules(view.host, view.scope, view.netns_sysfs)
        self._origins = Origins(view.host, view.netns_sysfs)
        self._made_up = view.scope.rebuilt.made_up if view.scope.rebuilt else {}
        #: The job's mount points and the folders above them. A bypass there would hide a mask or a volume.
        self._blocked = {above for point in setting.mount_points for above in _upwards(point)}

    def shows(self, path: str) -> bool:
        """Whether a real path shows in its own place."""
        place = self._origins.places(self._tree, path)[0]
        return not place.moved and path not in self._made_up and not self._rules.hide_path(place)

    def bypasses_in(self, folder: str) -> Iterator[tuple[str, FolderId]]:
        # The inode number is read before the rules are asked. So if another device takes the name in between,
        # the bypass cannot lead to that device.
        for path, status in self._candidates(folder):
            if path in self._served.filtered or path in self._served.whole or not self.shows(path):
                continue
            if path not in self._blocked:
                yield path, [status.st_dev, status.st_ino]
            elif stat.S_ISDIR(status.st_mode) and path not in self._setting.mount_points:
                yield from self.bypasses_in(path)

    def below_hidden_functions(self) -> Iterator[tuple[str, FolderId]]:
        """Yield bypasses for disks, and the container's own interfaces, below hidden adapters."""
        scope = self._view.scope
        stubs = tuple(f"{folder}/" for folder in scope.stubs.values())
        paths = [disk for disk in scope.inventory.disk_folders if disk.startswith(stubs) and self.shows(disk)]
        if self._rules.with_netns_functions:
            links = (follow(self._tree, f"class/net/{name}") for name in self._tree.names("class/net"))
            paths += [path for path in links if path and not self.shows(path)]
        for path, status in self._statuses(path for path in paths if path not in self._blocked):
            yield path, [status.st_dev, status.st_ino]

    def _candidates(self, folder: str) -> list[tuple[str, os.stat_result]]:
        """Return the entries of a served folder that the kernel should answer for, each with its status.

        Modules and slots are too many to bypass all of them, so they count only where root may write to them.
        """
        may_write = self._setting.may_be_root and self._setting.writable
        if folder in ("module", SLOTS.rstrip("/")):
            below = "/parameters" if folder == "module" else ""
            names = self._tree.names(folder) if may_write else ()
            return list(self._statuses(f"{folder}/{name}{below}" for name in names))
        found = []
        with self._tree.folder(folder) as opened:
            for entry in opened.entries() if opened.path == folder else ():
                if entry.is_dir(follow_symlinks=False) or (
                    self._setting.may_be_root and not entry.is_symlink()
                ):
                    with suppress(OSError):
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_ISDIR(status.st_mode) or _is_roots(entry.name, status.st_mode, may_write):
                            found.append((f"{folder}/{entry.name}", status))
        return found

    def _statuses(self, paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
        for path in paths:
            with suppress(OSError):
                yield path, self._tree.lstat(path)


def _is_roots(name: str, mode: int, may_write: bool) -> bool:
    """Whether root can do more with a file than other users can.

    Such a file needs a bypass, because the daemon offers only what every user may do.
    """
    only_root_reads = mode & 0o440 and not mode & stat.S_IROTH
    return bool(name == "config" or only_root_reads or (may_write and mode & 0o222))
