"""What each key chooses among a host's devices."""

import pytest

from tests.support.policies import mlx5, one_view, parse
from vsysfs.base.errors import BadInput
from vsysfs.host.sim import description as d
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.decide import assign_limit, assign_view, why_empty
from vsysfs.policy.selection.grants import nodes_of


@pytest.fixture(scope="module")
def mixed(machine):
    cards = (
        d.Gpu(audio=True),
        d.Nic(driver="mlx4_core", ports=2, vfs=1, down=(1,)),
        d.Nic(partition=0x8012),
        d.Nic("Ethernet", subfunctions=1),
        d.Nic(driver="vfio-pci"),
        d.Ethernet(software_rdma="rxe"),
    )
    return machine(d.Root(0, cards, numa=-1))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", []),
        ("gpus: All, rdma: None", list(range(8))),
        ("gpus: [2, 5-6]", [2, 5, 6]),
        ("gpus: [nvidia2, /dev/nvidia3]", [1, 5]),
        ("gpus: ['00000000:A8:00.0']", [5]),
        ("gpus: {numa: 1, exclude: [5, nvidia0, 99]}", [6, 7]),
        ("rdma: all", mlx5(*range(18))),
        ("rdma: [mlx5_1, ibp65s0, '58:00.0', 'mlx5_4:1', 'A5:00.0:1']", mlx5(1, 2, 3, 4, 5)),
        ("rdma: 'mlx5_[12]'", mlx5(1, 2)),
        ("rdma: '*1'", mlx5(1, 9, 11, 15)),  # adapters and netdevs, but not every port 1
        ("rdma: '0000:e1:01.*'", mlx5(16, 17)),
        ("rdma: {link_layer: Ethernet, vf: false}", mlx5(8, 9)),
        ("rdma: {vf: true, exclude: 'enp225s0f0*'}", mlx5(14, 15, 16, 17)),
        ("rdma: {numa: 0, exclude: [mlx5_1, no_such_0]}", mlx5(0, 2, 3)),
    ],
)
def test_choices(node, keys, expected):
    assert node.shown(node.view(keys)) == expected


@pytest.mark.parametrize("keys", ["gpus: GPU-2", "gpus: {exclude: GPU-1234abc}"])
def test_a_uuid_needs_eight_digits(node, keys):
    with pytest.raises(BadInput, match="needs its first 8 hex digits; an index is 2 or GPU2"):
        node.view(keys)


def test_a_number_is_no_slip_for_none(node):
    with pytest.raises(BadInput, match=r"or a list of: PCI addresses$"):
        node.view("nvswitches: [0]")


@pytest.mark.parametrize(
    ("keys", "warns"),
    [
        ("umad: true", True),
        ("gpus: none, rdma: nearest", True),
        ("gpus: {from: slurm}", True),
        ("gpus: none", False),
        ("rdma: [mlx5_0]", False),
        ("nvswitches: all", False),
    ],
)
def test_a_view_with_no_device_is_told_unless_it_says_so(node, keys, warns):
    assert ("gets no device" in why_empty(one_view(keys), node.view(keys))) == warns


def test_a_uuid_or_its_start(node):
    uuid = node.inventory.gpus[6].uuid
    assert (
        node.shown(node.view(f"gpus: {uuid.upper()}")) == node.shown(node.view(f"gpus: {uuid[:12]}")) == [6]
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("rdma: mlx4_0", ["mlx4_0:1", "mlx4_0:2"]),
        ("rdma: mlx4_0:2", ["mlx4_0:2"]),
        ("rdma: {state: down}", ["mlx4_0:2", "mlx4_1:2"]),
        ("rdma: {pkey: 0x12}", ["mlx5_0"]),
        ("rdma: {link_layer: RoCE}", ["mlx5_1", "mlx5_2", "rxe0"]),
        ("rdma: '04:00.0'", ["mlx5_1"]),  # without its sub-function
        ("rdma: '05:00.0'", ["0000:05:00.0"]),
        ("rdma: {numa: 0, exclude: ['mlx*']}", ["rxe0", "0000:05:00.0"]),
        ("gpus: '01:00.1'", [0]),
    ],
)
def test_ports_and_functions_of_every_kind(mixed, keys, expected):
    assert mixed.shown(mixed.view(keys)) == expected


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ("gpus: 8", ["gpus: this host has no GPU '8'; it has 0 (nvidia1, 0000:0f:00.0), 1 (nvidia3,"]),
        ("gpus: 6-9", ["no GPU '6-9'"]),
        ("gpus: GPU-00000000", ["it has 0 (GPU-"]),
        ("rdma: mlx5-1", ["it has mlx5_0 (ibp12s0), mlx5_1", "did you mean 'mlx5_1'?"]),
        ("rdma: 'mlx5_0:2'", ["no RDMA port 'mlx5_0:2'"]),
        ("rdma: 'hfi*'", ["no RDMA port 'hfi*'"]),
        ("rdma: '0f:00.0'", ["it has mlx5_0 (0000:0c:00.0)"]),
        ("nvswitches: '0f:00.0'", ["it has 0000:1a:00.0, 0000:1b:00.0"]),
        ("imex_channels: 5000", ["no IMEX channel '5000'; it has 0-2047"]),
    ],
)
def test_a_name_that_the_host_lacks(node, keys, parts):
    with pytest.raises(BadInput, match=r"^policy\.yaml:1: ") as caught:
        node.view(keys)
    for part in parts:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ("gpus: 0", 0),
        ("gpus: [0, 1]", 4),
        ("gpus: all, nvswitches: none", 0),
        ("nvswitches: all", 4),
        ("gpus: all, nvswitches: '1b:00.0'", 1),
    ],
)
def test_nvswitches(node, keys, count):
    assert len(node.view(keys).nvswitches) == count


