"""The runtime wrapper: in front of runc, and behind a real dockerd."""

import json
import shlex
import signal
import subprocess

import pytest

from tests.engines.machine import lab_program
from tests.support.containerd import node_sandbox
from tests.support.containers import IDLE, Container, StartFailed, make_rootfs
from tests.support.cri_views import has_view, nodes_for, seen_by, view_of
from tests.support.daemon import Daemon
from tests.support.needs import SYSTEM_PATH
from tests.support.nvidia import toolkit_hook
from tests.support.oci import Runtime
from tests.support.wait import wait_for
from vsysfs.engines.docker import CONFIG, FOLDER
from vsysfs.oci.hook_entry import is_ours


@pytest.fixture
def wrapped(machine, tmp_path):
    """Runs the script for a runtime that prints its arguments and its ignored signals."""
    runtime = tmp_path / "it's $here/runc"
    runtime.parent.mkdir()
    runtime.write_text('#!/bin/sh\nprintf "%s\\n" "$@"; grep SigIgn /proc/$$/status\n')
    runtime.chmod(0o755)
    machine.write({CONFIG: json.dumps({"runtimes": {"site": {"path": str(runtime)}}})})
    machine.install("docker")
    script = machine / machine.json(CONFIG)["runtimes"]["site"]["path"]

    def run(*args, program=script):
        return subprocess.run([program, *args], cwd=tmp_path, capture_output=True, text=True)

    run.runtime = runtime
    return run


@pytest.mark.parametrize(
    ("args", "bundle"),
    [
        (
            "--root /run/x --log l.json --log-format json --systemd-cgroup create --bundle b --pid-file p c1",
            "b",
        ),
        ("--root=/run/x run -d -b b c1", "b"),
        ("restore --bundle=b c1", "b"),
        ("--root start create c1", "."),
        ("--root create delete c1", None),
        ("exec c1 make run all", None),
        ("features", None),
    ],
)
def test_only_a_start_gets_the_hooks_and_only_once(wrapped, tmp_path, args, bundle):
    config = {"process": {"env": ["A=é"]}, "hooks": {"createRuntime": [{"path": "/theirs"}]}, "x": 2**64 - 1}
    (tmp_path / "b").mkdir()
    for folder in ("b", "."):
        (tmp_path / folder / "config.json").write_text(json.dumps(config))

    for _ in range(2):
        assert (
            wrapped(*shlex.split(args)).stdout == wrapped(*shlex.split(args), program=wrapped.runtime).stdout
        )

    for folder in ("b", "."):
        edited = json.loads((tmp_path / folder / "config.json").read_text())
        if folder == bundle:
            assert is_ours(edited["hooks"]["createRuntime"].pop())
            assert edited["process"]["env"].pop() == "SYSTEMD_DEVICE_VERIFY_SYSFS=0"
        assert edited == config


def test_a_bundle_that_cannot_be_edited_does_not_start(wrapped, tmp_path):
    result = wrapped("--log", "log.json", "create", "c1")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "config.json" in json.loads((tmp_path / "log.json").read_text())["msg"]


def test_the_default_runtime_and_its_arguments_stay(machine):
    runtimes = {
        "nvidia": {"path": "nvidia-container-runtime", "runtimeArgs": ["--debug"]},
        "g": {"path": "runsc"},
    }
    machine.write({CONFIG: json.dumps({"default-runtime": "nvidia", "runtimes": runtimes})})
    machine.install("docker")
    config = machine.json(CONFIG)
    assert config["default-runtime"] == "nvidia"
    assert config["runtimes"]["nvidia"] == {"path": f"{FOLDER}/docker-nvidia", "runtimeArgs": ["--debug"]}
    assert config["runtimes"]["g"] == {"path": "runsc"}


@pytest.mark.parametrize("default", [None, "nvidia"])
def test_a_running_docker_is_told_its_default_and_a_later_uninstall_tidies_up(machine, default):
    config = {"runtimes": {"nvidia": {"path": "nvidia-container-runtime"}}}
    config |= {"default-runtime": default} if default else {}
    machine.write({CONFIG: json.dumps(config), "/var/run/docker.pid": "1"})
    machine.install("docker")
    for _ in range(2):
        machine.uninstall("docker")
        assert machine.json(CONFIG) == config | {"default-runtime": default or "runc"}
    (machine / "/var/run/docker.pid").unlink()
    machine.uninstall("docker")
    assert machine.json(CONFIG) == config and not (machine / FOLDER).exists()


def test_in_front_of_runc_without_a_daemon(machine, sandbox, h100_inventory):
    sandbox.make_nodes(h100_inventory)
    with Runtime(sandbox) as runc:
        runc.argv = [machine / f"{FOLDER}/docker-vsysfs"]
        machine.install("docker")
        with pytest.raises(StartFailed, match="no daemon answers"):
            runc.start(devices=nodes_for([3]))
        machine.install("docker", on_error="skip")
        assert not has_view(runc.start(devices=nodes_for([3])))


