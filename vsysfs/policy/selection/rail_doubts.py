"""The warnings of `nearest`, for when the host's wiring does not show which ports are the rails."""

from collections.abc import Iterator, Mapping, Sequence

from vsysfs.host.inventory import Gpu, Port
from vsysfs.policy.file.wording import listed
from vsysfs.policy.selection.rails import FAR_FASTER, Preference, Rails
from vsysfs.policy.topology.distance import NEAR

_GUESSES = "so `nearest` must guess; say which are with `link_layer`, `pci_id` or `exclude`"


def doubts_about(taken: Sequence[Port], preferences: Mapping[str, Preference], rails: Rails) -> Iterator[str]:
    """Yield the warnings about the ports that were `taken`. `preferences` has the view's GPUs, by key."""
    firsts = [each.best[0] for each in preferences.values()]
    strangers = [port.label for port in taken if rails.is_stranger(port)]
    fastest = max(rails.ports, key=rails.bandwidth)
    slow = sorted(
        {p.label for p in firsts if 0 < rails.bandwidth(p) * FAR_FASTER <= rails.bandwidth(fastest)}
    )
    if rivals := list(dict.fromkeys(port.label for each in preferences.values() for port in each.rivals)):
        yield f"{listed(rivals)} are equally fast and near but may not all be rails, {_GUESSES}"
    elif len({rails.family(port).fabric for port in taken}) > 1:
        fabrics = [f"{port.label} ({rails.family(port).fabric})" for port in taken]
        yield f"{listed(fabrics)} are on different fabrics, and may not all be rails, {_GUESSES}"
    elif strangers:
        yield f"unlike the cards beside most GPUs, {listed(strangers)} may not be rails, {_GUESSES}"
    elif len({rails.family(port)[:-1] for port in firsts}) > 1:
        yield f"{listed([port.label for port in taken])} differ, and may not all be rails, {_GUESSES}"
    elif odd := [port.label for port in taken if _is_faster_than_its_family(port, rails)]:
        yield f"faster than most cards of their model, {listed(odd)} may not be rails, {_GUESSES}"
    elif others := _passed_over_rails(taken, preferences, rails):
        labels = [port.label for port in taken]
        yield f"{listed(others)} may be the rails, rather than {listed(labels)}, {_GUESSES}"
    if slow and all(rails.bandwidth(port) < rails.bandwidth(fastest) for port in taken):
        yield (
            f"`nearest` takes {listed(slow)}, though the farther {fastest.label} has four times the "
            "bandwidth or more; if that is wrong, add `min_rate`"
        )
    if switches := list(dict.fromkeys(port.adapter.name for port in taken if port.adapter.switchdev)):
        yield (
            f"`nearest` takes {listed(switches)}, whose card is in switchdev mode, since no VF can serve; "
            "NCCL may fail on such an adapter, so give the job a VF, or name its ports"
        )


def _is_faster_than_its_family(port: Port, rails: Rails) -> bool:
    """Whether a port is faster than most of its family. That is odd, as a node's rails have one rate."""
    rates = [p.gbps for p in rails.ports if p.active and p.gbps and rails.family(p) == rails.family(port)]
    return bool(port.active) and 2 * sum(rate < (port.gbps or 0) for rate in rates) >= len(rates) > 2


def _passed_over_rails(
    taken: Sequence[Port], preferences: Mapping[str, Preference], rails: Rails
) -> list[str]:
    """Return the labels of the ports that a GPU did not get, although they may be its true rails."""
    gpus = [gpu for gpu in rails.gpus if gpu.key in preferences]
    left = [port for port in rails.ports if port not in taken]
    return [
        port.label
        for port in left
        if any(_may_be_the_rail(port, gpu, preferences[gpu.key].best[0], rails) for gpu in gpus)
    ]


def _may_be_the_rail(port: Port, gpu: Gpu, best: Port, rails: Rails) -> bool:
    """Whether a port of another family than the GPU's `best` is as near, and looks as much like a rail."""
    its, chosen = rails.family(port), rails.family(best)
    if its == chosen or rails.standing(port) < rails.standing(best):
        return False
    if rails.separation(gpu, port).distance > max(NEAR, rails.separation(gpu, best).distance):
        return False
    if its.fabric != chosen.fabric and "Ethernet" in (its.fabric, chosen.fabric):
        return chosen.fabric == "Ethernet"  # which is the likelier front end
    if port.active:
        return rails.bandwidth(port) >= rails.bandwidth(best)
    # A family that is down throughout was probably never cabled.
    is_in_use = any(other.active and rails.family(other) == its for other in rails.ports)
    return is_in_use or rails.standing(port) > rails.standing(best)
