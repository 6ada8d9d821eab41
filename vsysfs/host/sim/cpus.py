"""CPUs, caches, NUMA nodes and memory."""

from collections.abc import Sequence

from vsysfs.host.cpu_sets import cpu_list, format_mask
from vsysfs.host.sim.description import Description
from vsysfs.host.sim.writer import Writer

_NODE_KIB = 1 << 30
_CACHES = (
    (1, "Data", 48, 12),
    (1, "Instruction", 32, 8),
    (2, "Unified", 2048, 16),
    (3, "Unified", 61440, 15),
)


def cpus_of(host: Description, node: int) -> list[int]:
    """Return a NUMA node's CPUs, or all for -1. Linux numbers every core's first thread before any second."""
    count = host.sockets * host.cores * host.threads
    return [cpu for cpu in range(count) if node in (-1, cpu // host.cores % host.sockets)]


def cpu_mask(host: Description, cpus: Sequence[int]) -> str:
    return format_mask(cpus, digits=-(-host.sockets * host.cores * host.threads // 4))


def write_cpus(out: Writer, gpu_nodes: Sequence[int]) -> None:
    """Write the CPUs and NUMA nodes. `gpu_nodes` are the nodes that are GPUs' memory, and have no CPU."""
    host = out.description
    every = cpu_list(cpus_of(host, -1))
    out.attrs("devices/system/cpu", online=every, possible=every, present=every, offline="", kernel_max=8191)
    numbers = sorted({*range(host.sockets), *gpu_nodes})
    nodes, sockets = cpu_list(numbers), cpu_list(range(host.sockets))
    out.attrs("devices/system/node", online=nodes, possible=nodes, has_cpu=sockets, has_memory=nodes)
    out.attrs("devices/system/memory", block_size_bytes="80000000")
    for node in numbers:
        path, cpus = f"devices/system/node/node{node}", cpus_of(host, node)
        out.bus_device("node", path)
        out.attrs(
            path,
            cpumap=cpu_mask(host, cpus),
            cpulist=cpu_list(cpus),
            distance=" ".join(_distance(node, other, gpu_nodes) for other in numbers),
            meminfo="\n".join(f"Node {node} {field}: {_NODE_KIB:16} kB" for field in ("MemTotal", "MemFree")),
        )
        out.settings(f"{path}/hugepages/hugepages-2048kB", nr_hugepages=0)
        for cpu in cpus:
            _write_cpu(out, cpu, node, cpus)
    out.settings("kernel/mm/hugepages/hugepages-2048kB", nr_hugepages=0, free_hugepages=0)
    out.settings("kernel/mm/transparent_hugepage", enabled="always [madvise] never")
    out.attrs("kernel/mm/transparent_hugepage", hpage_pmd_size=2 << 20)
    out.proc("meminfo", [f"MemTotal:       {host.sockets * _NODE_KIB} kB", "Hugepagesize:       2048 kB"])
    model = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\nmodel name\t: Simulated Xeon\n"
    out.proc("cpuinfo", (f"processor\t: {cpu}\n{model}" for cpu in cpus_of(host, -1)))


def _distance(node: int, other: int, gpu_nodes: Sequence[int]) -> str:
    if node == other:
        return "10"
    return "80" if node in gpu_nodes or other in gpu_nodes else "21"


def _write_cpu(out: Writer, cpu: int, node: int, package: list[int]) -> None:
    host = out.description
    path = f"devices/system/cpu/cpu{cpu}"
    core = cpu % (host.sockets * host.cores)
    threads = [other for other in package if other % (host.sockets * host.cores) == core]
    of_core = cpu_mask(host, threads), cpu_list(threads)
    of_package = cpu_mask(host, package), cpu_list(package)
    out.bus_device("cpu", path)
    out.link(f"{path}/node{node}", f"devices/system/node/node{node}")
    out.link(f"devices/system/node/node{node}/cpu{cpu}", path)
    out.attrs(f"{path}/topology", core_id=cpu % host.cores, physical_package_id=node)
    for names, (mask, ranges) in (
        (("thread_siblings", "core_cpus"), of_core),
        (("core_siblings", "package_cpus"), of_package),
    ):
        for name in names:
            out.attrs(f"{path}/topology", **{name: mask, f"{name}_list": ranges})
    for index, (level, kind, kib, ways) in enumerate(_CACHES):
        mask, ranges = of_package if level == 3 else of_core
        out.attrs(
            f"{path}/cache/index{index}",
            level=level,
            type=kind,
            size=f"{kib}K",
            coherency_line_size=64,
            number_of_sets=kib * 16 // ways,
            physical_line_partition=1,
            shared_cpu_map=mask,
            shared_cpu_list=ranges,
        )
