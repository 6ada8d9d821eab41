"""Chooses the ports for `nearest`. `rails.py` ranks them for each GPU, and this module shares them out."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from vsysfs.host.gids import read_gids
from vsysfs.host.inventory import Gpu, Inventory, Port, PortId, Use
from vsysfs.host.tree import Tree
from vsysfs.policy.file.values import ALL_NEAREST
from vsysfs.policy.selection.rail_doubts import doubts_about
from vsysfs.policy.selection.rails import Preference, Rails, Rank
from vsysfs.policy.topology.topology_file import Topology


class Choice(NamedTuple):
    reasons: dict[PortId, str]  # for each port that was taken
    doubts: Sequence[str] = ()  # why it may be wrong


class _Offer(NamedTuple):
    """A port that a GPU could take."""

    gpu: Gpu
    port: Port
    poor: bool  # the GPU would rather share a better port
    rank: Rank
    turn: int  # the port's place in the order of `_turns`, which breaks a tie


def nearest(
    gpus: Sequence[Gpu],
    ports: Sequence[Port],
    count: int,
    sys: Tree,
    inventory: Inventory,
    topology: Topology | None,
    included: Collection[PortId] = (),
) -> Choice:
    """Choose `count` of `ports` for each GPU or, with ALL_NEAREST, all that are best for it.

    The view has the `included` ports in any case, so none of them takes the place of a rail.
    """
    doubts = [inventory.vpd_doubt] if inventory.vpd_doubt and ports else []
    ports = _candidates(ports, sys)
    if not ports:
        return Choice({}, doubts)
    rails = Rails(ports, sys, inventory, topology)
    if included and (
        others := [port for port in ports if port.wire not in included and port.id not in included]
    ):
        kept = {port.id for port in (*others, *_rails_among(included, rails, others))}
        ports = [port for port in ports if port.id in kept]
        rails = Rails(ports, sys, inventory, topology)
    preferences = {gpu.key: rails.preference(gpu) for gpu in gpus}
    chosen: dict[PortId, list[Gpu]] = {}
    if count == ALL_NEAREST:
        for gpu in gpus:
            best = preferences[gpu.key].best
            for port in (*best, *rails.faster_but_farther(gpu, best[0])):
                chosen.setdefault(port.id, []).append(gpu)
    else:
        everyone = {gpu.key: preferences.get(gpu.key) or rails.preference(gpu) for gpu in rails.gpus}
        chosen = _deal(
            [offer for gpu in gpus for offer in _offers(gpu, everyone | preferences, rails)], count
        )

    by_file = f", by {topology.path.name}" if topology else ""
    notes: dict[tuple[str, Rank], str] = {}  # a card's VFs rank alike, and there may be a thousand

    def why(port: Port, gpu: Gpu) -> str:
        rank = rails.rank(gpu, port)
        if (gpu.key, rank) not in notes:
            notes[gpu.key, rank] = _note_on_nearer(port, gpu, rails)
        through = f" through {port.adapter.dma.address}" if port.adapter.dma else ""
        return f"GPU{gpu.index} at {gpu.address}, {rank.separation.distance}{through}{notes[gpu.key, rank]}"

    reasons = {
        port.id: "nearest to " + " and ".join(why(port, gpu) for gpu in chosen[port.id]) + by_file
        for port in ports
        if port.id in chosen
    }
    return Choice(
        reasons, [*doubts, *doubts_about([port for port in ports if port.id in chosen], preferences, rails)]
    )


def is_for_jobs(port: Port) -> bool:
    """Whether a port carries data, or stands for a function whose driver may yet make one that does."""
    return port.use is Use.DATA or (port.use is Use.NO_UVERBS and not port.adapter.path)


def _candidates(ports: Sequence[Port], sys: Tree) -> list[Port]:
    """Return the ports that `nearest` chooses among.

    It leaves out ports that carry no data, and a VF whose PF is on offer, since that adds no bandwidth. In
    switchdev mode it leaves out the PF instead, if a VF can serve. A function whose driver has made no
    adapter yet counts only if there is nothing else.
    """
    working = [port for port in ports if port.use is Use.DATA] or list(filter(is_for_jobs, ports))
    for switch in {port.adapter.key: port.adapter for port in working if port.adapter.switchdev}.values():
        own = [port for port in working if port.adapter is switch]
        vfs = [p for p in working if p.wire[0] == switch.key and p.adapter is not switch and p.active]
        # Here the PF is the card's switch, and jobs use its VFs, unless only the PF has an address.
        if vfs and (any(_is_routable(vf, sys) for vf in vfs) or not any(_is_routable(p, sys) for p in own)):
            working = [port for port in working if port.adapter is not switch]
        else:
            working = [port for port in working if port.wire[0] != switch.key or port.adapter is switch]
    by_id = {port.id: port for port in working}
    return [
        port
        for port in working
        if port.wire == port.id or port.wire not in by_id or (port.active and not by_id[port.wire].active)
    ]


def _is_routable(port: Port, sys: Tree) -> bool:
    return any(not gid.link_local for gid in read_gids(sys, f"{port.adapter.path}/ports/{port.number}"))


def _rails_among(included: Collection[PortId], rails: Rails, others: Sequence[Port]) -> Iterator[Port]:
    """Yield the included ports that are also rails: a GPU's best ports, of the same family as `others`."""
    for gpu in rails.gpus:
        best = rails.preference(gpu).best
        if all(port.id in included for port in best) and rails.family(best[0]) in map(rails.family, others):
            yield from best


