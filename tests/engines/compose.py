"""From a Usernetes checkout, through Docker Compose, to what Podman is asked for."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.engines.machine import lab_program
from tests.engines.node import Node
from vsysfs.engines.usernetes_image import SOURCE, VENV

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

#: The same of a site's fork. A script builds its images, and a DRA driver runs beside the node.
FORK = CHECKOUT | {
    "/Dockerfile.dra": 'FROM localhost/driver AS built\nFROM localhost/node\nENTRYPOINT ["/bin/sh", "-c"]\n',
    "/service/usernetes-worker.service": "[Service]\n",
    "/docker-compose.yaml": """\
services:
  node:
    image: usernetes_node
    privileged: true
    volumes: [".:/usernetes:ro", "node-var:/var", "node-run:/run"]
  dranet:
    image: usernetes_dra
    privileged: true
    network_mode: host
    volumes: ["node-var:/var", "node-run:/run:ro"]
    command: ["ls /sys/class/infiniband /dev/infiniband"]
volumes: {node-var: {}, node-run: {}}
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
    variables = service.get("environment", {})
    flags = [f"--env={name}={value}" for name, value in variables.items() if value is not None]
    for volume in service["volumes"]:
        source = "tmpfs-mode=755" if volume["type"] == "tmpfs" else f"source={volume['source']}"
        source += ",ro" if volume.get("read_only") else ""
        flags.append(f"--mount=type={volume['type']},target={volume['target']},{source}")
    return flags


def in_place_of_the_image_step(podman):
    """The flag that gives a container our packages, where the step in the Dockerfile would put them."""
    venv = podman.sandbox.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True, umask=0o022)
    paths = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}), "vsysfs.pth")
    paths.write_text(f"{SOURCE}\n{sysconfig.get_path('purelib')}\n")
    paths.chmod(0o644)
    return f"--volume={venv}:{VENV}:ro"


def node_of(podman, service, *share, **options):
    """The service as a node that has yet to boot."""
    return Node(podman, in_place_of_the_image_step(podman), *run_flags(service), share=share, **options)
