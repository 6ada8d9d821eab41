"""Omni-Path adapters, each with its node for PSM2 and OPX."""

from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import Layout
from vsysfs.host.sim.rdma import Ibdev, IbdevPort, eui64
from vsysfs.host.sim.writer import Writer

_MAJOR = 505


def write_omni_path(out: Writer, layout: Layout) -> list[Ibdev]:
    """Return the adapters, which are still to be written."""
    adapters = []
    for unit, function in enumerate(layout.of(d.OmniPath)):
        card, name = function.card, f"hfi1_{unit}"
        assert isinstance(card, d.OmniPath)
        out.class_device("hfi1_user", name, None, (name, _MAJOR, unit))
        ports = tuple(
            IbdevPort("InfiniBand", 100, port not in card.down, eui64(out.mac()))
            for port in range(card.ports)
        )
        contexts: dict[str, object] = {"nctxts": 16, "nfreectxts": 16}
        adapters.append(Ibdev(card.ibdev or name, function.path, ports, 2, attrs=contexts))
    return adapters
