"""`vsysfs verify` with the programs that read only /sys: its views, its report and its exit code."""

import json
import os
import re
import signal
import socket
import subprocess
import tarfile
from contextlib import closing

import pytest

from tests.containers.rig import LiveFunctions
from tests.support.guests import topology_file
from tests.support.mounted import processes, write_policy
from tests.support.needs import need_tool
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for
from tests.verify.command import beside_cpus, breaking, serving, verified, with_value
from vsysfs.host.files import open_host
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.verify.compare import contrast
from vsysfs.verify.program import Result
from vsysfs.verify.report import Check, Report
from vsysfs.verify.save import save_report

READERS = ["lstopo", "lspci", "libudev", "/sys"]
ONE_GPU = "gpus: [0], rdma: nearest"


@pytest.fixture(autouse=True)
def _tools():
    for name in ("lstopo-no-graphics", "lspci", "ibv_devinfo", "ucx_info", "fi_info"):
        need_tool(name)


def views_of(found):
    return {view["name"]: view["devices"] for view in found.report["views"]}


@pytest.mark.parametrize(
    ("name", "user"), [(None, True), pytest.param("h100", False, marks=pytest.mark.on_request)]
)
def test_a_simulated_host_passes_and_the_table_says_what_was_skipped(sandbox, host, name, user):
    done = sandbox.run([VSYSFS, "verify", "--host", name or host], user=user, timeout=280)

    *table, last = done.stdout.splitlines()
    rows = [line.split() for line in table]
    assert [line.partition(":")[0] for line in table if line[:1].isalpha()] == [
        *("one GPU", "two GPUs", "all GPUs", "no device", "In every view")
    ]
    assert [row[0] for row in rows if row[1:2] == ["same"]] == READERS * 4
    assert ["nvidia-smi", "-L", "skipped", "nvidia-smi", "is", "not", "in", "PATH"] in rows
    assert "ibv_devinfo skipped without a view too," in " ".join(done.stdout.split())
    assert last.startswith(
        "Proved the same in 4 views as without: lstopo, lspci, libudev, /sys. Not proved: "
    )
    assert "nvidia-smi -L, " in last and "as the host is replayed" in last
    assert "two GPUs" in done.stderr
    assert sandbox.sh("ls /dev /proc/driver | grep -c 'nvidia\\|infiniband' || true") == "0\n"


def test_each_program_names_what_a_broken_view_lacks(sandbox, host):
    policy, narrower = (write_policy(sandbox, keys) for keys in (ONE_GPU, "gpus: [0], rdma: none"))

    found = verified(sandbox, policy, "--host", host, programs=READERS, env=serving(narrower))

    assert (found.exit_code, found.report["passed"]) == (1, False)
    differences = found.differences
    assert differences.pop("/sys").endswith("exists: True without a view, ENOENT in it")
    assert differences == dict.fromkeys(READERS[:3], "does not find mlx5_0 in the view")
    assert found.report["summary"].startswith("DIFFERS: lstopo, lspci, libudev, /sys. ")


def test_nothing_compared_is_no_pass(sandbox, host):
    found = verified(sandbox, write_policy(sandbox, ONE_GPU), "--host", host, programs=["rocm"])
    assert (found.exit_code, found.report["summary"][:19]) == (1, "Nothing was proved.")


def test_a_device_in_another_place_or_of_another_model_differs(sandbox, host, inventory):
    moved = beside_cpus(inventory.gpus[0], "2")
    moved += "\n" + with_value(f"/sys/{inventory.adapters[0].function.path}/device", "0xffff")
    policy = write_policy(sandbox, ONE_GPU)
    found = verified(sandbox, policy, "--host", host, programs=["lstopo", "lspci"], env=breaking(moved))
    assert found.differences["lspci"] == "mlx5_0: Device is 1021 without a view, ffff in it"
    assert found.differences["lstopo"].startswith("GPU0: the mask of its CPUs is 0x00000001 without a view, ")


def test_a_device_that_should_be_hidden_differs(sandbox, host):
    policy, wider = (write_policy(sandbox, f"gpus: {gpus}, rdma: all") for gpus in ("[0, 1]", "all"))
    found = verified(sandbox, policy, "--host", host, programs=["lspci", "/sys"], env=serving(wider))
    assert found.differences == {
        "lspci": "finds GPU2, which the view should hide",
        "/sys": "finds /sys/bus/i2c/devices/i2c-2, which the view should hide",
    }


def test_a_gpu_whose_link_has_slowed_down_is_no_difference(sandbox, host, inventory):
    idle = breaking(with_value(f"/sys/{inventory.gpus[0].function.path}/current_link_speed", "2.5 GT/s PCIe"))
    found = verified(sandbox, write_policy(sandbox, ONE_GPU), "--host", host, programs=["lstopo"], env=idle)
    assert found.results("lstopo") == {"same"}