def _offers(gpu: Gpu, preferences: Mapping[str, Preference], rails: Rails) -> list[_Offer]:
    """Return an offer for each port on the GPU's fabric. `preferences` has all the host's GPUs, by key."""
    preference = preferences[gpu.key]
    first, turns = preference.best[0], _turns(gpu, preferences)
    fabric, offers = rails.family(first).fabric, []
    for port in rails.ports:
        family = rails.family(port)
        if family.fabric == fabric:
            # Half of a shared port is as good as the whole of one that is half as fast.
            poor = family in preference.passed_over or rails.bandwidth(port) * 2 <= rails.bandwidth(first)
            offers.append(_Offer(gpu, port, poor, rails.rank(gpu, port), turns.get(port.id, len(turns))))
    return offers


def _turns(gpu: Gpu, preferences: Mapping[str, Preference]) -> dict[PortId, int]:
    """Return the order in which a GPU takes its best ports.

    GPUs that have the same best ports each start at a different one. So two jobs get different ports
    without knowing of each other.
    """
    ids = [port.id for port in preferences[gpu.key].best]
    peers = [key for key, other in preferences.items() if [port.id for port in other.best] == ids]
    peers.sort(key=lambda key: preferences[key].separation)
    start = peers.index(gpu.key) * max(len(ids) // len(peers), 1)
    return {port_id: (position - start) % len(ids) for position, port_id in enumerate(ids)}


def _deal(offers: Sequence[_Offer], count: int) -> dict[PortId, list[Gpu]]:
    """Give each GPU `count` of its offers, and return the GPUs of each port."""
    chosen: dict[PortId, list[Gpu]] = {}
    load: Counter[PortId] = Counter()

    def cost(offer: _Offer) -> tuple[object, ...]:
        port = offer.port
        return offer.rank.down, offer.poor, port.id in chosen, offer.rank, load[port.wire], offer.turn

    for _ in range(count):
        if all(offer.port.id in chosen for offer in offers):
            break
        # Each round serves the closest pair first, so that no GPU takes the port that sits beside another.
        waiting = offers
        while waiting:
            taken = min(waiting, key=cost)
            chosen.setdefault(taken.port.id, []).append(taken.gpu)
            load[taken.port.wire] += 1
            offers = [offer for offer in offers if offer is not taken]
            waiting = [offer for offer in waiting if offer.gpu is not taken.gpu]
    return chosen


def _note_on_nearer(port: Port, gpu: Gpu, rails: Rails) -> str:
    """Return why a port that is nearer than this one was not taken, or "" if there is none."""
    own = rails.separation(gpu, port)
    nearer = [other for other in rails.ports if port.active and rails.separation(gpu, other) < own]
    down = [other.label for other in nearer if not other.active]
    slower = [other.label for other in nearer if rails.bandwidth(other) < rails.bandwidth(port)]
    note = f" ({slower[0]} is nearer but slower)" if slower else ""
    return f" ({down[0]} is nearer but not active)" if down else note
