"""The host's devices, for `--json`."""

from vsysfs.cli.draw.model import Drawing, natural
from vsysfs.host.inventory import Node


def host_data(drawing: Drawing) -> dict[str, object]:
    inventory = drawing.inventory

    def place(address: str | None) -> dict[str, object]:
        function = inventory.functions.get(address or "")
        return {
            "address": address,
            "numa": function.numa if function else None,
            "path": f"/sys/{function.path}" if function else None,
        }

    def physfn(address: str | None) -> str | None:
        return inventory.functions[address].physfn if address and address in inventory.functions else None

    ports = drawing.of_kind("port")
    adapters = sorted(inventory.adapters, key=lambda adapter: natural(adapter.name))
    return {
        "gpus": [
            {
                "index": gpu.index,
                **place(gpu.address),
                "minor": gpu.minor,
                "uuid": gpu.uuid,
                "model": gpu.model,
            }
            for gpu in inventory.gpus
        ],
        "nvswitches": [place(switch.address) for switch in inventory.nvswitches],
        "rdma": [
            {
                "name": adapter.name,
                "port": port.number,
                **place(adapter.address),
                "physfn": physfn(adapter.address),
                "state": port.state,
                "link_layer": port.link_layer,
                "rate": port.rate,
                "netdevs": [netdev.name for netdev in port.netdevs],
                "uverbs": _path(adapter.uverbs),
            }
            for adapter in adapters
            for port in adapter.ports
        ],
        "rdma_without_ibdev": [place(device.address) for device in drawing.of_kind("bare")],
        "peermem": inventory.peermem,
        "distances": {
            gpu.id: {port.full_name: drawing.distance(gpu, port) for port in ports}
            for gpu in drawing.of_kind("gpu")
        },
    }


def _path(node: Node | None) -> str | None:
    return f"/dev/{node.path}" if node else None
