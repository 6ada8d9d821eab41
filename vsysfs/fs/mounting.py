"""Makes and removes the FUSE mount. Standard library only."""

import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.base.channel import in_child
from vsysfs.base.errors import Failure
from vsysfs.base.mountinfo import FUSE_TYPE, read_mounts
from vsysfs.fs.connection import open_device

#: Where the mount is, in its private namespace.
PRIVATE_PATH = "/views"
NAME_MAX = 255
_FUSERMOUNT_SECONDS = 60


def _mount(path: str) -> int:
    fd = open_device()
    owner = f"user_id={os.getuid()},group_id={os.getgid()}"
    # We leave out `nodev`, so that a node in a view opens the real driver. The caller's device cgroup still
    # applies.
    flags = linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NOEXEC
    linux.mount(
        "vsysfs", path, FUSE_TYPE, flags, f"fd={fd},rootmode=40000,{owner},allow_other,default_permissions"
    )
    return fd


def mount_privately(scratch: str, user_namespace: int | None) -> list[int]:
    """Mount the filesystem in a new mount namespace that holds nothing else.

    Returns the descriptors of the connection and of that namespace. A crash cannot leave such a mount behind,
    no container can come across it, and it can be handed to a daemon in another pod.
    """

    def work() -> Sequence[int]:
        if user_namespace is not None:
            linux.setns(user_namespace, linux.CLONE_NEWUSER)
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
        namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        linux.mount("vsysfs", scratch, "tmpfs", data="mode=700")
        os.chdir(scratch)
        os.mkdir(f".{PRIVATE_PATH}")
        connection = _mount(f".{PRIVATE_PATH}")
        try:
            linux.pivot_here()
        except OSError:  # the root is an initramfs, which cannot be moved
            linux.mount(".", "/", flags=linux.MS_MOVE)
        return connection, namespace

    return in_child(work)


def mount_here(path: str) -> int:
    """Mount in this namespace, through fusermount3 if we lack the right, and return the connection."""
    if linux.may_mount():
        return _mount(path)
    os.close(open_device())
    options = "ro,noexec,default_permissions,fsname=vsysfs,subtype=vsysfs"
    try:
        return _fusermount(path, f"{options},allow_other")
    except Failure:  # /etc/fuse.conf may not permit allow_other
        return _fusermount(path, options)


def _fusermount(path: str, options: str) -> int:
    if shutil.which("fusermount3") is None:
        raise Failure("mounting without root needs fusermount3: install the package fuse3")
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            env = {**os.environ, "_FUSE_COMMFD": str(theirs.fileno())}
            done = _run_fusermount(["-o", options, "--", path], env, [theirs.fileno()])
        if done.returncode:
            remedy = "use a folder of your own, and in a container add CAP_SYS_ADMIN"
            raise Failure(f"cannot mount {path} ({done.stderr.strip()}): {remedy}")
        return socket.recv_fds(ours, 1, 1)[1][0]


def _run_fusermount(
    args: list[str], env: dict[str, str] | None = None, fds: Sequence[int] = ()
) -> subprocess.CompletedProcess[str]:
    command = ["fusermount3", *args]
    try:
        return subprocess.run(
            command, env=env, pass_fds=fds, capture_output=True, text=True, timeout=_FUSERMOUNT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"fusermount3 did not finish with {args[-1]} in {_FUSERMOUNT_SECONDS} s") from None


def is_mounted(path: str) -> bool:
    return any(mount.point == path and mount.kind == FUSE_TYPE for mount in read_mounts())


def unmount(path: str) -> None:
    if not is_mounted(path):
        return
    if linux.may_mount():
        linux.umount(path)
    else:
        with suppress(Failure):  # the daemon is exiting, and must go on with its clean-up
            _run_fusermount(["-u", "-z", "--", path])


def start_probe(path: str, namespace: int | None) -> int:
    """Fork a process that exits with 0 once the filesystem has answered it, and return its pid.

    The process that holds the connection must not make this request itself. If it were killed while waiting
    for the answer, it could never close the connection, and so could never exit.
    """
    pid = os.fork()
    if pid:
        return pid
    code = 1
    with suppress(BaseException):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.setsid()
        if namespace is not None:
            if not linux.may_mount():
                linux.setns(linux.owner_of(namespace), linux.CLONE_NEWUSER)
            linux.setns(namespace, linux.CLONE_NEWNS)
        os.closerange(0, os.sysconf("SC_OPEN_MAX"))
        # The kernel never caches statfs, so the worker must answer.
        code = int(os.statvfs(path).f_namemax != NAME_MAX)
    os._exit(code)
