"""Makes a container's /dev agree with its view. The nodes are real, so they work with the daemon stopped."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.base.errors import Failure
from vsysfs.base.nodes import find_nodes
from vsysfs.base.protocol import Plan, PlannedNode
from vsysfs.mounts.target import Target, bind_into
from vsysfs.mounts.unbind import linked_nodes, our_folders, unbind_nodes

_PTMX = os.makedev(5, 2)


def cover_dev(target: Target, plan: Plan, on_host: Mapping[int, int], served: Mapping[int, int]) -> None:
    """`on_host` and `served` hold clones of the host's nodes and of the view's, by device number."""
    dev = target.real("/dev")
    nodes = plan["rdma_nodes"]
    if dev is None or nodes is None:
        return
    root = target.open("/")
    found = list(find_nodes(root, dev))
    rdma = target.real(f"{dev}/infiniband")
    wanted = {node["rdev"] for node in nodes}
    # The container's own nodes come first: they have the owner and mode that its runtime chose.
    sources = {
        **on_host,
        **{rdev: linux.clone_tree(target.open(path)) for path, rdev in found if rdev in wanted},
    }

    unwanted: dict[str, set[str]] = {}
    hidden = set(plan["hidden_nodes"])
    linked = linked_nodes(target, dev) if plan["unbind_nodes"] else {}
    for path, rdev in [*found, *linked.items()]:
        folder, name = os.path.split(path)
        other_channel = os.major(rdev) == plan["imex_major"] and os.minor(rdev) not in plan["imex_channels"]
        if (rdev in hidden or other_channel) and folder != rdma:
            unwanted.setdefault(folder, set()).add(name)
    if rdma is None and wanted:
        if os.path.lexists(f"{dev}/infiniband"):
            raise Failure("/dev/infiniband is a link to nowhere")
        unwanted.setdefault(dev, set())
    # Outer folders first. A copy of /dev would repeat the mounts below it, and their points would stay busy.
    for folder, names in sorted(unwanted.items()):
        take_out(target, folder, names, dev if plan["own_dev"] else None, is_dev=folder == dev)
    if rdma is None and wanted:
        rdma = f"{dev}/infiniband"
        os.mkdir("infiniband", 0o755, dir_fd=target.open(dev))
    if rdma is not None:
        _fill(target, rdma, nodes, sources, served, linked)
    if plan["unbind_nodes"]:
        unbind_nodes(target, dev)


def take_out(target: Target, folder: str, names: set[str], own_dev: str | None, *, is_dev: bool) -> None:
    """Afterwards the folder is on a tmpfs that is the container's alone, and lacks these names."""
    mount = target.mount_of(target.open(folder))
    if mount and not mount.read_only and (mount.ours or mount.point == own_dev):
        for name in names:
            target.remove(f"{folder}/{name}")
    else:
        _copy_without(target, folder, names, is_dev=is_dev)


def copy_outer_views_folders(target: Target) -> None:
    """A job that starts inside another view shares that view's folders in /dev, and must not change them."""
    for folder in list(our_folders(target, "/dev")):
        _copy_without(target, folder, set(), is_dev=folder == "/dev")


def _copy_without(target: Target, folder: str, names: set[str], *, is_dev: bool) -> None:
    if is_dev:
        with target.rebuilt(folder, {*names, "ptmx"}) as (old, new):
            _restore_ptmx(old, new)
    else:
        with target.rebuilt(folder, names):
            pass


def _restore_ptmx(old: int, new: int) -> None:
    """The kernel looks for pts/ beside ptmx, on the same mount, so a ptmx that is bound in opens nothing."""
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


def _fill(
    target: Target,
    path: str,
    nodes: list[PlannedNode],
    sources: Mapping[int, int],
    served: Mapping[int, int],
    linked: Mapping[str, int],
) -> None:
    mount = target.mount_of(target.open(path))
    if not (mount and mount.ours and mount.kind == "tmpfs" and mount.point == path):
        target.put(linux.new_tmpfs(), path)
    folder = os.open(".", os.O_RDONLY, dir_fd=target.open(path))
    missing = {node["name"]: node for node in nodes}
    for name in os.listdir(folder):
        rdev = linked.get(f"{path}/{name}") or os.stat(name, dir_fd=folder, follow_symlinks=False).st_rdev
        if name in missing and missing[name]["rdev"] == rdev:
            del missing[name]
        else:
            target.remove(f"{path}/{name}")
    for name, node in missing.items():
        if node["rdev"] in sources:
            bind_into(folder, name, sources[node["rdev"]])
            continue
        try:
            os.mknod(name, node["mode"], node["rdev"], dir_fd=folder)
        except PermissionError:  # no root and no real node: the host is a replayed one
            bind_into(folder, name, served[node["rdev"]])
