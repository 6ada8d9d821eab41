"""Starts a daemon: takes the runtime folder, mounts, and becomes the keeper."""

import errno
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from vsysfs.base import control, linux
from vsysfs.base.channel import in_child
from vsysfs.base.errors import BadInput, Failure
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.fs import mounting
from vsysfs.fs.connection import ends_within, open_device
from vsysfs.keeper import folder, systemd
from vsysfs.keeper.renewal import Inheritance, exec_keeper
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import CONNECTION, HOME, HOST_PROC, HOST_SYS, LOCK, USERNS, Store
from vsysfs.keeper.worker_process import SIGNALS


def store_from_systemd() -> Store:
    """Return the descriptors that systemd kept for this unit. If the connection is dead, only the lock."""
    store = Store(systemd.take_descriptors())
    store.is_in_systemd = bool(store)
    if CONNECTION not in store or ends_within(store[CONNECTION], 0):
        store.drop(*(name for name in store if name != LOCK))
    store.is_in_systemd = False
    return store


@contextmanager
def runtime_folder(settings: Settings, store: Store) -> Iterator[Settings]:
    """Take the folder that `settings` names, or the default, and put its lock in `store`.

    Yields the settings for that folder. If the daemon does not start, what it made there is cleared away.
    """
    path = folder.secure(Path(settings.runtime_dir or default_runtime_dir()))
    held = store.get(LOCK)
    # The daemon of `run` or `mount` must not take the folder of a node's daemon, even one that is down or has
    # yet to start.
    if held is None and (
        settings.takes_containers or (settings.runtime_dir and not folder.has_saved_state(path))
    ):
        held = folder.lock(path)
    if held is None and not settings.takes_containers:
        path = folder.temporary(path)
        held, settings = folder.lock(path), settings._replace(temporary=True)
    if held is None and not settings.take_over:
        raise Failure(
            f"a daemon already runs in {path}; `vsysfs restart` reloads its code, and --take-over replaces it"
        )
    settings = settings._replace(runtime_dir=str(path), take_over=held is None)
    is_new = held is not None and CONNECTION not in store
    try:
        if held is not None:
            store[LOCK] = held
        if is_new:
            mounting.unmount(str(path / folder.MOUNTPOINT))
            folder.clean_up(settings._replace(mountpoint=None, temporary=False))  # after one that was killed
        folder.make_state_folder(path)
        yield settings
    except BaseException:
        if is_new:
            folder.clean_up(settings._replace(mountpoint=None))
        raise


def check_mountpoint(path: Path) -> str:
    """Return the real path of a folder for `mount`. Makes it, and clears the mount of a killed daemon."""
    real = os.path.realpath(path)
    if mounting.is_mounted(real):
        try:
            os.statvfs(real)
        except OSError as error:
            if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
                mounting.unmount(real)
        if mounting.is_mounted(real):
            raise BadInput(f"{path} already holds a view")
    try:
        os.makedirs(real, exist_ok=True)
        if os.listdir(real):
            raise BadInput(f"{path} is not empty, and a view would hide what is in it")
    except OSError as error:
        raise BadInput(
            f"cannot mount on {path}: {'not a folder' if error.errno == errno.EEXIST else error.strerror}"
        ) from None
    return real


def mount(settings: Settings, store: Store) -> Settings:
    """Add the sockets and the FUSE mount to `store`, unless it has them or another daemon hands them over."""
    os.close(open_device())  # if /dev/fuse is unusable, report that before any other error
    # Signals now wait for the keeper, which knows how to clean up.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    if settings.node and settings.host is None and HOST_SYS not in store:
        store[HOST_SYS], store[HOST_PROC] = in_child(_uncovered_host)
    if settings.take_over:
        return settings
    store.update(
        {name: control.listen(settings.runtime_dir, name) for name in folder.SOCKETS if name not in store}
    )
    if CONNECTION in store:
        return settings
    if not settings.mountpoint and USERNS not in store and not linux.may_mount():
        settings = settings._replace(mountpoint=f"{settings.runtime_dir}/{folder.MOUNTPOINT}")
        os.makedirs(f"{settings.runtime_dir}/{folder.MOUNTPOINT}", exist_ok=True)
    if settings.mountpoint:
        store[CONNECTION] = mounting.mount_here(settings.mountpoint)
    else:
        store[CONNECTION], store[HOME] = mounting.mount_privately(settings.runtime_dir, store.get(USERNS))
    return settings


def become_keeper(settings: Settings, store: Store) -> NoReturn:
    """Replace this process with the keeper.

    The new program has none of the libraries that read the policy. Nor does it have the job's command in its
    arguments, where the job's `pgrep -f` or `pkill -f` would match it.
    """
    linux.raise_open_file_limit()
    print(end="", flush=True)  # `sys.stdout` is None if it was closed
    exec_keeper(Inheritance(settings, dict(store)))


def _uncovered_host() -> Sequence[int]:
    """Return /sys and /proc as they are without the view that --node puts on them."""
    from vsysfs.mounts.target import Target

    target = Target(os.getpid())
    target.enter()
    return [target.uncovered("/sys"), target.uncovered("/proc")]
