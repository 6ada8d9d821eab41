"""The runtime folder: whose it is, and what may be removed from it.

A user may name any folder of theirs. So vsysfs puts only a lock and two sockets there, and all else in one
subfolder, which is the only place that it clears.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from vsysfs.base.control import KEEPER_SOCKET, WORKER_SOCKET, listen, remove_socket
from vsysfs.base.errors import BadInput, Failure
from vsysfs.fs import mounting
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import LOCK, Store

#: That subfolder. The records of containers and the last good policy lie directly in it.
STATE = "vsysfs.state"
HOSTS = f"{STATE}/hosts"  # replayed hosts are unpacked here
MOUNTPOINT = f"{STATE}/mount"  # for a daemon that may not make a mount namespace
RANK = f"{STATE}/rank"  # see launch/ranks.py
SOCKETS = (WORKER_SOCKET, KEEPER_SOCKET)
_TEMPORARY = "vsysfs-run-"


def secure(folder: Path) -> Path:
    """Make the folder, and return its real path.

    No other user may write to it, because its files decide what containers see.
    """
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise BadInput(f"{folder} is not a folder: name another with --runtime-dir") from None
    except OSError as error:
        raise Failure(f"cannot make {folder} ({error.strerror}): name another with --runtime-dir") from None
    owners = {folder.lstat().st_uid or os.geteuid(), folder.stat().st_uid}
    if owners != {os.geteuid()}:
        raise Failure(f"{folder} belongs to another user: name another with --runtime-dir")
    if folder.stat().st_mode & stat.S_ISVTX:
        raise Failure(f"{folder} is shared by all users: give --runtime-dir a folder of its own")
    folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~0o022)
    return folder.resolve()


def make_state_folder(folder: str | Path) -> None:
    Path(folder, STATE).mkdir(mode=0o700, exist_ok=True)


def has_saved_state(folder: Path) -> bool:
    """Return whether a node's daemon has left a policy or records here, in any version, for the next one."""
    patterns = (f"{STATE}/*.json", f"{STATE}/*.detached", "views/[0-9]*-*-*-*.json")
    return any(path for pattern in patterns for path in folder.glob(pattern))


def lock(folder: Path) -> int | None:
    """Return the descriptor that holds the folder for one daemon, or None if another has it."""
    fd = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def is_held(folder: str, store: Store) -> bool:
    """Return whether the folder still has this daemon's lock."""
    try:
        return os.path.samestat(os.stat(f"{folder}/lock"), os.fstat(store[LOCK]))
    except OSError:
        return False


def is_whole(folder: str, store: Store) -> bool:
    """Return whether the folder has this daemon's lock, and both sockets."""
    return is_held(folder, store) and all(os.path.exists(f"{folder}/{name}") for name in SOCKETS)


def take_again(folder: str, store: Store) -> None:
    """Make the folder, its lock and its sockets again after a deletion. Raises Failure or OSError."""
    if not is_held(folder, store):
        held = lock(secure(Path(folder)))
        if held is None:
            raise Failure("another daemon has taken it")
        store.put(LOCK, held)
    for name in SOCKETS:
        store.put(name, listen(folder, name))


def temporary(parent: Path) -> Path:
    """Return a new folder for one `mount` or `run`, and clear away those whose daemon was killed."""
    for old in parent.glob(f"{_TEMPORARY}*/{STATE}"):
        with suppress(OSError):
            if time.time() - old.parent.stat().st_mtime > 60 and (fd := lock(old.parent)) is not None:
                shutil.rmtree(old.parent)
                os.close(fd)
    return Path(tempfile.mkdtemp(prefix=_TEMPORARY, dir=parent))


def clean_up(settings: Settings) -> None:
    """Remove a daemon's mount and files, except those that the next daemon needs for running containers."""
    folder = Path(settings.runtime_dir)
    if settings.mountpoint:
        mounting.unmount(settings.mountpoint)
    for name in SOCKETS:
        remove_socket(settings.runtime_dir, name)
    with suppress(OSError):
        (folder / RANK).unlink()
    with suppress(OSError):
        (folder / MOUNTPOINT).rmdir()
    if not any((folder / STATE).glob("[0-9]*")):  # a record's name begins with its slot
        shutil.rmtree(folder / HOSTS, ignore_errors=True)
    with suppress(OSError):
        (folder / STATE).rmdir()
    if settings.temporary:
        shutil.rmtree(folder, ignore_errors=True)
