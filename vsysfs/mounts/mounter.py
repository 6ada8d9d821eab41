"""The process that mounts views in containers. It is small, and forks once for each job.

The worker cannot do this itself: it has threads, which cannot change namespaces, and it must never wait on
its own filesystem. A job has two steps. The mounter sends the container's sysfs, which backs the view; then
it takes the plan.
"""

import gc
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from vsysfs.base import linux
from vsysfs.base.channel import Channel, close_all, finish_child
from vsysfs.base.errors import Failure
from vsysfs.base.nodes import open_in
from vsysfs.base.pidfd import pidfd_send_signal
from vsysfs.base.protocol import JOB_SECONDS, PLAN_DEFAULTS, MountJob, Plan, decode
from vsysfs.mounts.cover_dev import copy_outer_views_folders, cover_dev
from vsysfs.mounts.cover_sys import Sources, abort_dead, cover_proc, cover_sys, covered_folders
from vsysfs.mounts.nvidia_nodes import HostDev, add_late_nodes, keep_nodes_hidden
from vsysfs.mounts.our_mounts import mount_points
from vsysfs.mounts.spare_proc import keep_spare_proc
from vsysfs.mounts.target import Target


def main() -> None:
    """Takes jobs from standard input.

    The arguments are the mount's path and, if it has one, its namespace.
    """
    jobs = Channel.of(0)
    home = int(sys.argv[2]) if len(sys.argv) > 2 else None
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0)
    gc.freeze()  # or a collection in a fork would copy every page
    # A job runs inside an image. Nothing may be imported from there.
    sys.path.clear()
    sys.meta_path.clear()
    with suppress(EOFError):
        while True:
            fields, fds = jobs.receive(None)
            job = decode({"op": "mountjob", **fields})  # the first release names no op
            if isinstance(job, MountJob) and os.fork() == 0:
                jobs.close()
                signal.alarm(JOB_SECONDS)
                channel = Channel.of(fds[0])
                finish_child(channel, partial(_do, channel, job, fds[1], sys.argv[1], home))
            close_all(fds)
    with suppress(ChildProcessError):
        os.wait()
    os._exit(0)  # the command of `run` would wait for the interpreter's tear-down


def open_target(pid: int, rootfs: str) -> tuple[Target, int]:
    """The target, and a mount namespace like ours in which we may clone."""
    namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    root = open_in(os.open(f"/proc/{pid}/root", os.O_PATH), rootfs, os.O_PATH | os.O_DIRECTORY)
    if not linux.may_mount():
        # A user has every capability in a user namespace of their own making.
        linux.setns(linux.owner_of(namespace), linux.CLONE_NEWUSER)
        linux.unshare(linux.CLONE_NEWNS)
    return Target(namespace, root), os.open("/proc/self/ns/mnt", os.O_RDONLY)


def _do(channel: Channel, job: MountJob, pidfd: int, mount: str, home: int | None) -> Sequence[int]:
    target, outside = open_target(job.pid, job.rootfs)
    try:
        pidfd_send_signal(pidfd, 0)  # the pid was still that process's
    except ProcessLookupError:
        raise Failure("the container has exited") from None
    except PermissionError:
        pass
    target.enter()
    if job.dead_folder:
        abort_dead(target, job.dead_folder)
    sysfs = target.kernel_fs("sysfs", "/sys")
    dead_covers = covered_folders(target, sysfs) if sysfs and job.dead_folder else []
    if job.wants_sysfs:
        points = mount_points(target.mounts, sysfs) if sysfs else []
        channel.send({"mount_points": points}, [target.uncovered(sysfs)] if sysfs else [])
    plan: Plan = PLAN_DEFAULTS | channel.receive(JOB_SECONDS)[0]["plan"]

    linux.setns(outside, linux.CLONE_NEWNS)
    replayed_tops = _clone_replayed(plan, plan["replayed_tops"])
    replayed_bypasses = _clone_replayed(plan, plan["bypasses"])
    nodes = plan["rdma_nodes"] or []
    host_dev = None if plan["own_dev"] or plan["rdma_nodes"] is None else HostDev()
    on_host = {}
    for node in nodes:
        clone = _clone(os.path.realpath(f"/dev/infiniband/{node['name']}"))
        if clone is not None and os.fstat(clone).st_rdev == node["rdev"]:
            on_host[node["rdev"]] = clone

    if home is not None:
        linux.setns(home, linux.CLONE_NEWNS)
    view = f"{mount}/{plan['folder']}"
    view_device = os.stat(view).st_dev  # a missing view must not pass for an empty one
    to_cover = {*(plan["covers"] if plan["served"] is None else plan["served"]), *dead_covers}
    covers = {path: _clone(f"{view}/sys/{path}") for path in to_cover}
    lacking = [node for node in nodes if node["rdev"] not in on_host]
    served = {
        n["rdev"]: fd for n in lacking if (fd := _clone(f"{view}/dev/infiniband/{n['name']}")) is not None
    }

    target.enter()
    sources = Sources(covers, replayed_tops, replayed_bypasses, view_device)
    cover_sys(target, plan, sources, revives=bool(job.dead_folder))
    if job.wants_sysfs and plan["unbind_nodes"]:  # the first plan of `run`
        copy_outer_views_folders(target)
    if host_dev and host_dev.is_the_jobs():
        add_late_nodes(target, plan, host_dev)
    cover_dev(target, plan, on_host, served)
    if plan["spare_proc"] and any(plan["hidden_in_proc"].values()):
        keep_spare_proc(target)
    keep_nodes_hidden(target, plan)
    cover_proc(target, plan)
    return []


def _clone_replayed(plan: Plan, paths: Iterable[str]) -> dict[str, int]:
    """Clones of those folders of /sys that a replayed host has, if its own are to be bound in."""
    if plan["replayed_devices"] is None:
        return {}
    top = os.path.dirname(plan["replayed_devices"])
    return {path: fd for path in paths if (fd := _clone(f"{top}/{path}", read_only=True)) is not None}


def _clone(path: str, *, read_only: bool = False) -> int | None:
    try:
        return linux.clone_tree(os.open(path, os.O_PATH | os.O_NOFOLLOW), read_only=read_only)
    except FileNotFoundError:
        return None
