"""AMD's GPUs, with their partitions and their nodes in the topology of KFD, the compute driver."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vsysfs.host.inventory import Device, Function, Gpu, Node, Partition, Role
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.kinds.drm import drm_nodes, is_idle
from vsysfs.host.nodes import node_at
from vsysfs.host.pci import ACCELERATOR_CLASS, AMD, DISPLAY_CLASS
from vsysfs.host.tree import Tree

KFD = "devices/virtual/kfd/kfd"
KFD_NODES = f"{KFD}/topology/nodes"
#: It has a folder for each process that uses a GPU.
KFD_PROCESSES = f"{KFD}/proc"
#: Where RCCL looks for AMD's peer-memory client.
PEERMEM_FOLDERS = ("kernel/mm/memory_peers/amdkfd", "kernel/memory_peers/amdkfd", "memory_peers/amdkfd")

_BOARD_VGA = (0x4752, 0x515E)  # Rage XL and ES1000: the consoles of older servers
_XCP = re.compile(r"amdgpu_xcp[_.][0-9]+")
_HIVE_ID = "xgmi_hive_info/xgmi_hive_id"
_PROPERTY = re.compile(r"^(\w+) ([0-9]{1,20})$", re.MULTILINE)
_NAMED_AFTER_ID = re.compile(r"(?:vram|sdma|stats|counters)_([0-9]+)")


class _KfdNode(NamedTuple):
    number: int
    gpu_id: int | None
    render_minor: int
    slot: str  # its GPU's address, without the function: KFD mixes a partition's number into that
    unique_id: int


class AmdGpus(Kind):
    name = "amd"
    role = Role.GPU
    subsystems = ("kfd",)
    change_counters = (f"{KFD}/topology/generation_id",)
    sys_files = (
        f"{KFD}/topology/(generation_id|system_properties)",
        rf"{KFD_NODES}/\d+/(gpu_id|name|((mem_banks|caches|io_links|p2p_links)/\d+/)?properties)",
        f"devices/.*/({_HIVE_ID}|current_(compute|memory)_partition)",
        *(f"{folder}/version" for folder in PEERMEM_FOLDERS),
    )
    dev_names = ("kfd",)

    def claims(self, function: Function) -> bool:
        is_gpu = function.pci_class >> 16 in (DISPLAY_CLASS, ACCELERATOR_CLASS)
        return function.vendor == AMD and is_gpu and function.device not in _BOARD_VGA

    def find(self, scan: PciScan) -> Iterator[Device]:
        """Yield the GPUs, and then the partition devices that no GPU uses, which every view hides."""
        if not scan.claimed:
            return
        sys = scan.host.sys
        kfd = node_at(sys, KFD, "kfd")
        own = {function.address: tuple(drm_nodes(sys, function.path)) for function in scan.claimed}
        # Every partition but a GPU's first has a platform device. The driver makes seven, used or not.
        platform = (
            f"devices/platform/{name}" for name in filter(_XCP.fullmatch, sys.names("devices/platform"))
        )
        unused = {folder: tuple(drm_nodes(sys, folder)) for folder in platform}
        xcp_of = {_render_minor(nodes): folder for folder, nodes in unused.items()}
        by_gpu: dict[str | None, list[_KfdNode]] = {}
        for kfd_node in _kfd_nodes(sys):
            by_gpu.setdefault(_owner(kfd_node, own), []).append(kfd_node)

        for function in scan.claimed:
            nodes, kfd_nodes = own[function.address], by_gpu.get(function.address, [])
            first = next((n for n in kfd_nodes if n.render_minor == _render_minor(nodes)), None)
            partitions = (
                [_partition(nodes, [n.sys_path for n in nodes if n.sys_path], first)] if nodes else []
            )
            for kfd_node in kfd_nodes:
                if folder := xcp_of.pop(kfd_node.render_minor, None):
                    partitions.append(_partition(unused.pop(folder), [folder], kfd_node))
            unique_id = kfd_nodes[0].unique_id if kfd_nodes else 0
            yield Gpu(
                key=function.address,
                function=function,
                shared_nodes=(kfd,) if kfd else (),
                borrowed_files=_hive_id(sys, function),
                uuid=f"GPU-{unique_id:016x}" if unique_id else None,  # as ROCr spells it
                computes=not is_idle(sys, function),
            ).made_of(partitions)
        for folder, nodes in unused.items():
            yield Device(group="gpus", key=os.path.basename(folder), nodes=nodes, folders=(folder,))


def _kfd_nodes(sys: Tree) -> Iterator[_KfdNode]:
    """Yield the GPUs' nodes in KFD's order, except those that our device cgroup does not let us read."""
    for number in sorted(int(name) for name in sys.names(KFD_NODES) if name.isascii() and name.isdigit()):
        with sys.folder(f"{KFD_NODES}/{number}") as folder:
            facts = {key: int(value) for key, value in _PROPERTY.findall(folder.text("properties") or "")}
            if minor := facts.get("drm_render_minor"):
                location = facts.get("location_id", 0)
                slot = f"{facts.get('domain', 0):04x}:{location >> 8 & 255:02x}:{location >> 3 & 31:02x}"
                yield _KfdNode(number, folder.number("gpu_id"), minor, slot, facts.get("unique_id", 0))


def _render_minor(nodes: Sequence[Node]) -> int:
    """Return the minor of the render node among `nodes`, or 0 if there is none."""
    return next((os.minor(node.rdev) for node in nodes if node.path.startswith("dri/renderD")), 0)


def _owner(kfd_node: _KfdNode, own: Mapping[str, Sequence[Node]]) -> str | None:
    """Return the address of a node's GPU. `own` holds each GPU's own DRM nodes.

    VFs can share a slot. There the minors tell, because a GPU's partitions take those that follow its own.
    """
    minors = {address: _render_minor(nodes) for address, nodes in own.items()}
    exact = [address for address, minor in minors.items() if minor == kfd_node.render_minor]
    in_slot = sorted((a for a in minors if a.startswith(kfd_node.slot)), key=minors.__getitem__)
    earlier = [address for address in in_slot if minors[address] < kfd_node.render_minor]
    return next(reversed(exact or earlier or in_slot), None)


def _partition(nodes: Sequence[Node], folders: Sequence[str], kfd_node: _KfdNode | None) -> Partition:
    return Partition(
        nodes=tuple(sorted(nodes, key=lambda node: not node.path.startswith("dri/renderD"))),
        folders=tuple(folders),
        guarded_folders=(f"{KFD_NODES}/{kfd_node.number}",) if kfd_node else (),
        rank=kfd_node.number if kfd_node else None,
        gpu_id=kfd_node.gpu_id if kfd_node else None,
    )


def _hive_id(sys: Tree, function: Function) -> tuple[tuple[str, str], ...]:
    """Return the path and value of a GPU's XGMI hive id, for `Device.borrowed_files`.

    A hive's folder lies below its first GPU, which a view may hide. The other GPUs only link to it.
    """
    path = f"{function.path}/{_HIVE_ID}"
    return ((path, f"{text}\n"),) if (text := sys.text(path)) else ()


def gpu_ids_told_by(sys: Tree, path: str) -> set[int]:
    """Return KFD's ids of the GPUs that a path below KFD_PROCESSES is about.

    A process's own folder, and any file there that names no GPU, is about every GPU that the process may use.
    """
    pid, *names = path.removeprefix(f"{KFD_PROCESSES}/").split("/")
    process = f"{KFD_PROCESSES}/{pid}"
    if names[1:] and names[0] == "queues":
        gpu_id = sys.number(f"{process}/queues/{names[1]}/gpuid")
        return set() if gpu_id is None else {gpu_id}
    if not (names and _NAMED_AFTER_ID.fullmatch(names[0])):
        names = sys.names(process)
        return {int(match[1]) for name in names if (match := _NAMED_AFTER_ID.fullmatch(name))}
    return {int(names[0].rpartition("_")[2])}
