"""AMD's GPUs: partitions, KFD's topology, and the real rocm-smi."""

import errno
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.engines.machine import lab_program
from tests.kinds.checks import check_views, rdevs, variables, view_of
from tests.nvidia.answers import running
from tests.support.audit import audit, snapshot_of_view
from tests.support.mounted import run_argv
from tests.support.needs import topologies_dir
from tests.support.policies import Machine, one_view
from tests.support.wait import wait_for
from vsysfs.host.kinds.amd import KFD, KFD_NODES, KFD_PROCESSES
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.named import NAMED
from vsysfs.host.tree import Host, Tree
from vsysfs.policy.selection.grants import nodes_of
from vsysfs.policy.selection.renumber import renumbered
from vsysfs.verify.program import Job
from vsysfs.verify.programs import rocm_smi

ROCR = "ROCR_VISIBLE_DEVICES"
NEAREST = one_view("rdma: nearest")
#: KFD has the second GPU first: nodes 2 and 3 (renderD128, 129), and then nodes 4 to 7 (renderD136 to 139).
ROOTS = (
    d.Root(0x10, (d.Switch((d.AmdGpu(4, probed=1), d.Nic("Ethernet", addressed=True))),)),
    d.Root(0x90, (d.Switch((d.AmdGpu(2), d.Nic("Ethernet", addressed=True))),), numa=1),
)
FIRST, SECOND = "0000:13:00.0", "0000:93:00.0"


@pytest.fixture(scope="module")
def pair(machine):
    return machine(*ROOTS)


@pytest.fixture(scope="module")
def mi300x(machine):
    return machine(description=NAMED["mi300x"])


@pytest.fixture(scope="module")
def real_kfd(machine):
    """The simulated MI300X node, with the KFD topology of a real one in place of its own."""

    def graft(folder):
        shutil.rmtree(folder / f"sys/{KFD}/topology")
        with tarfile.open(topologies_dir() / "rocm-kfd-mi308.tar.xz") as archive:
            for member in archive:
                path = folder / f"sys/{KFD}" / member.name.partition("/")[2]
                if member.isdir():
                    path.mkdir(exist_ok=True)
                else:
                    path.write_bytes(archive.extractfile(member).read())
                path.chmod(0o755 if member.isdir() else 0o444)

    return machine(description=NAMED["mi300x"], edit=graft)


def readable_nodes(view):
    """The numbers of KFD's nodes that read. All others must give EPERM."""
    found = []
    for number in sorted(view.listing(f"sys/{KFD_NODES}"), key=int):
        try:
            view.read(f"sys/{KFD_NODES}/{number}/properties")
            found.append(int(number))
        except OSError as error:
            assert error.errno == errno.EPERM
    return found


def render_nodes(view):
    return [name for name in view.listing("sys/class/drm") if name.startswith("renderD")]


def one_partition(machine, *nodes):
    return machine.container(NEAREST, rdevs(machine, "kfd", *nodes) | machine.all_adapters())


def test_a_gpu_comes_with_its_partitions_and_no_others(pair):
    assignment = pair.view("gpus: [0], rdma: nearest")
    view = view_of(pair, assignment)
    assert pair.shown(assignment) == [0, "mlx5_0"]
    assert list(view.listing(f"sys/{KFD_NODES}")) == [str(number) for number in range(8)]
    assert readable_nodes(view) == [0, 1, 4, 5, 6, 7]
    assert render_nodes(view) == [f"renderD{minor}" for minor in range(136, 140)]
    assert list(view.listing("sys/bus/platform/devices")) == [f"amdgpu_xcp_{n}" for n in (7, 8, 9)]
    granted = {node.path for node in nodes_of(assignment, pair.inventory)}
    assert {"kfd", "dri/renderD136", "dri/renderD139", "dri/card11"} <= granted
    assert "dri/renderD140" not in granted
    assert SECOND in view.explain(f"sys/{KFD_NODES}/2/io_links/0/properties").reason


@pytest.mark.parametrize(
    ("nodes", "minors", "numbers"),
    [
        (["dri/renderD138"], [138], [6]),
        (["dri/renderD136"], [136], [4]),
        (["dri/renderD137", "dri/renderD139"], [137, 139], [5, 7]),
        (["dri/renderD138", "dri/card8"], [138], [6]),  # the first partition's card grants no compute
        (["dri/card9"], [137], [5]),
    ],
)
def test_a_partition_brings_its_gpu_and_not_its_siblings(pair, nodes, minors, numbers):
    assignment = one_partition(pair, *nodes)
    view = view_of(pair, assignment)
    assert pair.shown(assignment) == [0, "mlx5_0"]
    assert render_nodes(view) == [f"renderD{minor}" for minor in minors]
    assert readable_nodes(view) == [0, 1, *numbers]
    assert view.read(f"sys/{pair.inventory.gpus[0].function.path}/current_compute_partition") == b"QPX\n"


