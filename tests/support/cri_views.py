"""What a pod sees, in the words of the simulated 8-GPU host."""

from typing import NamedTuple

from tests.support.containerd import NRI_SOCKET
from tests.support.daemon import Daemon
from tests.support.wait import wait_for

GPU_BY_MINOR = {
    minor: f"0000:{bus}:00.0"
    for minor, bus in zip(
        (1, 3, 5, 7, 0, 2, 4, 6), ["0f", "2d", "44", "5b", "89", "a8", "c0", "d8"], strict=True
    )
}

#: One line for each field of `Seen`.
LOOK = """
    echo $(ls /sys/bus/pci/drivers/nvidia 2>/dev/null | grep ^0000:)
    echo $(ls /sys/class/infiniband 2>/dev/null)
    echo $(ls /dev/infiniband 2>/dev/null)
"""


class Seen(NamedTuple):
    gpus: set
    adapters: set
    rdma_nodes: set

    @classmethod
    def parse(cls, output):
        return cls(*(set(line.split()) for line in output.splitlines()))


def seen_by(container):
    return Seen.parse(container.sh(LOOK))


def seen_at_start(container):
    """For a container that was made with `first=LOOK`."""
    return Seen.parse(container.first_output())


def view_of(minors=(), adapters=()):
    """What a pod with these GPUs and these `mlx5_N` should see. Nodes are numbered apart from adapters."""
    nodes = {f"uverbs{2 * n + 1 if n < 9 else 2 * n - 18}" for n in adapters} | (
        {"rdma_cm"} if adapters else set()
    )
    return Seen({GPU_BY_MINOR[minor] for minor in minors}, {f"mlx5_{n}" for n in adapters}, nodes)


def nodes_for(minors=(), adapters=()):
    """What a device plugin would hand kubelet for them."""
    rdma = [f"/dev/infiniband/{name}" for name in view_of(adapters=adapters).rdma_nodes]
    return [*(f"/dev/nvidia{minor}" for minor in minors), *rdma]


def has_view(container):
    """Whether any of its /sys is served by vsysfs."""
    return " - fuse" in container.sh("cat /proc/self/mountinfo")


def nri_daemon(sandbox, *args, **options):
    daemon = Daemon(sandbox, "--nri", "--nri-socket", NRI_SOCKET, *args, **options)
    wait_for_nri(daemon)
    return daemon


def wait_for_nri(daemon, times=1):
    wait_for(lambda: daemon.log.count("through NRI") >= times, lambda: f"NRI:\n{daemon.log}")
