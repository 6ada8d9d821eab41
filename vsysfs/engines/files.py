"""Gathers changes to a machine's files in memory, and then makes all of them or none."""

import base64
import contextlib
import difflib
import errno
import fnmatch
import os
import stat
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vsysfs.base.errors import BadInput

MAX_SIZE = 1 << 20
_MAX_LINKS = 40
#: The ending of binary files. In memory and in installed.json, their bytes are held as base64 text.
_BINARY = ".so"


@dataclass(frozen=True)
class Change:
    """One file's whole text, before and after a change."""

    path: str  # absolute, without the folder of --root
    before: str | None  # None if the file does not exist
    after: str | None
    mode: int = 0o644  # of a new file; one that exists keeps its own

    @property
    def action(self) -> str:
        return "create" if self.before is None else "remove" if self.after is None else "edit"

    def diff(self) -> list[str]:
        if self.path.endswith(_BINARY):
            return []
        old, new = ((text or "").splitlines() for text in (self.before, self.after))
        return list(difflib.unified_diff(old, new, n=2, lineterm=""))[2:]


class Files:
    """The files under `root`, as they will be once the pending writes are applied.

    Paths are absolute, and links resolve as in a chroot.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.pending: dict[str, str | None] = {}
        self._modes: dict[str, int] = {}

    def locate(self, path: str) -> Path:
        """Return where `path` really is, with its links followed inside the root."""
        done: list[str] = []
        todo = path.split("/")[::-1]
        links = 0
        while todo:
            name = todo.pop()
            if name == "..":
                del done[-1:]
            elif name in ("", "."):
                continue
            elif not (here := self.root.joinpath(*done, name)).is_symlink():
                done.append(name)
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(here))
            else:
                target = os.readlink(here)
                done = [] if target.startswith("/") else done
                todo += target.split("/")[::-1]
        return self.root.joinpath(*done)

    def shown(self, path: str) -> str:
        """Return the path by which the user would open the file."""
        return str(self.root / path.lstrip("/"))

    def read(self, path: str) -> str | None:
        return self.pending[path] if path in self.pending else self._on_disk(path)

    def write(self, path: str, text: str | None, mode: int = 0o644) -> None:
        """Note a file's new text for `changes`. None removes the file."""
        self.pending[path] = text
        self._modes[path] = mode

    def write_binary(self, path: str, data: bytes) -> None:
        self.write(path, base64.b64encode(data).decode())

    def matching(self, pattern: str) -> list[str]:
        """Return the sorted paths that match. Only the last part of `pattern` may hold wildcards."""
        folder, name = os.path.split(pattern)
        names = {os.path.basename(path) for path in self.pending if os.path.dirname(path) == folder}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            names.update(os.listdir(self.locate(folder)))
        paths = (os.path.join(folder, found) for found in sorted(fnmatch.filter(names, name)))
        return [path for path in paths if not self.locate(path).is_dir() and self.read(path) is not None]

    def changes(self) -> list[Change]:
        """Return the pending writes that differ from the disk.

        New files come first and removals last, so that no file ever names one that is missing.
        """
        found = (Change(p, self._on_disk(p), text, self._modes[p]) for p, text in self.pending.items())
        return sorted((c for c in found if c.before != c.after), key=lambda change: change.action)

    def missing_folders(self) -> set[str]:
        """Return the folders that writing the pending files will create."""
        written = (Path(path) for path, text in self.pending.items() if text is not None)
        return {str(up) for path in written for up in path.parents if not self.locate(str(up)).exists()}

    def apply(self, changes: list[Change]) -> None:
        """Replace each changed file whole. If one cannot be replaced, put back those before it."""
        folders = self.missing_folders()
        done: list[tuple[Path, str | None, int]] = []
        try:
            for change in changes:
                path = self.locate(change.path)
                mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else change.mode
                replace_file(path, change.after, mode)
                done.append((path, change.before, mode))
        except BaseException:
            for undo in reversed(done):
                replace_file(*undo)
            self.prune(folders)
            raise

    def prune(self, folders: Iterable[str]) -> None:
        """Remove those of the folders that are empty."""
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                self.locate(folder).rmdir()

    def _on_disk(self, path: str) -> str | None:
        real = self.locate(path)
        if not real.exists():
            return None
        if not real.is_file() or real.stat().st_size > MAX_SIZE:
            raise BadInput(f"{self.shown(path)}: expected a plain file of at most 1 MiB")
        if real.suffix == _BINARY:
            return base64.b64encode(real.read_bytes()).decode()
        try:
            return real.read_bytes().decode()
        except UnicodeDecodeError:
            raise BadInput(f"{self.shown(path)}: this is not UTF-8 text") from None


def replace_file(path: Path, text: str | None, mode: int = 0o644) -> None:
    """Give `path` its new text in one step, or remove it. A file that exists keeps its mode and owner."""
    if text is None:
        path.unlink()
        return
    # Let all users read new folders, whatever the umask. Rootless Podman reads root's configuration too, and
    # fails on a folder that it cannot read.
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
    try:
        # Engines watch these folders, so the draft gets an ending that they ignore.
        fd, draft = tempfile.mkstemp(dir=path.parent, prefix=".vsysfs-", suffix=".tmp")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(fd, "wb") as file:
            file.write(base64.b64decode(text) if path.suffix == _BINARY else text.encode())
            if path.exists():
                old = path.stat()
                mode = stat.S_IMODE(old.st_mode)
                os.fchown(fd, old.st_uid, old.st_gid)
            os.fchmod(fd, mode)
            file.flush()
            os.fsync(fd)
        os.replace(draft, path)
    except OSError as error:
        os.unlink(draft)
        raise OSError(error.errno, error.strerror, str(path)) from None
