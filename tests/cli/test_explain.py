import functools
import json
import os
import random
import re
import stat
import subprocess

import pytest

from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.hosts import random_description
from tests.support.oci import Runtime
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.report.explain import Step, walk
from vsysfs.report.survey import surveyed
from vsysfs.view.view import View


@pytest.fixture
def explain(vsysfs, h100, tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text("version: 1\nviews:\n  - name: a\n    gpus: [1]\n    rdma: nearest\n")
    return lambda *args, **options: vsysfs("explain", *args, "--policy", path, "--host", h100, **options)


@pytest.mark.parametrize(
    ("path", "state", "words"),
    [
        ("/sys/class/infiniband/mlx5_1/ports/1/rate", "shown", ["site.yaml:5", "GPU", "PXB"]),
        ("sys/class//infiniband/./mlx5_1/", "shown", ["site.yaml:5"]),
        ("/sys/class/infiniband/mlx5_2/ports/1/rate", "hidden", ["site.yaml:5", "nearest"]),
        ("/sys/bus/pci/devices/0000:2d:00.0", "shown", ["site.yaml:4"]),
        ("/sys/bus/pci/devices/0000:0f:00.0", "hidden", ["site.yaml:4", "[1]"]),
        ("/sys/class/infiniband/mlx5_1/device/../../../../../../..", "shown", []),
        ("/sys/class/infiniband/mlx5_99", "absent", []),
        ("/sys/class/infiniband/mlx5_1/node_guid/", "absent", ["not a folder"]),
        ("/dev/infiniband/rdma_cm", "synthesized", []),
    ],
)
def test_state_rule_and_line(explain, path, state, words):
    found = explain(path, "--json").json
    assert found["state"] == state
    assert [word for word in words if word not in found["reason"]] == []
    text = explain(path)
    assert text.out.startswith(f"{path}: {state}\n")
    assert found["reason"] in text.words


def test_behind_a_hidden_bridge_it_names_the_device_and_its_line(explain, h100_inventory):
    found = explain(f"/sys/{h100_inventory.functions['0000:0f:00.0'].path}/driver/bind", "--json").json
    assert found["state"] == "hidden"
    assert "0000:0f:00.0" in found["reason"] and "site.yaml:4" in found["reason"]


def test_it_lists_the_links_that_it_follows(explain, h100_inventory):
    found = explain("/sys/class/infiniband/mlx5_1/device/class", "--json").json
    function = f"/sys/{h100_inventory.functions['0000:2a:00.0'].path}"
    assert found["resolved"] == f"{function}/class"
    assert [link["path"] for link in found["links"]] == [
        "/sys/class/infiniband/mlx5_1",
        f"{function}/infiniband/mlx5_1/device",
    ]


def test_a_root_only_file_shows_but_does_not_open(explain):
    assert "does not open" in explain("/sys/bus/pci/devices/0000:2d:00.0/resource0").words


@pytest.mark.parametrize(
    "path",
    [
        "/etc/passwd",
        "mlx5_99",
        "GPU9",
        "mlx5_*",
        "0-3",
        "/dev/nvidia0",
        "/dev",
        "/sys/..",
        "",
        "/sys/" * 1000,
    ],
)
def test_a_path_that_no_view_holds(explain, path):
    assert explain(path, code=2).err.startswith("vsysfs: ")


@pytest.mark.parametrize(
    "args", [[], ["--container", "c", "--policy", "p"], ["--container", "c", "--view", "v"]]
)
def test_it_needs_one_view_to_ask(vsysfs, args):
    assert "--container" in vsysfs("explain", "/sys", *args, code=2).err


def test_links_that_loop_or_leave(vsysfs, small_host, policy):
    host = small_host(d.Gpu())
    (host / "sys/kernel/loop").symlink_to("loop")
    (host / "sys/kernel/out").symlink_to("/etc")
    for name in ("loop", "out/passwd"):
        found = vsysfs(
            "explain", f"/sys/kernel/{name}", "--policy", policy("name: a"), "--host", host, "--json"
        )
        assert found.json["state"] in ("absent", "hidden")


def test_a_running_container(sandbox, h100, h100_inventory):
    sandbox.make_nodes(h100_inventory)
    node = next(adapter.uverbs for adapter in h100_inventory.adapters if adapter.name == "mlx5_3")
    with Daemon(sandbox, host=h100) as daemon, Runtime(sandbox, "runc", hooks=vsysfs_hooks()) as runtime:
        container = runtime.start(devices=[f"/dev/{node.path}"])

        def explained(name):
            path = f"/sys/class/infiniband/{name}/node_guid"
            return json.loads(daemon.cli("explain", path, "--container", container.id, "--json").stdout)

        granted, other = explained("mlx5_3"), explained("mlx5_4")
        assert granted["state"] == "shown"
        assert granted["resolved"] == container.sh(f"realpath {granted['path']}").strip()
        assert other["state"] == "hidden" and "granted" in other["reason"]
        unknown = daemon.cli("explain", "/sys", "--container", "nobody", check=False)
        assert unknown.returncode and "nobody" in unknown.stderr and "Traceback" not in unknown.stderr


def random_view(rng, inventory):
    gpus = [gpu.index for gpu in inventory.gpus if rng.random() < 0.5]
    ports = [f"{a.name}:{port.number}" for a in inventory.adapters for port in a.ports if rng.random() < 0.5]
    return {
        "name": "a",
        "gpus": gpus or "none",
        "rdma": ports or "nearest",
        "umad": rng.random() < 0.5,
        "peer_stubs": rng.random() < 0.5,
        "peermem": rng.choice(["auto", "always", "never"]),
    }


def all_paths(top):
    return {
        os.path.relpath(f"{folder}/{name}", top)
        for part in ("sys", "dev/infiniband")
        for folder, folders, files in os.walk(f"{top}/{part}")
        for name in folders + files
    }


def detours(rng, host, paths):
    """Ways through each link, that only following it as the kernel does gets right."""
    for path in sorted(paths):
        if os.path.islink(host / path) and os.path.isdir(host / path):
            below = sorted(os.listdir(host / path)) or ["nothing"]
            beside = sorted(os.listdir(f"{host}/{path}/.."))
            yield from (f"{path}/{rng.choice(below)}", f"{path}/../{rng.choice(beside)}", f"{path}/nothing")


def as_the_kernel_sees(top, path):
    """Where the path ends and its mode, or None."""
    try:
        fd = os.open(f"{top}/{path}", os.O_PATH)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    try:
        return os.readlink(f"/proc/self/fd/{fd}").partition("/run/view/")[2], os.fstat(fd).st_mode
    finally:
        os.close(fd)


def opens(path):
    try:
        os.close(os.open(path, os.O_RDONLY))
    except PermissionError:
        return False
    return True


@pytest.mark.parametrize("seed", range(3))
def test_explain_agrees_with_the_mount_on_every_path(sandbox, tmp_path, seed):
    rng = random.Random(seed)
    host, policy = tmp_path / "host", tmp_path / "policy.json"
    host.mkdir()
    build(random_description(rng), host)
    with surveyed(str(host), None) as survey:
        policy.write_text(json.dumps({"version": 1, "views": [random_view(rng, survey.inventory)]}))
    sandbox.sh("mkdir /run/view")
    mount = sandbox.popen(["vsysfs", "mount", policy, "/run/view", "--host", host], stdout=subprocess.PIPE)
    assert mount.stdout.readline()
    top = sandbox.path("/run/view")

    states = set()
    with surveyed(str(host), policy) as survey:
        view = View(survey.host, survey.inventory, survey.assign(None))
        ask = functools.cache(lambda path: Step.of(path, view.explain(path).as_dict()))
        nodes = {f"dev/infiniband/{name}" for name in survey.host.dev_nodes("infiniband")}
        on_host = all_paths(host) | nodes
        for path in [*sorted(on_host | all_paths(top)), *detours(rng, host, on_host)]:
            steps = walk(path, ask)
            answer = steps[-1]
            states.add(answer.state)
            shows = answer.state in ("shown", "synthesized")
            assert as_the_kernel_sees(top, path) == ((answer.path, answer.mode) if shows else None), path
            assert answer.reason
            if path in nodes or os.path.exists(host / path):
                assert answer.state != "absent", path
            elif all(step.state != "synthesized" for step in steps):
                assert answer.state != "shown", path
            if shows and stat.S_ISREG(answer.mode) and (answer.refused or rng.random() < 0.1):
                assert opens(f"{top}/{path}") != answer.refused, path
    assert states == {"shown", "synthesized", "hidden", "absent"}


@pytest.mark.parametrize(
    ("path", "state", "reason"),
    [
        ("mlx5_0", "shown", r"mlx5_0:1 is assigned .* renumbered .*guest.xml:5\)"),
        ("mlx5_1", "hidden", r"0000:00:07.0 is not assigned"),
        ("/sys/class/infiniband/mlx5_0", "shown", r"mlx5_0:1 is assigned .* renumbered .*guest.xml:5\)"),
        (
            "/sys/devices/pcifffe:01/fffe:01:00.0/fffe:02:00.0",
            "synthesized",
            r"made-up bridge .*guest.xml:3\)",
        ),
        (
            "/sys/bus/pci/devices/0000:00:02.0/numa_node",
            "synthesized",
            r"the topology file's .*guest.xml:4\)",
        ),
        (
            "/sys/devices/pci0000:00/0000:00:06.0/vendor",
            "hidden",
            r"moved to /sys/devices/pcifffe.*guest.xml:5\)",
        ),
        ("/sys/class/infiniband/mlx5_1", "hidden", r"0000:00:07.0 is not assigned"),
        ("/sys/devices/pcifffe:06", "hidden", r"only to hidden devices; a made-up root bus .*guest.xml:2"),
        ("/sys/devices/pcifffe:06/fffe:06:00.0/class", "hidden", r"a made-up bridge .*guest.xml:7"),
        ("/sys/devices/pcifffe:07", "absent", r"no such path"),
    ],
)
def test_a_rebuilt_tree_is_explained_by_its_files_lines(vsysfs, cloud, policy, path, state, reason):
    guest = cloud("one bus")
    file = policy("name: a, gpus: [0], rdma: nearest, rebuild_pci: true, peer_stubs: false", top=guest.top)
    found = vsysfs("explain", path, "--policy", file, "--host", guest.host.folder, "--json").json
    assert found["state"] == state
    assert re.search(reason, found["reason"]), found["reason"]
