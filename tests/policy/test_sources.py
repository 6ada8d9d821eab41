"""`from`, outside a container and in one. On the simulated H100, GPUs 0 to 7 have minors 1 3 5 7 0 2 4 6."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.needs import need_root, need_tool
from tests.support.policies import mlx5, one_view
from vsysfs.host.sim import description as d
from vsysfs.policy.selection import access, renumber

NHD = "sigproc.viasat.io/nhd_gpu_devices."
OPEN_MPI = "OMPI_MCA_btl_openib_if_include"
NETWORKS = "k8s.v1.cni.cncf.io/networks"


@pytest.mark.parametrize(
    ("source", "environ", "expected"),
    [
        (
            "slurm",
            {"SLURM_STEP_GPUS": "2,3", "SLURM_JOB_GPUS": "0,1,2,3", "CUDA_VISIBLE_DEVICES": "0,1"},
            [2, 3],
        ),
        ("slurm", {"SLURM_STEP_GPUS": "", "SLURM_JOB_GPUS": "4-6"}, [4, 5, 6]),
        ("slurm", {"SLURM_STEP_GPUS": "0", "SLURM_JOB_GPUS": "4,5", "CUDA_VISIBLE_DEVICES": "4,5"}, [4, 5]),
        ("slurm", {"SLURM_STEP_GPUS": "0", "SLURM_JOB_GPUS": "4,5", "SLURM_JOB_ID": "7"}, [4, 5]),
        ("slurm", {"CUDA_VISIBLE_DEVICES": "0"}, []),
        ("flux", {"CUDA_VISIBLE_DEVICES": "7,1"}, [1, 7]),
        ("flux", {"CUDA_VISIBLE_DEVICES": "-1"}, []),
        ("flux", {}, []),
        ("env", {"NVIDIA_VISIBLE_DEVICES": "all"}, list(range(8))),
        ("env", {"NVIDIA_VISIBLE_DEVICES": "nvidia.com/gpu=3, 5:1"}, [3, 5]),
        ("env", {"NVIDIA_VISIBLE_DEVICES": "none"}, []),
        ("env", {"NVIDIA_VISIBLE_DEVICES": "1,void"}, []),
        ("nhd", {}, []),
    ],
)
def test_a_job_gets_the_gpus_that_its_source_names_and_else_none(node, source, environ, expected):
    assert node.shown(node.view(f"gpus: {{from: {source}}}", **environ)) == expected


def test_uuids(node):
    names = f"{node.inventory.gpus[6].uuid},MIG-{node.inventory.gpus[1].uuid}/3/0"
    assert node.shown(node.view("gpus: {from: env}", NVIDIA_VISIBLE_DEVICES=names)) == [1, 6]


@pytest.mark.parametrize("value", ["8", "two", "MIG-0a1b2c3d-0000-5000-8000-000000000000"])
def test_a_name_that_cannot_be_placed_costs_the_job_no_gpu(node, value):
    found = node.view("gpus: {from: slurm}", SLURM_JOB_GPUS=value)
    assert node.shown(found) == list(range(8))
    assert found.doubt == (
        "policy.yaml:1: gpus: keeps every GPU that the job may use, not those of SLURM_JOB_GPUS: "
        f"no GPU of this host is known as '{value}'"
    )


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"SLURM_STEP_NICS": "mlx4_3", "SLURM_JOB_NICS": "mlx4_1,mlx4_3", OPEN_MPI: "mlx4_0"}, ["uverbs3"]),
        ({"SLURM_JOB_NICS": "mlx4_1,mlx4_3"}, ["uverbs1", "uverbs3"]),
        ({"SLURM_STEP_NICS": "mlx4_5", "SLURM_JOB_NICS": "mlx4_1", OPEN_MPI: "mlx4_1"}, ["uverbs1"]),
        ({}, []),
    ],
)
def test_slurm_names_adapters_by_their_device_files(node, environ, expected):
    nodes = node.view("rdma: {from: slurm}", **environ).rdma_nodes(node.inventory)
    assert sorted(os.path.basename(one.path) for one in nodes if "uverbs" in one.path) == expected


def test_open_mpis_variable_counts_if_slurm_did_not_set_it(node):
    assert node.shown(node.view("rdma: {from: slurm}", **{OPEN_MPI: "mlx5_3:1"})) == ["mlx5_3"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("3,4", [3]),
        ("0,1", [2, 3]),  # what it was granted outranks numbers that name none of it
        ("none", []),
        ("all", [2, 3]),
        ("void", [2, 3]),
        ("", [2, 3]),
        (None, [2, 3]),
        ("2,MIG-0a1b2c3d-0000-5000-8000-000000000000", [2, 3]),
        pytest.param("2," * 5000, [2, 3], id="too long"),
    ],
)
def test_in_a_container_a_source_only_narrows(node, value, expected):
    env = {} if value is None else {"NVIDIA_VISIBLE_DEVICES": value}
    daemons = {"NVIDIA_VISIBLE_DEVICES": "2"}
    assert (
        node.shown(node.container(one_view("gpus: {from: env}"), node.nodes(2, 3), daemons, env=env))
        == expected
    )


def test_the_sriov_plugins_variables(node):
    def shown(**env):
        return node.shown(
            node.container(one_view("rdma: {from: env}"), node.nodes(*mlx5(10, 11, 12)), env=env)
        )

    ethernet = next(f.address for f in node.inventory.functions.values() if f.pci_class == 0x020000)
    info = json.dumps({"0000:e1:00.4": {}})
    assert shown(PCIDEVICE_A="0000:E1:00.2,0000:0c:00.0", PCIDEVICE_A_INFO=info, PCIDEVICE_B=ethernet) == [
        "mlx5_10"
    ]
    assert shown(PCIDEVICE_B=ethernet) == shown(PCIDEVICE_A="mlx5_1[0]") == shown() == mlx5(10, 11, 12)


def test_a_subfunction_by_its_auxiliary_name(machine):
    host = machine(d.Root(0, (d.Nic("Ethernet", subfunctions=2),)))
    name = host.adapter("mlx5_2").path.split("/")[-3]
    assert name.startswith("mlx5_core.sf.")
    assert host.shown(host.view("rdma: {from: env}", PCIDEVICE_SF=name)) == ["mlx5_2"]


@pytest.mark.parametrize(
    "networks", ["enp225s0f0@enp225s0f0", "default/enp225s0f0", '[{"name": "enp225s0f0", "interface": "a"}]']
)
def test_nhd_names_minors_and_netdevs(node, networks):
    found = node.container(
        one_view("gpus: {from: nhd}, rdma: {from: nhd}, failover: true"),
        node.nodes(*range(8)) | node.all_adapters(),
        annotations={f"{NHD}nvidia0": "3", f"{NHD}nvidia1": "0", NETWORKS: networks},
    )
    assert node.shown(found) == [1, 4, *mlx5(8, 9)]


@pytest.mark.parametrize(
    ("usable", "before", "after"),
    [
        (range(8), {"CUDA_VISIBLE_DEVICES": "3,2"}, {"CUDA_VISIBLE_DEVICES": "1,0"}),
        ((), {"CUDA_VISIBLE_DEVICES": "1, 3,GPU-ab"}, {"CUDA_VISIBLE_DEVICES": "1,GPU-ab"}),
        ((2, 3), {"CUDA_VISIBLE_DEVICES": "0,1"}, {"CUDA_VISIBLE_DEVICES": "0,1"}),
        ((0, 2, 3), {"CUDA_VISIBLE_DEVICES": "0,1,2"}, {"CUDA_VISIBLE_DEVICES": "0,1"}),
        (
            range(8),
            {"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1,2"},
            {"ROCR_VISIBLE_DEVICES": "0,1"},
        ),
        (range(8), {"CUDA_VISIBLE_DEVICES": "0,1"}, {}),
        (range(8), {"CUDA_VISIBLE_DEVICES": "-1"}, {}),
        (range(8), {}, {}),
    ],
)
def test_gpu_numbers_are_made_to_hold_inside_the_view(node, monkeypatch, usable, before, after):
    monkeypatch.setattr(access, "may_use", lambda gpu, _=None: gpu.index in usable or None)
    assert renumber.renumbered(before, node.inventory, node.view("gpus: [2, 3]")).variables == after


def test_slurm_sets_every_vendors_variable_alike(node):
    names = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"]
    after = renumber.renumbered(dict.fromkeys(names, "2,3"), node.inventory, node.view("gpus: [2, 3]"))
    assert (after.variables, after.warning) == (dict.fromkeys(names, "0,1"), "")


@pytest.mark.parametrize(
    ("gpus", "before", "after", "warning"),
    [
        ("1-2", "0,1", "0", "becomes 0, because the view lacks GPU 0"),
        ("1-2", "0.1,2.1", "1.1", "becomes 1.1, because the view lacks GPU 0.1"),
        ("1-2", "{0},2", "1", "becomes 1, because the view lacks GPU {0}"),
        ("0-1", "2,3", None, "names no GPU of the view, and stays as it is; the view numbers its GPUs 0-1"),
        ("none", "9", None, "names no GPU of the view, and stays as it is; the view has none"),
        ("1-2", "2", "1", ""),
        ("1-2", "-1", None, ""),
    ],
)
def test_a_gpu_that_the_command_will_not_get_is_told_once(node, gpus, before, after, warning):
    uuid, names = node.inventory.gpus[0].uuid, ["CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"]
    environ = dict.fromkeys(names, before.format(uuid))
    found = renumber.renumbered(environ, node.inventory, node.view(f"gpus: {gpus}"))
    assert found.variables == (dict.fromkeys(names, after) if after else {})
    assert found.warning == (warning and f"{'='.join(names)}={before} {warning}".format(uuid))


@pytest.mark.parametrize(("minors", "expected"), [([2, 3], [1, 5]), (range(8), [2, 3]), ([], [])])
def test_slurms_device_cgroup_outranks_its_numbers(node, monkeypatch, minors, expected):
    monkeypatch.setattr(access, "may_use", lambda gpu, _=None: gpu.minor in minors)
    assert node.shown(node.view("gpus: {from: slurm}", SLURM_STEP_GPUS="2,3")) == expected


def test_access_narrows_nothing_in_a_container(node):
    policy = one_view("gpus: {from: access}, rdma: {from: access}")
    assert node.shown(node.container(policy, node.nodes(1, "mlx5_4"))) == [1, "mlx5_4"]


ACCESS = """
import json, os, stat, subprocess, sys
from tests.support.policies import Machine
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan

