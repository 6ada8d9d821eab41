"""What a container gets, given its nodes and what it says about itself."""

import os
import random
from pathlib import Path

import pytest

from tests.support.policies import mlx5, one_view, parse
from vsysfs.base.errors import Failure
from vsysfs.host.sim import description as d
from vsysfs.oci.container import Container
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.decide import Skipped, assign_limit, grant_for
from vsysfs.policy.selection.grants import nodes_of

RAILS = mlx5(*range(8))


def test_with_no_policy_a_container_gets_its_own_devices(node):
    found = node.container(Policy(), node.nodes(2, "mlx5_5", "mlx5_11") | {os.makedev(1, 3)})
    assert (found.view, node.shown(found), found.mad, found.nvswitches) == (
        None,
        [2, *mlx5(5, 11)],
        set(),
        set(),
    )
    assert node.shown(node.container(Policy())) == []


def test_control_nodes_grant_nothing(node):
    nodes = {control.rdev for control in (*node.inventory.control_nodes, node.inventory.rdma_cm)}
    assert node.container(Policy(), nodes) == node.container(Policy())


def test_any_node_of_a_gpu_grants_it(node):
    assert [node.shown(node.container(Policy(), {n.rdev})) for n in node.inventory.gpus[4].nodes] == [[4]] * 3


def test_a_umad_node_alone_grants_its_port_without_verbs(node):
    umad = node.adapter("mlx5_3").ports[0].umad
    found = node.container(one_view("umad: true"), {umad.rdev})
    assert node.shown(found) == ["mlx5_3"]
    assert found.rdma_nodes(node.inventory) == [umad, node.inventory.rdma_cm]
    assert not node.container(one_view("umad: false"), {umad.rdev} | node.nodes("mlx5_3")).mad


def test_a_switch_node_shows_all_switches(node):
    assert len(node.container(Policy(), {node.inventory.nvswitches[2].node.rdev}).nvswitches) == 4


def test_imex_channels(node):
    nodes = {channel.rdev for channel in node.inventory.imex_channels.values()}
    assert node.container(Policy(), nodes).imex_channels == {0, 1}
    assert node.container(one_view("imex_channels: 1"), nodes).imex_channels == {1}
    assert node.container(one_view("imex_channels: none"), nodes).imex_channels == set()
    assert node.container(one_view("imex_channels: 1")).imex_channels == set()


def test_an_imex_channel_that_the_hosts_dev_lacks(node):
    channel = os.makedev(node.inventory.imex_major, 77)
    assert node.container(parse("limit: {gpus: 0}"), {channel}).imex_channels == {77}
    assert node.container(parse("limit: {imex_channels: 0-9}"), {channel}).imex_channels == set()
    (made,) = nodes_of(node.view("imex_channels: 77"), node.inventory)
    assert (made.path, made.rdev) == ("nvidia-caps-imex-channels/channel77", channel)
    assert node.view("imex_channels: all").imex_channels == {0, 1}


def test_a_mig_slice_shows_its_parent(machine):
    host = machine(d.Root(0, (d.Gpu(),) * 3))
    proc = Path(host.host.folder, "proc")
    (proc / "devices").chmod(0o644)
    (proc / "devices").write_text("Character devices:\n508 nvidia-caps\n509 nvidia-caps-imex-channels\n")
    (proc / "driver/nvidia-caps").mkdir(exist_ok=True)
    filler = "".join(f"gpu31/gi0/ci0/access {n}\n" for n in range(100, 4000))  # the real file is this long
    parent = host.inventory.gpus[1].minor
    (proc / "driver/nvidia-caps/mig-minors").write_text(f"config 1\n{filler}gpu{parent}/gi1/ci0/access 13\n")
    assert host.shown(host.container(Policy(), {os.makedev(508, 13)})) == [1]
    assert host.shown(host.container(Policy(), {os.makedev(508, 1), os.makedev(507, 13)})) == []


@pytest.mark.parametrize(
    ("keys", "granted", "expected"),
    [
        ("rdma: nearest", [2, 3, *RAILS], [2, 3, *mlx5(2, 3)]),
        ("rdma: nearest", [2, "mlx5_7"], [2, "mlx5_7"]),
        ("rdma: nearest", [2, *mlx5(10, 11)], [2, *mlx5(10, 11)]),
        ("rdma: nearest", mlx5(1, 7), mlx5(1, 7)),
        ("rdma: {nearest: 1, link_layer: IB}", mlx5(1, 7, 8), mlx5(1, 7)),
        ("gpus: all, rdma: all", [5, "mlx5_0"], [5, "mlx5_0"]),
        ("gpus: [0, 5], rdma: [mlx5_0, mlx5_1]", [4, 5, "mlx5_1"], [5, "mlx5_1"]),
        ("gpus: none", [4, "mlx5_1"], ["mlx5_1"]),
    ],
)
def test_a_view_chooses_among_what_was_granted(node, keys, granted, expected):
    assert node.shown(node.container(one_view(keys), node.nodes(*granted))) == expected


