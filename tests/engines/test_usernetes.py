"""Usernetes: the override as Compose reads it, and a rootless node with containerd and runc nested in it."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.compose import CHECKOUT, FORK, node_of, render, run_flags
from tests.engines.node import BASE_SPEC, Node, NodesContainerd
from tests.support.cri_views import LOOK, Seen, nodes_for, seen_at_start, seen_by, view_of
from tests.support.needs import need_tool
from tests.support.podman import Podman
from tests.support.sandbox import UID, VSYSFS, Sandbox
from tests.test_packaging import PROXIES, debian  # noqa: F401
from vsysfs.base.errors import BadInput
from vsysfs.engines.usernetes_image import VENV
from vsysfs.oci.hook_entry import is_ours

EXAMPLE = Path(__file__).parents[2] / "examples/usernetes"
POLICY = str(EXAMPLE / "policy.yaml")
OVERRIDE = "/docker-compose.override.yaml"
JOB = {"SLURM_JOB_GPUS": "2,3"}
JOBS_DEVICES = view_of([5, 7], [2, 3])
JOBS_DEVICES.rdma_nodes.update(["umad5", "umad7", "issm5", "issm7"])  # for a device plugin to hand out


@pytest.fixture
def checkout(machine):
    machine.write(CHECKOUT)
    return machine


def test_compose_merges_the_override_and_passes_the_jobs_variables(checkout):
    before = checkout.snapshot()
    assert checkout.install("usernetes", policy=POLICY).steps == ["make up"]
    assert checkout.install("usernetes").changes == []

    node = render(checkout.root, **JOB)["node"]
    unset = {"SLURM_STEP_GPUS": None, "SLURM_JOB_ID": None}
    assert node["environment"] == {"KUBECONFIG": "/etc/kubernetes/admin.conf", **unset, **JOB}
    assert all(os.path.exists(volume["source"]) for volume in node["volumes"] if volume["type"] == "bind")
    assert {"/usernetes", "/run", POLICY} < {volume["target"] for volume in node["volumes"]}
    dockerfile = Path(node["build"]["context"], node["build"]["dockerfile"]).read_text()
    assert (
        dockerfile.startswith(CHECKOUT["/Dockerfile"])
        and "pyfuse3" in dockerfile
        and "pytest" not in dockerfile
    )

    checkout.uninstall("usernetes")
    assert checkout.snapshot() == before


@pytest.mark.parametrize("environment", ["{SITE: 'no'}", "['SITE=no']"])
def test_a_users_own_override_is_kept(checkout, tmp_path, environment):
    policy = tmp_path / "costs $5: a.yaml"
    policy.write_text("limit: {gpus: {from: flux}}")
    own = f"# mine\nservices:\n  node:\n    environment: {environment}\n"
    own += "    volumes:\n      - /srv:/srv # data\n"
    checkout.write({"/compose.override.yml": own})
    checkout.install("usernetes", policy=str(policy))

    node = render(checkout.root, CUDA_VISIBLE_DEVICES="-1")["node"]
    assert {"SITE": "no", "CUDA_VISIBLE_DEVICES": "-1"}.items() < node["environment"].items()
    assert {"/srv", str(policy).replace("$", "$$")} < {volume.get("source") for volume in node["volumes"]}

    edited = checkout / "/compose.override.yml"
    edited.write_text(edited.read_text() + "# later\n")
    checkout.uninstall("usernetes")
    assert all(words in edited.read_text() for words in ("# mine", "/srv:/srv # data", "SITE"))
    assert "vsysfs" not in json.dumps(render(checkout.root)["node"]).replace(str(checkout.root), "")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"/docker-compose.yaml": "services: {web: {}}"}, "not a checkout of Usernetes"),
        ({OVERRIDE: "services: [\n"}, "not valid YAML"),
        ({OVERRIDE: "services: {node: {build: mine}}"}, "a node of its own"),
        ({"/policy.yaml": "limit: {gpus: {from: access}}"}, "cannot tell the job's devices"),
    ],
)
def test_refusals(checkout, files, cause):
    checkout.write({"/policy.yaml": "version: 1"} | files)
    before = checkout.snapshot()
    with pytest.raises(BadInput, match=cause):
        checkout.install("usernetes", policy=str(checkout / "/policy.yaml"))
    assert checkout.snapshot() == before


def test_a_fork_is_told_to_build_its_images_and_to_pass_the_jobs_variables(machine):
    machine.write(FORK)
    before = machine.snapshot()
    outcome = machine.install("usernetes", policy=POLICY)
    assert [step.partition("  #")[0] for step in outcome.steps] == [
        "podman build -f Dockerfile -t usernetes_node .",
        "podman build -f Dockerfile.dra -t usernetes_dra .",
        "make up",
    ]
    [note] = outcome.notes
    assert note.endswith("systemctl --user import-environment SLURM_JOB_GPUS SLURM_STEP_GPUS SLURM_JOB_ID")
    assert all("pyfuse3" in (machine / name).read_text() for name in ("Dockerfile", "Dockerfile.dra"))
    assert machine.install("usernetes")[:2] == ([], [])
    machine.uninstall("usernetes")
    assert machine.snapshot() == before


def test_a_drivers_default_command_is_kept_and_an_edited_override_is_unwired(machine):
    compose = FORK["/docker-compose.yaml"].replace("    command:", "    x-command:")
    dockerfile = FORK["/Dockerfile.dra"] + 'CMD ["echo $HOME"]\n'
    machine.write(FORK | {"/docker-compose.yaml": compose, "/Dockerfile.dra": dockerfile})
    before = render(machine.root)
    machine.install("usernetes", policy=POLICY)
    assert render(machine.root)["dranet"]["command"] == ["echo $$HOME"]

    (machine / OVERRIDE).write_text((machine / OVERRIDE).read_text() + "# later\n")
    machine.uninstall("usernetes")
    assert render(machine.root) == before


def test_compose_expands_nothing_in_a_drivers_entrypoint(machine):
    dockerfile = 'FROM localhost/node\nENTRYPOINT ["sh", "-c", "exec /dranet --node=$NODE"]\n'
    machine.write(FORK | {"/Dockerfile.dra": dockerfile})
    machine.install("usernetes", policy=POLICY)
    assert render(machine.root, NODE="host")["dranet"]["entrypoint"][-1] == "exec /dranet --node=$$NODE"


def test_two_drivers_of_one_image_build_it_once(machine):
    second = "  second: {image: usernetes_dra, privileged: true, volumes: ['node-var:/var']}\n  dranet:\n"
    compose = FORK["/docker-compose.yaml"].replace("  dranet:\n", second)
    machine.write(FORK | {"/docker-compose.yaml": compose})
    steps = machine.install("usernetes", policy=POLICY).steps
    assert len(steps) == len(set(steps))

    dockerfile = machine / "Dockerfile.dra"
    dockerfile.write_text(dockerfile.read_text() + "# later\n")
    machine.uninstall("usernetes")
    assert dockerfile.read_text() == FORK["/Dockerfile.dra"] + "# later\n"


def test_the_package_alone_knows_its_version():
    """A node mounts the package without pip's record of it."""
    checkout = Path(__file__).parents[2]
    code = "from vsysfs.base.version import VERSION; print(VERSION)"
    found = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=checkout, text=True)
    assert found.strip() == importlib.metadata.version("vsysfs")


