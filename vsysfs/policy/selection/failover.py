"""Finds a port's partner on the same card, for `failover`."""

from collections.abc import Sequence
from typing import TypeVar

from vsysfs.host.inventory import Function, Inventory, Port, PortId, Role
from vsysfs.host.tree import Host

T = TypeVar("T")


def partners(port: Port, host: Host, inventory: Inventory) -> list[PortId]:
    """Return a port's partners. They are found by PCI position, because names change from boot to boot."""
    adapter = port.adapter
    if len(adapter.ports) > 1:
        return _paired(port.id, [other.id for other in adapter.ports])
    if adapter.function is None or adapter.key != adapter.address:
        return []
    keys = {function.address for function in _partner_functions(adapter.function, host, inventory)}
    return [other.id for other in inventory.ports if other.adapter.key in keys]


def _paired(item: T, items: Sequence[T]) -> list[T]:
    """Return the other item of a pair, if there is one. The first two are a pair, and so are the next two."""
    other = items.index(item) ^ 1
    return list(items[other : other + 1])


def _partner_functions(function: Function, host: Host, inventory: Inventory) -> list[Function]:
    physical = inventory.functions.get(function.physfn or "", function)
    if physical is not function and _port_count(physical, inventory) > 1:
        return _across_one_function(function, host, inventory)
    card = [
        other
        for other in inventory.functions.values()
        if other is physical
        or (other.address[:-1] == physical.address[:-1] and other.role is Role.RDMA and not other.physfn)
    ]
    others = _paired(physical, card)
    if physical is function:
        return others
    return [vf for other in others for vf in _vfs(other.address, inventory) if vf.vf_rank == function.vf_rank]


def _across_one_function(vf: Function, host: Host, inventory: Inventory) -> list[Function]:
    """Return the partner of a VF whose PF has two ports, as on a ConnectX-3.

    Such a card numbers the VFs of its first port before those of its second.
    """
    siblings = [other for other in _vfs(vf.physfn, inventory) if _port_count(other, inventory) < 2]
    wires = [_physical_port(other, host, inventory) for other in siblings]
    if all(wires):
        split = wires.count(wires[0])
    elif len(siblings) % 2 == 0:
        split = len(siblings) // 2
    else:
        return []
    pairs = zip(siblings[:split], siblings[split:], strict=False)
    return [other for pair in pairs if vf in pair for other in pair if other != vf]


def _vfs(address: str | None, inventory: Inventory) -> list[Function]:
    found = [function for function in inventory.functions.values() if function.physfn == address]
    return sorted(found, key=lambda function: function.vf_rank or 0)


def _port_count(function: Function, inventory: Inventory) -> int:
    adapter = inventory.adapter_by_key.get(function.address)
    return len(adapter.ports) if adapter else 0


def _physical_port(function: Function, host: Host, inventory: Inventory) -> str | None:
    adapter = inventory.adapter_by_key.get(function.address)
    netdevs = [netdev for port in adapter.ports for netdev in port.netdevs] if adapter else []
    return host.sys.text(f"{netdevs[0].path}/phys_port_id") if netdevs else None
