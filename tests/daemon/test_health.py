"""What the daemon tells operators, systemd and Prometheus."""

import json
import signal
import socket
import subprocess
import time

import pytest

from tests.daemon.node import finish_reader, need_resend, workers
from tests.support.containers import StartFailed
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for

QUIET = {"stderr": subprocess.DEVNULL}
SCRAPE = """
import urllib.request
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:9479/metrics").read().decode())
"""


def test_a_hung_worker_fails_status_and_is_replaced(node):
    need_resend()
    daemon = node.serve()
    reader = node.read_in(node.start(0), 0)
    hung = daemon.status()["pid"]
    node.sandbox.kill(hung, signal.SIGSTOP)

    result = daemon.cli("status", "--json", check=False)
    assert (result.returncode, json.loads(result.stdout)["healthy"]) == (1, False)
    assert "does not answer" in result.stderr
    wait_for(lambda: f"worker {hung} does not answer" in daemon.log, lambda: daemon.log)
    assert daemon.status()["pid"] != hung
    assert json.loads(daemon.cli("status", "--json").stdout)["healthy"]
    finish_reader(reader)


def test_workers_that_are_killed_as_they_start_leave_no_reader_waiting_for_ever(node):
    daemon = node.serve()
    state = f"/proc/{node.start(0).pid}/root/sys/class/infiniband"
    node.sandbox.kill(daemon.status()["pid"], signal.SIGKILL)
    reader, deadline = None, time.monotonic() + 120
    while daemon.process.poll() is None and time.monotonic() < deadline:
        for pid in workers(node.sandbox):
            node.sandbox.sh(f"kill -KILL {pid} || true")
            reader = reader or node.sandbox.popen(["sh", "-c", f"while ls {state}; do :; done >&2"], **QUIET)
        time.sleep(0.02)  # a worker takes ten times as long to load its code

    assert daemon.process.poll() == 1
    assert "giving up" in daemon.log
    reader.wait(30)


@pytest.mark.parametrize("process", ["pid", "keeper_pid"])
def test_a_daemon_that_is_short_of_descriptors_refuses_no_container_that_has_no_device(node, process):
    daemon = node.serve()
    pid = daemon.status()[process]
    for spare in (30, 8, 6, 5, 4, 3, 2, 1):
        used = {int(fd.name) for fd in node.sandbox.path(f"/proc/{pid}/fd").iterdir()}
        limit = [number for number in range(1000) if number not in used][spare]
        node.sandbox.sh(f"prlimit --pid {pid} --nofile={limit}:")
        daemon.cli("status", check=False) if spare == 30 else None
        node.runtime.start().remove()
    with pytest.raises(StartFailed):
        node.start(2)
    node.sandbox.sh(f"prlimit --pid {pid} --nofile=1024:")
    wait_for(lambda: not daemon.status()["degraded"], daemon.status)
    assert node.has_its_view(node.start(2), 2)


def test_a_policy_that_names_what_the_host_lacks_refuses_only_containers_with_devices(node):
    daemon = node.serve(policy="views: [{name: typo, match: {}, rdma: [mlx5_99]}]")
    assert daemon.status()["problems"][0].startswith("view 'typo' refuses its containers")
    with pytest.raises(StartFailed, match="mlx5_99"):
        node.start(2)
    plain = node.runtime.start()
    [skipped] = daemon.status()["skipped"]
    assert skipped["id"] == plain.id and "starts with an unfiltered /sys" in skipped["reason"]
    assert f"warning: container {plain.id}" in daemon.log

    daemon.reload("limit: {rdma: [mlx5_99]}")
    assert [problem[:15] for problem in daemon.status()["problems"]] == ["`limit` refuses"]
    daemon.reload("version: 1")
    assert daemon.status()["problems"] == []


def test_status_without_a_daemon(sandbox):
    result = sandbox.run([VSYSFS, "status"], check=False)
    assert result.returncode == 1
    assert result.stderr.endswith("start `vsysfs serve`\n")


