"""The plugin against a scripted runtime, for what containerd 1.7 and 2.1 never send.

That is NRI 0.12's calls, CRI-O's ways, runtimes that use a virtual machine, and broken streams.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess

import pytest

from tests.support.containers import Container, Spec
from tests.support.cri_views import seen_by, view_of, wait_for_nri
from tests.support.daemon import Daemon
from tests.support.needs import need_tool
from tests.support.oci import Runtime
from tests.support.sandbox import Sandbox
from tests.support.wait import wait_for
from vsysfs.frontends.nri.messages import STATE_RUNNING, decode, encode

POD = {"id": "p", "name": "pod", "namespace": "default"}
GPU = {"path": b"/dev/nvidia3", "type": "c", "major": 195, "minor": 3}


class ScriptedRuntime:
    def __init__(self, path):
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(path))
        self.listener.listen()
        self.listener.settimeout(30)
        self.stream = None

    def close(self):
        self.hang_up()
        self.listener.close()

    def hang_up(self):
        if self.stream:
            self.stream.close()

    def accept(self):
        self.hang_up()
        self.stream, _ = self.listener.accept()
        self.stream.settimeout(30)
        hello = decode("Register", decode("Request", self._receive(2)).payload)
        assert (hello.name, hello.index) == ("vsysfs", "90")

    def greet(self):
        self.accept()
        self.send(2, 2, encode("Response"))
        self.call("Configure", encode("Configure", runtime="cri-o", version="1.36"))
        self.call("Synchronize", b"")

    def send(self, connection, kind, body, piece=1 << 20):
        data = struct.pack(">IIBx", len(body), 1, kind) + body
        for part in (data[start : start + piece] for start in range(0, len(data), piece)):
            self.stream.sendall(struct.pack(">II", connection, len(part)) + part)

    def call(self, method, payload, timeout=30, **options):
        request = encode("Request", method=method, payload=payload, timeout_nano=int(timeout * 1e9))
        self.send(1, 1, request, **options)
        return decode("Response", self._receive(1))

    def event(self, method, container, **options):
        return self.call(method, encode("Event", pod=POD, container=container), **options)

    def _receive(self, connection):
        data = b""
        while len(data) < 10 or len(data) < 10 + int.from_bytes(data[:4]):
            number, length = struct.unpack(">II", self._read(8))
            assert number == connection
            assert length <= 4096, "the runtime's reader has a buffer of this size"
            data += self._read(length)
        return data[10:]

    def _read(self, size):
        return self.stream.recv(size, socket.MSG_WAITALL)


@pytest.fixture(scope="module")
def machine(tmp_path_factory, h100_inventory):
    """It shares our pid namespace, since the daemon must share the runtime's."""
    with Sandbox(tmp_path_factory.mktemp("nri"), pid=False) as sandbox:
        sandbox.make_nodes(h100_inventory)
        yield sandbox


@pytest.fixture(scope="module")
def peer(machine):
    with contextlib.closing(ScriptedRuntime(machine.path("/run/nri.sock"))) as peer:
        yield peer


@pytest.fixture(scope="module")
def daemon(machine, peer, h100):
    policy = "version: 1\nviews: [{name: typo, match: {annotations: {typo: '*'}}, rdma: [mlx5_99]}]\n"
    with Daemon(machine, "--nri", "--nri-socket", "/run/nri.sock", host=h100, policy=policy) as daemon:
        yield daemon


@pytest.fixture
def runtime(peer, daemon):
    connections = daemon.log.count("through NRI")
    peer.greet()
    wait_for_nri(daemon, connections + 1)
    return peer


@pytest.fixture
def created(machine):
    """A container of runc's with GPU 3 that has not started, and NRI's description of it."""
    runc = Runtime(machine)
    id = os.urandom(32).hex()
    bundle = runc.bundle(id, Spec(devices=["/dev/nvidia3"]))
    assert (
        machine.popen([*runc.argv, "create", "--bundle", bundle, id], stdout=subprocess.DEVNULL).wait() == 0
    )
    config = json.loads((bundle / "config.json").read_text())
    description = {
        "id": id,
        "pod_id": "p",
        "name": "main",
        "pid": runc.pid_of(id),
        "mounts": [
            mount | {key: mount[key].encode() for key in ("source", "destination")}
            for mount in config["mounts"]
        ],
        "linux": {"cgroups_path": f"kubepods.slice:crio:{id}"},
    }
    yield Container(runc, id), description
    runc.command("delete", "--force", id)


def problems_of(daemon, id):
    return [line for line in daemon.status()["problems"] if id[:12] in line]


def test_events_by_name_in_small_pieces_with_bytes_that_are_not_text(runtime, daemon, created):
    container, description = created
    description["env"] = [b"NAME=caf\xe9"]
    assert runtime.event("StartContainer", description, piece=3).status.code == 0
    container.engine.command("start", container.id)
    assert seen_by(container) == view_of([3])
    container.engine.command("kill", container.id, "KILL")
    assert runtime.event("RemoveContainer", description).status.code == 0
    wait_for(lambda: container.id not in daemon.views(), "the view to be released")
    assert runtime.call("SomethingNew", b"").status.code == 12  # which makes the runtime use the old form


def test_a_synchronization_in_parts_joins_pods_and_containers(peer, daemon, created):
    container, description = created
    peer.accept()
    first = peer.call("Synchronize", encode("Synchronize", containers=[description], more=True))
    assert decode("Synchronized", first.payload).more
    assert not decode(
        "Synchronized", peer.call("Synchronize", encode("Synchronize", pods=[POD])).payload
    ).more
    assert wait_for(lambda: daemon.views().get(container.id))["name"] == "default/pod/main"


