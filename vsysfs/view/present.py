"""Step three of a view: how a path that shows is presented, and how it is read."""

import os
import posixpath
import stat

from vsysfs.host.gids import depends_on_netns
from vsysfs.host.inventory import Node
from vsysfs.host.kinds.amd import KFD_NODES
from vsysfs.host.pci import ADDRESS
from vsysfs.host.privilege import CONFIG_BYTES, is_refused
from vsysfs.host.tree import READ_SIZE, Host, Tree
from vsysfs.view.origins import Origin
from vsysfs.view.paths import SLOTS, link_text
from vsysfs.view.scope import Scope
from vsysfs.view.verdict import FOLDER, Entry, LiveFile, State, Verdict

#: Files of a PCI function that never change. Nor does a slot's address.
_IDENTITY = {"vendor", "device", "class", "revision", "subsystem_vendor", "subsystem_device", "modalias"}
#: Reads that cannot block, because the kernel answers from memory with no lock: these files of a PCI
#: function, and all files in these folders.
_IN_MEMORY = {"numa_node", "local_cpus", "local_cpulist", "irq", "resource", "uevent"}
_IN_MEMORY_FOLDERS = ("devices/virtual/dmi/", SLOTS, "devices/system/node/", f"{KFD_NODES}/")
#: These files of an adapter or an interface cannot block either.
_IN_MEMORY_NAMES = {"node_guid", "sys_image_guid", "node_type", "dev_port"}
_ATTRIBUTE_SIZE = 4096


def node_mode(node: Node) -> int:
    """Return the mode that udev's rules give an RDMA node: all may use verbs, and only root umad and issm."""
    return stat.S_IFCHR | (0o600 if posixpath.basename(node.path).startswith(("umad", "issm")) else 0o666)


def link(origin: Origin, text: str, target: Origin, netns_sysfs: Tree | None) -> Verdict:
    """Return the verdict on a link. It keeps its real text, unless the link or its target has moved."""
    state, reason = State.SHOWN, ""
    if origin.moved or target.moved:
        state, reason = State.SYNTHESIZED, "the interface shows as a virtual one"
    elif netns_sysfs and origin.tree is not netns_sysfs and origin.path.startswith("class/net/"):
        state, reason = State.SYNTHESIZED, "the netdev of an assigned port"
    if origin.moved or target.moved or origin.rebuilt or target.rebuilt:
        text = link_text(origin.rebuilt or origin.path, target.rebuilt or target.path)
    return Verdict(state, reason, Entry.link(os.fsencode(text)))


def file_or_folder(origin: Origin, status: os.stat_result, host: Host, scope: Scope) -> Verdict:
    """Return the verdict on a file or folder.

    It opens only for reading, and only if every user may read it.
    """
    tree, real, mode = origin.tree, origin.real, status.st_mode
    state, reason = (
        (State.SYNTHESIZED, "it shows as a virtual interface") if origin.moved else (State.SHOWN, "")
    )
    permissions = mode & (0o777 if host.true_modes else 0o555 if stat.S_ISDIR(mode) else 0o444)
    if is_refused(host, real, status) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        entry = Entry(stat.S_IFREG | permissions & 0o770, status.st_size, refused=True)
        if stat.S_ISDIR(mode):
            entry = Entry(stat.S_IFDIR | permissions & 0o770, refused=True)
        return Verdict(
            state, "it does not open: it is root's, and vsysfs serves only what every user may read", entry
        )
    if stat.S_ISDIR(mode):
        return Verdict(state, reason, Entry(stat.S_IFDIR | permissions, inode=status.st_ino))

    parent, _, name = real.rpartition("/")
    regular = stat.S_ISREG(mode)
    of_function = ADDRESS.fullmatch(parent.rpartition("/")[2]) is not None
    if regular and (name in _IDENTITY if of_function else name == "address" and real.startswith(SLOTS)):
        try:
            return Verdict(
                state, reason, Entry.fixed(tree.read(real))._replace(mode=stat.S_IFREG | permissions)
            )
        except OSError:
            pass  # serve it as a live file, so that its reader gets the error
    in_memory = regular and (
        name in (_IN_MEMORY if of_function else _IN_MEMORY_NAMES) or real.startswith(_IN_MEMORY_FOLDERS)
    )
    # A replayed file's length changes with its value, but an attribute's size never does.
    size = status.st_size if host.live or name == "config" else _ATTRIBUTE_SIZE
    file = LiveFile(
        tree,
        real,
        may_block=not in_memory,
        read_whole=size <= READ_SIZE and name != "config",
        depends_on_reader=depends_on_netns(tree, real),
        # The kernel shows the rest of `config` only to an opener with CAP_SYS_ADMIN. The daemon may have
        # that, so it must cut the file short itself.
        ends_at=CONFIG_BYTES if of_function and name == "config" else None,
        software_device=_software_device(real, scope) if tree is host.sys else None,
    )
    return Verdict(state, reason, Entry(stat.S_IFREG | permissions, size), file=file)


def _software_device(real: str, scope: Scope) -> tuple[str, int] | None:
    """The folder and inode number of the software adapter, or its node, that holds a path, if any."""
    if not real.startswith("devices/virtual/infiniband"):
        return None
    folder = "/".join(real.split("/")[:4])
    inode = scope.rdma_folders.get(folder)
    return (folder, inode) if inode else None


def withheld(found: Verdict, reason: str) -> Verdict:
    """Return the verdict with its file changed to open but fail reads with EPERM. A folder is unchanged."""
    if found.file is None:
        return found
    return found._replace(reason=f"it reads EPERM: {reason}", file=found.file._replace(withheld=True))


def masked(found: Verdict) -> Verdict:
    """Return the verdict on a path that the runtime masks: it is empty, unless it is a link or is hidden."""
    if found.entry is None or stat.S_ISLNK(found.entry.mode):
        return found
    empty = FOLDER if stat.S_ISDIR(found.entry.mode) else Entry.fixed(b"")
    return Verdict(State.SYNTHESIZED, "the runtime masks it", empty, found.stable)
