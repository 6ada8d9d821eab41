"""Programs that were written against the last release work today: what it offered is all still there."""

import json
import re
import shlex
import subprocess

import pytest

from tests.daemon.test_health import SCRAPE
from tests.support.containers import StartFailed

TOPOLOGY = '<system version="1"><cpu numaid="0"><pci busid="0000:0f:00.0" class="0x030200"/></cpu></system>'
POLICY = "version: 1\nviews: [{name: a, gpus: [0, 1], rdma: nearest}, {name: b, gpus: [0], rdma: [mlx5_7]}]"


def shape(value, path=""):
    """Each path of keys in a JSON value with its type, such as `.views[].name: str`. A null has any type."""
    if isinstance(value, dict):
        inner = [shape(item, f"{path}.{key}") for key, item in value.items()]
    else:
        inner = [shape(item, f"{path}[]") for item in value] if isinstance(value, list) else []
    return {path, *([] if value is None else [f"{path}: {type(value).__name__}"])}.union(*inner)


def check_reports(old, new):
    for command, report in new.items():
        assert report["version"] == 1, command
        assert shape(old[command]) - shape(report) == set(), command


@pytest.fixture(scope="module")
def helps(release, today):
    """For the release and for today, the help of each command that it lists. "" is `vsysfs` itself."""

    def helps_of(version):
        [top] = version.outputs([["--help"]])
        commands = re.findall(r"^  (\S+)", top.partition("\nCommands:")[2], re.M)
        return {"": top, **dict(zip(commands, version.outputs([c, "--help"] for c in commands), strict=True))}

    return helps_of(release), helps_of(today)


def test_every_command_and_flag_is_still_there(helps):
    def flags(texts):
        lines = [
            (name, line)
            for name, text in texts.items()
            for line in re.findall(r"^  (-.+?)(?:  |$)", text, re.M)
        ]
        return {
            (name, flag) for name, line in lines for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)
        }

    old, new = map(flags, helps)
    assert {("serve", "--take-over"), ("cdi", "-o"), ("schema", "--help"), ("", "--version")} <= old
    assert old - new == set()


def test_json_and_metrics_keep_their_names_and_every_report_has_a_version(
    node, release, today, helps, tmp_path
):
    policy, topology, root = tmp_path / "policy.yaml", tmp_path / "topology.xml", tmp_path / "root"
    policy.write_text(POLICY)
    topology.write_text(TOPOLOGY)
    root.mkdir()
    host, view = ["--host", node.host], ["--policy", policy, "--view", "a", "--host", node.host]
    without_daemon = {
        "devices": host,
        "check": [policy, *host],
        "explain": ["/sys/class/infiniband/mlx5_0", *view],
        "env": view,
        "topo": ["--nccl", topology, *view],
        "capture": [tmp_path / "host.tar", "--host", tmp_path / "empty"],
        "install": ["crio", "--root", root],
        "uninstall": ["crio", "--root", root],
    }
    (tmp_path / "empty/sys/devices").mkdir(parents=True)
    in_sandbox = {"status": [], "restart": [], "detach": ["--all"], "doctor": host, "demo": []}
    assert {name for name, text in helps[0].items() if "--json" in text} == {*without_daemon, *in_sandbox}

    def observe(version):
        commands = ([name, *args] for name, args in without_daemon.items())
        reports = dict(zip(without_daemon, version.reports(commands), strict=True))
        with node.serve("--metrics", "9479", program=version.vsysfs):
            container = node.start(0)
            metrics = {
                line.rpartition(" ")[0] for line in node.python(SCRAPE).splitlines() if line[:1] != "#"
            }
            for name, args in in_sandbox.items():
                output = node.sandbox.run(
                    [version.vsysfs, name, *args, "--json"], check=name != "doctor"
                ).stdout
                reports[name] = json.loads(output)
            container.remove()
        return reports, metrics

    (old_reports, old_metrics), (new_reports, new_metrics) = observe(release), observe(today)
    check_reports(old_reports, new_reports)
    assert 'vsysfs_containers_total{outcome="missed"}' in old_metrics
    assert old_metrics - new_metrics == set()


