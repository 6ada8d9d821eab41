"""The policies that ship, those in the manual, and the JSON Schema."""

import re
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from tests.support.policies import mlx5, one_view, parse
from vsysfs.base.errors import BadInput
from vsysfs.policy.file import model
from vsysfs.policy.file.load import load_policy
from vsysfs.policy.file.schema import json_schema
from vsysfs.policy.selection.decide import Skipped, assign_limit, assign_view

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/policy.md").read_text()
BLOCKS = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
FILES = sorted((ROOT / "policies").glob("*.yaml"))
JOB = {"SLURM_STEP_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "6"}
EXPECTED = {
    "cdi.yaml": {
        "first-half": [0, 1, 2, 3, *mlx5(0, 1, 2, 3)],
        "second-half": [4, 5, 6, 7, *mlx5(4, 5, 6, 7)],
        "fabric": mlx5(*range(8)),
    },
    "failover.yaml": {"with-spare": [0, *mlx5(8, 9)]},
    "flux.yaml": {"job": [6, "mlx5_6"]},
    "kubernetes-shared-rdma.yaml": {"all-granted": [], "pods": []},
    "slurm.yaml": {"job": [2, 3, *mlx5(2, 3)]},
    "two-gpus.yaml": {"two-gpus": [2, 3, *mlx5(2, 3)]},
}
VALIDATOR = jsonschema.Draft7Validator(json_schema(model.Policy))


def resolved(node, policy):
    names = [view.name for view in policy.views if not view.skip]
    return {name: node.shown(assign_view(policy, name, node.host, node.inventory, JOB)) for name in names}


def schema_accepts(text):
    return VALIDATOR.is_valid(YAML(typ="safe", pure=True).load(text))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_policies_that_ship(node, path):
    assert resolved(node, load_policy(path)) == EXPECTED[path.name]
    assert schema_accepts(path.read_text())


def test_the_shared_rdma_policy_in_pods(node):
    policy = load_policy(ROOT / "policies/kubernetes-shared-rdma.yaml")
    nodes = node.nodes(2, 3, *mlx5(*range(10)))
    assert node.shown(node.container(policy, nodes, namespace="ml")) == [2, 3, *mlx5(2, 3)]
    asking = node.container(policy, nodes, annotations={"vsysfs.io/rdma": "granted"})
    assert node.shown(asking) == [2, 3, *mlx5(*range(10))]
    assert isinstance(node.container(policy, nodes, namespace="monitoring"), Skipped)


def test_the_manuals_policies(node):
    pods, storage, no_storage, pair, grant, spare, limit = map(parse, BLOCKS)
    nodes = node.nodes(2, *mlx5(*range(10)))
    assert node.shown(node.container(pods, nodes, namespace="ml")) == [2, "mlx5_2"]
    assert isinstance(node.container(pods, nodes, namespace="monitoring"), Skipped)
    assert node.shown(node.container(storage, nodes)) == [2, *mlx5(2, 8)]
    assert node.shown(node.container(no_storage, nodes)) == [2, *mlx5(*range(8))]
    assert resolved(node, pair) == {"pair": [0, 1, *mlx5(0, 1)]}
    assert resolved(node, spare) == {"with-spare": [0, *mlx5(8, 9)]}
    assert node.shown(assign_limit(limit, node.host, node.inventory, JOB)) == [2, 3, *mlx5(2, 3)]
    assert resolved(node, grant) == {"storage-fabric": mlx5(8, 9)}
    assert all(map(schema_accepts, BLOCKS))


def test_the_manuals_error_message():
    with pytest.raises(BadInput) as caught:
        parse("version: 1\nviews:\n  - name: a\n    rdma: {link_layer: Infinband}")
    assert f"vsysfs: {caught.value}\n" in MANUAL


def key_sets(schema):
    if isinstance(schema, dict) and "properties" in schema:
        yield frozenset(schema["properties"])
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from key_sets(inner)


def test_the_schema_and_the_manual_have_every_key():
    jsonschema.Draft7Validator.check_schema(json_schema(model.Policy))
    sections = [model.Policy, model.Limit, model.ViewRule, model.Match, model.GpuFilter, model.RdmaFilter]
    sections.append(model.IncludeFilter)
    keys = {frozenset(section.allowed_keys()) for section in sections}
    assert set(key_sets(json_schema(model.Policy))) == keys | {frozenset(model.Classify.allowed_keys())}
    assert [key for key in frozenset().union(*keys) if f"| `{key}` |" not in MANUAL] == []


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ("gpus: 0, rdma: 18:00.0, nvswitches: [00000000:1A:00.0]", True),
        ("gpus: '0, 2-3,nvidia4', rdma: [mlx4_0:2, 'ib*'], imex_channels: 0", True),
        ("gpus: {numa: [0, 1], exclude: , from: SLURM}, umad: yes, peermem: Never", True),
        ("rdma: {link_layer: ib, state: [active, INIT], pkey: 0x8001, nearest: true}", True),
        ("match: {namespace: ml, labels: {release: 1.10, on: [true, 'a*']}}", True),
        ("rdma: {nearest: true, include: [mlx5_8, 'ib*']}", True),
        ("rdma: {nearest: true, include: {link_layer: roce}}", True),
        ("rdma: {nearest: true, include: {from: env}}", False),
        ("gpu: 0", False),
        ("gpus: nearest", False),
        ("gpus: -1", False),
        ("gpus: {vf: true}", False),
        ("rdma: {link_layer: Infinband}", False),
        ("rdma: {from: flux}", False),
        ("nvswitches: granted", False),
        ("umad: maybe", False),
        ("match: ", False),
    ],
)
def test_the_schema_agrees_with_the_loader(keys, valid):
    text = f"version: 1\nviews: [{{name: a, {keys}}}]"
    assert schema_accepts(text) == valid
    if valid:
        assert parse(text).views[0].name == "a"
    else:
        with pytest.raises(BadInput):
            parse(text)


def test_the_manuals_account_of_granted_and_grant(node):
    rows = re.findall(r"^\| (`rdma: .*?) \| (`mlx5.*?) \|", MANUAL, re.MULTILINE)
    assert len(rows) == 4
    for view, seen in rows:
        policy = one_view(", ".join(re.findall(r"`(\w+: .*?)`", view)))
        added = node.shown(assign_view(policy, "v", node.host, node.inventory, {})) if "true" in view else []
        nodes = node.nodes(*mlx5(0, 1), *added)
        assert node.shown(node.container(policy, nodes)) == re.findall(r"mlx5_\d", seen)
