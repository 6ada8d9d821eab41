"""What `nearest` must keep for PSM3, the libfabric provider that Intel MPI uses on Ethernet.

PSM3 counts /dev/infiniband/uverbs0, uverbs1 and so on up to the first gap, and uses only that many adapters.
No stub can fill a gap, because libibverbs lists every adapter whose node exists.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from vsysfs.host.inventory import Port, PortId

PROVIDER_VARIABLES = ("FI_PROVIDER", "I_MPI_OFI_PROVIDER")
_UVERBS = re.compile(r"infiniband/uverbs([0-9]+)")


def counted_ports(
    env: Mapping[str, str], offered: Sequence[Port], kept: Collection[PortId]
) -> dict[PortId, str]:
    """If a job asks for PSM3, return the ports whose nodes come before a kept one's, each with the reason."""
    named = (name for name in PROVIDER_VARIABLES if re.match(r"(?!\^).*psm3", env.get(name, "").lower()))
    if (variable := next(named, None)) is None:
        return {}
    nodes = ((port.id, port.adapter.uverbs) for port in offered if port.adapter.uverbs)
    numbers = {port: int(match[1]) for port, node in nodes if (match := _UVERBS.fullmatch(node.path))}
    last = max((number for port, number in numbers.items() if port in kept), default=0)
    why = f"PSM3, which the job's {variable} names, counts the uverbs nodes from 0"
    return {port: why for port, number in numbers.items() if number < last and port not in kept}
