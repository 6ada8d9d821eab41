"""AMD's GPUs, with their partitions and the topology that KFD shows of them."""

from typing import NamedTuple

from vsysfs.host.kinds.amd import KFD_NODES, KFD_PROCESSES
from vsysfs.host.pci import AMD
from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import Layout, Placed
from vsysfs.host.sim.peripherals import write_drm
from vsysfs.host.sim.writer import Writer

MAJORS = {"kfd": 236}
_MOST_PARTITIONS = 8
_PCIE, _XGMI = 2, 11  # the types of a link


class _GpuNode(NamedTuple):
    gpu: Placed
    partition: int
    render_minor: int


def write_amd(out: Writer, layout: Layout) -> None:
    cards = {f: f.card for f in layout.functions if isinstance(f.card, d.AmdGpu)}
    gpus = sorted(cards, key=lambda gpu: cards[gpu].probed)
    hive_id = int.from_bytes(out.unique("hive", 8))
    hive = f"{gpus[0].path}/xgmi_hive_info"
    out.attrs(hive, xgmi_hive_id=hive_id)
    nodes = []
    for number, gpu in enumerate(gpus, 1):
        out.link(f"{hive}/node{number}", gpu.path)
        if gpu is not gpus[0]:
            out.link(f"{gpu.path}/xgmi_hive_info", hive)
        mode = {1: "SPX", 2: "DPX", 4: "QPX", 8: "CPX"}[cards[gpu].partitions]
        out.settings(gpu.path, current_compute_partition=mode, current_memory_partition="NPS1")
        for partition in range(_MOST_PARTITIONS):
            parent = f"devices/platform/amdgpu_xcp_{out.next('xcp')}" if partition else gpu.path
            if partition:
                out.bus_device("platform", parent)
            minor = write_drm(out, parent, renders=True).render
            if partition < cards[gpu].partitions:
                nodes.append(_GpuNode(gpu, partition, minor))

    kfd = out.class_device("kfd", "kfd", None, ("kfd", MAJORS["kfd"], 0))
    out.attrs(f"{kfd}/topology", generation_id=len(nodes) + 1, system_properties="platform_rev 2")
    out.mkdir(KFD_PROCESSES)
    out.attrs("kernel/mm/memory_peers/amdkfd", version="1.0")
    _write_topology(out, nodes, hive_id)


def _write_topology(out: Writer, gpu_nodes: list[_GpuNode], hive_id: int) -> None:
    """Write KFD's nodes, the CPUs first. Each GPU node links to its CPU, and to every other GPU node."""
    host = out.description
    numbered = dict(enumerate(gpu_nodes, host.sockets))
    for socket in range(host.sockets):
        links = {number: _PCIE for number, node in numbered.items() if max(node.gpu.bus.numa, 0) == socket}
        facts = dict.fromkeys(("simd_count", "location_id", "domain", "drm_render_minor", "hive_id"), 0)
        _write_node(out, socket, 0, links, {"cpu_cores_count": host.cores * host.threads, **facts})
    for number, (gpu, partition, minor) in numbered.items():
        links = {max(gpu.bus.numa, 0): _PCIE} | {other: _XGMI for other in numbered if other != number}
        facts = {
            "cpu_cores_count": 0,
            "simd_count": 304,
            "simd_per_cu": 4,
            "gfx_target_version": 90402,
            "vendor_id": AMD,
            "device_id": gpu.device,
            "location_id": gpu.bus_number << 8 | gpu.devfn | partition,
            "domain": gpu.bus.domain,
            "drm_render_minor": minor,
            "hive_id": hive_id,
            "unique_id": int.from_bytes(out.unique(gpu.address, 8)),
        }
        _write_node(out, number, 10_000 + 701 * number, links, facts)


def _write_node(out: Writer, number: int, gpu_id: int, links: dict[int, int], facts: dict[str, int]) -> None:
    """Write one KFD node. `links` holds the type of each link, by the node that it leads to."""

    def properties(folder: str, **values: int) -> None:
        out.attrs(folder, properties="\n".join(f"{key} {value}" for key, value in values.items()))

    node = f"{KFD_NODES}/{number}"
    out.attrs(node, gpu_id=gpu_id, name="ip discovery" if gpu_id else "")
    properties(node, **facts, mem_banks_count=1, caches_count=0, io_links_count=len(links), p2p_links_count=0)
    properties(f"{node}/mem_banks/0", heap_type=int(bool(gpu_id)), size_in_bytes=48 << 30)
    for index, (other, kind) in enumerate(links.items()):
        weight = 20 if kind == _PCIE else 15
        link = {"type": kind, "node_from": number, "node_to": other, "weight": weight, "flags": 1}
        properties(f"{node}/io_links/{index}", **link, min_bandwidth=0, max_bandwidth=64000)
    out.mkdir(f"{node}/caches")
    out.mkdir(f"{node}/p2p_links")
