"""The runtime folder: whose it is, and what may be cleared from it."""

import fcntl
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from vsysfs.base.channel import close_all
from vsysfs.base.control import KEEPER_SOCKET, WORKER_SOCKET, Store, listen
from vsysfs.base.errors import BadInput, Failure

#: Replayed hosts are unpacked here.
HOSTS = "hosts"
_TEMPORARY = "vsysfs-run-"


def secure(folder: Path) -> Path:
    """Makes the folder. It must be ours alone, because what is in it decides what containers see."""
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


def lock(folder: Path) -> int | None:
    """The descriptor that holds the folder for one daemon, or None if another has it."""
    fd = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def is_held(folder: str, lock_fd: int) -> bool:
    """Return whether this lock is still the folder's."""
    try:
        return os.path.samestat(os.stat(f"{folder}/lock"), os.fstat(lock_fd))
    except OSError:
        return False


def is_whole(folder: str, store: Store) -> bool:
    """Return whether the folder has this daemon's lock, and both sockets."""
    sockets = (f"{folder}/{name}" for name in (WORKER_SOCKET, KEEPER_SOCKET))
    return is_held(folder, store["lock"][0]) and all(map(os.path.exists, sockets))


def take_again(folder: str, store: Store) -> None:
    """Make the folder, its lock and its sockets again after a deletion. Raises Failure or OSError."""
    if not is_held(folder, store["lock"][0]):
        held = lock(secure(Path(folder)))
        if held is None:
            raise Failure("another daemon has taken it")
        close_all(store["lock"])
        store["lock"] = [held]
    for name in (WORKER_SOCKET, KEEPER_SOCKET):
        old, store[name] = store[name], [listen(folder, name)]
        close_all(old)


def temporary(parent: Path) -> Path:
    """A folder for one `mount` or `run`. Clears those whose daemon was killed."""
    for old in parent.glob(f"{_TEMPORARY}*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > 60 and (fd := lock(old)) is not None:
                shutil.rmtree(old)
                os.close(fd)
    return Path(tempfile.mkdtemp(prefix=_TEMPORARY, dir=parent))


def clear(folder: str, *, keep_views: bool) -> None:
    """Removes what a daemon put there.

    With `keep_views`, what running containers need stays for the next one.
    """
    for name in (WORKER_SOCKET, KEEPER_SOCKET, "values", "openers", "policy.json", "problems.json", "rank"):
        Path(folder, name).unlink(missing_ok=True)
    with suppress(OSError):
        Path(folder, "mount").rmdir()
    for detached in Path(folder, "roster").glob("*.detached"):  # no daemon may mount these views again
        for record in Path(folder, "views").glob(f"*-{detached.stem}.json"):
            record.unlink(missing_ok=True)
            record.with_name(f"{record.name.rsplit('-', 2)[0]}.inodes").unlink(missing_ok=True)
    if not (keep_views and any(Path(folder, "views").glob("*.json"))):
        for name in ("views", HOSTS):
            shutil.rmtree(Path(folder, name), ignore_errors=True)
