"""Network interfaces."""

from vsysfs.host.sim.writer import Writer

_ETHERNET, _INFINIBAND, _LOOPBACK = 1, 32, 772


def write_netdev(
    out: Writer,
    name: str,
    parent: str | None,
    address: bytes,
    *,
    mbps: int | None = None,
    port: int = 0,
    addressed: bool = False,
) -> str:
    """Write a network interface, and return its folder. Without `mbps` it has no link."""
    index = 1 + out.next("ifindex")
    path = out.class_device("net", name, parent, uevent=[f"INTERFACE={name}", f"IFINDEX={index}"])
    kind = _LOOPBACK if name == "lo" else _INFINIBAND if len(address) == 20 else _ETHERNET
    out.attrs(path, address=address.hex(":"), addr_len=len(address), type=kind, ifindex=index)
    out.attrs(path, dev_id="0x0", dev_port=port, speed=mbps)
    out.attrs(path, operstate="unknown" if kind == _LOOPBACK else "up" if mbps else "down")
    out.settings(path, mtu={_ETHERNET: 1500, _INFINIBAND: 2044, _LOOPBACK: 65536}[kind])
    out.attrs(f"{path}/statistics", rx_bytes=index * 1000, tx_bytes=index * 900)
    if addressed:
        out.addressed.add(name)
    return path


def stack(out: Writer, upper: str, lower: str) -> None:
    out.link(f"{upper}/lower_{lower.rpartition('/')[2]}", lower)
    out.link(f"{lower}/upper_{upper.rpartition('/')[2]}", upper)


def write_bond(out: Writer, name: str, members: list[str], mac: bytes, mbps: int, addressed: bool) -> str:
    path = write_netdev(out, name, None, mac, mbps=mbps, addressed=addressed)
    slaves = " ".join(member.rpartition("/")[2] for member in members)
    out.settings(f"{path}/bonding", mode="802.3ad 4", slaves=slaves)
    for member in members:
        stack(out, path, member)
        out.link(f"{member}/master", path)
    return path
