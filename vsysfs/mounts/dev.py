"""Makes a job's /dev agree with its view. The nodes are real, so they work with the daemon stopped."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.base.errors import Failure
from vsysfs.base.nodes import find_nodes
from vsysfs.mounts.our_mounts import Table, is_our_tmpfs, within
from vsysfs.mounts.plan import Plan, PlannedNode
from vsysfs.mounts.target import Step, Target, bind_into

#: Where a user's nodes are bound: see unbind.py. Every machine that can serve a view has the parent, and no
#: runtime masks it.
LINKED_NODES = "/sys/fs/fuse/vsysfs"
_PTMX = os.makedev(5, 2)


class DevFound(NamedTuple):
    #: Where /dev and /dev/infiniband lead. An image may have made them links.
    path: str
    rdma: str | None
    #: The character nodes, and our links to such, with their device numbers.
    nodes: dict[str, int]
    #: The names in /dev itself, and in each folder below it that is a tmpfs of a view.
    names: dict[str, list[str]]


def observe(target: Target) -> DevFound | None:
    if (dev := target.real("/dev")) is None:
        return None
    rdma = target.real(f"{dev}/infiniband")
    nodes, folders = dict(find_nodes(target.open("/"), dev)), our_folders(target.table, dev)
    if rdma and not within(rdma, dev) and rdma in our_folders(target.table, rdma):  # a link out of /dev
        nodes.update(find_nodes(target.open("/"), rdma))
        folders.append(rdma)
    names = {folder: target.names(folder) for folder in [dev, *folders]}
    for path in (f"{folder}/{name}" for folder in names if folder != dev for name in names[folder]):
        with suppress(OSError):
            if path not in nodes and os.readlink(path).startswith(f"{LINKED_NODES}/"):
                nodes[path] = os.stat(path).st_rdev
    return DevFound(dev, rdma, nodes, names)


def is_the_hosts(target: Target, found: DevFound) -> bool:
    """Return whether /dev shows the host's own filesystem, in which a change would reach every job."""
    if (mount := target.table.top(found.path)) is None:
        return False
    with target.outside():
        return mount.kind == "devtmpfs" or mount.device == os.stat("/dev").st_dev


def our_folders(table: Table, dev: str) -> list[str]:
    """Return the folders at or below `dev` that are a tmpfs of any view, but not those in /dev/.pty."""
    return [
        mount.point
        for mount in table.reachable(dev)
        if mount.ours and mount.kind == "tmpfs" and mount.root == "/" and "/." not in mount.point
    ]


def may_change(table: Table, found: DevFound, plan: Plan, folder: str) -> bool:
    """Return whether a folder is the job's alone, and not the host's, a volume or an outer view's."""
    mount = table.top(folder)
    if mount is None or mount.read_only:
        return False
    return is_our_tmpfs(mount, plan["folder"]) or (plan["own_dev"] and mount.point == found.path)


def is_hidden(rdev: int, plan: Plan) -> bool:
    is_other_channel = os.major(rdev) == plan["imex_major"] and os.minor(rdev) not in plan["imex_channels"]
    return rdev in plan["hidden_nodes"] or is_other_channel


def steps(table: Table, found: DevFound, plan: Plan, *, adds_to_dev: bool) -> Iterator[Step]:
    """Yield the steps that remove hidden nodes from /dev and fill /dev/infiniband.

    `adds_to_dev` says that a later step will add to /dev itself, so the job needs a /dev of its own.
    """
    dev, nodes = found.path, plan["rdma_nodes"] or []
    if found.rdma is None and nodes and "infiniband" in found.names[dev]:
        raise Failure("/dev/infiniband is a link to nowhere")
    unwanted: dict[str, list[str]] = {dev: []} if adds_to_dev or (found.rdma is None and nodes) else {}
    for path, rdev in sorted(found.nodes.items()):
        folder, name = os.path.split(path)
        if is_hidden(rdev, plan) and not (found.rdma and within(folder, found.rdma)):
            unwanted.setdefault(folder, []).append(name)
    # Outer folders first. A copy of /dev would repeat the mounts below it, and their points would stay busy.
    for folder, names in sorted(unwanted.items()):
        if may_change(table, found, plan, folder):
            yield from (Remove(f"{folder}/{name}") for name in names)
        else:
            yield CopyFolder(folder, tuple(names), is_dev=folder == dev)
    if found.rdma is not None or nodes:
        yield from _rdma_steps(table, found, plan["folder"], nodes)
    lacking = [name for name in plan["counted_names"] if name not in found.names[dev]]
    if lacking and plan["own_dev"] and may_change(table, found, plan, dev):
        yield from (AddEmptyFile(dev, name) for name in lacking)


