"""Slingshot's adapters, which have no ibdev."""

import pytest

from tests.kinds.checks import check_views, rdevs, variables, view_of
from tests.support.mounted import run_argv
from tests.support.policies import one_view
from vsysfs.host.sim import description as d
from vsysfs.policy.selection.grants import nodes_of

#: The driver numbers them against PCI order: GPU 0 is beside cxi1.
ROOTS = (d.Root(0x10, (d.Cassini(), d.AmdGpu())), d.Root(0x50, (d.Cassini(), d.AmdGpu()), numa=1))


@pytest.fixture(scope="module")
def pair(machine):
    return machine(*ROOTS)


def test_views_pass_the_audit_and_replay(pair, tmp_path):
    def decide(host):
        by_node = host.container(one_view(""), rdevs(host, "cxi1"))
        return [by_node, host.view("gpus: [1], rdma: {state: ACTIVE, nearest: 1}"), host.view("rdma: [hsn1]")]

    assert list(map(pair.shown, decide(pair))) == [["cxi1"], [1, "cxi0"], ["cxi1"]]
    assert [node.path for node in nodes_of(decide(pair)[0], pair.inventory)] == ["cxi1"]
    check_views(pair, decide, tmp_path)


def test_a_gpu_whose_link_is_down_borrows_another(machine):
    host = machine(d.Root(0x10, (d.Cassini(down=True), d.AmdGpu())), ROOTS[1])
    assert host.shown(host.view("gpus: [0], rdma: nearest")) == [0, "cxi0"]
    assert host.adapter("cxi0").ports[0].rate == "200 Gb/sec"


@pytest.mark.parametrize(
    ("keys", "top", "shown"),
    [
        ("gpus: [0]", "", [0, "cxi1", "cxi0"]),
        ("gpus: [0]", "limit: {rdma: [cxi1]}", [0, "cxi1"]),
        ("gpus: [0], rdma: none", "", [0]),
        ("gpus: [0], grant: true", "", [0]),
    ],
)
def test_a_view_that_does_not_choose_adapters_keeps_them(pair, keys, top, shown):
    assert pair.shown(pair.view(keys, top)) == shown


def test_a_job_whose_policy_names_only_gpus_keeps_its_fabric(sandbox, pair):
    sandbox.make_nodes(pair.inventory)
    argv = run_argv(sandbox, "gpus: [1]", host=pair.host.folder)
    found = sandbox.run([*argv, "sh", "-c", "ls /dev/cxi*; ls /sys/class/cxi_user"], user=True)
    assert found.stdout.split() == ["/dev/cxi0", "/dev/cxi1", "cxi0", "cxi1"]


def test_slurms_numbers_are_those_of_the_nodes(pair):
    assert pair.shown(pair.view("rdma: {from: slurm}", SLURM_JOB_NICS="1")) == ["cxi1"]


def test_env_speaks_to_libfabric(pair):
    values, warnings = variables(pair, pair.view("gpus: [0], rdma: nearest"))
    assert (values["FI_PROVIDER"], values["FI_CXI_DEVICE_NAME"], warnings) == ("cxi", "cxi1", [])
    assert (values["NCCL_IB_HCA"], "cxi" in values["UCX_NET_DEVICES"]) == ("=none", False)


def test_beside_verbs_adapters(machine):
    host = machine(d.Root(0x10, (d.Cassini(), d.Nic())))
    values, _ = variables(host, host.view("rdma: all"))
    assert values == {"NCCL_IB_HCA": "=mlx5_0:1", "UCX_NET_DEVICES": "mlx5_0:1", "FI_CXI_DEVICE_NAME": "cxi0"}
    view = view_of(host, host.view("rdma: [cxi0]"))
    assert view.listing("dev/infiniband") == view.listing("sys/class/misc") == {}


@pytest.mark.parametrize("gbps", [100, 400])
def test_nearest_trades_neither_kind_of_adapter_for_the_other(machine, gbps):
    host = machine(*ROOTS, d.Root(0x90, (d.Nic(gbps=gbps),)))
    assert host.shown(host.view("gpus: [0], rdma: nearest")) == [0, "cxi1", "mlx5_0"]


def test_a_container_has_its_adapter(serve, pair):
    container = serve(pair).start(devices=["/dev/cxi1"])
    assert container.ls("/sys/class/cxi") == container.ls("/sys/class/cxi_user") == {"cxi1"}
    assert container.sh("ls /dev/cxi*; head /sys/class/cxi/cxi1/device/properties/link") == "/dev/cxi1\n1\n"
    served, polled = container.sh("stat -f -c %t /sys/class/cxi_user /sys/class/cxi_user/cxi1/").split()
    assert polled != served == "65735546"  # FUSE's number


def test_a_job_has_the_nearest_and_keeps_tcp_on_the_others(sandbox, pair):
    sandbox.make_nodes(pair.inventory)
    argv = run_argv(sandbox, "gpus: [1], rdma: nearest", host=pair.host.folder)
    script = "ls /dev/cxi*; ls /sys/class/cxi; ls /sys/class/net"
    found = sandbox.run([*argv, "sh", "-c", script], user=True).stdout.split()
    assert found == ["/dev/cxi0", "cxi0", "hsn0", "hsn1", "lo"]
