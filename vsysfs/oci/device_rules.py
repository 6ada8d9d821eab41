"""Finds the bind-mounted device nodes that a container's device cgroup does not let it open.

Binding /dev/infiniband brings every node into a container. The device rules in its config say which of them
it was really given.
"""

import os
from collections.abc import Sequence, Set
from pathlib import Path

from vsysfs.base.nodes import majors_of
from vsysfs.base.processes import stat_of
from vsysfs.base.runtime_dir import in_user_namespace
from vsysfs.oci.container import Config
from vsysfs.oci.hook_entry import is_ours

#: NVIDIA's runtime adds this hook after NRI has seen the config, so under NRI any container may have it.
NVIDIA_HOOK = {"path": "nvidia-container-runtime-hook"}


def rules_of(config: Config) -> Sequence[Config]:
    return ((config.get("linux") or {}).get("resources") or {}).get("devices") or ()


def allows(rules: Sequence[Config], major: int | None, minor: int | None) -> bool | None:
    """Return whether the rules let a character node be read or written, or None if they do not settle it.

    If `major` and `minor` are None, only the rules that apply to every node count.
    """
    verdicts = {}
    for rule in rules:
        fits = rule.get("major") in (None, -1, major) and rule.get("minor") in (None, -1, minor)
        if fits and rule.get("type") in (None, "", "a", "c"):
            verdicts.update(
                dict.fromkeys(set(rule.get("access") or "rw") & {"r", "w"}, bool(rule.get("allow")))
            )
    if any(verdicts.values()):
        return True
    return False if len(verdicts) == 2 else None


def forbidden_nodes(config: Config, bound: Set[int], pid: int) -> tuple[set[int], str]:
    """Return the `bound` nodes that the container surely cannot open, and a warning about doubtful ones."""
    rules = rules_of(config)
    denied = {rdev for rdev in bound if allows(rules, os.major(rdev), os.minor(rdev)) is False}
    if not denied or not _is_enforced(pid):
        return set(), ""
    doubt = ""
    hooks = config.get("hooks") or {}
    for hook in (*(hooks.get("prestart") or ()), *(hooks.get("createRuntime") or ())):
        if is_ours(hook) or "libnetwork-setkey" in (hook.get("args") or ()):  # Docker's, for the network
            continue
        # A hook may write rules straight into the cgroup. NVIDIA's does, for its own nodes.
        name = os.path.basename(hook.get("path", ""))
        majors = majors_of("nvidia") if name.startswith("nvidia-") else None
        if spared := {rdev for rdev in denied if majors is None or os.major(rdev) in majors}:
            denied -= spared
            doubt = f"keeps bound nodes that its device rules forbid: the hook {name} may allow them"
    return denied, doubt


def _is_enforced(pid: int) -> bool:
    """Return whether the container's device rules are in force.

    Only the machine's root can limit devices, and only in a cgroup that was made for the container.
    """
    if os.geteuid() != 0 or in_user_namespace():
        return False
    try:
        parent = stat_of(pid).parent
        return Path(f"/proc/{pid}/cgroup").read_bytes() != Path(f"/proc/{parent}/cgroup").read_bytes()
    except OSError:
        return False
