"""Starts a daemon beside a command, as `run` and `serve -- CMD` do.

This process becomes the command, so the command has its pid, its signals and its exit status as if there were
no daemon. The daemon is forked twice, and so is no child that the command might wait for.
"""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from vsysfs.base import linux
from vsysfs.base.channel import Channel, bare_python, error_message
from vsysfs.base.pidfd import pidfd_open
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.fs.connection import open_device
from vsysfs.keeper import folder
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import OWNER, STARTER, USERNS, Store
from vsysfs.keeper.worker_process import SIGNALS
from vsysfs.launch import start
from vsysfs.launch.command import OWN_MOUNTS, Command, given_environment
from vsysfs.launch.userns import shared_user_namespace


def run_beside_daemon(
    settings: Settings, store: Store, command: Command, variables: Mapping[str, str]
) -> NoReturn:
    """Become the command once the daemon serves. `variables` are added to its environment."""
    command.check()
    os.close(open_device())  # if /dev/fuse is unusable, report that before any other error
    environ = given_environment() | {os.fsencode(name): os.fsencode(text) for name, text in variables.items()}
    ours, theirs = Channel.pair()
    store[OWNER] = pidfd_open(os.getpid())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    if (child := os.fork()) == 0:
        ours.close()
        _become_daemon(settings, store, theirs)
    os.waitpid(child, 0)
    for number in (signal.SIGINT, signal.SIGTERM):  # the daemon clears its folder away from now on
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    command.restore_sigchld()
    os.set_inheritable(ours.fileno(), True)
    # Start a new Python, because a process with threads cannot enter a user namespace, and a scan can leave
    # some.
    mounts = "" if settings.takes_containers else OWN_MOUNTS
    words = bare_python("vsysfs.launch.command", str(ours.fileno()), mounts, *command.words)
    os.execve(sys.executable, words, environ)


def _become_daemon(settings: Settings, store: Store, starter: Channel) -> NoReturn:
    try:
        os.setsid()  # so that no signal of the terminal's, or to the command's group, reaches it
        if os.fork():
            os._exit(0)
        _let_go_of_commands_files()
        if not settings.takes_containers:
            os.environ.pop("NOTIFY_SOCKET", None)  # systemd expects notices from the command, not from us
            if not linux.may_mount():
                store[USERNS] = shared_user_namespace(folder.secure(Path(default_runtime_dir())))
        starter.send({}, [store[USERNS]] if USERNS in store else [])
        settings = start.mount(settings, store)
        starter.receive(None)  # wait until the command is in the mount namespace that gets the view
        store[STARTER] = starter.fileno()
        start.become_keeper(settings, store)
    except BaseException as error:
        with suppress(OSError):
            if not settings.take_over:
                folder.clean_up(settings)
        with suppress(OSError):
            starter.send(error_message(error))
    finally:
        os._exit(1)


def _let_go_of_commands_files() -> None:
    """Close the daemon's copies of the command's files, except standard error.

    Otherwise a program that reads the command's output would never see it end.
    """
    with open(os.devnull, "r+b") as null:
        for fd in (0, 1):
            os.dup2(null.fileno(), fd)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):
                os.close(fd)
