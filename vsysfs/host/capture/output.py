"""Writes a snapshot as a tar archive."""

import io
import os
import secrets
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from vsysfs.base.errors import BadInput, Failure
from vsysfs.host import archive, manifest
from vsysfs.host.capture.collect import Snapshot

_TOP = "host"
# Stream modes, because they put no file name into the gzip header.
_MODES: dict[str, Literal["w|", "w|bz2", "w|xz", "w|gz"]] = {".tar": "w|", ".bz2": "w|bz2", ".xz": "w|xz"}


def check_destination(path: Path) -> None:
    """Raise BadInput unless a capture may be written here. It replaces only an empty file or a capture."""
    real = Path(os.path.realpath(path))
    if not real.parent.is_dir():
        raise BadInput(f"{path}: there is no folder {real.parent}")
    if not os.access(real.parent, os.W_OK):
        raise BadInput(f"{path}: the folder {real.parent} is not writable")
    if not path.exists():
        return
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise BadInput(f"{path} is not a regular file; name a new one, such as host.tar.gz")
    if status.st_size and archive.first_name(str(path)) != f"{_TOP}/{manifest.NAME}":
        raise BadInput(f"{path} exists and is not a capture; remove it, or choose another name")


def write_archive(snapshot: Snapshot, path: Path, progress: Callable[[], None] = lambda: None) -> bool:
    """Write the whole archive, or leave `path` as it was. Return whether `unpack` will accept its size."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=_MODES.get(path.suffix, "w|gz"), format=tarfile.GNU_FORMAT) as tar:
        for member, data in _members(snapshot):
            tar.addfile(member, io.BytesIO(data))
            progress()
        fits = len(snapshot) < archive.MAX_MEMBERS and tar.offset + tarfile.RECORDSIZE * 2 < archive.MAX_BYTES

    check_destination(path)
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".vsysfs-{secrets.token_hex(8)}")
    try:
        with partial.open("xb") as file:
            file.write(packed.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(real)
    except OSError as error:
        raise Failure(f"{path} was not written: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
    return fits


def _members(snapshot: Snapshot) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yield the archive's members with their contents. They have no owner and no time."""

    def member(
        path: str, kind: bytes, mode: int, data: bytes = b"", link: str = ""
    ) -> tuple[tarfile.TarInfo, bytes]:
        info = tarfile.TarInfo(f"{_TOP}/{path}")
        info.type, info.mode, info.size, info.linkname = kind, mode, len(data), link
        return info, data

    errors = {
        p.removeprefix("sys/"): code for p, code in snapshot.read_errors.items() if p.startswith("sys/")
    }
    facts = manifest.Manifest(
        errors, snapshot.dev_nodes, snapshot.addressed, snapshot.true_modes, snapshot.vpd
    )
    yield member(manifest.NAME, tarfile.REGTYPE, 0o644, facts.encode())
    for path in snapshot.folders:
        yield member(path, tarfile.DIRTYPE, 0o755)
    for path, data in snapshot.files.items():
        yield member(path, tarfile.REGTYPE, 0o644 if path in snapshot.writable else 0o444, data)
    for path, text in snapshot.links.items():
        yield member(path, tarfile.SYMTYPE, 0o777, link=text)