def test_status_and_the_log_name_each_container_and_its_devices(node):
    daemon = node.serve()
    annotations = {
        "io.kubernetes.cri.sandbox-namespace": "ml",
        "io.kubernetes.cri.sandbox-name": "trainer\nvsysfs: forged",
        "io.kubernetes.cri.container-name": "rank",
    }
    container = node.runtime.start(devices=node.devices.nodes([2], ["mlx5_2"]), annotations=annotations)
    [view] = json.loads(daemon.cli("status", "--json").stdout)["views"]
    assert (view["id"], view["gpus"], view["rdma"]) == (container.id, ["0000:44:00.0"], ["mlx5_2:1"])
    assert f"container ml/trainer\\nvsysfs: forged/rank ({container.id}): attached" in daemon.log
    assert "\nvsysfs: forged" not in daemon.cli("status").stdout


def test_systemd_hears_of_readiness_health_and_the_end(node):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(node.sandbox.path("/run/notify")))
        systemd.settimeout(30)
        daemon = node.serve(env={"NOTIFY_SOCKET": "/run/notify"})
        assert systemd.recv(99).decode() == f"READY=1\nMAINPID={daemon.status()['keeper_pid']}"
        assert systemd.recv(99) == b"WATCHDOG=1"
        daemon.process.terminate()
        while (notice := systemd.recv(99)) == b"WATCHDOG=1":
            pass
        assert notice == b"STOPPING=1"
        assert "stopping: on SIGTERM" in daemon.log


def test_metrics_are_off_unless_asked_for_and_outlive_a_worker(node):
    daemon = node.serve()
    assert node.sandbox.sh("ss -Hltn") == ""
    daemon.stop()

    daemon = node.serve("--metrics", "9479")
    assert node.has_its_view(node.start(0), 0)
    lines = node.python(SCRAPE).splitlines()
    assert {"vsysfs_views 1.0", 'vsysfs_containers_total{outcome="attached"} 1.0'} <= set(lines)
    assert "vsysfs_requests_total 0.0" not in lines

    node.sandbox.kill(daemon.status()["pid"], signal.SIGKILL)
    daemon.status()
    assert {"vsysfs_views 1.0", "vsysfs_worker_replacements_total 1.0"} <= set(
        node.python(SCRAPE).splitlines()
    )


def test_a_port_that_is_taken_stops_a_new_daemon_only_if_no_container_needs_it(node):
    daemon = node.serve()
    hold = "import socket; held = socket.create_server(('127.0.0.1', 9479)); input('held\\n')"
    holder = node.sandbox.popen(["python3", "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    holder.stdout.readline()
    other = [VSYSFS, "serve", "--host", node.host, "--runtime-dir", "/run/other", "--metrics", "9479"]
    assert "cannot serve metrics" in node.sandbox.run(other, check=False).stderr

    container = node.start(0)
    daemon.stop()
    daemon = node.serve("--metrics", "9479")
    assert node.has_its_view(container, 0)
    assert "cannot serve metrics" in daemon.status()["problems"][0]
    holder.communicate("\n")
    wait_for(lambda: not daemon.status()["problems"], "the port to be taken up")
    assert "vsysfs_views 1.0" in node.python(SCRAPE)


def test_a_worker_with_no_descriptor_left_is_reported_and_hides_nothing_for_good(node):
    daemon = node.serve()
    container, worker = node.start(0), daemon.status()["pid"]
    rate = node.sandbox.path(f"/proc/{container.pid}/root/sys/class/infiniband/mlx5_0/ports/1/rate")
    node.sandbox.sh(f"prlimit --pid {worker} --nofile=3:")
    with pytest.raises(OSError, match="Input/output error"):
        rate.read_text()
    assert "close to its limit of 3 descriptors" in daemon.cli("status", check=False).stderr
    node.sandbox.sh(f"prlimit --pid {worker} --nofile=1024:")
    assert rate.read_text()
    assert node.has_its_view(container, 0)


@pytest.mark.on_request
@pytest.mark.timeout(900)
def test_containers_start_and_read_for_as_long_as_the_keeper_is_stopped(node):
    need_resend()
    daemon = node.serve()
    status, reader = daemon.status(), node.read_in(node.start(0), 0)
    node.sandbox.kill(status["keeper_pid"], signal.SIGSTOP)
    for _ in range(80):
        node.start(1).remove()
    last = node.start(2)
    node.sandbox.kill(status["pid"], signal.SIGKILL)
    node.sandbox.kill(status["keeper_pid"], signal.SIGCONT)
    assert node.has_its_view(last, 2)
    assert daemon.status()["problems"] == []
    finish_reader(reader)
