"""Takes a view out of a running container, in processes of its own. It needs no daemon."""

import os
import signal
import stat
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.base.channel import close_all, in_child, readable
from vsysfs.base.errors import Failure, describe
from vsysfs.base.nodes import NodeFile, find_nodes
from vsysfs.base.protocol import JOB_SECONDS
from vsysfs.mounts.inner_namespaces import find_inner_processes, lay_real_folders_on_copies
from vsysfs.mounts.mounter import open_target
from vsysfs.mounts.target import Target, bind_into
from vsysfs.mounts.uncover import lay_real_folders_on_top, remove_covers
from vsysfs.oci.spec import masked_paths


class Daemon(Enum):
    """What becomes of a request to one of the view's covers."""

    ANSWERS = auto()
    SILENT = auto()  # it waits, perhaps for ever
    DEAD = auto()  # it fails at once


class Before(NamedTuple):
    """What a container had before its view, as far as its mounts do not tell."""

    masks: Collection[str]
    nodes: Sequence[NodeFile]
    with_gpus: bool  # the hidden GPUs may return


def detach(pid: int, pidfd: int, before: Before, daemon: Daemon, patience: float) -> bool:
    """Give a process's mount namespace its real folders, with its masks and nodes.

    Waits `patience` seconds for the view's files to be closed, and returns whether they were. A second call
    changes nothing. Raises Failure.
    """
    masks, nodes, with_gpus = before

    def uncover(target: Target, on_host: dict[int, int]) -> Sequence[int]:
        old_sys = lay_real_folders_on_top(target, masks, served=daemon is Daemon.ANSWERS, with_gpus=with_gpus)
        _restore_nodes(target, nodes, on_host)
        return [] if old_sys is None else [old_sys]

    def tidy(target: Target, _: dict[int, int]) -> Sequence[int]:
        wait = None if daemon is Daemon.DEAD else patience
        return [] if remove_covers(target, covered[0], masks, wait) else covered

    covered = _inside(pid, pidfd, {rdev for _, rdev, *_ in nodes}, uncover)
    # In another process, because all that the first had open would keep the covers busy.
    try:
        in_use = _inside(pid, pidfd, (), tidy) if covered and daemon is not Daemon.SILENT else []
    finally:
        close_all(covered)
    close_all(in_use)
    return not in_use


def detach_inner_namespaces(pid: int, view_folders: Collection[str]) -> None:
    """After `detach`, do likewise for the namespaces that have copies of the covers. Raises Failure."""

    def work(other: int) -> Sequence[int]:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.alarm(JOB_SECONDS)
        outer, _ = open_target(pid, "/")
        lay_real_folders_on_copies(outer, open_target(other, "/")[0], view_folders, masked_paths(other))
        return []

    for other in find_inner_processes(pid, view_folders):
        try:
            in_child(partial(work, other))
        except (Failure, EOFError, TimeoutError) as error:
            if os.path.exists(f"/proc/{other}/ns/mnt"):
                raise Failure(
                    f"the namespace of its process {other} keeps the view: {describe(error)}"
                ) from None


def _inside(
    pid: int, pidfd: int, rdevs: Collection[int], work: Callable[[Target, dict[int, int]], Sequence[int]]
) -> list[int]:
    """Do work in a container. It gets clones of the host's nodes with these numbers."""

    def enter() -> Sequence[int]:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.alarm(JOB_SECONDS)
        os.umask(0)
        linux.raise_open_file_limit()
        owner = linux.owner_of(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
        target, _ = open_target(pid, "/")
        if readable(pidfd):
            raise Failure("the container has exited")
        found = find_nodes(os.open("/", os.O_PATH), "/dev") if rdevs else ()
        on_host = {rdev: linux.clone_tree(os.open(path, os.O_PATH)) for path, rdev in found if rdev in rdevs}
        if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
            # From another user namespace, a copy of the container's mounts would have them all locked.
            linux.setns(owner, linux.CLONE_NEWUSER)
            with suppress(OSError):  # only its own users can make files in its /dev
                os.setgid(0)
                os.setuid(0)
        target.enter()
        return work(target, on_host)

    try:
        return in_child(enter)
    except (EOFError, TimeoutError):
        raise Failure("the work on its mounts did not finish") from None


def _restore_nodes(target: Target, nodes: Sequence[NodeFile], on_host: dict[int, int]) -> None:
    """Make again the nodes that were removed from the runtime's tmpfs. Those in a volume never were."""
    dev = target.real("/dev")
    for path, rdev, mode, uid, gid in nodes if dev else ():
        folder, name = os.path.split(f"{dev}{path.removeprefix('/dev')}")
        fd = target.find(folder)
        mount = None if fd is None else target.mount_of(fd)
        if fd is None or mount is None or mount.point != dev or os.path.lexists(f"{folder}/{name}"):
            continue
        try:
            os.mknod(name, stat.S_IFCHR | mode, rdev, dir_fd=fd)
            os.chown(name, uid, gid, dir_fd=fd, follow_symlinks=False)
        except PermissionError:  # in a user namespace, where the runtime had bound the host's too
            if rdev in on_host:
                bind_into(fd, name, on_host.pop(rdev))