def test_a_refused_container_cannot_start_though_the_runtime_ignores_the_error(runtime, created):
    container, description = created
    description["annotations"] = [{"key": b"typo", "value": b"1"}]
    assert "mlx5_99" in runtime.event("StartContainer", description).status.message
    assert container.engine.command("start", container.id, check=False).returncode


def test_a_slow_attachment_lets_the_container_start_and_is_reported(runtime, daemon, created):
    container, description = created
    assert runtime.event("StartContainer", description, timeout=1e-6).status.code == 0
    [problem] = wait_for(lambda: problems_of(daemon, container.id))
    assert "late" in problem
    container.engine.command("start", container.id)
    assert seen_by(container) == view_of([3])


def test_a_start_that_was_not_announced_is_caught_afterwards(runtime, daemon, created):
    container, description = created
    container.engine.command("start", container.id)
    runtime.event("PostStartContainer", description | {"state": STATE_RUNNING})
    wait_for(lambda: problems_of(daemon, container.id))
    assert seen_by(container) == view_of([3])


def test_a_runtime_that_tells_no_pid_is_reported(runtime, daemon):
    assert runtime.event("StartContainer", {"id": "no-device"}).status.code == 0
    assert not problems_of(daemon, "no-device")
    assert runtime.event("StartContainer", {"id": "cri-o-1.35", "linux": {"devices": [GPU]}}).status.code == 0
    [problem] = problems_of(daemon, "cri-o-1.35")
    assert "vsysfs install" in problem
    runtime.event("RemoveContainer", {"id": "cri-o-1.35"})
    assert not problems_of(daemon, "cri-o-1.35")


def test_the_process_of_a_virtual_machine_is_left_alone(runtime, daemon, machine):
    monitor = machine.popen(["sleep", "3600"])
    before = machine.mounts()
    description = {"id": "in-a-vm", "pid": monitor.pid, "linux": {"cgroups_path": "/kubepods/in-a-vm"}}
    description["annotations"] = [{"key": b"typo", "value": b"1"}]
    assert runtime.event("StartContainer", description).status.code == 0
    assert machine.mounts() == before
    assert "in-a-vm" not in daemon.views()
    assert "(in-a-vm): left alone: it does not run on this kernel" in daemon.log
    monitor.terminate()
    assert monitor.wait() == -signal.SIGTERM


def test_a_gvisor_container_with_a_device_is_left_alone_and_runs(runtime, daemon, machine):
    id = os.urandom(32).hex()
    runsc = [need_tool("runsc"), "--platform=ptrace", "--network=none", "--ignore-cgroups"]
    bundle = Runtime(machine).bundle(id, Spec(devices=["/dev/nvidia3"]))
    # runsc makes nobody the owner of its standard files, so those must not be the machine's /dev/null.
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    assert machine.popen([*runsc, "create", "--bundle", bundle, id], **pipes).wait() == 0
    try:
        pid = json.loads(machine.run([*runsc, "state", id]).stdout)["pid"]
        linux = {"cgroups_path": f"kubepods.slice:crio:{id}", "devices": [GPU]}
        assert runtime.event("StartContainer", {"id": id, "pid": pid, "linux": linux}).status.code == 0
        machine.run([*runsc, "start", id])
        assert "gVisor" in machine.run([*runsc, "exec", id, "dmesg"]).stdout
        assert f"({id[:12]}): left alone: it does not run on this kernel" in daemon.log
        assert not problems_of(daemon, id)
    finally:
        machine.run([*runsc, "delete", "--force", id])


def test_a_request_that_cannot_be_read_fails_closed(runtime):
    assert runtime.call("CreateContainer", b"\x0a\xff").status.message.startswith("vsysfs: ")
    assert runtime.call("x" * 10_000, b"").status.message == "x" * 10_000  # a reply of several pieces


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (struct.pack(">II", 1, 1 << 31), "the limit is 4194304"),
        (struct.pack(">IIIIBx", 1, 10, (4 << 20) + 1, 1, 1), "the limit is 4194304"),
        (b"HTTP/1.1 400 Bad Request\r\n", "does not speak NRI"),
        (struct.pack(">IIIIBx", 1, 12, 2, 1, 1) + b"\x0a\xff", "Error parsing"),
        (struct.pack(">IIIIBx", 2, 18, 8, 1, 2) + b"\x0a\x06\x08\x02\x12\x02no", "refused the plugin: no"),
    ],
)
def test_a_broken_stream_is_reported_and_replaced(runtime, daemon, data, reason):
    worker = daemon.status()["pid"]
    runtime.stream.sendall(data)
    wait_for(lambda: reason in " ".join(daemon.status()["problems"]), lambda: daemon.log)
    assert daemon.status()["pid"] == worker


def test_only_readiness_depends_on_the_runtime(runtime, daemon):
    daemon.cli("status", "--own")
    runtime.hang_up()
    wait_for(lambda: "not connected" in " ".join(daemon.status()["problems"]))
    assert daemon.cli("status", "--own", check=False).returncode == 1
    daemon.cli("status")


def test_a_daemon_in_another_pid_namespace_says_so(sandbox, h100):
    with contextlib.closing(ScriptedRuntime(sandbox.path("/run/nri.sock"))):
        daemon = Daemon(sandbox, "--nri", "--nri-socket", "/run/nri.sock", host=h100)
        wait_for(lambda: "hostPID" in " ".join(daemon.status()["problems"]), lambda: daemon.log)
