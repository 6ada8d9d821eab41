"""Turns what a user gives as `--host` into a folder that holds sys/."""

import contextlib
import dataclasses
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vsysfs.base.errors import BadInput, describe
from vsysfs.host import manifest
from vsysfs.host.files import open_host, open_replayed
from vsysfs.host.tree import Host, Tree

_MEMORY = "/dev/shm"
_ROOM = 4 << 30  # for the largest archive that is accepted


def prepare_host(spec: str | None, scratch: Path) -> str | None:
    """Return the folder to give `open_host`. An archive or simulated host is written under `scratch`."""
    if spec is None:
        return None
    try:
        mode = os.stat(spec).st_mode
    except FileNotFoundError:
        return _simulate(spec, scratch)
    except OSError as error:
        raise BadInput(describe(error)) from None
    if stat.S_ISDIR(mode):
        folder = _find_top(os.path.abspath(spec), spec)
        open_replayed(folder, spec).close()
        return folder
    if not stat.S_ISREG(mode):
        raise BadInput(f"{spec} is neither a folder nor a regular file; save the archive to a file first")
    return _unpack(spec, scratch)


@contextlib.contextmanager
def loaded_host(spec: str | None) -> Iterator[Host]:
    with contextlib.ExitStack() as stack:
        folder = None
        if spec is not None:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="vsysfs-", dir=_in_memory()))
            folder = prepare_host(spec, Path(scratch))
        yield stack.enter_context(contextlib.closing(open_host(folder)))


def _in_memory() -> str | None:
    """Return /dev/shm if a host should be written there, or None for the usual temporary folder.

    A host is some 20,000 small files, which take a busy disk many seconds to make.
    """
    usable = "TMPDIR" not in os.environ and os.access(_MEMORY, os.W_OK | os.X_OK)
    return _MEMORY if usable and shutil.disk_usage(_MEMORY).free >= _ROOM else None


def _new_folder(scratch: Path) -> str:
    scratch.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="host-", dir=scratch.absolute())
    os.chmod(folder, 0o755)
    return folder


def _simulate(name: str, scratch: Path) -> str:
    from vsysfs.host.sim.builder import build
    from vsysfs.host.sim.named import NAMED

    if name not in NAMED:
        raise BadInput(f"{name!r} is no file, folder or simulated host ({', '.join(NAMED)})")
    folder = _new_folder(scratch)
    build(NAMED[name], folder)
    return folder


def _unpack(archive: str, scratch: Path) -> str:
    from vsysfs.host.archive import unpack

    outer = _new_folder(scratch)
    unpack(archive, outer)
    folder = _find_top(outer, archive)
    for path in (outer, folder):
        os.chmod(path, 0o755)
    with contextlib.closing(open_replayed(folder, archive)) as host:
        if not host.true_modes:
            _open_to_all(folder)
    return folder


def _find_top(folder: str, shown: str) -> str:
    try:
        with os.scandir(folder) as entries:
            inner = sorted(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
    except OSError as error:
        raise BadInput(f"{shown}: {error.strerror}") from None
    if os.path.lexists(f"{folder}/sys"):
        return folder
    # macOS's archiver keeps extended attributes in a second tree, and procfs has a sys/ of its own.
    tops = [p for p in inner if os.path.lexists(f"{p}/sys") and not p.endswith(("/__MACOSX", "/proc"))]
    if len(tops) > 1:
        names = ", ".join(repr(os.path.basename(path)) for path in tops)
        raise BadInput(f"{shown} holds several hosts ({names}); give the folder of one")
    if not tops:
        if closed := [path for path in inner if not os.access(path, os.X_OK)]:
            raise BadInput(f"{shown}: this user may not read {os.path.basename(closed[0])!r}")
        hint = "; give the folder above it" if os.path.isdir(f"{folder}/devices") else ""
        raise BadInput(f"{shown} holds no sys/ folder, directly or in one top folder{hint}")
    return tops[0]


def _open_to_all(folder: str) -> None:
    """Make a capture readable by everyone, and record that its permissions are not the kernel's."""
    with contextlib.closing(Tree.open(folder)) as top:
        known = manifest.Manifest.load(top, folder)
    Path(folder, manifest.NAME).unlink(missing_ok=True)  # it may be a hard link to an attribute
    Path(folder, manifest.NAME).write_bytes(dataclasses.replace(known, true_modes=False).encode())
    for parent, _, files in os.walk(folder):
        os.chmod(parent, 0o755)
        for name in files:
            if not os.path.islink(path := f"{parent}/{name}"):
                os.chmod(path, 0o644)
