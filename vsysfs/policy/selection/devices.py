"""Sets of a host's devices, and the names that users know them by."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Self

from vsysfs.host.inventory import BARE, Gpu, Inventory, Port, PortId
from vsysfs.policy.file.values import as_range


@dataclass(frozen=True)
class Devices:
    """A set of devices, by their keys. `&` and `|` work on each field."""

    gpus: frozenset[str] = frozenset()
    nvswitches: frozenset[str] = frozenset()
    ports: frozenset[PortId] = frozenset()
    verbs: frozenset[str] = frozenset()  # the adapters whose uverbs node is included
    mad: frozenset[tuple[str, int, str]] = frozenset()
    imex_channels: frozenset[int] = frozenset()
    partitions: frozenset[tuple[str, str]] = frozenset()  # GPU key, partition key

    def __and__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) & getattr(other, f.name) for f in fields(self)))

    def __or__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) | getattr(other, f.name) for f in fields(self)))


def mad_of(ports: Iterable[PortId]) -> frozenset[tuple[str, int, str]]:
    """Return the `umad` and `issm` nodes of these ports, in the form of `Devices.mad`."""
    return frozenset((*port, kind) for port in ports if port[1] != BARE for kind in ("umad", "issm"))


def partitions_of(gpus: Iterable[Gpu]) -> frozenset[tuple[str, str]]:
    return frozenset((gpu.key, partition.key) for gpu in gpus for partition in gpu.partitions)


def of_split_gpus(partitions: frozenset[tuple[str, str]], inventory: Inventory) -> frozenset[tuple[str, str]]:
    """Return the partitions of those GPUs that are held only in part. An assignment lists just these."""
    split = {gpu for gpu, _ in partitions_of(inventory.gpus) - partitions}
    return frozenset(partition for partition in partitions if partition[0] in split)


def everything(inventory: Inventory) -> Devices:
    ports = frozenset(port.id for port in inventory.ports)
    return Devices(
        gpus=frozenset(gpu.key for gpu in inventory.gpus),
        nvswitches=frozenset(switch.key for switch in inventory.nvswitches),
        ports=ports,
        verbs=frozenset(key for key, _ in ports),
        mad=mad_of(ports),
        imex_channels=frozenset(inventory.imex_channels),
        partitions=partitions_of(inventory.gpus),
    )


def gpus_named(name: str, inventory: Inventory) -> list[Gpu]:
    """Return the GPUs that a name from `values.as_gpu_name` stands for. Some of a range may be absent."""
    if indexes := as_range(name):
        return [gpu for gpu in inventory.gpus if gpu.index in indexes]
    if name.startswith("GPU-"):  # as with CUDA, the start of a UUID will do if only one has it
        found = [gpu for gpu in inventory.gpus if (gpu.uuid or "").lower().startswith(name.lower())]
        return found if len(found) == 1 else []
    return [gpu for gpu in inventory.gpus if name in (f"nvidia{gpu.minor}", *gpu.addresses)]


def ports_named(name: str, ports: Iterable[Port]) -> list[Port]:
    """Return the ports that a name or a glob stands for."""
    if not set(name) & set("*?["):
        return [port for port in ports if name in port.names]
    # Only a glob with a colon is compared with addresses and port numbers. Otherwise `*1` would take the
    # first port of every adapter, and `*0` every function 0.
    colon = ":" in name
    return [
        p for p in ports if any(fnmatchcase(known, name) for known in p.names if colon or ":" not in known)
    ]
