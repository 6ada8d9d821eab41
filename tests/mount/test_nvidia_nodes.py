"""NVIDIA's nodes, which are made on demand, and its files in /proc, under `vsysfs run`."""

import json
import os
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support.mounted import run_argv
from tests.support.needs import captures_dir, need_tool
from tests.support.nvidia import install_modprobe, inventory_of, load_driver, small_host
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for
from vsysfs.host.load import prepare_host
from vsysfs.host.sim import description as d

both = pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
CONTROL = {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}


@pytest.fixture
def host(sandbox):
    """Two GPUs whose driver is loaded, and whose nodes the sandbox does not have yet."""
    folder = small_host(sandbox.folder)
    load_driver(sandbox, folder)
    return folder


@pytest.fixture
def names(host):
    """The nodes of the first GPU and of the second."""
    return [f"nvidia{gpu.minor}" for gpu in inventory_of(host).gpus]


class Job:
    """A shell in a view of the first GPU."""

    def __init__(self, sandbox, host, user=False):
        argv = [*run_argv(sandbox, "gpus: [0], rdma: all", host=host), "sh"]
        self._shell = sandbox.popen(argv, user=user, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def words(self, command):
        print(f"echo $({command})", file=self._shell.stdin, flush=True)
        return self._shell.stdout.readline().split()

    def nodes(self):
        return set(self.words("ls /dev | grep ^nvidia")) - {"nvidia-modeset"}


@both
def test_nodes_that_the_host_gains_reach_the_job_unless_they_are_hidden(sandbox, host, names, user):
    job = Job(sandbox, host, user)
    assert "nvidia-uvm" not in job.nodes()

    inventory = inventory_of(host)
    for node in [*(gpu.nodes[0] for gpu in inventory.gpus), *inventory.control_nodes]:
        sandbox.make_node(f"/dev/{node.path}", node.rdev)
    sandbox.make_node("/dev/nvidia-caps/nvidia-cap1", os.makedev(511, 1))

    wait_for(lambda: job.nodes() == {names[0], "nvidia-caps", *CONTROL}, lambda: str(job.nodes()))
    assert job.words("stat -c %Hr:%Lr /dev/nvidia-uvm /dev/nvidia-caps/*") == ["508:0", "511:1"]


def test_root_makes_the_nodes_that_it_needs_and_no_hidden_one(sandbox, host, names):
    install_modprobe(sandbox)
    job = Job(sandbox, host)
    own, hidden = (name.removeprefix("nvidia") for name in names)

    results = [job.words(f"nvidia-modprobe {words}; echo $?") for words in (f"-c {own}", "-c 255", "-u -c 0")]
    job.words(f"nvidia-modprobe -c {hidden}")

    assert results == [["0"]] * 3
    assert job.nodes() == {names[0], *CONTROL}
    assert sandbox.sh(
        "grep Modify /proc/driver/nvidia/params; ls /dev | grep -c ^nvidia || true"
    ).split() == [*("ModifyDeviceFiles:", "1", "0")]


def test_a_node_that_is_made_for_the_job_has_the_sites_mode(sandbox, host, names):
    params = "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 44\nDeviceFileMode: 432\n"
    (host / "proc/driver/nvidia/params").write_text(params)
    job = Job(sandbox, host)
    assert job.words(f"stat -c %a:%g /dev/nvidiactl /dev/{names[0]}") == ["660:44"] * 2


def test_a_users_job_is_the_first_since_the_boot(sandbox, host, names):
    """Without a view, CUDA would have the setuid program make the nodes."""
    install_modprobe(sandbox)
    sandbox.sh(f"mount --make-rprivate /sys; mount --bind {host}/sys /sys")
    assert Job(sandbox, None, user=True).nodes() == {names[0], *CONTROL}


@pytest.mark.parametrize("made", [0, 1], ids=["no-node", "another-jobs-node"])
def test_a_gpu_whose_node_is_yet_to_be_made_has_its_number(sandbox, host, names, made):
    install_modprobe(sandbox)
    sandbox.sh(f"mount --make-rprivate /sys; mount --bind {host}/sys /sys")
    for gpu in inventory_of(host).gpus[:made]:
        sandbox.make_node(f"/dev/{gpu.nodes[0].path}", gpu.nodes[0].rdev)
    argv = [
        *run_argv(sandbox, "gpus: {from: flux}"),
        "sh",
        "-c",
        "echo $CUDA_VISIBLE_DEVICES /dev/nvidia[0-9]",
    ]

    result = sandbox.run(argv, user=True, env={"CUDA_VISIBLE_DEVICES": "1"})

    assert (result.stdout, result.stderr) == (f"0 /dev/{names[1]}\n", "")


def test_doctor_names_the_nodes_that_are_missing(sandbox, h100):
    def finding(host):
        report = json.loads(sandbox.run([VSYSFS, "doctor", "--json", "--host", host], check=False).stdout)
        [found] = [finding for finding in report["findings"] if finding["check"] == "nvidia"]
        return f"{found['level']}: {found['message']}"

    booted = small_host(sandbox.folder, just_booted=True)
    assert finding(h100).startswith("ok")
    assert finding(booted).startswith("warning: /dev lacks nvidiactl, nvidia-uvm, nvidia-uvm-tools, nvidia0,")
    assert "not loaded" not in finding(booted)
    devices = booted / "proc/devices"
    devices.write_text(devices.read_text().replace("508 nvidia-uvm\n", ""))
    assert "nvidia_uvm is not loaded" in finding(booted)


@both
def test_hwloc_still_knows_a_hidden_gpus_memory(sandbox, user):
    """The CPUs and the NUMA nodes are those of a real POWER9 machine, whose GPUs are nodes 250 to 255."""
    power = prepare_host(str(captures_dir() / "nvidiagpunumanodes.tar.bz2"), sandbox.folder / "power")
    host = small_host(sandbox.folder, *(d.Gpu(memory_node=node) for node in range(250, 256)), d.Gpu())
    load_driver(sandbox, host)

    argv = run_argv(sandbox, "gpus: [0]", host=host)
    # hwloc reads the job's /proc/driver, and the rest from the capture.
    script = f"mount --rbind /proc/driver {power}/proc/driver; HWLOC_FSROOT={power} $0 --disallowed --of xml"
    lstopo = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, need_tool("lstopo-no-graphics")]
    env = {"HWLOC_COMPONENTS": "-x86", "HWLOC_KEEP_NVIDIA_GPU_NUMA_NODES": "1"}

    def gpu_memory(prefix):
        xml = ElementTree.fromstring(sandbox.run([*prefix, *lstopo], user=user, env=env).stdout)
        return sorted(int(o.get("os_index")) for o in xml.iter("object") if o.get("subtype") == "GPUMemory")

    assert gpu_memory(argv) == gpu_memory([]) == list(range(250, 256))
    files = sandbox.run(
        [*argv, "sh", "-c", "cd /proc/driver/nvidia/gpus; echo */*"], user=user
    ).stdout.split()
    addresses = [gpu.address for gpu in inventory_of(host).gpus]
    assert files == [f"{addresses[0]}/information", *(f"{address}/numa_status" for address in addresses[:6])]


