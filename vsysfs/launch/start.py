"""Starts a daemon: takes the runtime folder, mounts, and becomes the keeper."""

import errno
import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from vsysfs.base import control, linux
from vsysfs.base.channel import bare_python, in_child
from vsysfs.base.control import Store
from vsysfs.base.errors import BadInput, Failure
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.fs import mounting
from vsysfs.fs.connection import open_device
from vsysfs.keeper import folder
from vsysfs.keeper.main import clean_up
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.worker_process import SIGNALS
from vsysfs.launch.command import check_command, exec_command, fork_command, given_environment
from vsysfs.launch.early_worker import brief_early_worker, end_early_worker
from vsysfs.launch.userns import shared_user_namespace


@contextmanager
def runtime_folder(settings: Settings) -> Iterator[tuple[Settings, Store]]:
    """Takes the folder that `settings` names, or the default.

    Clears it again if the daemon does not start.
    """
    path = folder.secure(Path(settings.runtime_dir or default_runtime_dir()))
    alone = settings.mode != "serve"
    held = None if alone and not settings.runtime_dir else folder.lock(path)
    if alone and held is not None and any(path.glob("views/*.json")) and (path / "policy.json").exists():
        os.close(held)  # a node daemon that is down will come back for these
        held = None
    temporary = alone and held is None
    if temporary:
        path = folder.temporary(path)
        held = folder.lock(path)
    if held is None and not settings.take_over:
        raise Failure(
            f"a daemon already runs in {path}; `vsysfs restart` reloads its code, and --take-over replaces it"
        )
    settings = settings._replace(runtime_dir=str(path), temporary=temporary, take_over=held is None)
    store: Store = {} if held is None else {"lock": [held]}
    try:
        if held is not None:
            mounting.unmount(str(path / "mount"))
            folder.clear(str(path), keep_views=not alone)
        yield settings, store
    except BaseException:
        if held is not None:
            clean_up(settings._replace(mountpoint=None))
        raise


def check_mountpoint(path: Path) -> str:
    """Makes the folder if it is missing, and clears the mount of a daemon that was killed."""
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


def launch(
    settings: Settings, store: Store, command: Sequence[str], variables: Mapping[str, str]
) -> NoReturn:
    """Mount, and become the keeper. `variables` are added to the command's environment."""
    os.close(open_device())  # its remedy comes before any other
    user_namespace = None
    if settings.mode == "run" and not linux.may_mount():
        user_namespace = shared_user_namespace(folder.secure(Path(default_runtime_dir())))
        store["userns"] = [user_namespace]
    # From here on, signals wait for the keeper, which knows how to clean up.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    if command:
        pid, store["start"] = fork_command(command, variables, mask, settings.mode == "run", user_namespace)
        settings = settings._replace(command_pid=pid)
    if not settings.take_over:
        for name in (control.WORKER_SOCKET, control.KEEPER_SOCKET):
            store[name] = [control.listen(settings.runtime_dir, name)]
        if settings.node and settings.host is None:
            store["host"] = in_child(_uncovered_host)
        if settings.mode == "serve" and not linux.may_mount():
            settings = settings._replace(mountpoint=f"{settings.runtime_dir}/mount")
            os.makedirs(f"{settings.runtime_dir}/mount", exist_ok=True)
        if settings.mountpoint:
            store["connection"] = [mounting.mount_here(settings.mountpoint)]
        else:
            connection, home = mounting.mount_privately(settings.runtime_dir, user_namespace)
            store.update(connection=[connection], home=[home])
    if command:  # or whoever reads its output, or writes its input, would not see it close them
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            os.dup2(null, fd)
    linux.raise_open_file_limit()
    for fds in store.values():
        for fd in fds:
            os.set_inheritable(fd, True)
    brief_early_worker(settings, store.get("home", ()))
    print(end="", flush=True)  # `sys.stdout` is None if it was closed
    # A new image, without the libraries that read the policy, and without the command in its arguments, where
    # a job's `pgrep -f` or `pkill -f` would find it.
    os.execv(
        sys.executable,
        bare_python("vsysfs.keeper.main", *settings.to_arguments(), json.dumps(store)),
    )


def run_in_this_view(settings: Settings, command: Sequence[str]) -> NoReturn:
    """Becomes the command, with no daemon: the view that this process is in is the one that it asked for."""
    check_command(command)
    end_early_worker(settings)
    clean_up(settings)
    exec_command(command, given_environment())


def _uncovered_host() -> Sequence[int]:
    """/sys and /proc as they are without the view that --node puts on them."""
    from vsysfs.mounts.target import Target

    target = Target(os.getpid())
    target.enter()
    return [target.uncovered("/sys"), target.uncovered("/proc")]