def test_the_hook_command_lines_that_the_release_wrote(node, installed, sources, tmp_path):
    """Those of Podman's hook files, of a CDI spec and of Docker's script, and the one that the docs give."""
    policy, root = tmp_path / "policy.yaml", tmp_path / "root"
    policy.write_text("version: 1\nviews: [{name: two, grant: true, match: {}, gpus: [2], rdma: nearest}]")
    root.mkdir()
    installed.outputs(["install", engine, "--root", root] for engine in ("podman", "docker"))
    files = [json.loads(path.read_text()) for path in root.glob("etc/vsysfs/podman/hooks.d/*.json")]
    podman = {file["stages"][0]: [file["hook"]] for file in files}
    spec = json.loads(installed.run(installed.vsysfs, "cdi", policy, "--host", node.host))
    entries = [*spec["containerEdits"]["hooks"], *spec["devices"][0]["containerEdits"]["hooks"]]
    cdi = {entry.pop("hookName"): [entry] for entry in entries}
    options = ["--runtime-dir=/run/vsysfs", "--on-error", "fail", "--view", "two", "--wait", "0.5"]
    by_hand = {"path": str(installed.folder / "bin/vsysfs-hook"), "args": ["hook", "createRuntime", *options]}
    scripts = {path: path.read_text() for path in installed.folder.glob("bin/vsysfs*")}

    installed.install(sources["today"])
    for path, text in scripts.items():  # as after `git pull` in an editable install
        path.write_text(text)
    daemon = node.serve(policy=policy.read_text(), program=installed.vsysfs)
    node.sandbox.sh(f"cp -a {root}/etc/vsysfs /etc")  # Podman's entries look at their own folder

    [precreate] = podman.pop("precreate")
    config = {"process": {"env": []}, "linux": {}, "mounts": []}
    granted = node.sandbox.run([precreate["path"], *precreate["args"][1:]], input=json.dumps(config)).stdout
    assert set(node.devices.nodes([2], ["mlx5_2"])) <= {
        d["path"] for d in json.loads(granted)["linux"]["devices"]
    }

    for hooks in (podman, cdi, {"createRuntime": [by_hand]}, {}):
        node.runtime.hooks = hooks
        if not hooks:
            node.runtime.argv = [root / "usr/local/libexec/vsysfs/docker-vsysfs"]
        container = node.start(2)
        assert node.has_its_view(container, 2)
        container.remove()
    daemon.stop()
    node.runtime.hooks, node.runtime.argv = {"createRuntime": [by_hand]}, ["runc"]
    with pytest.raises(StartFailed, match="no daemon answers"):
        node.start(2)


def test_the_units_that_the_release_wrote(node, installed, sources, tmp_path):
    """They name `python -m vsysfs serve`, and in a Usernetes node `python -m vsysfs.engines.node`."""
    sandbox, root = node.sandbox, tmp_path / "root"
    root.mkdir()
    (root / "Dockerfile").write_text("FROM localhost/node\n")
    (root / "docker-compose.yaml").write_text("services: {node: {build: .}}\n")
    installed.outputs(["install", engine, "--root", root] for engine in ("crio", "usernetes"))
    installed.install(sources["today"])

    def command_in(unit):
        return [
            installed.python,
            *shlex.split(re.search(r"^ExecStart\w*=(.*)", unit.read_text(), re.M)[1])[1:],
        ]

    serve = command_in(root / "etc/systemd/system/vsysfs.service")
    daemon = sandbox.popen([*serve, "--host", node.host], stderr=subprocess.PIPE)
    assert "serves" in daemon.stderr.readline()

    config = 'version = 2\n[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]\n'
    config += 'base_runtime_spec = "/etc/containerd/cri-base.json"\n'
    sandbox.sh(
        "mkdir -p /etc/containerd; cd /etc/containerd; echo {} >cri-base.json; cat >config.toml", input=config
    )
    sandbox.run(command_in(root / "vsysfs.d/units/containerd.service.d/vsysfs.conf"))
    node.runtime.hooks = json.loads(sandbox.sh("cat /etc/containerd/cri-base.json"))["hooks"]
    assert node.has_its_view(node.start(0), 0)
