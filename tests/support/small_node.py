"""A node small enough to list whole, and sysfs trees for its containers' network namespaces."""

import dataclasses
import os
from contextlib import ExitStack, closing

from tests.support.policies import Machine
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.host.tree import Tree
from vsysfs.view.view import View

_CARDS = (
    d.Switch((d.Gpu(), d.Nic())),
    d.Switch((d.Gpu(), d.Nic())),
    d.Nic("Ethernet", vfs=1, addressed=True),
    d.Ethernet("eno1", software_rdma="rxe"),
)


class SmallNode(ExitStack):
    """Two rails, a RoCE card with a VF, and Soft-RoCE. With `live`, views take it for this machine."""

    def __init__(self, folder, *, live):
        super().__init__()
        self.folder = folder
        self.files = MemoryFiles()  # what a keeper holds for this node's workers
        build(d.Description((d.Root(0, _CARDS),), sockets=1, cores=1, gids=8, pkeys=2), folder)
        self.sys = folder / "sys"
        replayed = self.enter_context(closing(open_host(str(folder))))
        self.machine = Machine(replayed, scan(replayed))
        self.host = dataclasses.replace(replayed, folder=None) if live else replayed

    def view(self, keys, netns_sysfs=None, masked=()):
        """`keys` is the inside of a policy's view."""
        return View(self.host, self.machine.inventory, self.machine.view(keys), netns_sysfs, masked)

    def netns_sysfs(self, **interfaces):
        """A container's sysfs with `lo` and these interfaces, each given with the folder of its device."""
        for name, device in {"lo": "devices/virtual", **interfaces}.items():
            self.add_interface(name, device)
        return self.enter_context(closing(Tree.open(self.folder / "netns")))

    def add_interface(self, name, device):
        top = self.folder / "netns"
        folder = top / device / "net" / name
        folder.mkdir(parents=True)
        (top / "class/net").mkdir(parents=True, exist_ok=True)
        (top / "class/net" / name).symlink_to(os.path.relpath(folder, top / "class/net"))
        (folder / "mtu").write_text("1234\n")
        (folder / "subsystem").symlink_to(os.path.relpath(top / "class/net", folder))
        if device != "devices/virtual":
            (folder / "device").symlink_to(f"../../../{os.path.basename(device)}")
