"""RDMA adapters that programs use through verbs, with their ports, nodes and netdevs."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from vsysfs.host import disks
from vsysfs.host.inventory import Adapter, Function, Netdev, Node, Port, Role
from vsysfs.host.kind import Kind, PciScan, Provider
from vsysfs.host.kinds import switchdev
from vsysfs.host.kinds.netdevs import carrier_of, hardware_netdevs, is_vport, software_netdevs
from vsysfs.host.nodes import node_at, node_of
from vsysfs.host.pci import MELLANOX, NETWORK_CLASS, address_above, is_efa, pci_order
from vsysfs.host.tree import Tree

_FABRIC_CLASSES = (0x0207, 0x0208, 0x0C06)  # InfiniBand, Omni-Path, and InfiniBand as older cards declare it
_FIRST_MLX5 = 0x1011
_IBDEV = "devices/.*/infiniband/[^/]+"
_PORT = rf"{_IBDEV}/ports/\d+"
_VIRTUAL = "devices/virtual"
_NODE = re.compile(r"(uverbs|umad|issm)([0-9]+)")

#: One adapter's nodes, by kind and port number. `uverbs` covers all ports, and has the number 0.
_Nodes = dict[tuple[str, int], Node]


class VerbsAdapters(Kind):
    name = "verbs"
    role = Role.RDMA
    classes = ("infiniband", "infiniband_verbs", "infiniband_mad")
    subsystems = (disks.SUBSYSTEM,)
    sys_files = (
        f"{_IBDEV}/(node_(type|guid|desc)|sys_image_guid|fw_ver|hca_type|hw_rev|board_id|parent)",
        f"{_PORT}/(state|phys_state|rate|link_layer|cap_mask|lid|lid_mask_count|sm_lid|sm_sl|has_smi)",
        rf"{_PORT}/(gids|pkeys|gid_attrs/(types|ndevs))/\d+",
        "devices/.*/infiniband_(verbs|mad)/[^/]+/(ibdev|port|abi_version)",
        "(class/infiniband_(verbs|mad)|devices/virtual/misc/rdma_cm)/abi_version",
        "module/ib_core/parameters/netns_mode",
    )
    dev_folders = ("infiniband",)

    def claims(self, function: Function) -> bool:
        """Claim fabric adapters. A ConnectX's DMA function has another class; see `connectx.py`."""
        connectx = function.vendor == MELLANOX and function.pci_class >> 16 == NETWORK_CLASS
        return is_efa(function) or connectx or function.pci_class >> 8 in _FABRIC_CLASSES

    def find(self, scan: PciScan) -> list[Adapter]:
        """Return the adapters in PCI order, then software devices, then functions that have no adapter."""
        sys, functions = scan.host.sys, scan.functions
        paths = set(scan.members)
        # Some captures lack the class folders, so look below the functions too.
        folders = {
            f"{f.path}/{kind}" for f in functions.values() for kind in f.classes if kind in self.classes
        }
        folders -= {path.rpartition("/")[0] for path in paths}
        folders |= {f"{_VIRTUAL}/{kind}" for kind in self.classes}
        paths.update(f"{folder}/{name}" for folder in folders for name in sys.names(folder))

        listed: dict[str, list[str]] = defaultdict(list)
        for above, _, name in sorted(path.rpartition("/") for path in paths):
            listed[above].append(name)
        ibdevs = {
            n: f"{above}/{n}" for above in listed if above.endswith("/infiniband") for n in listed[above]
        }
        nodes = _find_nodes(sys, listed, {f.path for f in functions.values() if f.physfn})
        rdma_cm = node_at(
            sys, sys.follow("class/misc/rdma_cm") or f"{_VIRTUAL}/misc/rdma_cm", "infiniband/rdma_cm"
        )
        physical = [function for function in scan.claimed if not function.physfn]
        representors = {pf.address: switchdev.representors(sys, pf, functions) for pf in physical}
        switches = {pf.path for pf in physical if representors[pf.address]}
        reader = _AdapterReader(
            sys, functions, (rdma_cm,) if rdma_cm else (), set().union(*representors.values()), switches
        )

        found = [reader.read(name, path, nodes.pop(name, {})) for name, path in ibdevs.items()]
        found += [reader.read_absent(name, left) for name, left in nodes.items()]
        adapters = _with_distinct_keys([adapter for adapter in found if adapter])
        for f in scan.claimed:
            if f.address not in adapters:
                adapters[f.address] = Adapter(key=f.address, name=f.address, function=f, seat=f)
        owned = defaultdict(list)
        for pf in physical:
            for folder, key in (representors[pf.address] | switchdev.subfunctions(sys, pf)).items():
                owned[key if key in adapters else pf.address].append(folder)
        return [
            dataclasses.replace(adapter, folders=tuple(owned[key])) if key in owned else adapter
            for key, adapter in adapters.items()
        ]

    def with_link_states(self, sys: Tree, adapter: Adapter) -> Adapter:
        """Read each port's state and rate. This may block, because the driver asks the card's firmware."""
        ports = []
        for port in adapter.ports:
            with sys.folder(f"{adapter.path}/ports/{port.number}") as folder:
                state = (folder.text("state") or port.state).rpartition(" ")[2]  # "4: ACTIVE"
                ports.append(dataclasses.replace(port, state=state, rate=folder.text("rate") or None))
        return dataclasses.replace(adapter, ports=tuple(ports))

    def provider(self, adapter: Adapter) -> Provider | None:
        return Provider("efa", "FI_EFA_IFACE") if adapter.function and is_efa(adapter.function) else None