def _rdma_steps(table: Table, found: DevFound, view: str, nodes: list[PlannedNode]) -> Iterator[Step]:
    folder = found.rdma or f"{found.path}/infiniband"
    top = table.top(folder)
    is_ours = top is not None and top.point == folder and is_our_tmpfs(top, view)
    names = found.names.get(folder, []) if is_ours else []
    right = {
        n["name"]
        for n in nodes
        if n["name"] in names and found.nodes.get(f"{folder}/{n['name']}") == n["rdev"]
    }
    yield from (Remove(f"{folder}/{name}") for name in names if name not in right)
    missing = tuple(node for node in nodes if node["name"] not in right)
    if missing or not is_ours:
        # The job's own nodes come first: they have the owner and mode that its runtime chose.
        wanted = {node["rdev"] for node in missing}
        own = {rdev: path for path, rdev in found.nodes.items() if rdev in wanted}
        yield AddRdmaNodes(folder, missing, own, on_new_tmpfs=not is_ours)


class Remove(NamedTuple):
    """Removes a name from a folder that is the job's alone."""

    path: str

    def apply(self, target: Target) -> None:
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(self.path).st_mode):  # a folder is the job's own work
                target.remove(self.path)


class AddEmptyFile(NamedTuple):
    """Adds a file that nobody may open to a folder that is the job's alone."""

    folder: str
    name: str

    def apply(self, target: Target) -> None:
        with suppress(FileExistsError):
            os.mknod(self.name, stat.S_IFREG, dir_fd=target.open(self.folder))


class CopyFolder(NamedTuple):
    """Replaces a folder that we must not change by a copy that lacks some names."""

    folder: str
    without: tuple[str, ...]
    is_dev: bool

    def apply(self, target: Target) -> None:
        with target.rebuilt(self.folder, [*self.without, *["ptmx"] * self.is_dev]) as (old, new):
            if self.is_dev:
                _restore_ptmx(old, new)


def _restore_ptmx(old: int, new: int) -> None:
    """Give a copy of /dev a ptmx that works.

    A bind-mounted ptmx would not, because the kernel looks for pts/ beside it on the same mount.
    """
    with suppress(PermissionError):
        return os.mknod("ptmx", stat.S_IFCHR | 0o666, _PTMX, dir_fd=new)
    with suppress(FileNotFoundError):
        if os.stat("pts/ptmx", dir_fd=new).st_mode & stat.S_IWOTH:
            return os.symlink("pts/ptmx", "ptmx", dir_fd=new)
    # Most hosts mount devpts with ptmxmode=000. Then only the old folder has a ptmx that works.
    with suppress(FileExistsError):
        os.mkdir(".pty", 0o111, dir_fd=new)
        bind_into(os.open(".pty", os.O_PATH, dir_fd=new), "dev", old)
    return os.symlink(".pty/dev/ptmx", "ptmx", dir_fd=new)


class AddRdmaNodes(NamedTuple):
    """Adds nodes to /dev/infiniband."""

    folder: str
    nodes: tuple[PlannedNode, ...]
    own: dict[int, str]  # where the job has a node with this number already
    on_new_tmpfs: bool

    def apply(self, target: Target) -> None:
        clones = [self._clone(target, node) for node in self.nodes]
        if self.on_new_tmpfs:
            if target.find(self.folder) is None:
                os.mkdir(self.folder, 0o755)
            target.put(target.new_tmpfs(), self.folder)
        folder = target.open(self.folder)
        for node, clone in zip(self.nodes, clones, strict=True):
            if clone is not None:
                bind_into(folder, node["name"], clone)
                continue
            try:
                os.mknod(node["name"], node["mode"], node["rdev"], dir_fd=folder)
            except PermissionError:  # no root and no real node: the host is a replayed one
                with target.at_view() as view:
                    served = linux.clone_tree(target.open(f"{view}/dev/infiniband/{node['name']}"))
                bind_into(folder, node["name"], served)

    def _clone(self, target: Target, node: PlannedNode) -> int | None:
        if node["rdev"] in self.own and (fd := target.find(self.own[node["rdev"]])) is not None:
            return linux.clone_tree(fd)
        with target.outside():
            fd = target.find(os.path.realpath(f"/dev/infiniband/{node['name']}"))
            return linux.clone_tree(fd) if fd is not None and os.fstat(fd).st_rdev == node["rdev"] else None