def test_a_program_that_reaches_none_of_a_live_hosts_adapters_is_skipped(sandbox, host, inventory):
    """Both programs work here, but only over TCP and shared memory."""
    sandbox.make_nodes(inventory)
    sandbox.sh(f"mount --make-rprivate /sys; mount --bind {host}/sys /sys")
    found = verified(sandbox, write_policy(sandbox, "rdma: mlx5_0"), programs=["ucx_info", "fi_info"])
    assert found.results("ucx_info") == found.results("fi_info") == {"skipped"}
    assert found.detail("ucx_info").startswith("it finds none of the host's devices")


def test_a_policy_may_come_through_a_pipe(sandbox, host):
    policy = f"views: [{{name: piped, {ONE_GPU}}}]"
    found = verified(sandbox, "/dev/stdin", "--host", host, programs=["lspci"], input=policy)
    assert (views_of(found), found.exit_code) == ({"piped": ["GPU0", "mlx5_0"]}, 0)


def test_a_sites_policy_is_tried_as_its_jobs_would_get_it(sandbox, host):
    """Under `run`, an audit would make no view, and a view that waits for a grant would get no device."""
    policy = sandbox.folder / "site.yaml"
    policy.write_text("""
        audit: true
        limit: {gpus: [1, 2]}
        views:
          - {name: agents, match: {privileged: true}, skip: true}
          - {name: far away, match: {hostname: no-such-node}, gpus: [7]}
          - {name: jobs, match: {}, rdma: nearest}
          - {name: fixed, gpus: [2], rdma: none}
    """)
    found = verified(sandbox, policy, "--host", host, programs=["lspci"])
    assert views_of(found) == {"jobs": ["GPU1", "mlx5_1"], "fixed": ["GPU2"]}
    assert (found.exit_code, found.results("lspci")) == (0, {"same"})
    only = verified(sandbox, policy, "--host", host, "--view", "fixed", programs=["lspci"])
    assert list(views_of(only)) == ["fixed"]


def test_a_gpu_that_is_listed_for_the_sake_of_efa_is_no_difference(sandbox):
    host = sandbox.folder / "efa"
    build(d.Description((d.Root(0, (d.Switch((d.Gpu(), d.Gpu(), d.Efa(), d.Efa())),)),), cores=1), host)
    found = verified(sandbox, write_policy(sandbox, ONE_GPU), "--host", host, programs=READERS)
    assert (found.differences, found.exit_code) == ({}, 0)


def test_a_rebuilt_tree_is_no_difference(sandbox, cloud):
    guest = cloud("one bus")
    file = topology_file("one bus", guest.inventory, sandbox.folder)
    policy = write_policy(sandbox, "gpus: [1], rdma: nearest, rebuild_pci: true", f"topology: {file.name}")
    found = verified(sandbox, policy, "--host", guest.host.folder, programs=READERS)
    assert found.differences == {}
    assert all(found.results(program) == {"same"} for program in READERS)


@pytest.mark.parametrize(
    "user", [pytest.param(False, marks=pytest.mark.on_request), True], ids=["root", "user"]
)
def test_a_live_gpu_that_no_vendors_program_reaches_is_not_passed(sandbox, user):
    policy = sandbox.folder / "live.yaml"
    policy.write_text(f"{LiveFunctions(sandbox).policy}\nviews: [{{name: none, gpus: none}}]")
    policy.chmod(0o644)

    found = verified(sandbox, policy, user=user)

    assert found.differences == {}
    assert all(found.results(program) == {"same"} for program in READERS)
    assert (found.exit_code, found.report["unproved"][0]) == (1, "GPU0")
    assert "no vendor's program could be compared" in found.report["summary"]


def test_the_users_command_is_compared_by_its_exit_code(sandbox, host):
    """Without a view it is kept to the view's devices, so it fails there too if the view has too few."""
    script = 'case ${CUDA_VISIBLE_DEVICES-$(ls /sys/bus/pci/drivers/nvidia | grep :)} in "") exit 3 ;; esac'
    script += "; test -e /sys/class/infiniband/mlx5_2 || { echo no rail >&2; exit 4; }"

    found = verified(sandbox, "--host", host, programs=["lspci"], command=["sh", "-c", script])

    checks = {check["view"]: check for check in found.report["checks"] if check["program"] == "command sh"}
    assert {view: check["result"] for view, check in checks.items()} == {
        "one GPU": "differs",
        "two GPUs": "same",
        "all GPUs": "same",
        "no device": "skipped",
    }
    assert checks["one GPU"]["detail"].startswith("in the view, it exits with 4: no rail; ")
    assert "s without a view, " in checks["two GPUs"]["detail"]
    assert found.exit_code == 1


