"""An adapter that the pod's sysfs has and the daemon's lacks, as when dranet has moved it into the pod."""

import contextlib
import dataclasses

import pytest

from tests.guest.hardware import gpu_node, nodes_of
from tests.guest.runc import GuestRunc
from tests.support.containers import vsysfs_hooks
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.oci.container import Container
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.decide import assign_container
from vsysfs.view.view import View


def sysfs_with(folder, present):
    """One machine with two adapters, as a network namespace that holds only the one of them sees it."""
    folder.mkdir()
    roots = tuple(d.Root(0x10 * (n + 1), (d.Nic(elsewhere=n != present),)) for n in range(2))
    build(d.Description(roots), folder)
    return contextlib.closing(open_host(str(folder)))


def test_a_moved_adapter_is_served_from_the_pods_own_sysfs(tmp_path):
    with sysfs_with(tmp_path / "host", 0) as replayed, sysfs_with(tmp_path / "pod", 1) as pod:
        host = dataclasses.replace(replayed, folder=None)  # only a live host is joined with a pod's adapters
        inventory = scan(host)
        assert host.sys.names("class/infiniband") == ["mlx5_0"]
        moved = inventory.adapters[1]
        container = Container("pod", nodes=frozenset({moved.uverbs.rdev, inventory.rdma_cm.rdev}))
        view = View(host, inventory, assign_container(Policy(), container, host, inventory, {}), pod.sys)

        assert set(view.listing("sys/class/infiniband")) == {"mlx5_1"}
        assert set(view.listing("dev/infiniband")) == {"uverbs0", "rdma_cm"}
        assert set(view.listing(f"sys/{moved.path}/ports")) == {"1"}
        assert view.read(f"sys/{moved.path}/ports/1/state") == b"4: ACTIVE\n"
        assert set(view.listing("sys/class/net")) == {"lo", "ibp33s0"}
        assert view.lookup(f"sys/bus/pci/devices/{inventory.adapters[0].address}") is None


@pytest.mark.guest
@pytest.mark.on_request
def test_with_a_real_kernel_in_exclusive_mode(tmp_path):
    """The kernel will not move an rxe device. So the daemon moves away from it, which looks the same."""
    with gpu_node(tmp_path, "6.12") as guest:
        guest.run("rdma system set netns exclusive; ip netns add away")
        assert guest.run("ip netns exec away ls /sys/class/infiniband").stdout == ""
        guest.start("exec ip netns exec away vsysfs serve").wait_for_output(" serves ")

        container = GuestRunc(guest, vsysfs_hooks()).start("pod", nodes_of(guest, "rxe1"))
        assert container.ls("/sys/class/infiniband", "/sys/class/infiniband/rxe1/ports") == [{"rxe1"}, {"1"}]
        assert container.run("ibstat --list_of_cas").stdout.split() == ["rxe1"]
        assert "PORT_ACTIVE" in container.run("ibv_devinfo -d rxe1").stdout
