"""What users stored with the last release opens today."""

import json
import os
import re

import pytest
from ruamel.yaml import YAML

from tests.engines.compose import CHECKOUT as USERNETES_CHECKOUT
from tests.engines.machine import Machine, lab_program

ENGINES = ("podman", "crio", "containerd", "docker")
RECORD = "/var/lib/vsysfs/installed.json"
OPERATORS_FILES = {
    "/etc/containers/containers.conf": '[engine]\n# kept\nhooks_dir = [ "/opt/hooks" ]\n',
    "/etc/containerd/config.toml": "version = 2 # kept\n",
    "/etc/docker/daemon.json": '{ "labels":["kept"] }',
}


def devices_of(views):
    keys = ("name", "skip", "grant", "gpus", "rdma", "nvswitches", "imex_channels")
    return [{key: view[key] for key in keys} for view in views]


def policies_in(source):
    """The text of each policy in policies/ and examples/, also of one in a ConfigMap."""
    for path in sorted([*source.glob("policies/*.yaml"), *source.glob("examples/*/*.yaml")]):
        for document in YAML().load_all(path.read_text()):
            if "version" in document:
                yield path.read_text()
            elif document.get("kind") == "ConfigMap":
                yield from document["data"].values()


def test_the_releases_policies_choose_the_same_devices(release, today, sources, h100, tmp_path):
    texts = list(policies_in(sources["release"]))
    assert len(texts) > len(os.listdir(sources["release"] / "policies"))
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.yaml").write_text(text)
    commands = [["check", path, "--host", h100] for path in sorted(tmp_path.glob("*.yaml"))]
    job = {"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": "2"}
    for old, new in zip(release.reports(commands, env=job), today.reports(commands, env=job), strict=True):
        assert (devices_of(new["views"]), new["unmatched"]) == (devices_of(old["views"]), old["unmatched"])


@pytest.fixture(scope="module")
def my_host(release, today, sources, tmp_path_factory):
    """The host that the recipe in the release's docs/hosts.md builds, with each version."""
    [recipe] = re.findall(r"```python\n(.*?)```", (sources["release"] / "docs/hosts.md").read_text(), re.S)
    hosts = {}
    for name, version in {"release": release, "today": today}.items():
        hosts[name] = tmp_path_factory.mktemp("recipe") / "my-host"
        version.run(version.python, "-c", recipe, cwd=hosts[name].parent)
    return hosts


def hardware_of(report):
    return (
        [(gpu["address"], gpu["minor"], gpu["path"]) for gpu in report["gpus"]],
        [(port["name"], port["address"], port["physfn"], port["netdevs"]) for port in report["rdma"]],
        report["distances"],
    )


def test_the_releases_simulator_recipe_builds_the_same_host(today, my_host):
    old, new = today.reports(["devices", "--host", host] for host in my_host.values())
    assert (len(old["gpus"]), len(old["rdma"])) == (2, 6)
    assert hardware_of(new) == hardware_of(old)


def test_the_releases_capture_replays(release, today, my_host, tmp_path):
    host, capture = my_host["release"], tmp_path / "release.tar.gz"
    release.run(release.vsysfs, "capture", capture, "--host", host)
    original, replayed = today.reports(["devices", "--host", path] for path in (host, capture))
    assert hardware_of(replayed) == hardware_of(original)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(lab_program("containerd/2", "ctr").parent), prepend=os.pathsep)
    machine = Machine(tmp_path / "root")
    machine.write(OPERATORS_FILES | USERNETES_CHECKOUT)
    return machine


def for_each_engine(installed, machine, command, *options):
    engines = (*ENGINES, "usernetes")
    return installed.reports([command, engine, "--root", machine.root, *options] for engine in engines)


@pytest.mark.parametrize(
    "versions",
    [("release", "today"), ("release", "today", "today")],
    ids="-".join,
)
def test_uninstall_restores_every_byte_whichever_version_installed(installed, sources, machine, versions):
    """The first installs, the last uninstalls, and one between them installs again."""
    before = machine.snapshot()
    for_each_engine(installed, machine, "install", "--on-error", "skip")
    for version in versions[1:-1]:
        installed.install(sources[version])
        for_each_engine(installed, machine, "install")
        hook = machine.json("/etc/vsysfs/crio/hooks.d/zz-vsysfs-createRuntime.json")["hook"]
        assert "--on-error skip" in " ".join(hook["args"])
    installed.install(sources[versions[-1]])
    assert all(report["changes"] for report in for_each_engine(installed, machine, "uninstall"))
    assert machine.snapshot() == before


def test_what_a_later_release_adds_to_installed_json_is_accepted_and_kept(today, machine):
    before = machine.snapshot()
    today.run(today.vsysfs, "install", "docker", "--root", machine.root)
    record = machine.json(RECORD)
    record["later"] = record["parts"]["docker"]["later"] = record["parts"]["docker"]["changes"][0][
        "later"
    ] = 7
    unknown_engine = record["parts"]["later"] = {"on_error": "fail", "changes": [], "later": 7}
    machine.write({RECORD: json.dumps(record)})

    today.run(today.vsysfs, "install", "crio", "--root", machine.root, "--runtime-dir", "/run/other")
    record = machine.json(RECORD)
    assert (record["later"], record["parts"].pop("later")) == (7, unknown_engine)
    machine.write({RECORD: json.dumps(record)})
    today.outputs(["uninstall", engine, "--root", machine.root] for engine in ("docker", "crio"))
    assert machine.snapshot() == before


def test_doctor_finds_the_releases_wiring_sound(node, installed, sources, machine):
    sandbox = node.sandbox
    for_each_engine(installed, machine, "install")
    machine.lay_over(sandbox, "/etc", "/var/lib")
    sandbox.sh(f"mount --bind {machine / '/usr/local'} /usr/local; mkdir -p /etc/cdi")
    policy = sources["release"] / "policies/cdi.yaml"
    sandbox.run([installed.vsysfs, "cdi", policy, "--host", node.host, "--output", "/etc/cdi/vsysfs.json"])

    installed.install(sources["today"])
    daemon = node.serve(program=installed.vsysfs)
    report = daemon.cli("doctor", "--json", "--host", node.host, "--policy", policy, check=False).stdout
    found = [f for f in json.loads(report)["findings"] if f["check"] in ("hook", "daemon", "cdi")]
    assert [f["level"] for f in found] == ["ok"] * (len(ENGINES) + 2), found
