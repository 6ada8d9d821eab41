"""ConnectX cards: their netdevs, adapters, and the many small devices that the driver registers."""

import dataclasses
import itertools

from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import Layout, Placed
from vsysfs.host.sim.net import stack, write_bond, write_netdev
from vsysfs.host.sim.peripherals import write_iser_disk
from vsysfs.host.sim.rdma import LINK_LOCAL, Ibdev, IbdevPort, eui64
from vsysfs.host.sim.writer import Writer


def write_cards(out: Writer, layout: Layout) -> list[Ibdev]:
    """Write the cards, and return their adapters, which are still to be written.

    PFs get their names first, because VFs are made after boot.
    """
    pfs = [function for function in layout.of(d.Nic) if not function.physfn]
    cards = [list(group) for _, group in itertools.groupby(pfs, lambda pf: pf.address[:-1])]
    adapters = [adapter for card in cards for adapter in _Card(out, card).write_pfs()]
    return adapters + [adapter for card in cards for adapter in _Card(out, card).write_children()]


class _Card:
    def __init__(self, out: Writer, pfs: list[Placed]) -> None:
        assert isinstance(pfs[0].card, d.Nic)
        self.out = out
        self.pfs = pfs
        self.nic = pfs[0].card
        self.family = (self.nic.driver or "")[:4]
        self.ethernet = self.nic.link_layer == "Ethernet"
        self.netdevs: list[str] = []

    def write_pfs(self) -> list[Ibdev]:
        nic, out = self.nic, self.out
        if not self.family.startswith("mlx"):
            return []
        ports = [self._write_ports(pf, pf.path, self._netdev_name(pf)) for pf in self.pfs]
        for pf in self.pfs:
            self._write_extras(pf)
        for _ in range(nic.disks):
            write_iser_disk(out, self.pfs[0].path)
        name = nic.ibdev
        if self.netdevs:
            carrier = self.netdevs[0]  # the interface that gets the IP address
            if nic.bond and self.ethernet:
                number = out.next("bond")
                carrier = write_bond(out, f"bond{number}", self.netdevs, out.mac(), nic.gbps * 1000, False)
                name, ports = name or f"mlx5_bond_{number}", ports[:1]
                ports[0][0] = dataclasses.replace(ports[0][0], netdev=f"bond{number}")
            if nic.vlan and self.ethernet:
                lower, vlan = carrier, f"vlan{nic.vlan}-{out.next('vlan')}"
                carrier = write_netdev(out, vlan, None, out.mac(), mbps=nic.gbps * 1000)
                stack(out, carrier, lower)
            if nic.addressed:
                out.addressed.add(carrier.rpartition("/")[2])
                ports[0][0] = dataclasses.replace(ports[0][0], addressed=True)
        if nic.vports:
            count = nic.vfs + nic.subfunctions
            ports = [[dataclasses.replace(own[0], vport=True)] * count + own for own in ports]
        if nic.shared_ibdev:
            ports = [list(itertools.chain(*ports))]
        adapters = [
            self._adapter(pf.path, own, None if pf.index else name)
            for pf, own in zip(self.pfs, ports, strict=False)
        ]
        if nic.planes:
            planes = (dataclasses.replace(ports[0][0], gbps=nic.gbps // nic.planes),) * nic.planes
            adapters.append(Ibdev(f"smi{out.next('smi')}", self.pfs[0].path, planes, verbs=False))
        return adapters

    def write_children(self) -> list[Ibdev]:
        """Write the card's VFs and sub-functions, and return their adapters."""
        out, first = self.out, self.pfs[0]
        if not self.family.startswith("mlx"):
            return []
        adapters = []
        for pf in self.pfs:
            for vf in () if self.nic.vfio_vfs else pf.vfs:
                ports = self._write_ports(pf, vf.path, f"{self._netdev_name(pf)}v{vf.index}")
                adapters.append(self._adapter(vf.path, ports))
                out.settings(f"{pf.path}/sriov/{vf.index}", node=ports[0].guid.hex(":"), policy="Follow")
                self._write_representor(pf, "vf", vf.index)
        for number in range(88, 88 + self.nic.subfunctions):
            path = self._auxiliary(first.path, "sf")
            out.attrs(path, sfnum=number)
            ports = self._write_ports(first, path, f"{self._netdev_name(first)}s{number}")
            adapters.append(self._adapter(path, ports))
            self._write_representor(first, "sf", number)
        return adapters

    def _write_representor(self, pf: Placed, kind: str, number: int) -> None:
        if self.nic.switchdev and self.ethernet and not self.nic.elsewhere:
            path = write_netdev(self.out, f"{self._netdev_name(pf)}r{number}", pf.path, self.out.mac())
            self.out.attrs(path, phys_port_name=f"pf{pf.index}{kind}{number}")

    def _netdev_name(self, pf: Placed) -> str:
        """As udev makes it from the address."""
        domain = f"P{pf.bus.domain}" if pf.bus.domain else ""
        function = f"f{pf.index}" if pf.multifunction else ""
        return f"{'en' if self.ethernet else 'ib'}{domain}p{pf.bus_number}s{pf.devfn >> 3}{function}"

    def _write_ports(self, pf: Placed, parent: str, base_name: str) -> list[IbdevPort]:
        nic, out = self.nic, self.out
        ports = []
        for index in range(nic.ports):
            name = f"{base_name}d{index}" if index else base_name
            active = pf.index * nic.ports + index not in nic.down
            mbps = nic.gbps * 1000 if active else None
            address = mac = out.mac()
            if self.ethernet:
                ports.append(IbdevPort("Ethernet", nic.gbps, active, eui64(mac), name))
            else:
                guid = mac[:3] + b"\x03\x00" + mac[3:]
                address = b"\x00\x00\x10\x49" + LINK_LOCAL + guid
                ports.append(IbdevPort("InfiniBand", nic.gbps, active, guid, partition=nic.partition))
            if nic.elsewhere:
                continue
            self.netdevs.append(write_netdev(out, name, parent, address, mbps=mbps, port=index))
            if nic.partition and not self.ethernet:
                child = write_netdev(out, f"{name}.{nic.partition:04x}", parent, address, mbps=mbps)
                out.attrs(child, parent=name, pkey=f"{nic.partition:#06x}")
        return ports

    def _adapter(self, parent: str, ports: list[IbdevPort], name: str | None = None) -> Ibdev:
        out, mlx4 = self.out, self.family == "mlx4"
        self._auxiliary(parent, "ib" if mlx4 else "rdma")
        if self.ethernet:
            self._auxiliary(parent, "eth")
        attrs: dict[str, object] = {
            "fw_ver": "2.42.5000" if mlx4 else "28.39.1002",
            "hca_type": f"MT{self.pfs[0].device}",
            "hw_rev": "0x0",
            "board_id": "MT_0000000838",
        }
        name = name or f"{self.family}_{out.next(self.family)}"
        return Ibdev(name, parent, tuple(ports), 4 if mlx4 else 1, elsewhere=self.nic.elsewhere, attrs=attrs)

    def _auxiliary(self, parent: str, kind: str) -> str:
        name = f"{self.nic.driver}.{kind}"
        module = f"{self.family}_ib" if kind in ("ib", "rdma") else f"{self.family}_core"
        path = f"{parent}/{name}.{self.out.next(name)}"
        self.out.bus_device("auxiliary", path, f"{module}.{kind}", module=module)
        return path

    def _write_extras(self, pf: Placed) -> None:
        out = self.out
        n = out.next("connectx")
        out.attrs(out.class_device("hwmon", f"hwmon{n}", pf.path), name=self.family, temp1_input=52000)
        out.attrs(out.class_device("ptp", f"ptp{n}", pf.path, (f"ptp{n}", 246, n)), clock_name="mlx5_ptp")
        out.class_device("fwctl", f"fwctl{n}", pf.path, (f"fwctl/fwctl{n}", 243, n))
        out.root_only(f"kernel/debug/{self.family}/{pf.address}", "vhca_id", mode=0o400)
