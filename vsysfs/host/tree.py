"""Read-only access to a host's files, through descriptors, so that no link leads outside them."""

import errno
import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from vsysfs.base import linux
from vsysfs.base.errors import raise_if_exhausted
from vsysfs.base.listing import list_whole
from vsysfs.base.mountinfo import FUSE_TYPE, read_mounts
from vsysfs.host.vpd import VpdReader

_CONFINED = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH
_MAX_LINKS = 40
_PLAIN_LINK = re.compile(r"(\.\./)*([^./][^/]*/)*[^./][^/]*")
_ATTRIBUTE = os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOFOLLOW
_ATTRIBUTE_SIZE = 4096
READ_SIZE = 65536


class Tree:
    """One folder, such as /sys. Paths are relative to it, and "" is the folder itself.

    `lstat`, `readlink`, `listdir` and `read` follow no link, in any component, and raise OSError.
    `resolve`, `text` and `names` follow links inside the tree, and treat what is missing as normal.
    """

    def __init__(
        self, fd: int, read_errors: Mapping[str, int] | None = None, *, replayed: bool = False
    ) -> None:
        """The tree owns `fd`. `read_errors` holds the errno that each file gave when it was captured."""
        self.fd = fd
        self.read_errors = read_errors or {}
        self.replayed = replayed

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        return cls(os.open(path, os.O_PATH | os.O_DIRECTORY))

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        os.close(fd)

    def _open(self, path: str, flags: int) -> int:
        try:
            return linux.openat2(self.fd, path, flags, _CONFINED)
        except OSError as error:
            raise_if_exhausted(error)
            raise

    def examine(self, path: str) -> tuple[os.stat_result, str]:
        """A path's status and, if it is a link, its text."""
        fd = self._open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            status = os.fstat(fd)
            return status, os.readlink("", dir_fd=fd) if stat.S_ISLNK(status.st_mode) else ""
        finally:
            os.close(fd)

    def lstat(self, path: str) -> os.stat_result:
        return self.examine(path)[0]

    def readlink(self, path: str) -> str:
        text = self.examine(path)[1]
        if not text:
            raise OSError(errno.EINVAL, "Not a link", path)
        return text

    def exists(self, path: str) -> bool:
        try:
            self.examine(path)
        except OSError:
            return False
        return True

    def listdir(self, path: str) -> list[str]:
        fd = self._open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return list_whole(fd)
        finally:
            os.close(fd)

    def read(self, path: str, size: int = READ_SIZE, offset: int = 0, *, wait: bool = False) -> bytes:
        """Return up to `size` bytes. A FIFO, which simulates a stuck attribute, blocks only with `wait`."""
        if code := self.read_errors.get(path):
            raise OSError(code, os.strerror(code), path)
        # Unlike sysfs, a plain folder can hold a device node, and merely opening one can act on hardware.
        if self.replayed and stat.S_IFMT(self.lstat(path).st_mode) in (stat.S_IFCHR, stat.S_IFBLK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
        fd = self._open(path, os.O_RDONLY | os.O_NOCTTY | (0 if wait else os.O_NONBLOCK))
        try:
            if offset:
                os.lseek(fd, offset, os.SEEK_SET)
            data = b""
            while len(data) < size and (chunk := os.read(fd, size - len(data))):
                data += chunk
            return data
        finally:
            os.close(fd)

    def resolve(self, path: str) -> str | None:
        """The path with no link left in it, or None if it is missing or leaves the tree."""
        done: list[str] = []
        todo = path.split("/")[::-1]
        links = 0
        while todo:
            name = todo.pop()
            if name == "..":
                if not done:
                    return None
                done.pop()
            elif name not in ("", "."):
                try:
                    text = self.examine("/".join([*done, name]))[1]
                except OSError:
                    return None
                if not text:
                    done.append(name)
                elif text.startswith("/") or (links := links + 1) > _MAX_LINKS:
                    return None
                else:
                    todo += text.split("/")[::-1]
        return "/".join(done)

    def text(self, path: str) -> str | None:
        """An attribute's value without its newline, or None if it cannot be read."""
        try:
            return self.read(path).decode(errors="replace").strip("\0\n ")
        except OSError as error:
            real = self.resolve(path) if error.errno == errno.ELOOP else None
            return None if real is None else self.text(real)

    def number(self, path: str, base: int = 10) -> int | None:
        """An attribute's value, or None if it cannot be read or is no number."""
        try:
            return int(self.text(path) or "", base)
        except ValueError:
            return None

    def follow(self, path: str) -> str | None:
        """Like `resolve`, but faster for a link of the kernel's usual form, `../../devices/...`."""
        try:
            text = self.examine(path)[1]
            if not text:
                return path
            if _PLAIN_LINK.fullmatch(text):
                target = os.path.normpath(os.path.join(os.path.dirname(path), text))
                if target != "." and not self.examine(target)[1]:
                    return target
        except OSError:
            pass
        return self.resolve(path)

    def names(self, path: str) -> list[str]:
        """A folder's sorted names, or none if it cannot be listed."""
        try:
            return sorted(self.listdir(path))
        except OSError as error:
            real = self.resolve(path) if error.errno == errno.ELOOP else None
            return [] if real is None else self.names(real)

    def folder(self, path: str) -> "Folder":
        """Open a folder for several reads. Use the result in a `with` statement, which closes it."""
        try:
            return Folder(self, path, self._open(path, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as error:
            real = self.resolve(path) if error.errno == errno.ELOOP else None
            return Folder(self, path, -1) if real is None else self.folder(real)


class Folder:
    """An open folder of a Tree. Reading a name here costs a third of reading its whole path.

    Each method takes one name, with no slash. If the name or the folder is missing, the result is empty or
    None.
    """

    __slots__ = ("_fd", "_tree", "path")

    def __init__(self, tree: Tree, path: str, fd: int) -> None:
        self._tree = tree
        self._fd = fd  # -1 if it is missing, which every call refuses with EBADF
        self.path = path  # with no link in it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd >= 0:
            os.close(self._fd)

    def inode(self) -> int | None:
        return os.fstat(self._fd).st_ino if self._fd >= 0 else None

    def names(self) -> list[str]:
        """Return the folder's names, in no order."""
        try:
            return list_whole(self._fd) if self._fd >= 0 else []
        except OSError:
            return []

    def entries(self) -> list[os.DirEntry[str]]:
        """Its names with their types, in no order. An entry's `stat` works while the folder is open."""
        try:
            return list(os.scandir(self._fd)) if self._fd >= 0 else []
        except OSError as error:
            raise_if_exhausted(error)
            return []

    def link(self, name: str) -> str:
        """A link's text, or "" for anything else."""
        try:
            return os.readlink(name, dir_fd=self._fd)
        except OSError:
            return ""

    def text(self, name: str) -> str | None:
        """As `Tree.text`, for an attribute of at most a page."""
        try:
            if self._tree.replayed:
                mode = os.stat(name, dir_fd=self._fd, follow_symlinks=False).st_mode
                if not stat.S_ISREG(mode) or f"{self.path}/{name}" in self._tree.read_errors:
                    return self._tree.text(f"{self.path}/{name}")
            fd = os.open(name, _ATTRIBUTE, dir_fd=self._fd)
            try:
                return os.read(fd, _ATTRIBUTE_SIZE).decode(errors="replace").strip("\0\n ")
            finally:
                os.close(fd)
        except OSError as error:
            raise_if_exhausted(error)
            return None

    def number(self, name: str, base: int = 10) -> int | None:
        try:
            return int(self.text(name) or "", base)
        except ValueError:
            return None

    def targets(self) -> list[str]:
        """Return the paths that its entries lead to. The kernel's links are trusted, so one may be gone."""
        up = "../" * (self.path.count("/") + 1)
        paths = []
        for name in self.names():
            text = self.link(name)
            if text.startswith(f"{up}devices/") and text.count("/.") == up.count("/.") and "//" not in text:
                paths.append(text[len(up) :].rstrip("/"))
            elif path := self._tree.follow(f"{self.path}/{name}"):
                paths.append(path)
        return paths


@dataclass(frozen=True)
class Host:
    """The files of a live or replayed machine."""

    sys: Tree
    proc: Tree | None
    #: The folder that holds a replayed host's sys/; None for the live machine.
    folder: str | None
    #: Character nodes in a folder below /dev, such as "nvidia-caps-imex-channels": name to device number.
    dev_nodes: Callable[[str], Mapping[str, int]]
    #: The names of the interfaces that have an IP address right now.
    addressed: Callable[[], frozenset[str]]
    #: False for a capture whose permissions come from a umask, and so do not show which files are root's.
    true_modes: bool = True
    vpd: VpdReader = field(default_factory=VpdReader, compare=False)

    @property
    def live(self) -> bool:
        return self.folder is None

    @property
    def is_view(self) -> bool:
        """Whether this /sys is itself a view, as inside `vsysfs run` or a container."""
        if not self.live or not self.sys.exists("bus/pci/devices"):
            return False
        device = self.sys.lstat("bus/pci/devices").st_dev
        return any(mount.device == device and mount.kind == FUSE_TYPE for mount in read_mounts())

    def close(self) -> None:
        self.sys.close()
        if self.proc:
            self.proc.close()