HANGS_IN_A_VIEW = ["sh", "-c", "test -e /sys/class/infiniband/mlx5_2 || { trap '' TERM; sleep 1000; }"]


def test_a_program_that_hangs_is_ended_at_its_deadline(sandbox, host):
    options = write_policy(sandbox, ONE_GPU), "--host", host, "--deadline=3"
    found = verified(sandbox, *options, programs=["rocm"], command=HANGS_IN_A_VIEW)
    assert found.differences["command sh"].startswith("in the view, it gives no answer in ")
    wait_for(lambda: not processes(sandbox), lambda: str(processes(sandbox)))


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)], ids=["kill", "Ctrl-C"]
)
def test_a_signal_leaves_nothing_behind(sandbox, host, send, number):
    verify = [VSYSFS, "verify", "--host", host, "--program=rocm", "--", *HANGS_IN_A_VIEW]
    argv = ["env", "--default-signal", *verify]  # the tests may run in the background, which ignores Ctrl-C
    scratch = sandbox.folder / "scratch"
    scratch.mkdir()
    process = sandbox.popen(argv, env={"TMPDIR": str(scratch)}, stderr=subprocess.PIPE, process_group=0)
    wait_for(lambda: "sleep 1000 " in processes(sandbox).values(), "the command")

    send(process.pid, number)

    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    wait_for(lambda: not processes(sandbox), lambda: str(processes(sandbox)))
    assert not list(scratch.iterdir())


def test_under_nohup_it_outlives_a_hangup(sandbox, host):
    policy, hang_up = write_policy(sandbox, ONE_GPU), "kill -HUP -$(ps -o pgid= -p $PPID | xargs)"
    argv = ["nohup", VSYSFS, "verify", policy, "--host", host, "--program=rocm", "--", "sh", "-ec", hang_up]
    assert re.search(r"command sh +same", sandbox.run(argv, process_group=0).stdout)


def test_a_saved_report_replays_and_holds_no_identifier(sandbox, host, inventory):
    adapter, file = inventory.adapters[0], sandbox.folder / "report.tar.gz"
    guid = (host / "sys" / adapter.path / "node_guid").read_text().strip()
    secrets = [guid, inventory.gpus[0].uuid[4:], "10.1.2.3", "fe80::1:2", socket.gethostname()]
    command = ["sh", "-c", f"echo lost {' '.join(secrets)} on {adapter.address}; exit 1"]
    options = write_policy(sandbox, ONE_GPU), "--host", host, "--save", file

    found = verified(sandbox, *options, programs=["lspci"], command=command)

    with tarfile.open(file) as archive:
        saved = json.load(archive.extractfile("host/verify.json"))
    assert guid in found.detail("command sh")
    blanks = " ".join(["<identifier>"] * len(secrets))
    assert saved["checks"][1]["detail"].endswith(f"lost {blanks} on {adapter.address}")
    assert saved["checks"][0] == found.report["checks"][0]
    assert sandbox.run([VSYSFS, "devices", "--host", file]).stdout.startswith("3 GPUs, 0 NVSwitches, 3 RDMA")


def test_a_saved_report_holds_no_part_of_an_identifier_that_was_cut(host, inventory, tmp_path):
    uuid = inventory.gpus[0].uuid
    details = [
        contrast(f"{uuid} {'x' * 34} one {'x' * 28} {uuid}", f"{uuid} {'x' * 34} two {'x' * 28} {uuid}"),
        Result(1, "", f"{'x' * 175} {uuid}").ending,
    ]
    assert all(uuid not in detail and uuid[14:22] in detail for detail in details)
    report = Report({}, [Check("v", "nvidia-smi -L", "differs", detail) for detail in details], [], "live")

    with closing(open_host(str(host))) as opened:
        save_report(report, opened, tmp_path / "report.tar", keep_identifiers=False)

    with tarfile.open(tmp_path / "report.tar") as archive:
        saved = archive.extractfile("host/verify.json").read().decode()
    assert [part for part in uuid.split("-")[1:] if part in saved] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--view", "a"], "give the policy file too"),
        (["site.yaml", "true"], "put -- before a command"),
        (["--", "no-such-program"], "no-such-program: command not found"),
        (["--program", "lstop0"], "no program 'lstop0'; there are nvidia-smi -L, "),
        (["--save", "/etc/passwd"], "is not a capture"),
        (["missing.yaml"], "missing.yaml"),
    ],
)
def test_bad_input_gets_one_line(sandbox, arguments, message):
    done = sandbox.run([VSYSFS, "verify", *arguments], check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_view_that_cannot_be_made_is_an_error_with_its_cause(sandbox, host):
    sandbox.sh("rm /dev/fuse")
    done = sandbox.run([VSYSFS, "verify", "--host", host], check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("vsysfs: cannot run programs in the view 'one GPU': ")
    assert "/dev/fuse" in done.stderr
