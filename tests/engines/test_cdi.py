"""The CDI spec as a document. test_podman.py starts containers from one."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hosts import with_devices
from tests.support.sandbox import VSYSFS
from vsysfs.engines.cdi import make_spec, spec_text, specs_on_disk, why_stale
from vsysfs.host.load import loaded_host
from vsysfs.policy.file.load import load_policy, parse_policy

SAMPLE = Path(__file__).parents[2] / "policies/cdi.yaml"


@pytest.fixture
def host(h100):
    with loaded_host(str(h100)) as host:
        yield host


def policy_of(*views):
    return parse_policy(f"views: [{', '.join(views)}]".encode(), Path("policy.yaml"))


def test_each_granting_view_is_a_device(host, h100, h100_inventory):
    policy = policy_of("{name: rail, grant: true, gpus: [1], rdma: nearest}", "{name: other, gpus: all}")
    spec = make_spec(policy, host, h100_inventory, {}, "/run/x")

    assert (spec["cdiVersion"], spec["kind"]) == ("0.3.0", "vsysfs.io/view")
    [device] = spec["devices"]
    nodes = {node.pop("path"): node for node in device["containerEdits"]["deviceNodes"]}
    assert nodes["/dev/nvidia3"] == {"type": "c", "major": 195, "minor": 3}
    assert {path for path in nodes if "infiniband" in path} == {
        "/dev/infiniband/uverbs3",
        "/dev/infiniband/rdma_cm",
    }
    assert "{major}:{minor}\n".format(**nodes["/dev/infiniband/uverbs3"]) == (
        (h100 / "sys/class/infiniband_verbs/uverbs3/dev").read_text()
    )
    [hook] = device["containerEdits"]["hooks"]
    assert hook["args"][-5:] == ["createRuntime", "--runtime-dir", "/run/x", "--view", "rail"]

    numbered = policy_of("{name: 0th, grant: true, gpus: [0]}")
    assert make_spec(numbered, host, h100_inventory, {}, "/run/x")["cdiVersion"] == "0.5.0"


def test_a_stale_spec_says_why(machine, host, h100_inventory):
    policy = load_policy(SAMPLE)
    text = spec_text(make_spec(policy, host, h100_inventory, {}, "/run/x"))
    machine.write({"/etc/cdi/vsysfs.json": text, "/etc/cdi/nvidia.yaml": "kind: nvidia.com/gpu"})
    [path] = specs_on_disk(machine.root)
    assert why_stale(path, host, h100_inventory, policy) is None

    gpus = h100_inventory.gpus
    fewer = with_devices(h100_inventory, gpus=gpus[1:])
    assert "no longer has /dev/nvidia1" in why_stale(path, host, fewer)
    mirrored = [
        dataclasses.replace(gpu, nodes=other.nodes) for gpu, other in zip(gpus, gpus[::-1], strict=True)
    ]
    assert "first-half" in why_stale(path, host, with_devices(h100_inventory, gpus=tuple(mirrored)), policy)
    path.write_text(text.replace(sys.executable, "/gone/python"))
    assert why_stale(path, host, h100_inventory) == "its hook runs /gone/python, which is missing"
    path.write_text('{"devices": [3]}')
    assert "not as `vsysfs cdi` writes it" in why_stale(path, host, h100_inventory)


def test_a_fresh_spec_with_a_channel_that_dev_lacks_is_not_stale(machine, host, h100_inventory):
    policy = policy_of("{name: job, grant: true, gpus: [0], imex_channels: [1, 77]}")
    machine.write({"/etc/cdi/vsysfs.json": spec_text(make_spec(policy, host, h100_inventory, {}, "/run/x"))})
    [path] = specs_on_disk(machine.root)
    assert why_stale(path, host, h100_inventory, policy) is None


def test_the_command(h100, tmp_path):
    def cdi(policy, *args):
        argv = [VSYSFS, "cdi", policy, "--host", h100, "--runtime-dir", "run", *args]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)

    spec = json.loads(cdi(SAMPLE).stdout)
    assert [device["name"] for device in spec["devices"]] == ["first-half", "second-half", "fabric"]
    assert str(tmp_path / "run") in spec["devices"][0]["containerEdits"]["hooks"][0]["args"]

    (tmp_path / "plain.yaml").write_text("version: 1\n")
    for output, cause in [
        ("spec.yml", ".json or .yaml"),
        ("plain.yaml", "is the policy"),
        ("a.json", "grant"),
    ]:
        result = cdi("plain.yaml", "--output", output)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1) and cause in result.stderr
    assert os.listdir(tmp_path) == ["plain.yaml"]