class Dockerd:
    """Docker with no network, and a containerd of its own."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.env = {"PATH": f"{lab_program('engines', 'dockerd').parent}:{SYSTEM_PATH}"}
        self.log = sandbox.folder / "dockerd.log"
        plugins = json.dumps(["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"])
        sandbox.path("/run/containerd.toml").write_text(f"version = 2\ndisabled_plugins = {plugins}\n")
        flags = "--bridge=none --iptables=false --ip-forward=false --ip-masq=false --storage-driver=vfs"
        flags += " --containerd=/run/containerd/containerd.sock --exec-opt=native.cgroupdriver=cgroupfs"
        with self.log.open("w") as log:
            sandbox.popen(["containerd", "-c", "/run/containerd.toml"], env=self.env, stdout=log, stderr=log)
            wait_for(sandbox.path("/run/containerd/containerd.sock").exists)
            argv = ["dockerd", "--log-level=error", *flags.split(), f"--cgroup-parent={sandbox.cgroup}"]
            self.process = sandbox.popen(argv, env=self.env, stdout=log, stderr=log)
        wait_for(lambda: not self.command("info", check=False).returncode, self.log.read_text)
        sandbox.sh(f"tar -C {make_rootfs(sandbox.folder)} -c . | docker import - busybox", env=self.env)

    def command(self, *args, **options):
        return self.sandbox.run(["docker", *args], env=self.env, **options)

    def reload(self, default_runtime):
        """As its unit does."""
        self.process.send_signal(signal.SIGHUP)
        ask = ["info", "--format={{.DefaultRuntime}}"]
        wait_for(lambda: self.command(*ask).stdout.strip() == default_runtime, self.log.read_text)

    def start(self, devices, *more):
        flags = ["--detach", "--network=none", *more, *(f"--device={device}" for device in devices)]
        return Container(self, self.command("run", *flags, "busybox", *IDLE).stdout.strip())


def share_dockers_folders(machine, sandbox):
    machine.write({"/var/lib/docker/.keep": "", CONFIG: "{}", f"{FOLDER}/.keep": ""})
    sandbox.sh(
        f"mount -t tmpfs tmpfs /usr/local; mkdir -p /etc/docker /var/lib/docker {FOLDER};"
        f"for d in /etc/docker /var/lib/docker {FOLDER}; do mount --bind {machine.root}$d $d; done"
    )


@pytest.mark.slow
def test_dockerd_gives_views_and_its_containers_outlive_uninstall(machine, tmp_path, h100, h100_inventory):
    with node_sandbox(tmp_path) as sandbox:
        sandbox.make_nodes(h100_inventory)
        share_dockers_folders(machine, sandbox)
        daemon, docker = Daemon(sandbox, host=h100), Dockerd(sandbox)
        assert machine.install("docker").steps[-1] == "systemctl reload docker"
        docker.reload("vsysfs")

        first, second = docker.start(nodes_for([3], [1])), docker.start(nodes_for([0, 2], [4]))
        assert (seen_by(first), seen_by(second)) == (view_of([3], [1]), view_of([0, 2], [4]))
        name = docker.command("inspect", "--format={{.Name}}", first.id).stdout.strip("/\n")
        assert daemon.views()[first.id]["name"] == name
        docker.command("rm", "--force", second.id)
        wait_for(lambda: set(daemon.views()) == {first.id}, "the view to go")

        outcome = machine.uninstall("docker")
        assert outcome.steps[0] == "systemctl reload docker" and first.id[:12] in outcome.notes[0]
        docker.reload("runc")
        assert seen_by(first) == view_of([3], [1])
        docker.command("restart", "--time=0", first.id)
        assert not has_view(first)
        third = docker.start(nodes_for([3], [1]))
        assert not has_view(third)
        docker.command("rm", "--force", first.id, third.id)
        docker.process.terminate()
        docker.process.wait(30)

    (machine / f"{FOLDER}/.keep").unlink()
    machine.uninstall("docker")
    assert machine.json(CONFIG) == {} and not (machine / FOLDER).exists()


@pytest.mark.slow
def test_docker_run_with_gpus(machine, tmp_path, h100, h100_inventory):
    """For `--gpus`, dockerd itself adds NVIDIA's prestart hook, which it looks for in PATH."""
    with node_sandbox(tmp_path) as sandbox:
        sandbox.make_nodes(h100_inventory)
        share_dockers_folders(machine, sandbox)
        hook = sandbox.path("/usr/local/bin/nvidia-container-runtime-hook")
        hook.parent.mkdir()
        hook.write_text(f"#!/bin/sh\nexec {shlex.join(toolkit_hook(h100 / 'proc/driver')['args'])}\n")
        hook.chmod(0o755)
        machine.install("docker")
        Daemon(sandbox, host=h100)
        docker = Dockerd(sandbox)

        container = docker.start(nodes_for([], [3]), "--gpus=device=3")

        assert seen_by(container) == view_of([h100_inventory.gpus[3].minor], [3])
        docker.command("rm", "--force", container.id)
        docker.process.terminate()
        docker.process.wait(30)
