"""`check`, `devices` and `env` on a mixed fleet."""

import os

import pytest

from vsysfs.host.sim import description as d

BRIDGE = d.Nic(nvlink_bridge=True)


def warnings(result):
    return [(warning["kind"], warning["devices"]) for warning in result.json["warnings"]]


def test_several_hosts_are_each_reported(vsysfs, policy, small_host, h100):
    path, small = (
        policy("name: a, gpus: 0, rdma: {min_rate: 400, nearest: 1}"),
        small_host(d.Gpu(), d.Nic(gbps=200)),
    )
    alone = [vsysfs("check", path, "--host", host, "--json").json for host in (h100, small)]
    assert [[view["rdma"] for view in one["views"]] for one in alone] == [[["mlx5_0:1"]], [[]]]
    fleet = vsysfs("check", path, "--host", h100, "--host", small, "--json").json
    assert [{"version": 1, **one} for one in fleet["hosts"]] == [
        {"name": str(host), "error": None, **one} for host, one in zip((h100, small), alone, strict=True)
    ]
    out = vsysfs("check", path, "--host", h100, "--host", small).out
    assert (
        out.index(f"== {h100} ==")
        < out.index("0 warnings")
        < out.index(f"== {small} ==")
        < out.index("1 warning")
    )
    assert out.endswith("is valid on 2 of 2 hosts.\n")


def test_a_host_that_fails_does_not_stop_the_others(vsysfs, policy, small_host):
    one, two = small_host(d.Gpu()), small_host(d.Gpu(), d.Gpu())
    arguments = "check", policy("name: a, gpus: 1"), "--host", one, "--host", "nope", "--host", two
    result = vsysfs(*arguments, "--json", code=2, quiet=False)
    assert [bool(host["error"]) for host in result.json["hosts"]] == [True, True, False]
    assert result.err.startswith(f"vsysfs: {one}: ") and "no GPU '1'" in result.err
    assert "is valid on 1 of 3 hosts" in vsysfs(*arguments, code=2, quiet=False).out
    assert "--svg draws one host" in vsysfs(*arguments, "--svg", "/dev/null", code=2).err


@pytest.mark.parametrize(
    ("rdma", "kept"),
    [
        ("exclude: mlx5_0", ["mlx5_2", "mlx5_3"]),
        ("exclude: [mlx5_0, mlx5_2]", ["mlx5_3"]),
        ("exclude: mlx5_0, vf: false", None),
        ("exclude: mlx5_0, vf: true", None),
        ("exclude: mlx5_0, nearest: 1", None),
        ("exclude: mlx5_2", None),
    ],
)
def test_excluding_a_port_but_not_its_vfs(vsysfs, tmp_path, small_host, rdma, kept):
    host = small_host(d.Gpu(), d.Nic(vfs=2), d.Nic())
    in_view, in_limit = f"views: [{{name: a, match: {{}}, rdma: {{{rdma}}}}}]", f"limit: {{rdma: {{{rdma}}}}}"
    path = tmp_path / "policy.yaml"
    for text in (in_view, in_limit):
        path.write_text(text)
        found = warnings(vsysfs("check", path, "--host", host, "--json"))
        assert [devices for kind, devices in found if kind == "exclude"] == ([kept] if kept else [])


def test_a_view_for_other_nodes_is_no_error(vsysfs, policy, small_host):
    path = policy("name: big, match: {hostname: no-such-node-*}, gpus: 99")
    live = vsysfs("check", path)
    assert "on nodes named no-such-node-* gpus none on this node" in live.words and "0 warnings" in live.out
    assert warnings(vsysfs("check", path, "--host", small_host(d.Gpu()), "--json")) == [("hostname", [])]
    here = policy(f"name: big, match: {{hostname: '{os.uname().nodename}'}}, gpus: 99")
    assert "no GPU '99'" in vsysfs("check", here, code=2).err


def test_a_guess_at_the_rails_is_warned_of_before_any_job_has_a_gpu(vsysfs, policy, small_host):
    host = small_host(d.Gpu(), d.Nic(), d.Nic("Ethernet"))
    for view in ("match: {}", "match: {}, gpus: {from: slurm}"):
        [found] = vsysfs("check", policy(f"name: a, {view}, rdma: nearest"), "--host", host, "--json").json[
            "warnings"
        ]
        assert found["kind"] == "rails" and found["message"].startswith("a: mlx5_0, mlx5_1 are equally fast")


def test_a_bridge_is_no_near_port_and_is_warned_of_in_a_view_with_gpus(vsysfs, policy, small_host):
    host = small_host(d.Switch((d.Gpu(), BRIDGE)), d.Nic())
    for rdma, expected in (("nearest", []), ("all", [("bridge", ["mlx5_0"])])):
        assert (
            warnings(vsysfs("check", policy(f"name: a, gpus: 0, rdma: {rdma}"), "--host", host, "--json"))
            == expected
        )


def test_devices_says_what_each_port_is(vsysfs, small_host):
    host = small_host(
        BRIDGE, d.Nic(device=0x1023, planes=2, serial="a"), d.Switch((d.DataDirect("a"), d.Gpu()))
    )
    words = vsysfs("devices", "--host", host).words
    for row in (
        "mlx5_0 (NVLink bridge) 0000:11",
        "mlx5_1 (Data Direct) 0000:12",
        "smi0:2 (management) 0000:12",
    ):
        assert row in words
    data = vsysfs("devices", "--host", host, "--json").json
    assert data["rdma_without_data"] == {
        "mlx5_0:1": "nvlink-bridge",
        "smi0:1": "management",
        "smi0:2": "management",
    }
    assert data["data_direct"] == {"mlx5_1:1": "0000:15:00.0"}
    assert data["distances"]["0000:16:00.0"]["mlx5_1:1"] == "PIX"


def test_env_names_only_ports_that_carry_data(vsysfs, small_host):
    variables = vsysfs("env", "--host", small_host(BRIDGE, d.Nic(planes=2)), "--json").json["variables"]
    assert variables["NCCL_IB_HCA"] == "=mlx5_1:1"