def test_an_adapter_in_another_namespace_stays_with_its_container(machine):
    host = machine(d.Root(0, (d.Switch((d.Gpu(), d.Nic())), d.Nic(elsewhere=True))))
    keys = "gpus: all, rdma: {link_layer: IB, state: active, pkey: 0x7fff, nearest: 1}"
    limit = "limit: {rdma: {link_layer: IB}}"
    assert host.shown(host.container(one_view(keys, limit), host.nodes(0, *mlx5(0, 1)))) == [0, *mlx5(0, 1)]
    assert host.shown(host.view("gpus: 0, rdma: {nearest: 2}")) == [0, "mlx5_0"]
    assert host.shown(host.view("rdma: {link_layer: IB}")) == ["mlx5_0"]


MATCHING = """
    views:
      - name: by-hand
      - {name: operators, match: {namespace: [gpu-operator, "mon*"]}, skip: true}
      - {name: root, match: {namespace: ml, privileged: true}, gpus: 0}
      - {name: both, match: {namespace: ml, labels: {app: [a, "b?"]}, annotations: {team: "ml-*"}}}
      - {name: ml, match: {namespace: ml}}
"""


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, None),
        ({"namespace": "ML"}, None),
        ({"namespace": "ml"}, "ml"),
        ({"namespace": "ml", "labels": {"app": "b1"}, "annotations": {"team": "ml-a"}}, "both"),
        ({"namespace": "ml", "labels": {"app": "b"}, "annotations": {"team": "ml-a"}}, "ml"),
        ({"namespace": "ml", "annotations": {"app": "a", "team": "ml-a"}}, "ml"),
        ({"namespace": "ml", "privileged": True}, "root"),
        ({"namespace": "ml", "pause": True}, Skipped("a pause container")),
        ({"privileged": True}, Skipped("a privileged container")),
        ({"namespace": "monitoring"}, Skipped("policy.yaml:3: view 'operators' skips it")),
    ],
)
def test_the_first_view_that_matches_wins(node, facts, expected):
    found = node.container(parse(MATCHING), **facts)
    assert (found if isinstance(found, Skipped) else found.view) == expected


def test_unmatched(node):
    assert isinstance(node.container(parse("unmatched: skip\nlimit: {gpus: 0}"), privileged=True), Skipped)
    refusing = parse("limit: {gpus: 0}\nunmatched: refuse")
    with pytest.raises(Failure, match=r"policy\.yaml:2: no view matches"):
        node.container(refusing)
    assert isinstance(node.container(refusing, pause=True), Skipped)
    assert len(node.container(refusing, privileged=True).gpus) == 1


def test_limit_covers_privileged_containers_unless_they_are_skipped(node):
    policy = parse(MATCHING + "    limit: {gpus: {from: slurm}, rdma: nearest}")
    job = {"SLURM_JOB_GPUS": "2,3"}
    found = node.container(policy, environ=job, privileged=True, env={"SLURM_JOB_GPUS": "0"})
    assert node.shown(found) == [2, 3, *mlx5(2, 3)]
    assert found == assign_limit(policy, node.host, node.inventory, job)
    assert node.shown(node.container(policy, node.nodes(3, 4, *RAILS), job)) == [3, *mlx5(2, 3)]
    assert isinstance(node.container(policy, privileged=True, namespace="gpu-operator"), Skipped)


def test_a_missing_name_fails_only_the_containers_of_its_view(node):
    policy = parse("views: [{name: a, match: {namespace: a}, rdma: hfi1_0}]")
    with pytest.raises(Failure, match="no RDMA port 'hfi1_0'"):
        node.container(policy, namespace="a")
    assert node.shown(node.container(policy, node.nodes(1), namespace="b")) == [1]


def test_a_missing_name_in_limit_lets_the_node_boot(node):
    policy = parse("limit: {gpus: none, rdma: [mlx5_0, hfi1_0]}")
    with pytest.raises(Failure, match="no RDMA port 'hfi1_0'"):
        node.container(policy, node.nodes("mlx5_0"))
    assert node.shown(node.container(policy)) == []
    assert node.shown(node.container(policy, privileged=True)) == ["mlx5_0"]


