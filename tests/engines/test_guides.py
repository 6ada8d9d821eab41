"""Runs the commands of docs/engines.md and docs/usernetes.md, and compares what they print."""

import shlex
import subprocess
from pathlib import Path

import pytest

from tests.engines.compose import CHECKOUT
from tests.engines.test_docker import Dockerd, share_dockers_folders
from tests.support.containerd import Containerd, node_sandbox
from tests.support.containers import make_rootfs
from tests.support.daemon import Daemon
from tests.support.guides import ROOT, examples
from tests.support.podman import Podman
from tests.support.sandbox import VSYSFS


@pytest.fixture
def node(tmp_path, h100, h100_inventory):
    """The simulated host with its daemon, and a stand-in for systemctl. test_service.py has real systemd."""
    with node_sandbox(tmp_path) as sandbox:
        sandbox.make_nodes(h100_inventory)
        stand_in = tmp_path / "systemctl"
        stand_in.write_text('#!/bin/sh\n[ "$1" != is-active ]\n')
        stand_in.chmod(0o755)
        sandbox.sh(f"mkdir -p /run/systemd/system; mount --bind {stand_in} $(command -v systemctl)")
        Daemon(sandbox, "--policy", ROOT / "policies/cdi.yaml", host=h100)
        yield sandbox


def follow(node, example, **programs):
    """Run an example as root. `programs` are the shell commands that stand for its first word."""
    program, _, rest = example.command.removeprefix("sudo ").partition(" ")
    example.check(node.sh(f"cd {ROOT}; {programs.get(program, program)} {rest}"))


def test_podman_and_cdi(node, h100):
    podman = Podman(node)
    node.sh(f"tar -C {make_rootfs(node.folder)} -c . | {shlex.join(podman.argv)} import - busybox")
    flags = shlex.join(["run", "--network=none", *podman.run_flags])
    for example in examples("engines.md", "Podman") + examples("engines.md", "Views as CDI devices"):
        command = example.command.replace("podman run", f"podman {flags}")
        command = command.replace("vsysfs cdi", f"vsysfs cdi --host={h100}")
        follow(node, example._replace(command=command), vsysfs=VSYSFS, podman=shlex.join(podman.argv))


@pytest.mark.slow
def test_docker(node, machine):
    share_dockers_folders(machine, node)
    node.sh("rm /etc/docker/daemon.json")
    docker = Dockerd(node)
    for example in examples("engines.md", "Docker"):
        if example.command == "sudo systemctl reload docker":
            docker.reload("vsysfs")
        else:
            follow(node, example, vsysfs=VSYSFS, docker=f"env PATH={docker.env['PATH']} docker")
    docker.process.terminate()
    docker.process.wait(30)


def test_containerd(node):
    [example] = examples("engines.md", "containerd and CRI-O")
    follow(node, example, vsysfs=f"env PATH={Containerd(node).env['PATH']} {VSYSFS}")


def test_installing_into_usernetes(machine):
    """tests/usernetes runs the rest of that guide."""
    machine.write(CHECKOUT)
    (machine.root.parent / "vsysfs").symlink_to(ROOT)
    variable, install = examples("usernetes.md", "Install")
    script = f"{variable.command}; {install.command}"
    env = {"HOME": machine.root.parent, "PATH": Path(VSYSFS).parent}
    install.check(subprocess.check_output(script, shell=True, cwd=machine.root, env=env, text=True))
