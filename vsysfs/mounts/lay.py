"""The steps that change the mounts of /sys. covers.py decides on them."""

import os
from contextlib import suppress
from typing import Literal, NamedTuple

from vsysfs.base import linux
from vsysfs.mounts.our_mounts import Site
from vsysfs.mounts.target import Target, clone_alone, open_below

#: Where a mount comes from. "carried" is a mask or a volume that is in its place now.
Source = Literal["view", "sysfs", "replayed", "carried"]


class Piece(NamedTuple):
    """One mount of a tree."""

    path: str  # relative to /sys
    source: Source
    inode: int | None = None  # a bypass is left out if its folder no longer has this inode number
    read_only: bool = False


class Lay(NamedTuple):
    """Puts a tree of mounts together out of sight, and mounts it in one step."""

    site: Site
    pieces: tuple[Piece, ...]  # outer ones first; all lie within the first
    replayed_sys: str | None
    inner: bool
    #: What to do with the mount that is in the way: "keep" it below, "swap" it for the tree, or "unmount" it
    #: instead if it is idle, because what lies below it is right.
    old: Literal["keep", "swap", "unmount"] = "keep"
    #: This is a cover of the plan, where there was none.
    was_missing: bool = False

    @property
    def place(self) -> str:
        return self.site.place(self.pieces[0].path) or self.site.point

    def apply(self, target: Target) -> None:
        if self.old == "unmount":
            with suppress(OSError):
                return target.unmount(self.place, 0)
        if (tree := self._assemble(target)) is None:
            return None
        if self.old == "swap":
            with suppress(OSError):  # before Linux 6.5, and if it is locked, the old one must stay below
                target.put(tree, self.place, beneath=True)
                return target.unmount(self.place)
        with suppress(FileNotFoundError):  # its device has just left
            target.put(tree, self.place)
        return None

    def _assemble(self, target: Target) -> int | None:
        first, *others = (self._clone(target, piece) for piece in self.pieces)
        if first is None or not others:
            return first
        start = len(self.pieces[0].path) + 1
        with target.workshop(first):
            for piece, clone in zip(self.pieces[1:], others, strict=True):
                # A piece has no place if that is hidden, or if its device has just left.
                with suppress(FileNotFoundError, NotADirectoryError):
                    if clone is not None:
                        with linux.closing_fd(open_below(first, piece.path[start:])) as place:
                            linux.move_mount(clone, place)
            return linux.clone_tree(first, recursive=True)

    def _clone(self, target: Target, piece: Piece) -> int | None:
        """Return None for a bypass that cannot be had. The cover below it then answers."""
        if piece.source == "view":
            try:
                with target.at_view() as view:
                    return linux.clone_tree(target.open(f"{view}/sys/{piece.path}"))
            except FileNotFoundError:
                return target.new_tmpfs(read_only=True)
        with suppress(OSError):
            if piece.source == "carried":
                fd = target.open(self.site.place(piece.path) or "")
                return linux.clone_tree(fd, recursive=True, read_only=piece.read_only)
            if piece.source == "replayed":
                with target.outside():
                    fd = os.open(f"{self.replayed_sys}/{piece.path}", os.O_PATH | os.O_NOFOLLOW)
                    return _bind(fd, piece._replace(read_only=True))
            sysfs = target.bare_sysfs(self.site, inner=self.inner)
            with target.workshop(sysfs):
                return _bind(open_below(sysfs, piece.path, linux.RESOLVE_NO_XDEV), piece)
        return None


def _bind(fd: int, piece: Piece) -> int | None:
    with linux.closing_fd(fd):
        clone = clone_alone(fd) if piece.inode in (None, os.fstat(fd).st_ino) else None
    if clone is not None and piece.read_only:
        linux.set_mount(clone, read_only=True)
    return clone


class Unmount(NamedTuple):
    """Unmounts a bypass whose folder is gone."""

    place: str

    def apply(self, target: Target) -> None:
        with suppress(OSError):  # the kernel has dropped it, with the folder that it lay on
            target.unmount(self.place)


class Abort(NamedTuple):
    """Ends the connection behind a dead daemon's cover, which frees any reader that still waits on it."""

    place: str

    def apply(self, target: Target) -> None:
        with suppress(OSError):
            target.open(self.place)  # keep it busy, because unmounting it would reveal the real sysfs
            target.unmount(self.place, linux.MNT_FORCE)


class Graft(NamedTuple):
    """Adds empty folders to a sysfs folder, so that covers have something to be mounted on."""

    place: str
    names: tuple[str, ...]
    #: Whether the folder's own children are to be read-only, and the same for each mount below it.
    read_only: bool
    volumes: dict[str, bool]

    def apply(self, target: Target) -> None:
        children = [f"{self.place}/{name}" for name in target.names(self.place)]
        with target.rebuilt(self.place, ()) as (_, new):
            for path, read_only in (dict.fromkeys(children, self.read_only) | self.volumes).items():
                if read_only and (fd := target.find(path)) is not None:
                    linux.set_mount(fd, read_only=True)
            for name in self.names:
                os.mkdir(name, 0o755, dir_fd=new)
            linux.set_mount(new, read_only=True)
