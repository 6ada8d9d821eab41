"""The variables that point NCCL, RCCL, UCX and libfabric at exactly a view's ports."""

from collections.abc import Mapping, Sequence

from vsysfs.host.gids import Gid
from vsysfs.host.inventory import Inventory, Port
from vsysfs.host.kinds import KIND_NAMED
from vsysfs.host.tree import Host
from vsysfs.policy.file.wording import listed
from vsysfs.policy.selection.adapter_variables import SET_BY_PROLOG, chosen_by_user
from vsysfs.report.devices import Listed, carries_data, id_of, is_bare, note_on
from vsysfs.report.usable_gids import is_roce, usable_gids


def variables_for(host: Host, devices: Sequence[Listed]) -> tuple[dict[str, str], list[str]]:
    """Return the variables for the ports among `devices`, and any warnings."""
    # An accelerator's own adapter is for its own library, which finds it by itself.
    ports = [p for p in devices if isinstance(p, Port) and carries_data(p) and not p.adapter.built_in]
    values, warnings = _for_verbs(host, {id_of(port): port for port in ports if port.adapter.kind == "verbs"})
    if not ports:
        unfit = [f"{p.label} ({note_on(p)})" for p in devices if isinstance(p, Port) and _is_unfit(p)]
        but = f" that carries data, only {listed(unfit, 4)}" if unfit else ""
        warnings = [f"no RDMA port{but}: these variables keep NCCL and UCX to TCP"]
    return values | _for_libfabric(ports), warnings


def task_prolog_lines(variables: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    """Return the lines with which a TaskProlog sets `variables` in a task whose environment is `env`.

    A variable that the job's user has set is left alone. A step also inherits what the prolog set for its
    batch script, which may have other ports, so those values are replaced or unset.
    """
    users = chosen_by_user(env)
    settings = [f"{name}={value}" for name, value in variables.items() if name not in users]
    inherited = [setting.partition("=")[0] for setting in env.get(SET_BY_PROLOG, "").split()]
    stale = [name for name in inherited if name not in users and name not in variables]
    exports = [*settings, f"{SET_BY_PROLOG}={' '.join(settings)}"]
    return [*(f"unset {name}" for name in stale), *(f"export {setting}" for setting in exports)]


def doubt_about(devices: Sequence[Listed], inventory: Inventory) -> str:
    """Return a warning if a port is left out of the variables by a guess, or else ""."""
    has_bridge = any(isinstance(port, Port) and port.adapter.nvlink_bridge for port in devices)
    return inventory.vpd_doubt if has_bridge else ""


def _is_unfit(port: Port) -> bool:
    return not (carries_data(port) or is_bare(port))


def _for_libfabric(ports: Sequence[Port]) -> dict[str, str]:
    """Return the variables that list each provider's adapters, and FI_PROVIDER if one serves them all."""
    providers = {port.adapter.name: KIND_NAMED[port.adapter.kind].provider(port.adapter) for port in ports}
    used = list(dict.fromkeys(providers.values()))
    values = {"FI_PROVIDER": used[0].name} if len(used) == 1 and used[0] else {}
    for provider in filter(None, used):
        values[provider.variable] = ",".join(name for name in providers if providers[name] == provider)
    return values


def _for_verbs(host: Host, ports: Mapping[str, Port]) -> tuple[dict[str, str], list[str]]:
    """Return the variables for NCCL and UCX, and any warnings. RCCL reads NCCL's variables too."""
    if not ports:
        # NCCL uses every port if its variable is unset or empty. UCX must be given the network interfaces,
        # or it loses TCP as well.
        values = {"NCCL_IB_HCA": "=none", "UCX_NET_DEVICES": ",".join(_tcp_devices(host))}
        return values, []
    # Without "=", NCCL takes mlx5_1 to mean mlx5_10 too.
    values = {"NCCL_IB_HCA": "=" + ",".join(ports), "UCX_NET_DEVICES": ",".join(ports)}
    roce = {name: port for name, port in ports.items() if is_roce(host, port)}
    # The libraries skip a port that is down, such as a spare, so the index need not suit that one.
    tables = {name: usable_gids(host, port) for name, port in roce.items() if port.state != "DOWN"}
    index, warnings = _shared_index(tables)
    if index is not None:
        values["NCCL_IB_GID_INDEX"] = str(index)
        if len(roce) == len(ports):  # UCX would apply it to InfiniBand ports as well
            values["UCX_IB_GID_INDEX"] = str(index)
    return values, warnings


def _tcp_devices(host: Host) -> list[str]:
    # Leave out bridges, because UCX cannot use them and would warn of each.
    return sorted({"lo"} | {n for n in host.addressed() if not host.sys.names(f"class/net/{n}/bridge")})


def _shared_index(tables: Mapping[str, Sequence[Gid]]) -> tuple[int | None, list[str]]:
    """Return a GID index that is among the best on every port, if there is one, and any warnings."""
    if lacking := [name for name, gids in tables.items() if not gids]:
        return None, [
            f"no GID index is set: none is usable in this network namespace on {', '.join(lacking)}"
        ]
    if not tables:
        return None, []
    best = {name: {gid.index for gid in gids if gid.rank == gids[0].rank} for name, gids in tables.items()}
    warnings = [
        f"{name} has only a link-local GID: give {gids[0].netdev} an IP address"
        for name, gids in tables.items()
        if gids[0].link_local
    ]
    if shared := set.intersection(*best.values()):
        return min(shared), warnings
    each = ", ".join(f"{name} needs {min(indexes)}" for name, indexes in best.items())
    return None, [*warnings, f"no GID index is set, because none suits every port: {each}"]
