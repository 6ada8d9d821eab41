"""Unpacks a tar archive that cannot be trusted.

Python 3.11.2's tarfile has no filters that make extracting safe. So tarfile only parses the archive, and this
module writes the files.
"""

import errno
import lzma
import os
import shutil
import tarfile
import zlib
from typing import IO, cast

from vsysfs.base.errors import BadInput, Failure, describe

MAX_BYTES = 512 << 20  # of the tar stream, once decompressed
MAX_MEMBERS = 500_000
MAX_DEPTH = 64
_MAX_EXTENSION = 16 << 10
_EXTENSIONS = b"xXgLK"  # headers that describe the member after them
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError, OverflowError, RecursionError)
_TOO_LARGE = f"it unpacks to more than {MAX_BYTES >> 20} MiB"


class _Refused(Exception):
    pass


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Refuse a member that is too large, before tarfile reads it.

        This is tarfile's entry point for subclasses. Not every Python passes a header through `frombuf`.
        """
        if self.size < 0:
            raise _Refused("a member has a negative size")
        # tarfile reads an extension into memory, whatever size it claims.
        if self.type in _EXTENSIONS and self.size > _MAX_EXTENSION:
            raise _Refused(f"it has a header of more than {_MAX_EXTENSION >> 10} KiB")
        if self.size > MAX_BYTES:
            raise _Refused(_TOO_LARGE)
        return cast(tarfile.TarInfo, super()._proc_member(archive))  # type: ignore[misc]


def unpack(path: str, folder: str) -> None:
    """Unpacks into the empty `folder`. Links stay as they are, but nothing is written through one."""
    try:
        with tarfile.open(path, tarinfo=_Member) as archive:
            _measure(cast(IO[bytes], archive.fileobj))
            writer = _Writer(archive, folder)
            for member in archive:
                writer.add(member)
    except _Refused as error:
        raise BadInput(f"{path} is refused: {error}") from None
    except _DAMAGE:
        raise BadInput(f"{path} is not a whole tar archive (plain, gzip, bzip2 or xz)") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Failure(f"there is no room in {folder} to unpack {path}") from None
        raise BadInput(f"{path} cannot be unpacked: {error.strerror or describe(error)}") from None


def first_name(path: str) -> str | None:
    """The name of an archive's first member, or None if the file is no archive."""
    try:
        with tarfile.open(path, tarinfo=_Member) as archive:
            return next((member.name for member in archive), None)
    except (_Refused, OSError, *_DAMAGE):
        return None


def _measure(stream: IO[bytes]) -> None:
    """Refuse an archive that is too large or cut short, before anything is written.

    It counts headers in the raw stream, because parsing as many as the limit would take half a minute.
    """
    position = stream.tell()
    stream.seek(0)
    size = members = 0
    last = b""
    while chunk := stream.read(1 << 16):  # a larger buffer is mapped afresh each time
        size += len(chunk)
        last = (last + chunk[-512:])[-512:]
        # Of each 512-byte block: where a header has its type, and the first letter of its magic, "ustar".
        marks = zip(chunk[156::512], chunk[257::512], strict=False)
        members += sum(magic == ord("u") and kind not in _EXTENSIONS for kind, magic in marks)
        if size > MAX_BYTES:
            raise _Refused(_TOO_LARGE)
        if members > MAX_MEMBERS:
            raise _Refused(f"it has more than {MAX_MEMBERS:,} members")
    if any(last):  # tarfile takes a cut between two members for the end
        raise EOFError
    stream.seek(position)


def _inside(name: str) -> str:
    """Return a member's path within the archive's folder. Refuse one that leads outside or is too deep."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise _Refused(f"{name!r} leads outside the archive's folder")
    if len(parts) > MAX_DEPTH:
        raise _Refused(f"a path has more than {MAX_DEPTH} components")
    return "/".join(parts)


class _Writer:
    """Writes an archive's members. It writes only into folders that it made, and never replaces one."""

    def __init__(self, archive: tarfile.TarFile, top: str) -> None:
        self.archive = archive
        self.top = top
        self.folders = {""}
        self.others: set[str] = set()
        self.size = 0

    def add(self, member: tarfile.TarInfo) -> None:
        name = _inside(member.name)
        target = f"{self.top}/{name}"
        self.size += member.size  # a sparse file is larger than its part of the stream
        if member.size < 0 or self.size > MAX_BYTES:
            raise _Refused(_TOO_LARGE)
        if member.isdir():
            self._make_folder(name)
            os.chmod(target, member.mode & 0o755 | 0o700)  # its owner must be able to empty it
            return
        if name in self.folders:
            raise _Refused(f"{member.name!r} is both a folder and a file")
        self._make_folder(os.path.dirname(name))
        if member.ischr() or member.isblk():
            return
        source = _inside(member.linkname) if member.islnk() else None
        if source is not None and source not in self.others:
            raise _Refused(f"{member.name!r} is a hard link to a file outside the archive")
        if source == name:  # how tar stores a file that it was given twice
            return
        if name in self.others:
            os.unlink(target)
        self.others.add(name)
        if source is not None:
            os.link(f"{self.top}/{source}", target, follow_symlinks=False)
        elif member.issym():
            os.symlink(member.linkname, target)
        elif member.isfifo():
            os.mkfifo(target)
            os.chmod(target, member.mode & 0o644)
        else:
            with open(target, "xb") as file:
                shutil.copyfileobj(cast(IO[bytes], self.archive.extractfile(member)), file)
                os.fchmod(file.fileno(), member.mode & 0o644)

    def _make_folder(self, name: str) -> None:
        if name in self.folders:
            return
        if name in self.others:
            raise _Refused(f"a member is written through {name!r}, which is a link or a file")
        self._make_folder(os.path.dirname(name))
        if len(self.folders) > MAX_MEMBERS:
            raise _Refused(f"it has more than {MAX_MEMBERS:,} members")
        os.mkdir(f"{self.top}/{name}")
        os.chmod(f"{self.top}/{name}", 0o755)
        self.folders.add(name)
