"""The devices that stay with `mount` and `run` when a view does not choose their kind.

Stored policies of sites with Slingshot's adapters or Gaudis may have no key for those. If the default hid
them, as it does other devices outside a container, those sites' jobs would fail.
"""

from vsysfs.host.inventory import Inventory
from vsysfs.host.kinds.gaudi import Gaudis
from vsysfs.host.kinds.slingshot import SlingshotAdapters
from vsysfs.policy.assignment import reason_key
from vsysfs.policy.file.model import ViewRule
from vsysfs.policy.selection.devices import Devices
from vsysfs.policy.selection.selectors import Selector


def passed_through(selector: Selector, chosen: Devices) -> tuple[Devices, dict[str, str]]:
    """Return what a view keeps beside the devices that it has chosen, and the reasons."""
    view, inventory = selector.rule, selector.inventory
    if isinstance(view, ViewRule) and view.grant:  # it would hand out their nodes
        return Devices(), {}
    gpus = _gaudis(inventory, chosen) if view.gpus == "granted" else frozenset()
    cxi = frozenset(
        port.id
        for port in inventory.ports
        if port.adapter.kind == SlingshotAdapters.name and view.rdma == "granted"
    )
    kept = Devices(gpus=gpus, ports=cxi, verbs=frozenset(key for key, _ in cxi)) & selector.offered
    why = "kept, because the view does not choose"
    reasons = dict.fromkeys(kept.gpus, selector.cite("gpus", why))
    return kept, reasons | dict.fromkeys(map(reason_key, kept.ports), selector.cite("rdma", why))


def _gaudis(inventory: Inventory, chosen: Devices) -> frozenset[str]:
    """Return the Gaudis to keep. One whose own adapter the view lacks cannot start, and is left out."""
    with_adapter = {port.adapter.address for port in inventory.ports}
    served = {port.adapter.address for port in inventory.ports if port.id in chosen.ports}
    return frozenset(
        gpu.key
        for gpu in inventory.gpus
        if inventory.kinds.get(gpu.address) == Gaudis.name and gpu.address not in with_adapter - served
    )