host = open_host(sys.argv[1])
machine = Machine(host, scan(host))
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev"], check=True)
os.umask(0)
for path, mode, rdev in json.loads(sys.argv[2]):
    os.makedirs(os.path.dirname(f"/dev/{path}"), exist_ok=True)
    os.mknod(f"/dev/{path}", stat.S_IFCHR | mode, rdev)
os.setresuid(65534, 0, 0)  # access(2) goes by the real uid
print(json.dumps(machine.shown(machine.view("gpus: {from: access}, rdma: {from: access}"))))
"""


def test_access_is_the_nodes_that_the_caller_may_open(node, request):
    need_root()
    gpus = node.inventory.gpus
    modes = {gpus[0].nodes[0]: 0o600, gpus[1].nodes[0]: 0o666, gpus[2].nodes[0]: 0o644}
    modes |= {other: 0o666 for gpu in gpus for other in gpu.nodes[1:]}
    modes |= {node.adapter("mlx5_0").uverbs: 0o600, node.adapter("mlx5_6").uverbs: 0o666}
    nodes = [(one.path, mode, one.rdev) for one, mode in modes.items()]
    nodes.append((gpus[3].nodes[0].path, 0o666, os.makedev(1, 3)))  # the name alone is not the GPU
    command = [
        need_tool("unshare"),
        "--mount",
        sys.executable,
        "-c",
        ACCESS,
        node.host.folder,
        json.dumps(nodes),
    ]
    assert json.loads(subprocess.check_output(command, cwd=request.config.rootpath)) == [1, "mlx5_6"]