def test_kfd_alone_and_an_unused_partition_grant_nothing(pair):
    assignment = pair.container(NEAREST, rdevs(pair, "kfd", "dri/renderD143"))
    assert pair.shown(assignment) == []
    assert readable_nodes(view_of(pair, assignment)) == [0, 1]


def test_the_hives_id_outlasts_its_first_gpu(pair):
    hive = f"{pair.inventory.gpus[0].function.path}/xgmi_hive_info"
    view = view_of(pair, pair.view("gpus: [0]"))
    assert list(view.listing(f"sys/{hive}")) == ["xgmi_hive_id"]
    assert (
        view.read(f"sys/{hive}/xgmi_hive_id")
        == Path(pair.host.folder, "sys", hive, "xgmi_hive_id").read_bytes()
    )
    assert view_of(pair, pair.view("gpus: all")).lookup(f"sys/{hive}").data.endswith(b"/xgmi_hive_info")


def test_processes_show_only_as_far_as_they_use_the_views_gpus(machine):
    host = machine(*ROOTS)
    ours, theirs = (gpu.partitions[0].gpu_id for gpu in host.inventory.gpus)
    processes = Path(host.host.folder, "sys", KFD_PROCESSES)
    for pid, ids in (("10", [ours]), ("11", [theirs]), ("12", [theirs, ours])):
        for queue, gpu_id in enumerate(ids):
            for name in ("pasid", f"vram_{gpu_id}", f"stats_{gpu_id}/evicted_ms", f"queues/{queue}/gpuid"):
                (processes / pid / name).parent.mkdir(parents=True, exist_ok=True)
                (processes / pid / name).write_text(f"{gpu_id}\n")
    view = view_of(host, host.view("gpus: [0]"))
    assert list(view.listing(f"sys/{KFD_PROCESSES}")) == ["10", "12"]
    assert list(view.listing(f"sys/{KFD_PROCESSES}/12")) == [
        "pasid",
        "queues",
        f"stats_{ours}",
        f"vram_{ours}",
    ]
    assert list(view.listing(f"sys/{KFD_PROCESSES}/12/queues")) == ["1"]
    assert not any(view.verdict(f"sys/{KFD_PROCESSES}/{pid}").stable for pid in ("10", "11", "13"))


@pytest.mark.parametrize("mode", ["auto", "always", "never"])
def test_amd_gets_no_peer_memory_of_nvidias(pair, mode):
    view = view_of(pair, pair.view(f"gpus: [0], peermem: {mode}"))
    assert list(view.listing("sys/kernel/mm/memory_peers")) == ([] if mode == "never" else ["amdkfd"])
    assert view.lookup("sys/module/nvidia_peermem") is None


def test_beside_nvidias_gpus_only_they_get_it(machine):
    host = machine(d.Root(0, (d.AmdGpu(), d.Gpu())))
    for index, expected in enumerate((["amdkfd"], ["amdkfd", "nv_mem", "nv_mem_nc"])):
        assert (
            list(view_of(host, host.view(f"gpus: [{index}]")).listing("sys/kernel/mm/memory_peers"))
            == expected
        )


@pytest.mark.parametrize(
    ("gpus", "before", "after", "warning"),
    [
        ("[0]", {ROCR: "2,3,4,5"}, {ROCR: "0,1,2,3"}, ""),
        ("[0]", {ROCR: "5,3", "HIP_VISIBLE_DEVICES": "1"}, {ROCR: "3,1"}, ""),
        ("[0]", {"HIP_VISIBLE_DEVICES": "4"}, {"HIP_VISIBLE_DEVICES": "2"}, ""),
        ("[0]", {"CUDA_VISIBLE_DEVICES": "4"}, {"CUDA_VISIBLE_DEVICES": "2"}, ""),
        ("[1]", {ROCR: "1,2"}, {ROCR: "1"}, "lacks GPU 2"),
        ("all", {ROCR: "5,0"}, {ROCR: "5,0"}, ""),
    ],
)
def test_variables_count_partitions_in_kfds_order(pair, gpus, before, after, warning):
    found = renumbered(before, pair.inventory, pair.view(f"gpus: {gpus}"))
    assert found.variables == after
    assert warning in found.warning and bool(warning) == bool(found.warning)


