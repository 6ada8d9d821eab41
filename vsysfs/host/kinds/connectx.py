"""ConnectX functions that are not what they look like: NVLink bridges, and Data Direct's DMA functions.

An HGX B200 manages its NVSwitches through bridges that pass for InfiniBand adapters. A Data Direct adapter
reaches its GPU through a DMA function in another PCI domain. Only the VPD tells either for certain.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from vsysfs.host.inventory import Adapter, Device, Function, Inventory, Role
from vsysfs.host.pci import INFINIBAND_CLASS, MELLANOX, NETWORK_CLASS, NVIDIA, link_gbps, slot_of
from vsysfs.host.tree import Host, Tree
from vsysfs.host.vpd import VpdFacts

_CONNECTX_7, _CONNECTX_8, _FIRST_DMA = 0x1021, 0x1023, 0x2100
_DMA_CLASS = 0x0801
#: A bridge's PCI link carries 31.5 Gb/s at most, which no one would give an adapter that has ports of 400.
_BRIDGE_LINK_GBPS = 32
_BRIDGES_PER_BOARD = 4
_GPU_WITH_BRIDGES = re.compile(r"\bB[123]00\b")


def vpd_facts(host: Host, functions: Iterable[Function]) -> dict[str, VpdFacts]:
    """Return, by address, what the VPD says of the functions for which that can matter. It may block."""
    cards, dma = _needing_vpd(host.sys, functions)
    return host.vpd.facts(host.sys, [*cards, *dma])


def with_vpd(host: Host, inventory: Inventory, *, wait: bool) -> Inventory:
    """Return the inventory with its NVLink bridges marked and its DMA functions paired."""
    cards, dma = _needing_vpd(host.sys, inventory.functions.values())
    if not (cards or dma):
        return inventory
    facts = host.vpd.facts(host.sys, [*cards, *dma], wait=wait)
    # Not every function of a bridge has the mark.
    bridges = {slot_of(address) for address in facts if facts[address].nvlink_bridge}
    unread = [card for card in cards if card.address not in facts and slot_of(card.address) not in bridges]
    guessed = _guess_bridges(host.sys, inventory, unread)
    bridges.update(map(slot_of, guessed))
    paired = {address: replace(f, role=Role.RDMA_PART) for address, f in _pair(cards, dma, facts).items()}
    parts = {function.address: function for function in paired.values()}
    unpaired = [f.address for f in dma if f.address not in parts and (unread or f.address not in facts)]

    def marked(device: Device) -> Device:
        if not isinstance(device, Adapter) or device.function is None:
            return device
        address = device.function.physfn or device.function.address
        if slot_of(address) in bridges:
            return replace(device, nvlink_bridge=True)
        if (own := paired.get(address)) and not device.management:
            return replace(device, dma=own, parts=(*device.parts, own.address))
        return device

    return replace(
        inventory,
        functions={**inventory.functions, **parts},
        devices=tuple(map(marked, inventory.devices)),
        vpd_doubt=_doubt(inventory, unread, guessed, unpaired),
    )


def is_dma_function(function: Function) -> bool:
    """Whether it is a Data Direct DMA function. A BlueField has one of that class too, with another id."""
    kind = function.vendor, function.pci_class >> 8, function.device >> 8
    return kind == (MELLANOX, _DMA_CLASS, _FIRST_DMA >> 8)


def _needing_vpd(sys: Tree, functions: Iterable[Function]) -> tuple[list[Function], list[Function]]:
    """Return the cards that may be bridges or have a DMA function, and the DMA functions.

    A function that is bound to vfio-pci belongs to a guest, so its VPD is not read.
    """
    physical = [f for f in functions if f.vendor == MELLANOX and not f.physfn and f.device >= _CONNECTX_7]
    ours = [function for function in physical if not sys.exists(f"{function.path}/vfio-dev")]
    dma = list(filter(is_dma_function, ours))
    cards = [f for f in ours if f.pci_class >> 16 == NETWORK_CLASS]
    return [card for card in cards if dma or card.pci_class >> 8 == INFINIBAND_CLASS], dma


def _pair(
    cards: Sequence[Function], dma: Sequence[Function], facts: Mapping[str, VpdFacts]
) -> dict[str, Function]:
    """Return the DMA function of each card's function that has one, by address."""
    numbers = {address: known.card for address, known in facts.items() if known.card is not None}
    paired: dict[str, Function] = {}
    for function in dma:
        if function.address in numbers:
            own = [card for card in cards if numbers.get(card.address) == numbers[function.address]]
        else:
            # PCI order does not tell the pairs, so without the VPD only a lone pair is known.
            own = [c for c in cards if c.numa == function.numa and _CONNECTX_8 <= c.device < _FIRST_DMA]
            rivals = [other for other in dma if other.numa == function.numa]
            own = own if len(rivals) == len({slot_of(card.address) for card in own}) == 1 else []
        paired |= {card.address: function for card in own}
    return paired


def _guess_bridges(sys: Tree, inventory: Inventory, unread: Sequence[Function]) -> list[str]:
    """Return the functions that look like NVLink bridges, if the host looks like one that has them."""
    possible = [f for f in unread if (f.device, f.pci_class >> 8) == (_CONNECTX_7, INFINIBAND_CLASS)]
    per_slot = Counter(slot_of(function.address) for function in possible)
    odd = [
        function.address
        for function in possible
        if 0 < link_gbps(sys, function) <= _BRIDGE_LINK_GBPS
        or per_slot[slot_of(function.address)] == _BRIDGES_PER_BOARD
    ]
    if inventory.nvswitches or not 1 < len(odd) <= _BRIDGES_PER_BOARD:
        return []
    # A guest's links can all read narrow, so a wrong guess must never take a host's only adapters.
    has_others = any(adapter.function and adapter.address not in odd for adapter in inventory.adapters)
    several_gpus = sum(gpu.function.vendor == NVIDIA for gpu in inventory.gpus) > 1
    return odd if _has_bridges(inventory) or (several_gpus and has_others) else []


def _has_bridges(inventory: Inventory) -> bool:
    return any(_GPU_WITH_BRIDGES.search(gpu.model or "") for gpu in inventory.gpus)


def _doubt(
    inventory: Inventory, unread: Sequence[Function], guessed: Sequence[str], unpaired: Sequence[str]
) -> str:
    """Return a warning of what is uncertain because a VPD was not read, or "" if nothing is."""
    results = []
    if guessed:
        results.append(f"{', '.join(guessed)} are taken for NVLink bridges by their looks")
    elif _has_bridges(inventory) and any(card.device == _CONNECTX_7 for card in unread):
        results.append("NVLink bridges cannot be told from adapters")
    if unpaired:
        results.append(f"the Data Direct functions {', '.join(unpaired)} have no known adapter")
    cause = "a card's VPD was not read (that takes root, and an answer in time)"
    return f"{cause}, so {' and '.join(results)}" if results else ""
