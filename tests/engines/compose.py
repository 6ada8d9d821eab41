"""From a Usernetes checkout, through Docker Compose, to what Podman is asked for."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.engines.machine import lab_program
from tests.engines.node import Node
from vsysfs.engines.usernetes import SOURCE, VENV

#: The parts of a Usernetes checkout that `install` builds on.
CHECKOUT = {
    "/Dockerfile": 'FROM localhost/node\nENTRYPOINT ["/sbin/init"]\n',
    "/docker-compose.yaml": """\
services:
  node:
    build: .
    privileged: true
    volumes:
      - .:/usernetes:ro
      - {type: tmpfs, target: /run}
    environment:
      KUBECONFIG: /etc/kubernetes/admin.conf
""",
}


def render(checkout, *flags, **env):
    """The services, as Docker Compose would start them from a shell with these variables."""
    argv = [lab_program("engines", "docker-compose"), *flags, "config", "--format=json"]
    result = subprocess.run(argv, cwd=checkout, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def run_flags(service):
    """What Compose asks of Podman for a service."""
    flags = [f"--env={name}={value}" for name, value in service["environment"].items() if value is not None]
    for volume in service["volumes"]:
        source = f"source={volume['source']},ro" if volume["type"] == "bind" else "tmpfs-mode=755"
        flags.append(f"--mount=type={volume['type']},target={volume['target']},{source}")
    return flags


def node_of(podman, service, *share):
    """The service as a node that has yet to boot. In place of the image's last step, it has our packages."""
    venv = podman.sandbox.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True, umask=0o022)
    paths = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}), "vsysfs.pth")
    paths.write_text(f"{SOURCE}\n{sysconfig.get_path('purelib')}\n")
    paths.chmod(0o644)
    return Node(podman, f"--volume={venv}:{VENV}:ro", *run_flags(service), share=share)
