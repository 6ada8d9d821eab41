"""AWS's Elastic Fabric Adapters."""

from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import Layout
from vsysfs.host.sim.rdma import Ibdev, IbdevPort, eui64
from vsysfs.host.sim.writer import Writer


def adapters(out: Writer, layout: Layout) -> list[Ibdev]:
    """Return the EFAs' adapters, with the names that udev makes from their addresses."""
    found = []
    for function in layout.of(d.Efa):
        assert isinstance(function.card, d.Efa)
        port = IbdevPort("Unknown", function.card.gbps, True, eui64(out.mac()))
        domain = int(function.address.partition(":")[0], 16)
        name = f"rdma{f'P{domain}' if domain else ''}p{function.bus_number}s{function.devfn >> 3}"
        found.append(Ibdev(name, function.path, (port,), 1, "7: unspecified", attrs={"fw_ver": "0.0.0.0"}))
    return found
