"""What the keys of one view, or of `limit`, choose from the devices that are on offer."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vsysfs.base.errors import BadInput
from vsysfs.host.inventory import BARE, Function, Gpu, Inventory, Port, PortId, Use
from vsysfs.host.kinds.imex import possible_channels
from vsysfs.host.tree import Host
from vsysfs.policy.assignment import reason_key
from vsysfs.policy.file.model import GpuFilter, Policy, PortFilter, RdmaFilter, Selection, ViewRule
from vsysfs.policy.file.values import ALL_NEAREST, as_range
from vsysfs.policy.file.wording import Place, listed, near_match, quoted
from vsysfs.policy.selection import sources
from vsysfs.policy.selection.access import may_open, usable_partitions
from vsysfs.policy.selection.adapter_variables import needed_ports
from vsysfs.policy.selection.devices import Devices, gpus_named, mad_of, partitions_of, ports_named
from vsysfs.policy.selection.failover import partners
from vsysfs.policy.selection.nearest import is_for_jobs, nearest
from vsysfs.policy.selection.psm3 import counted_ports
from vsysfs.policy.selection.slurm import binds_gpus_to_ranks

_FULL_MEMBER = 0x8000  # the top bit of a pkey


class NoneOnHost(BadInput):
    """The policy names a device, and the host has none of that kind."""


@dataclass(frozen=True)
class Selector:
    """Applies one rule, which is a view or `limit`, to the devices that are on offer."""

    policy: Policy
    rule: Selection
    place: Place  # of the rule in the policy; () if the policy has none for this
    host: Host
    inventory: Inventory
    job: sources.Job
    offered: Devices  # the rule chooses only among these
    granted: Devices  # what `granted` stands for
    strict: bool = True  # whether a name that the host lacks is an error
    #: The warnings that `select` adds where it must guess. Copies of a selector share this dictionary.
    doubts: dict[str, str] = field(default_factory=dict)

    def select(self) -> tuple[Devices, dict[str, str]]:
        """Return the chosen devices, and the reason for each in the form of `Assignment.reasons`."""
        gpus = self._gpus()
        chosen = [gpu for gpu in self.inventory.gpus if gpu.key in gpus]
        ports = self._rdma(chosen) | self._built_in_ports(chosen)
        switches = self.nvswitches(len(gpus))
        reasons = {address: self.cite("gpus", why) for address, why in gpus.items()} | switches
        ports = {port: self.cite("rdma", why) for port, why in ports.items()}
        if self.rule.failover:
            ports = self._partners(ports) | ports
        reasons |= {reason_key(port): why for port, why in ports.items()}
        mad = {True: self.offered.mad, None: self.granted.mad, False: frozenset()}[self.rule.umad]
        devices = Devices(
            gpus=frozenset(gpus),
            nvswitches=frozenset(switches),
            ports=frozenset(ports),
            verbs=frozenset(key for key, _ in ports),
            mad=mad_of(ports) & mad,
            imex_channels=self._channels(),
            partitions=partitions_of(map(self._jobs_share, chosen)),
        )
        if any(gpu.unplaced_nodes and not set(gpu.parts) <= gpus.keys() for gpu in chosen):
            why = (
                "sysfs does not tell which node is which chip's, so `grant` gives nodes only for all of them"
            )
            self._warn_that_it_keeps("gpus", "the other chips in sight", why)
        return devices & self.offered, reasons

    def cite(self, key: str, why: str) -> str:
        """Return a reason with its key in front, and with the policy's file and line if it has them."""
        if not self.place:
            return f"{key}: {why}"
        return f"{self.policy.where(*self.place, key)}: {key}: {why}"

    def _gpus(self) -> dict[str, str]:
        rule = self.rule.gpus
        found = {gpu.key for gpu in self.inventory.gpus}
        why = "passes the filter"
        if isinstance(rule, tuple):
            found, why = self._named_gpus(rule), "named in the list"
        elif isinstance(rule, GpuFilter):
            exclude = [name for name in rule.exclude if not (self.job.in_view and as_range(name))]
            found -= {gpu.key for name in exclude for gpu in gpus_named(name, self.inventory)}
            found &= {gpu.key for gpu in self.inventory.gpus if _within(gpu.function.numa, rule.numa)}
            found &= {gpu.key for gpu in self.inventory.gpus if _has_id(gpu.function, rule.pci_id)}
            if rule.source:
                answer = sources.gpus_from(
                    rule.source, self.job, self.host, self.inventory, self.granted.gpus
                )
                found = found if answer.devices is None else found & answer.devices
                why = self._why_given("gpus", "GPU", answer) or why
        else:
            found, why = {"all": found, "granted": set(self.granted.gpus), "none": set()}[rule], rule
        return dict.fromkeys(sorted(found & self.offered.gpus), why)

    def _jobs_share(self, gpu: Gpu) -> Gpu:
        """Return the GPU with only the partitions that the job may open, if a source chose it."""
        from_source = isinstance(self.rule.gpus, GpuFilter) and self.rule.gpus.source
        return gpu.made_of(usable_partitions(gpu)) if from_source and not self.job.contained else gpu

    def _built_in_ports(self, gpus: Sequence[Gpu]) -> dict[PortId, str]:
        """Return the ports that are part of these GPUs, as a Gaudi's are.

        A Gaudi does not start without its own adapter, so only `none` and `exclude` take that from it.
        """
        rule, names = self.rule.rdma, {gpu.address: f"part of GPU{gpu.index}" for gpu in gpus}
        own = [port for port in self.inventory.ports if port.adapter.built_in and rule != "none"]
        exclude = rule.exclude if isinstance(rule, RdmaFilter) else ()
        wanted = self.offered.ports - {port.id for name in exclude for port in ports_named(name, own)}
        return {p.id: why for p in own if p.id in wanted and (why := names.get(p.adapter.address or ""))}

    def _rdma(self, gpus: Sequence[Gpu]) -> dict[PortId, str]:
        rule = self.rule.rdma
        ports = [port for port in self.inventory.ports if port.id in self.offered.ports]
        if isinstance(rule, tuple):
            return dict.fromkeys(self._named_ports(rule) & self.offered.ports, "named in the list")
        if rule == "nearest":
            return self._nearest(gpus, ports, ALL_NEAREST)
        if not isinstance(rule, RdmaFilter):
            return {p.id: rule for p in ports if rule == "all" or (rule == "granted" and self._holds(p))}
        if isinstance(rule.include, tuple):
            included = dict.fromkeys(self._named_ports(rule.include) & self.offered.ports, "named")
        else:
            included = self._filtered(gpus, ports, rule.include)
        chosen = self._filtered(gpus, ports, rule, included)
        return {port: f"{why}, in `include`" for port, why in included.items()} | chosen

    def _filtered(
        self, gpus: Sequence[Gpu], ports: Sequence[Port], rule: PortFilter, included: Collection[PortId] = ()
    ) -> dict[PortId, str]:
        """Return those of `ports` that a filter chooses. The view has the `included` ones in any case."""
        excluded = {port.id for name in rule.exclude for port in ports_named(name, self.inventory.ports)}
        ports = [port for port in ports if port.id not in excluded and self._passes(port, rule)]
        why = "passes the filter"
        if isinstance(rule, RdmaFilter) and rule.source:
            answer = sources.ports_from(
                rule.source, self.job, self.host, self.inventory, self.inventory.ports
            )
            ports = [port for port in ports if answer.devices is None or port.id in answer.devices]
            why = self._why_given("rdma", "RDMA port", answer) or why
        if rule.nearest is not None:
            # `nearest` passes over the VFs of an excluded port too, unless no other port is left.
            usable = [port for port in ports if port.wire not in excluded] if gpus else []
            return self._nearest(gpus, usable or ports, rule.nearest, included)
        return {port.id: why for port in ports}

    def _holds(self, port: Port) -> bool:
        return port.id in self.granted.ports

    def _nearest(
        self, gpus: Sequence[Gpu], ports: Sequence[Port], count: int, included: Collection[PortId] = ()
    ) -> dict[PortId, str]:
        from_source = isinstance(self.rule.gpus, GpuFilter) and self.rule.gpus.source is not None
        if self.job.running:
            ports = [p for p in ports if may_open(p.adapter.uverbs) is not False] or ports
        if not gpus:
            of_a_job = from_source and isinstance(self.rule, ViewRule) and not self.job.contained
            if self.job.running or of_a_job:
                why = "no GPU to be near, so the job keeps its fabric"
                return {port.id: why for port in ports if is_for_jobs(port)}
            return {port.id: "granted, and no GPU to be near" for port in ports if self._holds(port)}
        if self.job.running and binds_gpus_to_ranks(self.job.env) and from_source:
            self._warn_that_it_keeps("rdma", "every RDMA port that the job may use", sources.RANKS_DIFFER)
            return {
                port.id: "kept, so that all ranks have the same ports" for port in ports if is_for_jobs(port)
            }
        ports = [port for port in ports if not port.adapter.built_in]  # these come with their GPUs
        # An adapter in another network namespace is for whoever it was moved there for, and no one else.
        moved = {
            p.id: "moved into a network namespace" for p in ports if p.adapter.elsewhere and self._holds(p)
        }
        # An adapter that was granted for DPDK or for its PTP clock is kept, and is not ranked with the rest.
        other_use = {p.id: "granted without a uverbs node" for p in ports if self._granted_without_verbs(p)}
        usable = [p for p in ports if (not p.adapter.elsewhere or p.id in moved) and p.id not in other_use]
        reasons = moved | other_use
        # A job's library drives verbs adapters or Slingshot's, so neither can stand in for the other.
        for kind in sorted({port.adapter.kind for port in usable}):
            rivals = [port for port in usable if port.adapter.kind == kind]
            choice = nearest(
                gpus, rivals, count, self.host.sys, self.inventory, self.policy.topology, included
            )
            self.doubts.update({doubt: doubt for doubt in choice.doubts})
            reasons |= choice.reasons
        if isinstance(self.rule, ViewRule) and (self.job.running or self.job.contained):
            reasons |= needed_ports(self.job.env, usable, {*reasons, *included})
            reasons |= counted_ports(self.job.env, usable, {*reasons, *included})
        return reasons

    def _granted_without_verbs(self, port: Port) -> bool:
        adapter = port.adapter
        # A management ibdev never has the node; what counts is whether its function's own adapter came too.
        key = adapter.address if port.use is Use.MANAGEMENT else adapter.key
        lacks_node = key not in self.granted.verbs and not adapter.data_nodes
        return self.job.contained and self._holds(port) and lacks_node

    def _passes(self, port: Port, rule: PortFilter) -> bool:
        adapter = port.adapter
        if rule.vf not in (None, adapter.vf) or not _has_id(adapter.function, rule.pci_id):
            return False
        if not _within(adapter.seat.numa if adapter.seat else None, rule.numa):
            return False
        if (rule.link_layer, rule.state, rule.pkey, rule.min_rate) == (None, None, None, None):
            return True
        if adapter.elsewhere or (port.number == BARE and self._granted_without_verbs(port)):
            # The host's sysfs no longer shows this port's attributes, so it passes if it was granted.
            return self._holds(port)
        return (
            port.number != BARE
            and (rule.link_layer is None or (port.link_layer or "Unknown") in rule.link_layer)
            and (rule.state is None or port.state in rule.state)
            and (rule.min_rate is None or (port.gbps or 0) >= rule.min_rate)
            and (rule.pkey is None or self._in_partition(port, rule.pkey, rule.full_member))
        )

    def _in_partition(self, port: Port, pkeys: Sequence[int], full_member: bool) -> bool:
        folder = f"{port.adapter.path}/ports/{port.number}/pkeys"
        memberships = (_FULL_MEMBER,) if full_member else (_FULL_MEMBER, 0)
        wanted = {f"{pkey | membership:#06x}" for pkey in pkeys for membership in memberships}
        return any(self.host.sys.text(f"{folder}/{name}") in wanted for name in self.host.sys.names(folder))

    def _partners(self, chosen: Iterable[PortId]) -> dict[PortId, str]:
        return {
            partner: self.cite("failover", f"the partner of {port.label}")
            for port in self.inventory.ports
            if port.id in chosen
            for partner in partners(port, self.host, self.inventory)
            if partner in self.offered.ports
        }

    def nvswitches(self, gpus: int) -> dict[str, str]:
        """The switches of a view with this many GPUs, each with its reason."""
        rule = self.rule.nvswitches
        found = [switch.key for switch in self.inventory.nvswitches]
        if isinstance(rule, tuple):
            for address in rule:
                if address not in found:
                    self._refuse_missing("nvswitches", "NVSwitch", address, found)
            found, why = list(rule), "named in the list"
        elif rule == "auto":
            why = f"auto, with {gpus} GPUs" if gpus > 1 else "auto, and granted a switch"
            found = found if gpus > 1 or self.granted.nvswitches else []
        else:
            found, why = found if rule == "all" else [], rule
        return dict.fromkeys(self.offered.nvswitches.intersection(found), self.cite("nvswitches", why))

    def _channels(self) -> frozenset[int]:
        rule, granted = self.rule.imex_channels, self.granted.imex_channels
        if not isinstance(rule, tuple):
            return {"all": granted.union(self.inventory.imex_channels), "granted": granted}.get(
                rule, frozenset()
            )
        named, known = frozenset[int]().union(*set(rule)), possible_channels(self.inventory)
        if missing := named - known:
            self._refuse_missing(
                "imex_channels",
                "IMEX channel",
                str(min(missing)),
                [f"{min(known)}-{max(known)}"] if known else [],
            )
        return named

    def _why_given(self, key: str, kind: str, answer: sources.Answer[Any]) -> str:
        if answer.doubt:
            self._warn_that_it_keeps(
                key, f"every {kind} that the job may use, not those of {answer.origin}", answer.doubt
            )
            return f"kept, because {answer.doubt}"
        return "" if answer.devices is None else f"given by {answer.origin}"

    def _warn_that_it_keeps(self, key: str, what: str, why: str) -> None:
        self.doubts.setdefault(why, self.cite(key, f"keeps {what}: {why}"))

    def _named_gpus(self, names: Sequence[str]) -> set[str]:
        if self.job.in_view and (indexes := list(filter(None, map(as_range, names)))):
            if len(set().union(*indexes)) + len(names) - len(indexes) != len(self.inventory.gpus):
                self._warn_that_it_keeps(
                    "gpus", "the outer view's GPUs", "the host's indexes cannot be counted in a view"
                )
            return {gpu.key for gpu in self.inventory.gpus}
        found = set()
        for name in names:
            gpus = gpus_named(name, self.inventory)
            if len(gpus) < len(as_range(name) or [name]):
                self._refuse_missing(
                    "gpus", "GPU", name, [_gpu_label(gpu, name) for gpu in self.inventory.gpus]
                )
            found |= {gpu.key for gpu in gpus}
        return found

    def _named_ports(self, names: Sequence[str]) -> set[PortId]:
        found = set()
        for name in names:
            if not (ports := ports_named(name, self.inventory.ports)):
                known = [_port_label(port, name) for port in self.inventory.ports]
                hint = near_match(name, (other for port in self.inventory.ports for other in port.names))
                self._refuse_missing("rdma", "RDMA port", name, known, hint)
            found |= {port.id for port in ports}
        return found

    def _refuse_missing(self, key: str, kind: str, name: str, known: list[str], hint: str = "") -> None:
        if self.strict:
            error = BadInput if known else NoneOnHost
            problem = f"this host has no {kind} {quoted(name)}; it has {listed(known)}{hint}"
            raise error(self.cite(key, problem))


def _within(numa: int | None, nodes: Sequence[range] | None) -> bool:
    """Whether a NUMA node is among `nodes`. A machine with one node reports None, which counts as 0."""
    return nodes is None or any((numa or 0) in numbers for numbers in nodes)


def _has_id(function: Function | None, ids: Sequence[tuple[int, int]] | None) -> bool:
    return ids is None or (function is not None and (function.vendor, function.device) in ids)


def _gpu_label(gpu: Gpu, asked: str) -> str:
    """Return a GPU's names for an error message, with its UUID if the user `asked` by UUID."""
    other = gpu.uuid if asked.startswith("GPU-") else None if gpu.minor is None else f"nvidia{gpu.minor}"
    return f"{gpu.index} ({other}, {gpu.address})" if other else f"{gpu.index} ({gpu.address})"


def _port_label(port: Port, asked: str) -> str:
    others = [netdev.name for netdev in port.netdevs]
    if port.adapter.path and port.adapter.address and "." in asked:
        others = [port.adapter.address]
    return f"{port.label} ({', '.join(others)})" if others else port.label
