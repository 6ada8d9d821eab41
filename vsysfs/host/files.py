"""Opens the files of this machine, or of a replayed host: a capture or a simulated one.

A new worker imports this module while readers wait, so it imports little.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Mapping

from vsysfs.base import linux
from vsysfs.base.errors import BadInput
from vsysfs.host.interfaces import addressed_by_gids, addressed_interfaces
from vsysfs.host.manifest import Manifest
from vsysfs.host.nodes import implied_nodes, live_nodes
from vsysfs.host.tree import Host, Tree
from vsysfs.host.vpd import VpdReader


def open_host(folder: str | None) -> Host:
    """The host whose sys/ is in `folder`, or this machine. The caller closes it."""
    if folder is None:
        return Host(Tree.open("/sys"), Tree.open("/proc"), None, live_nodes, addressed_interfaces)
    return open_replayed(folder, folder)


def open_replayed(folder: str, shown: str) -> Host:
    """Open the host whose sys/ is in `folder`, or raise BadInput. `shown` is its name in messages."""
    with contextlib.closing(Tree(os.open(folder, os.O_PATH | os.O_DIRECTORY), replayed=True)) as top:
        manifest = Manifest.load(top, shown)
        sys_path, proc_path = _find_part(top, "sys", shown), _find_part(top, "proc", shown)
        if sys_path is None:
            raise BadInput(f"{shown} holds no sys/ folder")
        # The scan takes an unreadable folder for a missing one, and would find a host with no devices.
        for path in (sys_path, f"{sys_path}/devices"):
            if top.exists(path) and not os.access(
                path, os.R_OK | os.X_OK, dir_fd=top.fd, follow_symlinks=False
            ):
                raise BadInput(
                    f"{shown}: this user may not read {path}/; `chmod -R a+rX` it, or give the archive"
                )
        sys = _open_part(top, sys_path, manifest.read_errors)
        proc = None if proc_path is None else _open_part(top, proc_path, {})

    @functools.cache
    def nodes_by_folder() -> Mapping[str, Mapping[str, int]]:
        folders: dict[str, dict[str, int]] = {}
        nodes = implied_nodes(sys, proc) if manifest.dev_nodes is None else manifest.dev_nodes
        for path, rdev in nodes.items():
            below, _, name = path.rpartition("/")
            folders.setdefault(below, {})[name] = rdev
        return folders

    def dev_nodes(below: str) -> Mapping[str, int]:
        return nodes_by_folder().get(below, {})

    @functools.cache
    def addressed() -> frozenset[str]:
        return addressed_by_gids(sys) if manifest.addressed is None else manifest.addressed

    true_modes = manifest.true_modes and _has_true_modes(sys)
    return Host(sys, proc, folder, dev_nodes, addressed, true_modes, VpdReader(manifest.vpd))


def _find_part(top: Tree, name: str, shown: str) -> str | None:
    if not top.exists(name):
        return None
    path = top.resolve(name)
    if path is None:
        raise BadInput(f"{shown}: {name} is a link that leads nowhere inside the host's folder")
    return path if stat.S_ISDIR(top.lstat(path).st_mode) else None


def _open_part(top: Tree, path: str, read_errors: Mapping[str, int]) -> Tree:
    confined = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH
    return Tree(linux.openat2(top.fd, path, os.O_PATH | os.O_DIRECTORY, confined), read_errors, replayed=True)


def _has_true_modes(sys: Tree) -> bool:
    """Whether a capture kept the kernel's permissions, judged by files that are always public."""
    public = ["", "devices", "devices/system/cpu/online", "devices/system/cpu/cpu0/topology/core_id"]
    public += [f"bus/pci/devices/{address}/class" for address in sys.names("bus/pci/devices")[:1]]
    for path in public:
        if (real := sys.resolve(path)) is not None and not sys.lstat(real).st_mode & stat.S_IROTH:
            return False
    return True