GRANTS = """
    views:
      - {name: zero, grant: true, gpus: 0, rdma: nearest}
      - {name: five, grant: true, gpus: 5, rdma: nearest, peer_stubs: true}
      - {name: net, grant: true, rdma: mlx5_8}
      - {name: wide, gpus: all, rdma: [mlx5_0, mlx5_7]}
      - {name: opt-out, match: {namespace: store, labels: {rdma: no}}}
      - {name: store, match: {namespace: store}, grant: true, rdma: mlx5_9}
      - {name: rest, match: {}, gpus: [0, 1], rdma: nearest}
"""


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        (("five",), [5, "mlx5_5"]),
        (("zero", "five", "zero"), [0, 5, *mlx5(0, 5)]),
        (("net",), [0, 1, 5, "mlx5_8"]),  # the GPUs came from another allocator
        (("net", "zero"), [0, *mlx5(0, 8)]),
        (("wide",), [0, 1, "mlx5_0"]),
        (("store",), [0, 1, *mlx5(0, 1)]),
        (("unknown",), [0, 1, *mlx5(0, 1)]),
    ],
)
def test_views_that_a_container_asks_for(node, views, expected):
    assert (
        node.shown(node.container(parse(GRANTS), node.nodes(0, 1, 5) | node.all_adapters(), views=views))
        == expected
    )


def test_a_union_of_views(node):
    found = node.container(parse(GRANTS), node.nodes(0, 5, "mlx5_0"), views=("zero", "five"))
    assert (found.view, node.shown(found)) == ("zero+five", [0, 5, "mlx5_0"])
    assert (len(found.nvswitches), found.peer_stubs) == (4, True)


def test_an_unknown_view_is_reported(node, caplog):
    node.container(parse(GRANTS), views=("gone",))
    assert "c1 asks for the view 'gone'" in caplog.text


def test_grant_follows_the_first_match(node):
    def granted(**facts):
        return grant_for(parse(GRANTS), Container("c1", **facts), node.host, node.inventory, {})

    assert node.shown(granted(namespace="store")) == ["mlx5_9"]
    assert granted(namespace="store", labels={"rdma": "no"}) is None
    assert granted(namespace="store", pause=True) is None
    assert granted(namespace="other", views=("zero",)) is None


def test_nothing_shows_more_than_was_granted_or_than_limit_allows(node):
    rng = random.Random(5)
    inventory = node.inventory
    every = [n.rdev for n in nodes_of(assign_limit(Policy(), node.host, inventory, {}), inventory)]
    gpus = ["granted", "all", "0-3", "{from: env}", "{from: slurm}", "{from: nhd}", "{numa: 1}"]
    rdma = ["granted", "all", "nearest", "{nearest: 2}", "{vf: true}", "{from: env}", "[mlx5_8, mlx5_2]"]
    shown = 0
    for _ in range(100):
        keys = f"gpus: {rng.choice(gpus)}, rdma: {rng.choice(rdma)}"
        keys += ", failover: true, umad: true, imex_channels: all"
        policy = parse(f"""
            limit: {{gpus: {rng.choice(gpus[:3])}, rdma: {rng.choice(rdma[:5])}}}
            views: [{{name: cdi, grant: true, gpus: all, rdma: all}}, {{name: v, match: {{}}, {keys}}}]
        """)
        nodes = set(rng.sample(every, rng.randrange(40)))
        found = node.container(
            policy,
            nodes,
            env={"NVIDIA_VISIBLE_DEVICES": "all", "SLURM_JOB_GPUS": "0,1,7", "PCIDEVICE_A": "e1:00.2"},
            annotations={"sigproc.viasat.io/nhd_gpu_devices.nvidia0": "3"},
            views=tuple(rng.sample(["cdi", "v", "x"], rng.randrange(3))),
        )
        ceiling = assign_limit(policy, node.host, inventory, {})
        assert found.gpus <= ceiling.gpus and found.ports <= ceiling.ports
        assert {n.rdev for n in found.rdma_nodes(inventory)} <= nodes | {inventory.rdma_cm.rdev}
        assert all(nodes & {n.rdev for n in gpu.nodes} for gpu in inventory.gpus if gpu.address in found.gpus)
        assert {inventory.imex_channels[number].rdev for number in found.imex_channels} <= nodes
        shown += bool(found.gpus and found.ports)
    assert shown > 30
