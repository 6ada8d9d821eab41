"""NVIDIA's nvidia-smi, NVML and libcuda must say the same in a view as in a plain container.

A plain container has the whole /sys, and can open only its own GPUs' nodes.
"""

import sys

import pytest

from tests.nvidia.answers import answers_of, cuda_gpus, differences, running
from tests.support.mounted import run_argv
from vsysfs.verify.program import Job, Question
from vsysfs.verify.programs import nvidia_smi

NEAREST = "rdma: nearest"
#: A host, a job's GPUs, and the other keys of each view of those.
VIEWS = [
    (
        "h100",
        [2, 5],
        [
            NEAREST,
            "rdma: [mlx5_9]",
            "rdma: [mlx5_10, mlx5_16]",
            "rdma: none, nvswitches: none, peer_stubs: true",
        ],
    ),
    ("h100", [7], [NEAREST]),
    ("b200", [1, 6], [NEAREST]),
    ("gb200", [1, 2], [NEAREST]),
    ("gb300", [0, 3], [NEAREST]),
    ("p5", [2, 3], [NEAREST]),
    ("dgx2", [0, 1, 9], [NEAREST, "rdma: all"]),
    ("hyperv", [0, 5], ["rdma: [mlx5_ib0]", "rdma: all"]),
]


@pytest.fixture(autouse=True)
def _all_cpus(sandbox):
    sandbox.sh("umount -Rl /sys/fs/cgroup")  # or NVML keeps only the CPUs that this machine has


def plain_container(host, inventory, gpus):
    """Return what goes before a command to run it with the whole /sys and only these GPUs' nodes."""
    closing = "".join(f"rm /dev/{gpu.node.path}; " for gpu in inventory.gpus if gpu.index not in gpus)
    # The libraries would otherwise make the nodes again.
    closing += "sed 's/Files: 1/Files: 0/' /proc/driver/nvidia/params >/dev/params; "
    closing += "mount --bind /dev/params /proc/driver/nvidia/params; "
    shell = ["/bin/sh", "-ec", f'{closing}exec "$@"', "sh"]
    return [sys.executable, "-m", "vsysfs.verify.whole_host", host, *shell]


@pytest.mark.parametrize(("name", "gpus", "views"), VIEWS, ids=[f"{v[0]}-{len(v[1])}" for v in VIEWS])
def test_a_view_answers_as_a_plain_container(sandbox, install, name, gpus, views):
    host, inventory, env = install(name)
    gpu_addresses = {gpu.address for gpu in inventory.gpus}
    topology = name != "gb300"  # there `nvidia-smi topo` fails on the smi adapters, with no view too
    with running(sandbox, plain_container(host, inventory, gpus), env) as run:
        plain = answers_of(run, inventory, topology)
        assert cuda_gpus(run, inventory) == gpus

    for keys in views:
        with running(sandbox, run_argv(sandbox, f"gpus: {gpus}, {keys}", host=host), env) as run:
            viewed = answers_of(run, inventory, topology)
        assert differences(plain, viewed) == [], keys
        adapters = {device for question in viewed for device in question.devices} - gpu_addresses
        assert bool(adapters) == (topology and name != "p5" and "rdma: none" not in keys)  # it knows no EFA


def test_renumbered_gpus_are_the_ones_that_the_job_was_given(sandbox, install):
    host, inventory, env = install("h100")
    sandbox.make_nodes(inventory)  # the job's numbers count the nodes that it has before its view
    prefix = run_argv(sandbox, "gpus: [1, 2, 5], rdma: nearest", host=host)
    with running(sandbox, prefix, env | {"CUDA_VISIBLE_DEVICES": "5,2"}) as run:
        assert run(["printenv", "CUDA_VISIBLE_DEVICES"], {}).output == "2,1\n"
        assert cuda_gpus(run, inventory) == [5, 2]


@pytest.mark.parametrize("name", ["gb200", "gb300"])
def test_hidden_gpus_memory_is_not_taken_for_the_cpus(sandbox, install, name):
    """On Grace each GPU's memory is a NUMA node, which stays in /sys when the GPU is hidden."""
    host, inventory, env = install(name)
    gpu = inventory.gpus[1]
    with running(sandbox, run_argv(sandbox, "gpus: [1], rdma: none", host=host), env) as run:
        facts = nvidia_smi.ask_topology(run, Job(inventory))
    own = (host / "proc" / gpu.proc_folder / "numa_status").read_text().split()[1]
    said = {what: facts[Question(what, (gpu.address,), True)] for what in ("NUMA Affinity", "GPU NUMA ID")}
    assert said == {"NUMA Affinity": "0", "GPU NUMA ID": own}
