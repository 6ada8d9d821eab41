"""What NCCL decided, read from its log and its topology dump."""

import re
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree

from vsysfs.verify.programs.nccl import adapters_in, graphs_in, transports_in

# "Channel 03/1 : 0[0] -> 2[0] [send] via NET/IB/1/GDRDMA/Shared"
_TO_NETWORK = re.compile(
    r"Channel \d+/(?P<kind>\d) : (?P<sender>\d+)\S+ -> (?P<receiver>\d+)\S+ \[(?P<direction>send|receive)\] "
    r"via NET/(?P<network>\w+)/(?P<number>\d+)(?P<gpudirect>\S*GDRDMA)?"
)
# "GPU/0-44000 :GPU/0-44000 (0/5000.0/LOC) GPU/0-5b000 (2/370.8/NVL) ..."
_PATHS_FROM_GPU = re.compile(r"(GPU/\S+) :(.*)")
_PATH = re.compile(r"((?:GPU|NVS|CPU)/\S+) \((\S+)\)")
#: Warnings that the doubles cause, and those of a job that ends without a goodbye.
_EXPECTED_WARNING = re.compile(r"mlx5dv|closed by remote")
#: Attributes in the topology's dump that need not agree. `dev` of a GPU is its number in NVML, which counts
#: only the GPUs whose nodes open.
_LEFT_OUT = {("cpu", "host_hash"), ("gpu", "dev")}


class Connection(NamedTuple):
    """Between a GPU and the other node."""

    gpu: int  # its index on the host
    adapter: str  # such as "mlx5_2", or "mlx5_8+mlx5_9" if NCCL fused them
    gpudirect: bool
    direction: str  # "send" or "receive"
    collective: bool  # for rings and trees, or else for ncclSend and ncclRecv


@dataclass(frozen=True)
class Outcome:
    exit_statuses: set[int]  # of the tasks
    warnings: set[str]
    topology: set[str]  # a line for each element of the dump, with its place and attributes
    paths: set[tuple[str, str, str]]  # from a GPU, to a GPU, NVSwitch or CPU: "hops/bandwidth/type"
    graphs: set[str]  # the rings and trees that its search found
    connections: set[Connection]
    transports: set[tuple[str, str, str]]  # within the node: from a rank, to a rank, "P2P" or "SHM"

    @property
    def is_clean(self):
        return self.exit_statuses == {0} and not self.warnings

    @property
    def sends(self):
        """The GPU, the adapter and the use of GPUDirect RDMA, for each way that ncclSend takes."""
        sending = (way for way in self.connections if way.direction == "send" and not way.collective)
        return {(way.gpu, way.adapter, way.gpudirect) for way in sending}

    @property
    def gpu_path_types(self):
        """How GPUs reach each other, such as "NVL" for NVLink or "PHB" for a host bridge."""
        to_gpus = {path.rpartition("/")[2] for _, end, path in self.paths if end.startswith("GPU/")}
        return to_gpus - {"LOC"}  # a GPU's path to itself

    @property
    def has_nvswitch(self):
        return any(end.startswith("NVS/") for _, end, _ in self.paths)

    @property
    def ring_channels(self):
        """The number of rings, which each add their bandwidth."""
        return min(int(n) for n in re.findall(r"Pattern 4, .*nChannels (\d+)", "\n".join(self.graphs)))


def read_outcome(folder, gpus, exit_statuses):
    """The first node's part of the job that ran in `folder`, on the GPUs with these indexes."""
    logs = [path.read_text() for path in sorted(folder.glob("node0-*.log"))]
    text = "\n".join(logs)
    dump = folder / "topology.xml"
    return Outcome(
        exit_statuses=exit_statuses,
        warnings={line for line in re.findall(r"WARN (.*)", text) if not _EXPECTED_WARNING.search(line)},
        topology=_topology(ElementTree.parse(dump).getroot()) if dump.exists() else set(),
        paths={(gpu, *path) for gpu, rest in _PATHS_FROM_GPU.findall(text) for path in _PATH.findall(rest)},
        graphs=graphs_in(text),
        connections={connection for log in logs for connection in _connections(log, gpus)},
        transports=transports_in(text),
    )


def _connections(log, gpus):
    names = adapters_in(log)
    for found in _TO_NETWORK.finditer(log):
        yield Connection(
            gpu=gpus[int(found["sender" if found["direction"] == "send" else "receiver"])],
            adapter=names[found["number"]] if found["network"] == "IB" else found["network"],
            gpudirect=bool(found["gpudirect"]),
            direction=found["direction"],
            collective=found["kind"] == "0",
        )


def _topology(root):
    present = {element.get("busid") for element in root.iter("pci")}

    def lines(element, above):
        if element.tag == "pcilink" and element.get("target") not in present:
            return  # NCCL ignores a link to a switch that has nothing of the job's below it
        name = next(filter(None, map(element.get, ("busid", "name", "numaid", "target"))), "")
        place = f"{above}/{element.tag}:{name}"
        attributes = (
            f"{key}={value}" for key, value in element.items() if (element.tag, key) not in _LEFT_OUT
        )
        yield " ".join((place, *attributes))
        for child in element:
            yield from lines(child, place)

    return set(lines(root, ""))
