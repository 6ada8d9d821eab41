"""What the hook does when a container did not get its view."""

import os
from typing import Any

from vsysfs.base.errors import Failure
from vsysfs.base.nodes import managed_majors
from vsysfs.base.text import printable, say
from vsysfs.oci import spec
from vsysfs.oci.config_file import read_config


def without_view(state: dict[str, Any], config_fd: int, reply: dict[str, Any], on_error: str) -> int:
    """Decide whether a container that got no view may start, and return the hook's exit code.

    A node must be able to boot and be repaired without the daemon. So a container starts anyway if it is
    privileged or has no GPU or RDMA device, unless the daemon has ruled that out.
    """
    try:
        title, managed = _inspect(state, config_fd)
    except (Failure, OSError):
        title, managed = state["id"], True  # we cannot tell, so assume that it has such a device
    # The daemon sets `final` if the policy refused the container, or if it may have half a view. The key is
    # absent if no daemon answered.
    if reply.get("final") or (managed and on_error == "fail"):
        remedy = "" if "final" in reply else "; start `vsysfs serve`, or give the hook --on-error skip"
        say(f"container {title} cannot start: {reply['error']}{remedy}")
        return 1
    return start_unfiltered(title, reply["error"])


def _inspect(state: dict[str, Any], config_fd: int) -> tuple[str, bool]:
    """Return the container's title, and whether it has a device that a view would manage."""
    config = read_config(config_fd, limited=False)
    try:
        container = spec.container_at_hook(state["id"], config, state["bundle"], state["pid"])
        nodes = container.nodes
    except spec.OutOfReach:
        container = spec.container_from_config(state["id"], config, None)
        nodes = container.nodes | spec.bound_nodes(config)
    majors = managed_majors()
    return container.title, any(os.major(rdev) in majors for rdev in nodes) and not container.privileged


def start_unfiltered(title: str, cause: str) -> int:
    """Warn that a container starts without a view, and return the exit code that lets it start."""
    warning = f"container {title} starts with an unfiltered /sys: {cause}"
    say(f"warning: {warning}")
    # Runtimes drop the output of a hook that succeeds, so the warning also goes to the system log.
    import syslog

    syslog.openlog("vsysfs-hook")
    syslog.syslog(syslog.LOG_WARNING, printable(warning))
    return 0
