"""`check` warns of the parts of a policy that do not take effect as written."""

import re

import pytest

from tests.support.needs import topologies_dir
from vsysfs.host.sim import description as d
from vsysfs.report.survey import surveyed


@pytest.fixture
def warned(vsysfs, policy, h100):
    def check(kind, *views, top="", host=h100):
        found = vsysfs("check", policy(*views, top=top), "--host", host, "--json").json["warnings"]
        return [(warning["views"], warning["devices"]) for warning in found if warning["kind"] == kind]

    return check


def test_another_machines_topology_leaves_the_tree_flat(warned, hyperv):
    view, top = "name: a, gpus: [1], rdma: nearest", f"topology: {topologies_dir() / 'oci-H100-topology.xml'}"
    ports = [f"mlx5_ib{n}" for n in range(8)]
    assert warned("topology", view, top=top, host=hyperv) == [(["a"], ["GPU1", *ports])]
    assert warned("flat", view, top=top, host=hyperv) == [(["a"], [])]
    assert warned("flat", top="limit: {rdma: nearest}", host=hyperv) == [([], [])]


def test_a_rebuilt_tree_with_no_adapter_beside_a_gpu(warned, hyperv, tmp_path):
    azure = (topologies_dir() / "azure-ndv5-topo.xml").read_text()
    no_adapters = re.sub(".*0x0207.*", "", azure)
    no_switches = re.sub(".*0x0604.*|</pci>", "", azure)
    for text, expected in ((azure, []), (no_adapters, [(["a"], [])]), (no_switches, [(["a"], [])])):
        (tmp_path / "t.xml").write_text(text)
        assert (
            warned("topology", "name: a, rebuild_pci: true", top="topology: t.xml", host=hyperv) == expected
        )


def test_a_topology_needs_only_what_nearest_chooses_among(warned, small_host, tmp_path):
    host = small_host(d.Gpu(), d.Gpu(), d.Nic(vfs=1), d.Nic("Ethernet"))
    with surveyed(str(host), None) as survey:
        inventory = survey.inventory
    card = next(adapter for adapter in inventory.adapters if adapter.name == "mlx5_0")
    listed = "".join(f'<pci busid="{device.address}"/>' for device in (inventory.gpus[0], card))
    (tmp_path / "t.xml").write_text(f'<system><cpu numaid="0">{listed}</cpu></system>')
    views = (
        "name: ib, gpus: [0], rdma: {link_layer: InfiniBand, nearest: 1}",
        "name: any, gpus: [0], rdma: nearest",
        "name: job, gpus: {from: slurm}, rdma: {link_layer: InfiniBand, nearest: 1}",
        "name: named, gpus: all, rdma: all",
    )
    found = warned("topology", *views, top="topology: t.xml", host=host)
    assert found == [(["any"], ["mlx5_1"]), (["job"], ["GPU1"])]


@pytest.mark.parametrize(
    ("keys", "limit", "cut"),
    [
        ("gpus: [0, 5], rdma: [mlx5_0]", "gpus: 0-3, rdma: {exclude: mlx5_0}", ["GPU5", "mlx5_0"]),
        ("gpus: all, rdma: {numa: 0}", "gpus: 0-3, rdma: {exclude: mlx5_0}", []),
        ("rdma: [mlx5_0, mlx5_1]", "gpus: [0], rdma: nearest", ["mlx5_1"]),
        ("gpus: [0, 5], rdma: [mlx5_0]", "gpus: {from: slurm, numa: 0}, rdma: nearest", ["GPU5"]),
    ],
)
def test_the_limit_cuts_what_a_view_names(warned, keys, limit, cut):
    assert warned("limit", f"name: a, {keys}", top=f"limit: {{{limit}}}") == ([(["a"], cut)] if cut else [])


@pytest.mark.parametrize(
    ("top", "view", "warns"),
    [
        ("limit: {gpus: [0]}", "match: {}", True),
        ("limit: {gpus: [0]}", "match: {namespace: gpu-operator}, skip: true", True),
        ("limit: {gpus: [0]}", "match: {privileged: true}, skip: true", False),
        ("limit: {gpus: [0]}", "match: {privileged: true}", False),
        ("limit: {gpus: [0]}\nunmatched: skip", "match: {}", False),
        ("", "match: {}", False),
    ],
)
def test_a_limit_hides_devices_from_privileged_containers(warned, top, view, warns):
    assert warned("privileged", f"name: a, {view}", top=top) == [([], [])] * warns