@both
def test_a_narrower_run_inside_takes_no_node_from_the_outer_job(sandbox, h100, h100_inventory, user):
    sandbox.make_nodes(h100_inventory)
    outer, inner = (run_argv(sandbox, f"gpus: {gpus}, rdma: nearest", host=h100) for gpus in ([2, 3], [2]))
    look = "echo $(find -L /dev/nvidia[0-9] /dev/dri/render* /dev/infiniband -type c | sort)"
    script = f"{look}; \"$@\" sh -c '{look}'; {look}"

    before, inside, after = sandbox.run(
        [*outer, "sh", "-ec", script, "sh", *inner], user=user
    ).stdout.splitlines()

    assert inside == "/dev/dri/renderD130 /dev/infiniband/rdma_cm /dev/infiniband/uverbs5 /dev/nvidia5"
    assert after == before and len(before.split()) == 7


@both
def test_a_replayed_host_brings_its_driver_to_a_machine_with_none(sandbox, user):
    host = small_host(sandbox.folder)
    own = inventory_of(host).gpus[0]

    job = Job(sandbox, host, user)

    assert {name for name in job.nodes() if "caps" not in name} == {*CONTROL, f"nvidia{own.minor}"}
    assert job.words("ls /proc/driver/nvidia/gpus") == [own.address]
    assert job.words("unshare -Urpf --mount-proc echo nested") == ["nested"]
    assert "nvidia" not in sandbox.sh("ls /dev /proc/driver")
