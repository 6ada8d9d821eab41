"""The checks that every view must pass. They know the inventory and the assignment, and none of the rules."""

import errno
import os
import posixpath
import re
import stat
from typing import NamedTuple

from vsysfs.host.pci import is_efa
from vsysfs.host.sim.writer import ROOT_ONLY

_STUB_FILE = re.compile(
    r"class|(subsystem_)?(vendor|device)|revision|subsystem|(max|current)_link_(speed|width)"
    r"|numa_node|local_cpu(s|list)"
)
_LISTED_STUB_FILE = re.compile(r"config|irq|resource|modalias|uevent")
_ADDRESS = re.compile(r"[0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_KFD_NODES = "sys/devices/virtual/kfd/kfd/topology/nodes"
_WORD = re.compile(r"[A-Za-z0-9_]+")


class Item(NamedTuple):
    kind: int
    content: bytes | int | None  # a link's text, a file's bytes, a node's number; for an error, -errno


def _item(mode, rdev, read_link, read_file):
    kind = stat.S_IFMT(mode)
    if kind == stat.S_IFLNK:
        return Item(kind, read_link())
    if kind != stat.S_IFREG:
        return Item(kind, rdev if kind == stat.S_IFCHR else None)
    try:
        return Item(kind, read_file())
    except OSError as error:
        return Item(kind, -error.errno)


def snapshot_of_view(view, folder=""):
    """Everything in a `View`, by path."""
    from vsysfs.view.view import read

    found = {}
    for name, verdict in view.children(folder).items():
        path, entry = posixpath.join(folder, name), verdict.entry
        found[path] = _item(entry.mode, entry.rdev, lambda e=entry: e.data, lambda v=verdict: read(v))
        if stat.S_ISDIR(entry.mode) and not entry.refused:
            found |= snapshot_of_view(view, path)
    return found


def snapshot_of_folder(top):
    """The same of a mounted view, or of a replayed host."""
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (os.path.join(folder, name) for name in folders + files):
            status = os.lstat(path)
            found[os.path.relpath(path, top)] = _item(
                status.st_mode,
                status.st_rdev,
                lambda p=path: os.readlink(os.fsencode(p)),
                lambda p=path: _read(p),
            )
    return found


def _read(path):
    with open(path, "rb") as file:
        return file.read()


def resolve(snapshot, path):
    """As realpath; None if something on the way is missing."""
    done = ""
    for name in path.split("/"):
        done = posixpath.dirname(done) if name == ".." else posixpath.join(done, name) if name else done
        if done and done not in snapshot:
            return None
        if done and snapshot[done].kind == stat.S_IFLNK:
            done = resolve(snapshot, f"{posixpath.dirname(done)}/{snapshot[done].content.decode()}")
            if done is None:
                return None
    return done


def names_in(snapshot, folder):
    return {posixpath.basename(path) for path in snapshot if posixpath.dirname(path) == folder}


def audit(snapshot, inventory, assignment, in_use=()):
    """The faults of a view, each as a line. `in_use` names the interfaces with an address or a master."""
    return [
        *(f"{p} dangles" for p, i in snapshot.items() if i.kind == stat.S_IFLNK and not resolve(snapshot, p)),
        *(f"{p} holds root's bytes" for p, i in snapshot.items() if ROOT_ONLY in _bytes(i)),
        *_leaks(snapshot, inventory, assignment, set(in_use)),
        *_disagreements(snapshot, inventory, assignment),
        *_gpu_faults(snapshot, inventory, assignment),
    ]


def _bytes(item):
    return item.content if isinstance(item.content, bytes) else b""


def _assigned_adapters(inventory, assignment):
    keys = {key for key, _ in assignment.ports}
    return [adapter for adapter in inventory.adapters if adapter.key in keys]


def _placer(inventory, assignment):
    """A function from a path in the host's sysfs to its place in a snapshot. `rebuild_pci` moves some."""
    moves = list(assignment.pci_tree.moves(inventory)) if assignment.pci_tree else []

    def place(path):
        move = next((move for move in moves if f"{path}/".startswith(f"{move.function.path}/")), None)
        return f"sys/{move.path}{path.removeprefix(move.function.path)}" if move else f"sys/{path}"

    return place


def _leaks(snapshot, inventory, assignment, in_use):
    adapters = _assigned_adapters(inventory, assignment)
    rdma = {adapter.address for adapter in adapters if adapter.address} | assignment.bare_functions
    held = [*adapters, *(gpu for gpu in inventory.gpus if gpu.address in assignment.gpus)]
    parts = {part for device in held for part in device.parts}
    hidden = {function.address for function in inventory.functions.values() if function.role.managed}
    hidden -= rdma | parts | assignment.gpus | assignment.nvswitches
    stubs = {address[:-1] + "0" for address in rdma} | {address[:-4] + "00.0" for address in rdma}
    stubs |= {gpu.address for gpu in inventory.gpus if assignment.peer_stubs}
    # Beside EFAs, hidden GPUs may be listed; and a disk keeps the path that leads to it.
    with_efa = any(adapter.function and is_efa(adapter.function) for adapter in adapters) and assignment.gpus
    listed = {gpu.address for gpu in inventory.gpus if with_efa}
    disks = {_ADDRESS.findall(folder)[-1] for folder in inventory.disk_folders}
    stubs |= listed | disks

    folders = {address: f"sys/{function.path}" for address, function in inventory.functions.items()}
    place = _placer(inventory, assignment)
    shown_at = {address: place(function.path) for address, function in inventory.functions.items()}

    words = set()
    for adapter in inventory.adapters:
        for port in adapter.ports:
            if (adapter.key, port.number) not in assignment.ports:
                words |= {n.name for n in port.netdevs if f"/{adapter.address}/" in n.path} - in_use
                words |= {posixpath.basename(node.path) for node in (port.umad, port.issm) if node}
        if adapter not in adapters:
            words |= {adapter.name, *([posixpath.basename(adapter.uverbs.path)] if adapter.uverbs else [])}

    yield from _others_folders(snapshot, inventory, adapters, in_use)
    for path, item in snapshot.items():
        text = _bytes(item).decode(errors="replace")
        for word in words.intersection(_WORD.findall(f"{path} {text}")):
            yield f"{path} names {word}"
        for address in hidden.intersection(_ADDRESS.findall(f"{path} {text}")):
            below = "" if path == folders[address] else path.removeprefix(shown_at[address])
            if address in listed and (
                path == f"sys/bus/pci/devices/{address}" or _LISTED_STUB_FILE.fullmatch(below[1:])
            ):
                continue
            if address in disks and re.search(r"/host\d+(/|$)", f"{path}/ {text}"):
                continue
            if not (address in stubs and below != path and (not below or _STUB_FILE.fullmatch(below[1:]))):
                yield f"{path} names {address}"

    for address in hidden - stubs:
        channel, _, _ = inventory.functions[address].root.rpartition("/")
        below = {a for a, function in inventory.functions.items() if function.path.startswith(channel)}
        if "VMBUS" in channel and f"sys/{channel}" in snapshot and below <= hidden - stubs:
            yield f"{channel} tells of {address}"

    for address in (rdma | parts | assignment.gpus | assignment.nvswitches) & inventory.functions.keys():
        name = posixpath.basename(shown_at[address])
        if resolve(snapshot, f"sys/bus/pci/devices/{name}") != shown_at[address]:
            yield f"{address} is missing"


def _gpu_faults(snapshot, inventory, assignment):
    """A GPU's node shows in /sys, and its KFD node reads, just if it or its partition is assigned."""
    held = {}
    for device in (device for device in inventory.devices if device.group == "gpus"):
        keys = {key for gpu, key in assignment.partitions if gpu == device.key}
        # A node that may be any of several chips' shows with each of them.
        held |= {node: held.get(node, False) or device.key in assignment.gpus for node in device.nodes}
        for partition in device.partitions if keys else ():
            held |= dict.fromkeys(partition.nodes, partition.key in keys)
    place = _placer(inventory, assignment)
    for node, wanted in held.items():
        if node.sys_path and (place(node.sys_path) in snapshot) != wanted:
            yield f"{node.path} {'is missing' if wanted else 'shows'}"
    minors = {os.minor(node.rdev) for node, wanted in held.items() if wanted and "renderD" in node.path}
    read = set()
    for name in names_in(snapshot, _KFD_NODES):
        files = [
            i.content for p, i in snapshot.items() if p.startswith(f"{_KFD_NODES}/{name}/") and i.content
        ]
        if (properties := snapshot[f"{_KFD_NODES}/{name}/properties"].content) != -errno.EPERM:
            read.add(int(re.search(rb"drm_render_minor (\d+)", properties)[1]))
        elif set(files) != {-errno.EPERM}:
            yield f"KFD's node {name} can be read in part"
    amd = {os.minor(part.nodes[0].rdev) for gpu in inventory.gpus for part in gpu.partitions if part.rank}
    if read - {0} != minors & amd:
        yield f"KFD tells of the render nodes {read - {0}}, not {minors & amd}"


def _others_folders(snapshot, inventory, adapters, in_use):
    """Sub-functions and representors that show, by their own names or by links, without their adapters."""
    others = (adapter for adapter in inventory.adapters if adapter not in adapters)
    names = {posixpath.basename(folder) for adapter in others for folder in adapter.folders} - in_use
    for path in snapshot:
        yield from (f"{path} names {name}" for name in names.intersection(path.split("/")))


def _disagreements(snapshot, inventory, assignment):
    adapters = [adapter for adapter in _assigned_adapters(inventory, assignment) if adapter.kind == "verbs"]
    shown, wanted = names_in(snapshot, "sys/class/infiniband"), {a.name for a in adapters if not a.elsewhere}
    if shown != wanted:
        yield f"class/infiniband holds {shown}, not {wanted}"
    in_sys = {}
    for kind in ("infiniband_verbs", "infiniband_mad", "misc"):
        for name in names_in(snapshot, f"sys/class/{kind}"):
            number = resolve(snapshot, f"sys/class/{kind}/{name}/dev")
            if number and (kind != "misc" or name == "rdma_cm"):
                in_sys[name] = os.makedev(*map(int, snapshot[number].content.split(b":")))
    in_dev = {
        name: snapshot[f"dev/infiniband/{name}"].content for name in names_in(snapshot, "dev/infiniband")
    }
    if in_sys != in_dev:
        yield f"/sys has the nodes {in_sys}, and /dev has {in_dev}"
    for adapter in adapters:
        if (
            adapter.uverbs
            and adapter.key not in assignment.mad_only
            and adapter.uverbs.rdev not in in_dev.values()
        ):
            yield f"{adapter.name} has no node"
