"""What the RDMA core shows of an adapter, whichever driver it has."""

import ipaddress
from dataclasses import dataclass, field

from vsysfs.host.sim.writer import Writer, shuffled

_MAJOR, _DYNAMIC_MAD, _DYNAMIC_VERBS = 231, 510, 511
MAJORS = {"infiniband_mad": _MAJOR, "infiniband_verbs": _MAJOR}
LINK_LOCAL = bytes.fromhex("fe80000000000000")
CHANNEL_ADAPTER = "1: CA"
_SPEEDS = {10: "SDR", 40: "QDR", 56: "FDR", 100: "EDR", 200: "HDR", 400: "NDR", 800: "XDR"}
_COUNTERS = ("port_rcv_data", "port_xmit_data", "port_rcv_packets", "port_xmit_packets", "link_downed")
_HW_COUNTERS = ("out_of_buffer", "out_of_sequence", "rx_read_requests", "rx_write_requests")


@dataclass(frozen=True)
class IbdevPort:
    link_layer: str
    gbps: int
    active: bool
    guid: bytes
    netdev: str | None = None  # the name in a RoCE port's GID table
    addressed: bool = False
    partition: int | None = None
    vport: bool = False  # it has no GID


@dataclass(frozen=True)
class Ibdev:
    name: str
    parent: str | None
    ports: tuple[IbdevPort, ...]
    abi: int = 1
    node_type: str = CHANNEL_ADAPTER  # no other type has MAD nodes
    elsewhere: bool = False
    verbs: bool = True  # it has a uverbs node
    attrs: dict[str, object] = field(default_factory=dict)


def eui64(mac: bytes) -> bytes:
    return bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]


def write_rdma(out: Writer, adapters: list[Ibdev]) -> None:
    out.module("ib_uverbs", uses=["ib_core"])
    out.attrs("module/ib_core/parameters", netns_mode="N" if any(a.elsewhere for a in adapters) else "Y")
    out.mkdir("class/infiniband")
    out.attrs("class/infiniband_verbs", abi_version=6)
    out.attrs("class/infiniband_mad", abi_version=5)
    out.attrs(out.class_device("misc", "rdma_cm", None, ("infiniband/rdma_cm", 10, 121)), abi_version=4)
    for number, adapter in sorted(zip(shuffled(len(adapters)), adapters, strict=True), key=lambda p: p[0]):
        _write_nodes(out, adapter, number)
    for adapter in adapters:
        if not adapter.elsewhere:
            _write_ibdev(out, adapter)


def _write_nodes(out: Writer, adapter: Ibdev, number: int) -> None:
    """Write an adapter's nodes. The fixed major has room for 32 adapters and 64 ports; others get another."""
    rdev = (_MAJOR, 192 + number) if number < 32 else (_DYNAMIC_VERBS, number - 32)
    if adapter.verbs:
        name = f"uverbs{number}"
        path = out.class_device("infiniband_verbs", name, adapter.parent, (f"infiniband/{name}", *rdev))
        out.attrs(path, ibdev=adapter.name, abi_version=adapter.abi)
    for port in range(1, len(adapter.ports) + 1) if adapter.node_type == CHANNEL_ADAPTER else ():
        number = out.next("umad")
        for offset, name in enumerate((f"umad{number}", f"issm{number}")):
            rdev = (
                (_MAJOR, 64 * offset + number) if number < 64 else (_DYNAMIC_MAD, 4096 * offset + number - 64)
            )
            path = out.class_device("infiniband_mad", name, adapter.parent, (f"infiniband/{name}", *rdev))
            out.attrs(path, ibdev=adapter.name, port=port)


def _write_ibdev(out: Writer, adapter: Ibdev) -> None:
    path = out.class_device("infiniband", adapter.name, adapter.parent, uevent=[f"NAME={adapter.name}"])
    guid = adapter.ports[0].guid.hex(":", 2)
    out.attrs(path, node_guid=guid, sys_image_guid=guid, node_type=adapter.node_type)
    out.attrs(path, **adapter.attrs)
    out.settings(path, node_desc=f"{out.description.hostname} {adapter.name}")
    for number, port in enumerate(adapter.ports, 1):
        _write_port(out, f"{path}/ports/{number}", port)
        if port.link_layer == "InfiniBand" and adapter.verbs:
            srp = out.class_device("infiniband_srp", f"srp-{adapter.name}-{number}", adapter.parent)
            out.attrs(srp, ibdev=adapter.name, port=number)


def _write_port(out: Writer, path: str, port: IbdevPort) -> None:
    infiniband = port.link_layer == "InfiniBand"
    lid = 2 + out.next("lid") if infiniband and port.active else 0
    out.attrs(
        path,
        state="4: ACTIVE" if port.active else "1: DOWN",
        phys_state="5: LinkUp" if port.active else "3: Disabled",
        link_layer=port.link_layer,
        rate=f"{port.gbps} Gb/sec (4X {_SPEEDS.get(port.gbps, 'SDR')})",
        lid=hex(lid),
        lid_mask_count=0,
        sm_lid=hex(bool(lid)),
        sm_sl=0,
        cap_mask="0xa751e848" if infiniband else "0x00010000",
    )
    seed = int.from_bytes(port.guid[-2:])
    out.attrs(f"{path}/counters", **{name: seed * n for n, name in enumerate(_COUNTERS[::-1])})
    out.attrs(f"{path}/hw_counters", **{name: seed * n for n, name in enumerate(_HW_COUNTERS)})

    pkeys = [0xFFFF, *([port.partition] if port.partition else [])]
    for index in range(out.description.pkeys if infiniband else 1):
        out.text(f"{path}/pkeys/{index}", f"{pkeys[index] if index < len(pkeys) else 0:#06x}")

    addresses = [LINK_LOCAL + port.guid]
    if port.addressed and not infiniband:
        addresses.append(ipaddress.IPv6Address(f"::ffff:10.42.{out.next('subnet')}.17").packed)
    kinds = ("IB/RoCE v1", "RoCE v2") if port.link_layer == "Ethernet" else ("IB/RoCE v1",)
    table = [] if port.vport else [(gid, kind) for gid in addresses for kind in kinds]
    for index in range(out.description.gids):
        gid, kind = table[index] if index < len(table) else (bytes(16), None)
        out.text(f"{path}/gids/{index}", gid.hex(":", 2))
        out.text(f"{path}/gid_attrs/types/{index}", kind)
        out.text(f"{path}/gid_attrs/ndevs/{index}", port.netdev if kind else None)