def test_a_driver_that_cannot_be_wired_is_named(machine):
    machine.write(FORK | {"/Dockerfile.dra": "FROM localhost/driver\n"})
    notes = machine.install("usernetes", policy=POLICY).notes
    assert "The service dranet still sees all of the host's devices" in notes[0]
    assert "vsysfs" not in json.dumps(render(machine.root)["dranet"])


@pytest.mark.parametrize(
    ("end", "code"),
    [
        ("exit 3", 3),
        # As `scancel` and the time limit do, these signal the script and its command alike.
        *((f"kill -{n} $PPID $$", 128 + n) for n in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)),
    ],
)
def test_the_job_script_takes_the_cluster_down_whatever_happens(tmp_path, monkeypatch, end, code):
    need_tool("make")
    (tmp_path / "Makefile").write_text(
        "up shell kubeadm-init install-flannel kubeconfig down-v:\n\t@echo $@\n"
    )
    (tmp_path / "kubectl").symlink_to(need_tool("true"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    argv = ["env", "--default-signal", EXAMPLE / "job.sh", "sh", "-c", f'echo "$KUBECONFIG"; {end}']
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    lines = result.stdout.split()
    assert (result.returncode, lines[0], lines[-2:]) == (code, "up", [f"{tmp_path}/kubeconfig", "down-v"])


@pytest.fixture
def host(sandbox, h100, h100_inventory):
    """The simulated host, where uverbs2 has the number of a real driver, so that it can be opened."""
    tun = sandbox.path("/dev/net/tun").stat().st_rdev
    sandbox.sh(
        "cd /run; mkdir host upper work;"
        f"mount -t overlay overlay -o lowerdir={h100},upperdir=upper,workdir=work host;"
        f"echo {os.major(tun)}:{os.minor(tun)} >host/sys/class/infiniband_verbs/uverbs2/dev;"
        f"mkdir {sandbox.folder}/host; mount --bind host {sandbox.folder}/host"
    )
    sandbox.make_nodes(h100_inventory)
    sandbox.make_node("/dev/infiniband/uverbs2", tun)
    return sandbox.folder / "host"


def test_a_rootless_node_and_its_pods(checkout, sandbox, host):
    checkout.install("usernetes", policy=POLICY)
    service = render(checkout.root, **JOB)["node"]
    with Podman(sandbox, user=True, hooks={}) as podman:
        node = node_of(podman, service)
        node.replay(host, (checkout / "vsysfs.d/units/vsysfs.service").read_text())
        containerd = NodesContainerd(node, "1.7", kinds_hook=True)
        kinds_spec = node.path(BASE_SPEC).read_text()
        node.boot()
        containerd.start()

        assert seen_by(node) == JOBS_DEVICES
        assert node.sh("echo /dev/nvidia[0-9]").split() == ["/dev/nvidia5", "/dev/nvidia7"]

        def pod(**options):
            return containerd.run(host_network=True, first=LOOK, **options)

        first, second = pod(devices=nodes_for([5], [2])), pod(devices=nodes_for([7], [3]))
        plugin, plain = pod(privileged=True), pod()
        assert seen_at_start(first) == view_of([5], [2])
        assert seen_at_start(second) == view_of([7], [3])
        assert seen_at_start(plugin) == JOBS_DEVICES
        assert seen_at_start(plain) == view_of()
        for opener in (node, first, plugin):
            opener.sh("exec 3<>/dev/infiniband/uverbs2")

        status = json.loads(node.sh(f"{VENV}/bin/python -m vsysfs status --json"))
        assert status["healthy"] and {"node", first.id, plugin.id} < {view["id"] for view in status["views"]}

        bundle = f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{first.id}"
        hooks = json.loads(node.path(f"{bundle}/config.json").read_text())["hooks"]
        assert {stage: [is_ours(hook) for hook in entries] for stage, entries in hooks.items()} == {
            "createContainer": [False],
            "createRuntime": [True],
        }
        assert "product_name" in first.ls("/")

        node.sh("systemctl restart vsysfs containerd")
        containerd.start()
        assert (seen_by(node), seen_by(first)) == (JOBS_DEVICES, view_of([5], [2]))
        assert seen_at_start(pod(privileged=True)) == JOBS_DEVICES
        assert node.sh(f"umount {BASE_SPEC}; cat {BASE_SPEC}") == kinds_spec


def test_a_forks_driver_finds_only_the_jobs_adapters(machine, sandbox, host):
    machine.write(FORK)
    machine.install("usernetes", policy=POLICY)
    services = render(machine.root, **JOB)
    service = services["dranet"]
    with Podman(sandbox, user=True, hooks={}) as podman:
        podman.start(*run_flags(services["node"]))  # which furnishes the /run that they share
        driver = node_of(podman, service, host_network=True)
        argv = [*service["entrypoint"], *service["command"]]
        argv.insert(argv.index("--"), f"--host={host}")
        found = driver.run(argv, env=JOB).stdout.split()
    folders = {"/sys/class/infiniband:", "/dev/infiniband:"}
    assert set(found) == folders | JOBS_DEVICES.adapters | JOBS_DEVICES.rdma_nodes


def test_each_new_node_gets_its_jobs_limit_though_run_is_a_volume(machine, sandbox, host):
    """The kernel often gives a node's mount namespace the number that the last one had."""
    machine.write(FORK)
    machine.install("usernetes", policy=POLICY)
    with Podman(sandbox, user=True, hooks={}) as podman:
        for gpu in range(5):
            sandbox.sh("rm -rf node venv", cwd=sandbox.folder)
            node = node_of(podman, render(machine.root, SLURM_JOB_GPUS=str(gpu))["node"])
            node.replay(host, (machine / "vsysfs.d/units/vsysfs.service").read_text())
            node.boot()
            node.sh("systemctl start vsysfs")
            assert seen_by(node).adapters == {f"mlx5_{gpu}"}
            podman.remove(podman.command("ps", "--quiet", "--no-trunc").stdout.strip())


@pytest.mark.parametrize(("on_error", "state"), [("fail", "failed"), ("skip", "active")])
def test_a_node_on_an_old_image_says_so(checkout, sandbox, on_error, state):
    checkout.install("usernetes", on_error=on_error)
    with Podman(sandbox, user=True, hooks={}) as podman:
        node = Node(podman, *run_flags(render(checkout.root)["node"]))
        node.write_unit("containerd.service", "[Service]\nExecStart=/usr/bin/sleep 600\n")
        node.boot()
        assert (
            node.sh("systemctl start containerd || :; systemctl is-active containerd || :").strip() == state
        )
        assert "build it again" in node.log


@pytest.mark.on_request
@pytest.mark.timeout(1800)
def test_the_image_step_builds_what_the_daemon_needs(checkout, tmp_path, debian):  # noqa: F811
    own_step = "RUN apt-get update && apt-get install -y --no-install-recommends g++\n"
    checkout.write({"/Dockerfile": CHECKOUT["/Dockerfile"] + own_step})
    checkout.install("usernetes", policy=POLICY)
    service = render(checkout.root, **JOB)["node"]
    with Sandbox(tmp_path, network=False) as sandbox, Podman(sandbox, hooks={}) as podman:

        def buildah(*args):
            argv = [need_tool("buildah"), "--storage-driver=vfs", f"--root={tmp_path}/storage", *args]
            return sandbox.run(argv, env=PROXIES, timeout=1200).stdout.strip()

        buildah("add", base := buildah("from", "scratch"), debian, "/")
        buildah("commit", "--rm", base, "localhost/node")
        buildah("build", "--isolation=chroot", "--tag=with-vsysfs", service["build"]["context"])
        rootfs = buildah("mount", buildah("from", "with-vsysfs"))
        node = podman.start(*run_flags(service), privileged=True, rootfs=rootfs)
        look = f"vsysfs serve --node --host=h100 --policy={POLICY} -- ls /sys/class/infiniband"
        assert node.sh(look, timeout=300) == "mlx5_2\nmlx5_3\n"
        assert node.sh("for tool in gcc g++ pkg-config; do command -v $tool || :; done").split() == [
            "/usr/bin/gcc",
            "/usr/bin/g++",
        ]


def test_a_service_beside_the_node_has_the_same_view(sandbox, h100):
    private = f"/run/user/{UID}"
    service = render(EXAMPLE, "--file=beside.yaml", XDG_RUNTIME_DIR=private, BESIDE_IMAGE="any")["beside"]
    with Podman(sandbox, user=True, hooks={}) as podman:
        sandbox.sh(f"mkdir {private}/node-view", user=True)
        argv = [*podman.argv, "unshare", VSYSFS, "mount", POLICY, f"{private}/node-view", "--view=node"]
        mount = sandbox.popen([*argv, "--host", h100], user=True, env=JOB, stdout=subprocess.PIPE)
        assert mount.stdout.readline()
        beside = podman.start(*run_flags(service), host_network=True)
        assert seen_by(beside) == Seen(JOBS_DEVICES.gpus, JOBS_DEVICES.adapters, set())
