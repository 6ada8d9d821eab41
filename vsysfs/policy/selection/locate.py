"""From the name of a device to the path in a view that stands for it."""

from vsysfs.base.errors import BadInput
from vsysfs.host.inventory import Inventory
from vsysfs.policy.file import values
from vsysfs.policy.file.wording import Mistake, near_match, quoted
from vsysfs.policy.selection.devices import gpus_named, ports_named


def path_of_device(name: str, inventory: Inventory) -> str:
    """Return the path in /sys or /dev of the one device with this name. Raises BadInput.

    The name is any that a policy may use, a PCI address, or a node such as `uverbs3`.
    """
    paths = {f"/dev/{node.path}" for node in inventory.nodes if node.path == f"infiniband/{name}"}
    for port in ports_named(name, inventory.ports):
        adapter = port.adapter
        is_one_port = len(adapter.ports) > 1 and name not in (adapter.name, adapter.key)
        folder = adapter.path + f"/ports/{port.number}" * is_one_port
        paths.add(f"/sys/{folder or f'bus/pci/devices/{adapter.address}'}")
    addresses = [gpu.address for gpu in gpus_named(_read(values.gpu_name, name), inventory)]
    addresses += [address for address in [_read(values.address, name)] if address in inventory.functions]
    paths = paths or {f"/sys/bus/pci/devices/{address}" for address in addresses}
    if len(paths) == 1:
        return paths.pop()
    if paths:
        raise BadInput(f"{quoted(name)} names {len(paths)} devices; name one")
    hint = near_match(name, (known for port in inventory.ports for known in port.names))
    raise BadInput(f"this host has no device {quoted(name)}" + (hint or "; `vsysfs devices` lists them"))


def _read(reader: values.Reader[str], name: str) -> str:
    """Return a name in its clean form, or as it is if it is not of this kind."""
    try:
        return reader.read(name)
    except Mistake:
        return name