def test_the_other_keys(node):
    plain = node.view("rdma: mlx5_0")
    assert (plain.view, plain.mad, plain.imex_channels, plain.peermem) == ("v", set(), set(), "auto")
    full = node.view("rdma: mlx5_0, umad: true, imex_channels: 1, peermem: never, peer_stubs: true")
    assert full.mad == {("0000:0c:00.0", 1, "umad"), ("0000:0c:00.0", 1, "issm")}
    assert (full.imex_channels, full.peermem, full.peer_stubs, plain.peer_stubs) == (
        {1},
        "never",
        True,
        False,
    )


def test_limit_is_a_ceiling(node):
    limit = "limit: {gpus: 0-2, rdma: {exclude: mlx5_1}, nvswitches: none, umad: false, imex_channels: 0}"
    found = node.view("gpus: [2, 3], rdma: [mlx5_1, mlx5_2], umad: true, imex_channels: [0, 1]", limit)
    assert (node.shown(found), found.mad, found.imex_channels) == ([2, "mlx5_2"], set(), {0})
    assert not node.view("nvswitches: all", limit).nvswitches
    assert node.shown(node.view("gpus: 1, rdma: nearest", limit)) == [1, *mlx5(0, 2, 3)]


def test_a_key_left_out_of_limit_limits_nothing(node):
    whole = assign_limit(Policy(), node.host, node.inventory, {})
    assert node.shown(whole) == [*range(8), *mlx5(*range(18))]
    found = assign_limit(parse("limit: {gpus: 3}"), node.host, node.inventory, {})
    assert node.shown(found) == [3, *mlx5(*range(18))]
    assert (len(found.nvswitches), len(found.mad), found.imex_channels) == (4, 36, {0, 1})


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("version: 1", None, "has no view"),
        ("views: [{name: left}, {name: right}]", None, "choose with --view: left, right"),
        ("views: [{name: left}, {name: right}]", "rihgt", "there are left, right; did you mean 'right'"),
        ("views: [{name: ops, match: {}, skip: true}]", "ops", "has `skip: true`"),
    ],
)
def test_choosing_a_view(node, text, name, expected):
    with pytest.raises(BadInput, match=expected):
        assign_view(parse(text), name, node.host, node.inventory, {})


def test_reasons_name_the_rule_and_its_line(node):
    policy = parse("""
        limit:
          rdma: {exclude: [mlx5_0]}
        views:
          - name: a
            gpus: [4]
            rdma: {link_layer: Ethernet, nearest: 1}
            failover: true
    """)
    reasons = assign_view(policy, None, node.host, node.inventory, {}).reasons
    assert reasons["0000:89:00.0"] == "policy.yaml:5: gpus: named in the list"
    assert reasons["0000:e1:00.0:1"] == "policy.yaml:6: rdma: nearest to GPU4 at 0000:89:00.0, NODE"
    assert reasons["0000:e1:00.1:1"] == "policy.yaml:7: failover: the partner of mlx5_8"
    assert reasons["gpus"] == "policy.yaml:5: gpus: [4]"
    assert reasons["rdma"] == (
        "policy.yaml:6: rdma: {link_layer: [Ethernet], nearest: 1}, "
        "within the limit {exclude: [mlx5_0]} at policy.yaml:2"
    )
    assert reasons["umad"] == "policy.yaml:4: umad: only if granted"


def test_the_nodes_that_a_grant_adds(node):
    def paths(keys):
        return {found.path for found in nodes_of(node.view(keys), node.inventory)}

    assert paths("") == set()
    assert paths("rdma: mlx5_2") == {node.adapter("mlx5_2").uverbs.path, "infiniband/rdma_cm"}
    assert paths("imex_channels: 1") == {"nvidia-caps-imex-channels/channel1"}
    two = paths("gpus: [0, 1]")
    assert {path for path in two if path.startswith("nvidia")} == {
        *("nvidia1", "nvidia3", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
    }
    assert paths("gpus: [0, 1], nvswitches: all") - two == {
        f"nvidia-nvswitch{n}" for n in (0, 1, 2, 3, "ctl")
    }
    assert paths("gpus: [0, 1], nvswitches: '1a:00.0'") == two


def test_granting_a_views_nodes_gives_that_view(node):
    keys = "grant: true, gpus: [1, 6], rdma: {nearest: 2}, umad: true, imex_channels: 1"
    wanted = node.view(keys)
    nodes = {found.rdev for found in nodes_of(wanted, node.inventory)}
    assert node.container(one_view(keys), nodes) == wanted