@dataclasses.dataclass(frozen=True)
class _AdapterReader:
    sys: Tree
    functions: Mapping[str, Function]
    shared_nodes: tuple[Node, ...]
    representors: Container[str]  # their folders
    switches: Container[str]  # the folders of the functions that have representors

    def read(self, name: str, path: str, nodes: _Nodes) -> Adapter | None:
        """Return the adapter at `path`, or None if it or its function went away meanwhile."""
        sys, address = self.sys, address_above(path)
        numbers = sorted(int(n) for n in sys.names(f"{path}/ports") if n.isascii() and n.isdigit())
        if address:
            netdevs = hardware_netdevs(sys, path, _parent(path), numbers, self.representors)
        else:
            netdevs = software_netdevs(sys, path, numbers)
        ports = [_read_port(sys, path, number, netdevs.get(number, ()), nodes) for number in numbers]
        if len(ports) > 1 and any(port.netdevs for port in ports) and self._is_mlx5(address):
            ports = [dataclasses.replace(port, vport=self._is_vport(path, port)) for port in ports]
        with sys.folder(path) as folder:
            guid, inode = folder.text("node_guid") or None, folder.inode()
        key = _key(sys, _parent(path), name, guid) + (
            "" if address else _software_key_suffix(sys, path, ports)
        )
        return None if inode is None else self._adapter(key, name, folder.path, ports, nodes, guid, inode)

    def _is_mlx5(self, address: str | None) -> bool:
        """Whether it is an mlx5 card, whose extra Ethernet ports are vports or planes. mlx4's are real."""
        function = self.functions.get(address or "")
        return function is not None and function.vendor == MELLANOX and function.device >= _FIRST_MLX5

    def _is_vport(self, path: str, port: Port) -> bool:
        unused = port.link_layer == "Ethernet" and not port.netdevs
        return unused and is_vport(self.sys, path, port.number, self.representors)

    def read_absent(self, name: str, nodes: _Nodes) -> Adapter | None:
        """Return an adapter of which only the nodes were found, or None if it has gone.

        In exclusive mode an adapter shows only in its own network namespace, but its nodes show in all.
        """
        sys_path = next(iter(nodes.values())).sys_path or ""
        parent = _parent(sys_path)
        path = f"{parent}/infiniband/{name}"
        if self.sys.exists(path):  # it came, or got this name, after the listing
            return self.read(name, path, nodes)
        if not self.sys.exists(sys_path):
            return None
        numbers = sorted({number for _, number in nodes if number}) or [1]
        ports = [Port(n, umad=nodes.get(("umad", n)), issm=nodes.get(("issm", n))) for n in numbers]
        return self._adapter(_key(self.sys, parent, name, None), name, path, ports, nodes, None, None)

    def _adapter(
        self,
        key: str,
        name: str,
        path: str,
        ports: list[Port],
        nodes: _Nodes,
        guid: str | None,
        inode: int | None,
    ) -> Adapter | None:
        address = address_above(path)
        if address and address not in self.functions:
            return None
        place = address or next((carrier_of(self.sys, n.path) for port in ports for n in port.netdevs), None)
        uverbs = nodes.get(("uverbs", 0))
        own = (uverbs, *(node for port in ports for node in (port.umad, port.issm)))
        planes = (
            {address_above(n.path) for port in ports for n in port.netdevs} - {address} if address else ()
        )
        return Adapter(
            key=key,
            function=self.functions.get(address or ""),
            parts=tuple(sorted(filter(None, planes))),
            nodes=tuple(filter(None, own)),
            shared_nodes=self.shared_nodes,
            name=name,
            path=path,
            ports=tuple(ports),
            uverbs=uverbs,
            guid=guid,
            seat=self.functions.get(place or ""),
            switchdev=_parent(path) in self.switches or any(port.vport for port in ports),
            elsewhere=inode is None,
            inode=inode or 0,
        )