def test_the_limit_cuts_a_named_switch(warned, h100_inventory):
    address = h100_inventory.nvswitches[0].address
    found = warned("limit", f"name: a, nvswitches: ['{address}']", top="limit: {nvswitches: none}")
    assert found == [(["a"], [address])]


@pytest.mark.parametrize(
    ("earlier", "last", "takers"),
    [
        (["{}"], "{namespace: ml}", "a"),
        (["{}"], "{privileged: true}", ""),
        (["{privileged: true}"], "{}", ""),
        (["{}, skip: true"], "{privileged: true}", "a"),
        (["{}", "{privileged: true}"], "{namespace: ml}, skip: true", "ab"),
        (["{privileged: true}"], "{namespace: ml}, skip: true", ""),
        (["{namespace: ml}"], "{}", ""),
        (["{namespace: 'ml-*'}", "{namespace: web}"], "{namespace: ['ml-a?', web]}", "ab"),
        (["{namespace: 'ml-?'}"], "{namespace: 'ml-*'}", ""),
        (["{namespace: ml}"], "{namespace: [ml, web]}", ""),
        (["{labels: {team: '*'}}"], "{labels: {team: ml, tier: a}}", "a"),
        (["{labels: {team: '*'}}"], "{annotations: {team: ml}}", ""),
    ],
)
def test_a_view_that_earlier_ones_shadow(warned, small_host, earlier, last, takers):
    views = [f"name: {name}, match: {match}" for name, match in zip("ab", earlier, strict=False)]
    found = warned("shadowed", *views, f"name: z, match: {last}", host=small_host(d.Gpu()))
    assert found == ([(["z", *takers], [])] if takers else [])


def test_a_late_skip_is_left_only_privileged_containers(vsysfs, policy, h100):
    path = policy("name: pods, match: {}", "name: ops, match: {namespace: kube-system}, skip: true")
    assert "warning: ops: matches only privileged containers" in vsysfs("check", path, "--host", h100).words


def test_a_late_opt_out_is_left_no_step(vsysfs, policy, h100):
    path = policy("name: job, match: {}", "name: opt-out, match: {comment: a}, skip: true")
    assert "opt-out: never matches: all its Slurm steps go" in vsysfs("check", path, "--host", h100).words


def test_a_slip_in_exclude(warned, h100_inventory):
    slips = "MLX5_0, mlx5-1, mlx5_O, mxl5_3, 'MLX5_4*'"
    others = "mlx5_2, mlx5_99, mlx4_0, mlx5_bond_0, 'efa*', 'ff:00.0'"
    found = warned("exclude", f"name: a, rdma: {{exclude: [{slips}, {others}]}}")
    assert found == [(["a"], [f"mlx5_{n}"]) for n in (0, 1, 0, 3, 4)]
    uuid = h100_inventory.gpus[0].uuid
    assert warned("exclude", top=f"limit: {{gpus: {{exclude: [9, {uuid[:-2]}-]}}}}") == [([], [uuid[:-1]])]


@pytest.mark.parametrize(
    ("views", "warns"),
    [
        (["name: job, gpus: {from: slurm}"], True),
        (["name: job, match: {partition: a, namespace: b}"], True),
        (["name: job, gpus: {from: slurm}", "name: off, match: {comment: x}, skip: true"], True),
        (["name: job, rdma: nearest", "name: off, match: {comment: x}, skip: true"], True),
        (["name: off, match: {comment: x}, skip: true"], False),
        (["name: job, match: {}, gpus: {from: slurm}"], False),
        (["name: job, gpus: {from: slurm}", "name: all, match: {}"], False),
        (["name: job, gpus: [0]"], False),
    ],
)
def test_a_policy_for_slurm_that_no_step_can_match(warned, views, warns):
    assert warned("steps", *views) == ([(["job"], [])] if warns else [])