def test_a_gpu_goes_by_rocrs_uuid(pair):
    first, second = (gpu.uuid for gpu in pair.inventory.gpus)
    assignment = pair.view(f"gpus: [{second}]")
    assert pair.shown(assignment) == [1]
    assert renumbered({ROCR: f"{first},{second}"}, pair.inventory, assignment).variables == {ROCR: second}


@pytest.mark.parametrize(
    ("source", "environ", "gpus", "inside"),
    [
        ("flux", {"CUDA_VISIBLE_DEVICES": "3"}, [0], "1"),
        ("slurm", {"SLURM_JOB_GPUS": "1", ROCR: "1"}, [1], "1"),
        ("slurm", {"SLURM_JOB_GPUS": "1"}, [0, 1], None),  # a GPU, or a partition?
    ],
)
def test_a_job_keeps_the_partitions_that_rocm_would_have_used(pair, source, environ, gpus, inside):
    found = pair.view(f"gpus: {{from: {source}}}", **environ)
    assert (pair.shown(found), "their partitions" in found.doubt) == (gpus, inside is None)
    assert list(renumbered(environ, pair.inventory, found).variables.values()) == [inside] * bool(inside)


def test_whole_gpus_are_counted_in_kfds_order_too(machine):
    host, environ = machine(d.Root(0, (d.AmdGpu(probed=1), d.AmdGpu()))), {"SLURM_JOB_GPUS": "1", ROCR: "1"}
    found = host.view("gpus: {from: slurm}", **environ)
    assert (host.shown(found), renumbered(environ, host.inventory, found).variables) == ([0], {ROCR: "0"})


def test_a_scan_under_a_device_cgroup_finds_the_jobs_partition(pair):
    denied = {f"{KFD_NODES}/{number}/properties": errno.EPERM for number in (2, 3, 4, 5, 7)}
    sys_tree = Tree(pair.host.sys.fd, denied, replayed=True)
    host = Host(sys_tree, pair.host.proc, pair.host.folder, pair.host.dev_nodes, pair.host.addressed)
    job = Machine(host, scan(host))
    assert render_nodes(view_of(job, one_partition(job, "dri/renderD138"))) == ["renderD138"]


def test_rccl_gets_its_ports_and_gid(pair):
    values, _ = variables(pair, pair.view("gpus: [1], rdma: nearest"))
    assert (values["NCCL_IB_HCA"], values["NCCL_IB_GID_INDEX"]) == ("=mlx5_1:1", "3")


def test_views_pass_the_audit_and_replay_without_serial_numbers(mi300x, tmp_path):
    def decide(host):
        nodes = rdevs(host, "kfd", "dri/renderD138", *(f"dri/renderD{n}" for n in range(168, 172)))
        return [host.container(NEAREST, nodes | host.all_adapters())]

    assert mi300x.shown(decide(mi300x)[0]) == [1, 5, "mlx5_1", "mlx5_5"]
    archive = check_views(mi300x, decide, tmp_path)
    serials = re.findall(r"(?:unique|hive)_id (\d+)", mi300x.host.sys.text(f"{KFD_NODES}/2/properties"))
    assert len(serials) == 2
    assert [serial for serial in serials if serial.encode() in archive.read_bytes()] == []


def test_the_audit_finds_a_readable_node_and_a_sibling(pair):
    assignment = one_partition(pair, "dri/renderD138")
    seen = snapshot_of_view(view_of(pair, assignment))
    whole = snapshot_of_view(view_of(pair, pair.view("gpus: all")))
    for path, fault in [
        (f"sys/{KFD_NODES}/2/properties", "KFD tells of"),
        (f"sys/{KFD_NODES}/2/gpu_id", "in part"),
        ("sys/devices/platform/amdgpu_xcp_7/drm/renderD137", "renderD137 shows"),
    ]:
        [found] = audit(seen | {path: whole[path]}, pair.inventory, assignment, pair.host.addressed())
        assert fault in found


def test_the_simulated_node_is_wired_as_the_real_one(mi300x, real_kfd):
    def shape(host):
        return {gpu.address: [(p.key, p.rank) for p in gpu.partitions] for gpu in host.inventory.gpus}

    assert shape(mi300x) == shape(real_kfd)
    assert [len(partitions) for partitions in shape(real_kfd).values()] == [4] * 8


@pytest.fixture
def buses(real_kfd, monkeypatch):
    """Gives the address of each GPU or partition that rocm-smi finds, where `run` runs it."""
    monkeypatch.setenv("PATH", str(Path(lab_program("rocm", "bin/rocm-smi")).parent), prepend=":")

    def ask(run):
        facts = rocm_smi.ask(run, Job(real_kfd.inventory))
        return [bus.lower() for question, bus in facts.items() if question.what.startswith("PCI Bus")]

    return ask


