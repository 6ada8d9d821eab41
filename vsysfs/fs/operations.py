"""The FUSE handlers.

An inode number has the view's slot in its high bits, and a number from that view's table in its low bits. A
file handle is an inode number with a serial number appended below it. A file whose value can change gets a
new node id from each lookup: its inode number with a serial number above it.
"""

import errno
import functools
import logging
import os
import random
import stat
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FileNameT, FUSEError, InodeT, RequestContext

from vsysfs.base.errors import Exhausted
from vsysfs.fs.inodes import NUMBER_BITS, ROOT, Inode
from vsysfs.fs.mounting import NAME_MAX
from vsysfs.fs.served import ServedView
from vsysfs.fs.values import PLACES, Openers, RecentValues
from vsysfs.view.paths import join
from vsysfs.view.verdict import FOLDER, Entry
from vsysfs.view.view import read

log = logging.getLogger(__name__)

_SERIAL_BITS = 14
SLOTS = 1 << (64 - _SERIAL_BITS - NUMBER_BITS)
_NUMBER_MASK = (1 << NUMBER_BITS) - 1
_INODE_BITS = 64 - _SERIAL_BITS
_INODE_MASK = (1 << _INODE_BITS) - 1
_FOREVER = 1e9
#: How long the kernel may remember that a name is absent. Events announce every new device, but not every
#: attribute that a driver adds to one.
_ABSENT_SECONDS = 60
_MAX_OPEN = 256  # how many values or listings a view holds for open files; others are read again

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _guarded(
    handler: Callable[Concatenate["Filesystem", _P], Awaitable[_R]],
) -> Callable[Concatenate["Filesystem", _P], Coroutine[Any, Any, _R]]:
    """Turn any exception of a handler into an errno. Otherwise it would end pyfuse3's loop for all views."""

    @functools.wraps(handler)
    async def guard(self: "Filesystem", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        self.requests += 1
        try:
            return await handler(self, *args, **kwargs)
        except FUSEError:
            raise
        except OSError as error:
            raise FUSEError(error.errno or errno.EIO) from None
        except Exhausted:  # `status` reports the lack of descriptors
            raise FUSEError(errno.EIO) from None
        except Exception:
            log.exception("%s%r failed", handler.__name__, args[:2])
            raise FUSEError(errno.EIO) from None

    return guard


@functools.cache
def _owner() -> tuple[int, int]:
    """Return who owns the files of sysfs: root, or in a user namespace nobody."""
    status = os.stat("/sys")
    return status.st_uid, status.st_gid


def _attributes(number: int, entry: Entry, seconds: float, time: int) -> EntryAttributes:
    attributes = EntryAttributes()
    attributes.st_ino = InodeT(number)
    # This differs for each view, so the kernel drops old inodes when a slot is reused.
    attributes.generation = time
    attributes.st_mode = pyfuse3.ModeT(entry.mode)
    attributes.st_size = entry.size
    attributes.st_rdev = entry.rdev
    attributes.st_uid, attributes.st_gid = _owner()
    attributes.st_nlink = 1  # a true count would tell how many folders are hidden
    attributes.entry_timeout = seconds
    attributes.attr_timeout = _FOREVER  # an inode never changes
    attributes.st_atime_ns = attributes.st_mtime_ns = attributes.st_ctime_ns = time
    return attributes


def _describe(served: ServedView, inode: Inode | None) -> EntryAttributes:
    if inode is None:
        raise FUSEError(errno.ENOENT)
    if inode.entry is None:
        return _attributes(0, FOLDER, _ABSENT_SECONDS, 0)
    return _attributes(served.base | inode.number, inode.entry, _FOREVER * inode.stable, served.born)


def _rest_of(listing: list[Inode], place: int) -> list[tuple[Inode, int]]:
    """Return the entries that follow a place in a listing, each with its own place.

    A place is the offset at which the kernel resumes, and is valid even if another worker began the listing.
    It holds the count of entries so far, and the last one's inode number. If that entry is gone, the next one
    has moved up into its index.
    """
    count, number = place >> NUMBER_BITS, place & _NUMBER_MASK
    if not count and place > 2:  # a place with no count is an inode number plus 2, in number order
        by_number = sorted(listing, key=lambda inode: inode.number)
        return [(inode, inode.number + 2) for inode in by_number if inode.number + 2 > place]
    after_last = (index + 1 for index, inode in enumerate(listing) if inode.number == number)
    start = next(after_last, count - 1) if count else 0
    return [(inode, n << NUMBER_BITS | inode.number) for n, inode in enumerate(listing[start:], start + 1)]


def _hold(held: dict[int, _R], handle: int, value: _R) -> None:
    """Store a value for an open handle, and drop the oldest if there are too many."""
    held[handle] = value
    if len(held) > _MAX_OPEN:
        del held[next(iter(held))]


class Filesystem(pyfuse3.Operations):
    """Serves each view as a folder of the root, which cannot be listed. A view in slot 0 is the root."""

    supports_dot_lookup = False

    def __init__(
        self, values: RecentValues, openers: Openers, on_overgrown: Callable[[ServedView], None]
    ) -> None:
        super().__init__()
        self.views: dict[int, ServedView] = {}
        self.requests = 0
        self._values = values
        self._openers = openers
        self._on_overgrown = on_overgrown
        self._serial = random.getrandbits(_SERIAL_BITS)
        self._lookups = random.getrandbits(_SERIAL_BITS)

    def _find(self, number: int, error: int = errno.ESTALE) -> tuple[ServedView, Inode, Entry]:
        """Return the view, inode and entry that an inode number stands for.

        If it is gone, raise `error`. The default, ESTALE, makes the kernel look the path up again.
        """
        served = self.views.get((number & _INODE_MASK) >> NUMBER_BITS)
        inode = served.inodes.by_number.get(number & _NUMBER_MASK) if served else None
        if served is None or inode is None or inode.entry is None:
            is_lost = served is not None and number & _NUMBER_MASK in served.lost_covers
            raise FUSEError(errno.ENOENT if is_lost else error)
        return served, inode, inode.entry

    def _is_top(self, number: int) -> bool:
        """Whether an inode number is that of the folder which holds all the views."""
        return number == ROOT and 0 not in self.views

    def _new_handle(self, number: int) -> FileHandleT:
        self._serial = (self._serial + 1) % (1 << _SERIAL_BITS)
        return FileHandleT((number & _INODE_MASK) << _SERIAL_BITS | self._serial)

    def _new_handle_for(self, opener: int, number: int) -> FileHandleT:
        """Return a new handle and save which thread opened it, as pyfuse3 does not tell `read` its caller."""
        for _ in range(PLACES):
            handle = self._new_handle(number)
            if self._openers.has_room(handle):
                break
        self._openers.put(handle, opener)
        return handle

    def _save(self, served: ServedView) -> None:
        served.inodes.save()
        if served.overgrown:
            self._on_overgrown(served)

    @_guarded
    async def lookup(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> EntryAttributes:
        if self._is_top(parent_inode):
            slot = name.partition(b"-")[0]
            served = self.views.get(int(slot)) if slot.isdigit() else None
            if served is None or served.name != os.fsdecode(name):
                raise FUSEError(errno.ENOENT)
            return _attributes(served.base | ROOT, FOLDER, _FOREVER, served.born)
        served, parent, folder = self._find(parent_inode)
        if folder.refused:
            raise FUSEError(errno.EACCES)
        if len(name) > NAME_MAX:
            raise FUSEError(errno.ENAMETOOLONG)
        inode = await served.look_up(join(parent.path, os.fsdecode(name)))
        self._save(served)
        attributes = _describe(served, inode)
        if inode and inode.entry and not inode.stable and served.is_new_each_time(inode.path, inode.entry):
            self._lookups = self._lookups % ((1 << _SERIAL_BITS) - 1) + 1
            attributes.st_ino = InodeT(self._lookups << _INODE_BITS | attributes.st_ino)
            # So that `stat` calls `getattr`, which gives the inode number without the serial.
            attributes.attr_timeout = 0
        return attributes

    @_guarded
    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        if self._is_top(inode):
            return _attributes(ROOT, Entry(stat.S_IFDIR | 0o111), _FOREVER, 0)
        return _describe(*self._find(inode)[:2])

    @_guarded
    async def readlink(self, inode: InodeT, ctx: RequestContext) -> FileNameT:
        return self._find(inode)[2].data or b""

    @_guarded
    async def open(self, inode: InodeT, flags: pyfuse3.FlagT, ctx: RequestContext) -> FileInfo:
        served, file, entry = self._find(inode)
        if entry.refused or flags & os.O_ACCMODE != os.O_RDONLY:
            raise FUSEError(errno.EACCES)
        if entry.data is not None:
            return FileInfo(self._new_handle(inode), direct_io=False, keep_cache=True)
        # Nothing is read yet: the kernel gives an attribute's error at `read`, and NCCL relies on that.
        per_reader = served.view.may_depend_on_reader(file.path)
        handle = self._new_handle_for(ctx.pid, inode) if per_reader else self._new_handle(inode)
        return FileInfo(handle, direct_io=True, keep_cache=False)

    @_guarded
    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        served, inode, entry = self._find(fh >> _SERIAL_BITS, errno.ENODEV)
        if entry.data is not None:
            return entry.data[off : off + size]
        if off:
            value = served.values.get(fh)
            if (value := self._values.get(fh) if value is None else value) is not None:
                return value[off : off + size]
        verdict = served.verdicts.get(inode.number) or await served.verdict(inode.path)
        if verdict.entry is None:
            raise FUSEError(errno.ENODEV)
        if (file := verdict.file) is None:
            return read(verdict, off, size)
        if verdict.stable:
            _hold(served.verdicts, inode.number, verdict)
        work: Callable[[], bytes] = file.read if file.read_whole else functools.partial(file.read, off, size)
        if file.depends_on_reader:
            work = functools.partial(served.networks.read_as, self._openers.get(fh), work)
        value = await served.offloader.run(inode.path, work) if file.may_block else work()
        if not file.read_whole:
            return value
        _hold(served.values, fh, value)
        self._values.put(fh, value)
        return value[off : off + size]

    async def release(self, fh: FileHandleT) -> None:
        # The handle will be given out again, perhaps to another reader.
        self._values.drop(fh)
        self._openers.drop(fh)
        if served := self.views.get(fh >> _SERIAL_BITS + NUMBER_BITS):
            served.values.pop(fh, None)
            served.listings.pop(fh, None)

    releasedir = release

    @_guarded
    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        if self._is_top(inode) or self._find(inode)[2].refused:
            raise FUSEError(errno.EACCES)
        return self._new_handle(inode)

    @_guarded
    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        served, folder, _ = self._find(fh >> _SERIAL_BITS, errno.ENOENT)
        listing = served.listings.get(fh) if start_id else None
        if listing is None:
            listing = await served.children(folder.path)
            self._save(served)
            _hold(served.listings, fh, listing)
        for name, place, path in ((b".", 1, folder.path), (b"..", 2, folder.path.rpartition("/")[0])):
            if start_id < place:
                pyfuse3.readdir_reply(
                    token, name, _describe(served, served.inodes.by_path.get(path, folder)), place
                )
        for inode, place in _rest_of(listing, start_id):
            name = os.fsencode(inode.path.rpartition("/")[2])
            # Skip an inode that was dropped since we listed it, or it would get back into the kernel's cache.
            if inode.number in served.inodes.by_number and not pyfuse3.readdir_reply(
                token, name, _describe(served, inode), place
            ):
                return

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        data = pyfuse3.StatvfsData()
        data.f_bsize = data.f_frsize = 4096
        data.f_namemax = NAME_MAX
        return data