def _find_nodes(sys: Tree, listed: Mapping[str, list[str]], vfs: Container[str]) -> dict[str, _Nodes]:
    """Return each adapter's nodes, by its name.

    `listed` holds the names in each folder such as `<parent>/infiniband_mad`.
    """
    nodes: dict[str, _Nodes] = defaultdict(dict)
    for above, names in listed.items():
        parent, _, kind = above.rpartition("/")
        if kind == "infiniband":
            continue
        # A VF has one ibdev and mostly one port, so we skip reading those. With 1,000 VFs that saves time.
        known = listed.get(f"{parent}/infiniband", []) if parent in vfs else []
        matches = [match for name in names if (match := _NODE.fullmatch(name))]
        one_port = known and len({match[2] for match in matches}) == 1
        for match in matches:
            with sys.folder(f"{above}/{match[0]}") as folder:
                ibdev = known[0] if len(known) == 1 else folder.text("ibdev")
                port = 0 if match[1] == "uverbs" else 1 if one_port else folder.number("port") or 1
                if ibdev and "/" not in ibdev and (node := node_of(folder, f"infiniband/{match[0]}")):
                    nodes[ibdev][match[1], port] = node
    return nodes


def _with_distinct_keys(adapters: list[Adapter]) -> dict[str, Adapter]:
    """Return the adapters by key. A function's second adapter gets its name added to its key.

    A ConnectX-8 has such a second one, for management.
    """
    adapters.sort(
        key=lambda a: (not a.address, pci_order(a.address or ""), not a.uverbs, len(a.name), a.name)
    )
    by_key: dict[str, Adapter] = {}
    for adapter in adapters:
        if adapter.key in by_key:
            adapter = dataclasses.replace(adapter, key=f"{adapter.key}/{adapter.name}")
            if adapter.uverbs is None:  # the function's netdevs are those of the adapter that carries data
                ports = tuple(dataclasses.replace(port, netdevs=()) for port in adapter.ports)
                adapter = dataclasses.replace(adapter, ports=ports, management=True)
        by_key[adapter.key] = adapter
    return by_key


def _parent(path: str) -> str:
    """The device that a class device such as `<parent>/infiniband/mlx5_0` belongs to."""
    return path.rpartition("/")[0].rpartition("/")[0]


def _key(sys: Tree, parent: str, name: str, guid: str | None) -> str:
    address = address_above(parent)
    if address is None:
        return f"guid:{guid}" if guid else f"name:{name}"
    return address if parent.endswith(address) else switchdev.subfunction_key(sys, address, parent)


def _software_key_suffix(sys: Tree, path: str, ports: Iterable[Port]) -> str:
    """Return a suffix that tells software adapters with one GUID apart, whichever others exist.

    A GUID comes from a MAC address, which a VLAN shares with its parent, and rxe with siw.
    """
    netdevs = [n.name for port in ports for n in port.netdevs if n.path.startswith(f"{_VIRTUAL}/")]
    return "".join(f"/{word}" for word in netdevs) + "/iwarp" * is_iwarp(sys, path)


def is_iwarp(sys: Tree, path: str) -> bool:
    return "RNIC" in (sys.text(f"{path}/node_type") or "")


def _read_port(sys: Tree, ibdev: str, number: int, netdevs: Iterable[Netdev], nodes: _Nodes) -> Port:
    with sys.folder(f"{ibdev}/ports/{number}") as folder:
        link_layer = folder.text("link_layer") or None
    umad, issm = nodes.get(("umad", number)), nodes.get(("issm", number))
    return Port(number, link_layer=link_layer, netdevs=tuple(netdevs), umad=umad, issm=issm)