def test_rocm_smi_lists_just_the_views_gpu(sandbox, real_kfd, buses):
    sandbox.make_nodes(real_kfd.inventory)
    argv = run_argv(sandbox, "gpus: [2], rdma: nearest", host=real_kfd.host.folder)
    with running(sandbox, argv, {ROCR: "8,9,10,11"}) as run:
        assert buses(run) == [f"0000:a4:00.{partition}" for partition in range(4)]
        seen = run(["sh", "-c", f"echo ${ROCR} /dev/kfd /dev/dri/render*"], {}).output
    assert seen.split() == ["0,1,2,3", "/dev/kfd", *(f"/dev/dri/renderD{n}" for n in range(144, 148))]


def test_rocm_smi_lists_just_the_partition_that_a_job_may_open(sandbox, real_kfd, buses):
    sandbox.make_nodes(real_kfd.inventory)
    sandbox.sh("chmod 600 /dev/dri/renderD*; chmod 666 /dev/dri/renderD170")
    argv = run_argv(sandbox, "gpus: {from: access}", host=real_kfd.host.folder)
    with running(sandbox, argv, {}, user=True) as run:
        assert buses(run) == ["0001:81:00.2"]


def test_a_container_with_one_partition(serve, pair):
    adapters = [f"/dev/{adapter.uverbs.path}" for adapter in pair.inventory.adapters]
    runc = serve(pair, "views: [{name: near, match: {}, rdma: nearest}]")
    container = runc.start(devices=["/dev/kfd", "/dev/dri/renderD138", *adapters])
    assert container.ls("/sys/bus/pci/devices") & {FIRST, SECOND} == {FIRST}
    assert container.ls("/sys/class/infiniband") == {"mlx5_0"}
    assert container.ls("/sys/class/drm") == {"card10", "renderD138"}
    assert container.ls("/sys/devices/platform") == {"amdgpu_xcp_8"}
    assert container.sh("ls /dev/kfd /dev/dri/*").split() == ["/dev/dri/renderD138", "/dev/kfd"]
    assert container.sh(f"head /sys/{KFD_NODES}/6/gpu_id; head /sys/class/drm/renderD138/dev").split() == [
        str(pair.inventory.gpus[0].partitions[2].gpu_id),
        "226:138",
    ]
    assert "not permitted" in container.sh(f"dd if=/sys/{KFD_NODES}/5/gpu_id 2>&1 || true")
    assert container.sh(f"head /sys/bus/pci/devices/{FIRST}/xgmi_hive_info/xgmi_hive_id").strip().isdigit()


def test_what_differs_is_served_even_if_no_function_is_hidden(serve, machine):
    def add_process(folder):
        for name in ("vram_11402", "vram_12103"):  # of the two partitions
            (folder / f"sys/{KFD_PROCESSES}/7").mkdir(exist_ok=True)
            (folder / f"sys/{KFD_PROCESSES}/7/{name}").write_text("0\n")

    runc = serve(
        machine(d.Root(0, (d.AmdGpu(2),)), edit=add_process), "views: [{name: v, match: {}, peermem: never}]"
    )
    container = runc.start(devices=["/dev/kfd", "/dev/dri/renderD129"])
    assert container.ls("/sys/bus/pci/devices/0000:01:00.0/drm") == set()
    assert container.ls("/sys/dev/char") & {"226:128", "226:129"} == {"226:129"}
    assert container.ls(f"/sys/{KFD_PROCESSES}/7") == {"vram_12103"}
    assert container.ls("/sys/kernel/mm/memory_peers") == set()
    assert "not permitted" in container.sh(f"dd if=/sys/{KFD_NODES}/2/gpu_id 2>&1 || true")


def test_views_follow_when_kfd_numbers_its_nodes_anew(serve, machine):
    host = machine(*ROOTS)
    runc = serve(host)
    early = runc.start(devices=["/dev/kfd", "/dev/dri/renderD138"])
    minors = f"cd /sys/{KFD_NODES}; grep 'render_minor [1-9]' */properties || true"
    assert early.sh(minors) == "6/properties:drm_render_minor 138\n"

    nodes = Path(host.host.folder, "sys", KFD_NODES)
    shutil.rmtree(nodes / "3")  # the other GPU becomes one partition
    for number in range(4, 8):
        (nodes / str(number)).rename(nodes / str(number - 1))
    (nodes.parent / "generation_id").write_text("99\n")

    late = runc.start(devices=["/dev/kfd", "/dev/dri/renderD139"])
    assert late.sh(minors) == "6/properties:drm_render_minor 139\n"
    wait_for(lambda: early.sh(minors) == "5/properties:drm_render_minor 138\n", "the first view to follow")
