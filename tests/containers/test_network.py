"""class/net in a container: its own interfaces, and the netdevs of its ports."""

import pytest

from tests.containers.rig import CRUN, PODMAN, ROOTLESS_PODMAN, ROOTLESS_RUNC, RUNC, on


@on(RUNC, CRUN, ROOTLESS_RUNC, PODMAN, ROOTLESS_PODMAN)
def test_an_interface_that_moves_in_shows_at_once_and_only_there(sandbox, engine, serve, devices):
    serve()
    container, neighbour = engine.start(devices=devices.nodes(rdma=["mlx5_1"])), engine.start()
    # Both answers are now in the kernel's cache, if anything lets them be.
    assert container.ls("/sys/class/net") == {"lo", "ibp42s0"}
    assert container.exec(["test", "-e", "/sys/class/net/net1"], check=False).returncode == 1

    sandbox.sh(f"ip link add outer type veth peer net1 mtu 4000; ip link set net1 netns {container.pid}")

    assert container.ls("/sys/class/net") == {"lo", "ibp42s0", "net1"}
    assert container.sh("cat /sys/class/net/net1/mtu") == "4000\n"
    assert neighbour.ls("/sys/class/net") == {"lo"}

    sandbox.sh("ip link delete outer")
    assert container.ls("/sys/class/net") == {"lo", "ibp42s0"}
    assert container.exec(["test", "-e", "/sys/class/net/net1"], check=False).returncode == 1


def test_a_ports_netdev_leads_to_its_function_unless_the_container_has_the_name(
    sandbox, engine, serve, devices
):
    serve()
    container = engine.start(devices=devices.nodes(rdma=["mlx5_1"]))
    assert container.sh("realpath /sys/class/net/ibp42s0/device").endswith("/0000:2a:00.0\n")

    sandbox.sh(f"ip link add outer type veth peer ibp42s0 netns {container.pid}")

    assert container.sh("realpath /sys/class/net/ibp42s0") == "/sys/devices/virtual/net/ibp42s0\n"


@pytest.mark.parametrize("host_network", [False, True])
def test_on_the_live_host_the_interfaces_are_those_without_vsysfs(
    sandbox, engine, make_engine, serve, host_network
):
    sandbox.sh("mount -t sysfs sysfs /sys; mount -t cgroup2 cgroup2 /sys/fs/cgroup")
    sandbox.sh("ip link add left type veth peer right")
    serve(host=None)
    wired, plain = (e.start(host_network=host_network) for e in (engine, make_engine({})))

    assert wired.ls("/sys/class/net") == plain.ls("/sys/class/net")
    assert ("left" in wired.ls("/sys/class/net")) == host_network
