"""The network interfaces of RDMA adapters, and which port each belongs to."""

import os
from collections import defaultdict
from collections.abc import Container

from vsysfs.host.inventory import Netdev
from vsysfs.host.pci import address_above, slot_of
from vsysfs.host.tree import Tree


def software_netdevs(sys: Tree, ibdev: str, numbers: list[int]) -> dict[int, list[Netdev]]:
    """Return, by port number, the interface that an adapter such as rxe was made on."""
    netdevs = {}
    for number in numbers:
        if netdev := _named(sys, sys.text(f"{ibdev}/parent") or _gid_netdev(sys, ibdev, number)):
            netdevs[number] = [netdev]
    return netdevs


def hardware_netdevs(
    sys: Tree, ibdev: str, parent: str, numbers: list[int], representors: Container[str]
) -> dict[int, list[Netdev]]:
    """Return, by port number, the interfaces of the device `parent`, and the bond that a port uses."""
    with sys.folder(f"{parent}/net") as net:
        listed = [Netdev(name, f"{net.path}/{name}") for name in sorted(net.names())]
    # With a port for each vport or plane, `dev_port` no longer counts the adapter's ports.
    gids = {number: _gid_netdev(sys, ibdev, number) for number in numbers} if len(numbers) > 1 else {}
    by_gid = {name: number for number, name in reversed(gids.items()) if name}
    netdevs = defaultdict(list)
    for netdev in listed:
        if netdev.path in representors:
            continue
        with sys.folder(netdev.path) as folder:
            master = folder.link("master") and sys.follow(f"{folder.path}/master")
        number = numbers[0] if len(numbers) == 1 else by_gid.get(netdev.name) or _by_dev_port(sys, netdev)
        netdevs[number].append(netdev)
        # The `master` link must agree with the GID table, which names interfaces of any network namespace.
        if master and _gid_netdev(sys, ibdev, number) == os.path.basename(master):
            netdevs[number].append(Netdev(os.path.basename(master), master))
    # Where a card's functions share one adapter, the other planes' interfaces are on the other functions.
    slot = slot_of(address_above(parent) or "")
    for name, number in by_gid.items():
        plane = None if number in netdevs else _named(sys, name)
        if plane and plane.path not in representors and slot_of(address_above(plane.path) or "") == slot:
            netdevs[number].append(plane)
    return netdevs


def is_vport(sys: Tree, ibdev: str, number: int, representors: Container[str]) -> bool:
    """Whether a port of a switchdev adapter is a port of the card's switch, and so has no RoCE of its own."""
    name = _gid_netdev(sys, ibdev, number)
    netdev = _named(sys, name)
    return name is None or (netdev is not None and netdev.path in representors)


def carrier_of(sys: Tree, netdev: str) -> str | None:
    """Return the address of the function that carries a netdev's traffic, through any VLANs and bonds."""
    paths = [netdev]
    for path in paths:
        if address := address_above(path):
            return address
        lower = (sys.follow(f"{path}/{name}") for name in sys.names(path) if name.startswith("lower_"))
        paths += [found for found in lower if found and found not in paths]
    return None


def _gid_netdev(sys: Tree, ibdev: str, number: int) -> str | None:
    """Return the name of the interface that a RoCE port's default GID belongs to."""
    return sys.text(f"{ibdev}/ports/{number}/gid_attrs/ndevs/0") or None


def _named(sys: Tree, name: str | None) -> Netdev | None:
    path = sys.follow(f"class/net/{name}") if name and "/" not in name else None
    return Netdev(name, path) if name and path else None


def _by_dev_port(sys: Tree, netdev: Netdev) -> int:
    """Return an interface's port number. An IPoIB child has its parent's; older drivers use `dev_id`."""
    path = f"{os.path.dirname(netdev.path)}/{sys.text(f'{netdev.path}/parent') or netdev.name}"
    return 1 + (sys.number(f"{path}/dev_port") or sys.number(f"{path}/dev_id", 16) or 0)
