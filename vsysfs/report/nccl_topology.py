"""A machine's NCCL topology file, cut down to the devices of a view."""

from pathlib import Path
from typing import NamedTuple

from vsysfs.base.errors import BadInput
from vsysfs.host.inventory import Gpu, Port
from vsysfs.policy.topology.topology_file import cut, load_topology
from vsysfs.report.devices import place_of
from vsysfs.report.survey import chosen_view


class CutTopology(NamedTuple):
    xml: str
    kept: list[str]  # the addresses of the view's GPUs and ports that the file lists
    missing: list[str]  # and of those that it does not
    warnings: list[str]


def topology_for(file: Path, host: str | None, policy: Path | None, view: str | None) -> CutTopology:
    topology = load_topology(file)
    with chosen_view(host, policy, view) as (survey, assignment):
        other_ports = policy and survey.with_policy(topology=topology).assign(view).ports != assignment.ports
    places = [(device, place.address) for device in survey.held(assignment) if (place := place_of(device))]
    needed = sorted({address for device, address in places if isinstance(device, Gpu | Port)})
    kept = [address for address in needed if topology.listed_as(address)]
    missing = [address for address in needed if address not in kept]
    names, warnings = ", ".join(missing), []
    if missing and not kept:
        raise BadInput(f"{file} lists none of the view's devices ({names}); is it this machine's?")
    if missing:
        warnings.append(f"{file} does not list {names}; NCCL will place them by /sys")
    if other_ports:
        remedy = f"add to {policy}: topology: {file.absolute()}"
        warnings.append(f"`nearest` would choose other ports if it went by this file; {remedy}")
    if not needed:
        warnings.append("the view has no GPU and no RDMA port on the PCI bus")
    xml = cut(topology, [address for _, address in places if address not in missing])
    return CutTopology(xml, kept, missing, warnings)
