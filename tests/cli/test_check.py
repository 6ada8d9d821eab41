import json
import re
from xml.etree import ElementTree

from tests.support.needs import topologies_dir
from vsysfs.host.load import loaded_host
from vsysfs.host.sim import description as d

SVG = "{http://www.w3.org/2000/svg}"


def warnings_of(vsysfs, path, host):
    found = vsysfs("check", path, "--host", host, "--json").json["warnings"]
    words = vsysfs("check", path, "--host", host).words
    assert all(f"warning: {warning['message']}" in words for warning in found)
    return [(warning["kind"], warning["views"], warning["devices"]) for warning in found]


def test_each_views_devices_are_marked(vsysfs, h100, policy):
    path = policy("name: a, gpus: [0, 1], rdma: nearest", "name: b, gpus: [6, 7], rdma: nearest")
    out = vsysfs("check", path, "--host", h100).out
    marked = dict(re.findall(r"─ \S+ (\w+)  +([ab ]+)$", out, re.MULTILINE))
    assert marked == {
        **dict.fromkeys(["GPU0", "GPU1", "mlx5_0", "mlx5_1"], "a"),
        **dict.fromkeys(["GPU6", "GPU7", "mlx5_6", "mlx5_7"], "b"),
        "NVSwitches": "a b",
    }
    assert re.search(r"^mlx5_1 +NODE\* +PXB\* +NODE +NODE +SYS ", out, re.MULTILINE)
    assert out.endswith("is valid: 2 views, 0 warnings.\n")


def test_one_view_alone_needs_only_its_own_devices(vsysfs, h100, policy):
    path = policy("name: here, gpus: [4], rdma: nearest", "name: other, rdma: [efa_0]")
    assert "policy.yaml:4" in vsysfs("check", path, "--host", h100, code=2).err
    (view,) = vsysfs("check", path, "--host", h100, "--view", "here", "--json").json["views"]
    assert (view["gpus"], view["rdma"], view["nvswitches"]) == (["0000:89:00.0"], ["mlx5_4:1"], [])
    assert "policy.yaml:3" in view["reasons"]["mlx5_4:1"]
    assert "other" in vsysfs("check", path, "--host", h100, "--view", "hree", code=2).err


def test_the_limit_is_checked_even_with_no_view(vsysfs, h100, policy):
    assert "mlx9_0" in vsysfs("check", policy(top="limit: {rdma: [mlx9_0]}"), "--host", h100, code=2).err


def test_warns_of_shared_devices(vsysfs, h100, policy):
    path = policy("name: a, gpus: [0, 1], rdma: nearest", "name: b, gpus: [1, 2], rdma: nearest")
    assert warnings_of(vsysfs, path, h100) == [("shared", ["a", "b"], ["GPU1", "mlx5_1"])]


def test_warns_of_a_far_gpu(vsysfs, h100, policy):
    path = policy("name: a, gpus: [0, 1], rdma: [mlx5_0]", "name: no-ports, gpus: [2]")
    assert warnings_of(vsysfs, path, h100) == [("far", ["a"], ["GPU1"])]
    assert "(NODE to mlx5_0); mlx5_1 would be PXB" in vsysfs("check", path, "--host", h100).words


def test_no_gpu_is_far_where_the_host_has_nothing_nearer(vsysfs, hyperv, policy):
    assert warnings_of(vsysfs, policy("name: a, gpus: [0], rdma: [mlx5_ib3]"), hyperv) == []
    assert warnings_of(vsysfs, policy("name: a, gpus: [0], rdma: [mlx5_ib4]"), hyperv) == [
        ("far", ["a"], ["GPU0"])
    ]


def test_warns_of_a_filter_that_selects_nothing(vsysfs, h100, policy):
    path = policy("name: a, gpus: {numa: 7}", "name: b, rdma: nearest", "name: c, rdma: {numa: 0}", "name: d")
    assert warnings_of(vsysfs, path, h100) == [("empty", ["a"], []), ("empty", ["b"], [])]


def test_warns_of_nearest_on_a_flat_tree_with_no_topology(vsysfs, hyperv, policy):
    view = "name: a, gpus: [0], rdma: nearest"
    assert warnings_of(vsysfs, policy(view), hyperv) == [("flat", ["a"], [])]
    path = policy(view, top=f"topology: {topologies_dir() / 'azure-ndv5-topo.xml'}")
    assert warnings_of(vsysfs, path, hyperv) == []


def test_the_flat_warning_recommends_rebuilding_and_check_draws_the_result(vsysfs, cloud, policy):
    guest, view = cloud("one bus"), "name: a, gpus: [2], rdma: nearest"
    assert "`rebuild_pci: true`" in vsysfs("check", policy(view), "--host", guest.host.folder).words
    args = policy(f"{view}, rebuild_pci: true", top=guest.top), "--host", guest.host.folder
    words = vsysfs("check", *args).words
    assert "PCI tree, as rebuilt from guest.xml" in words and "0 warnings" in words
    assert (
        "NUMA node 1 ├─ root bus fffe:0b, switch fffe:0c:00.0 "
        "│ ├─ 0000:00:08.0 mlx5_2 shown as 0000:fd:00.0 a "
        "│ └─ 0000:00:04.0 GPU2 a"
    ) in words
    [data] = vsysfs("check", *args, "--json").json["views"]
    assert data["moved"]["0000:00:08.0"].endswith("/fffe:0c:00.0/0000:00:02.7/0000:fd:00.0")


def test_a_machine_with_no_devices_points_to_the_simulator(vsysfs, policy, tmp_path, monkeypatch):
    (tmp_path / "sys").mkdir()
    monkeypatch.setattr("vsysfs.report.survey.loaded_host", lambda _: loaded_host(str(tmp_path)))
    assert vsysfs("check", policy("name: a, gpus: [0]"), code=2).err.endswith("add --host h100\n")


def test_warns_of_a_port_that_is_down(vsysfs, small_host, policy):
    host = small_host(d.Nic(driver="mlx4_core", ports=2, down=(1,)))
    assert warnings_of(vsysfs, policy("name: a, rdma: all"), host) == [("down", ["a"], ["mlx4_0:2"])]
    assert warnings_of(vsysfs, policy("name: a, rdma: ['mlx4_0:1']"), host) == []


def test_warns_of_peermem_without_the_module(vsysfs, small_host, policy):
    path = policy("name: a, peermem: always", "name: b")
    assert warnings_of(vsysfs, path, small_host(d.Gpu(), peermem=None)) == [("peermem", ["a"], [])]
    assert warnings_of(vsysfs, path, small_host(d.Gpu())) == []


def test_views_that_depend_on_a_container_say_so(vsysfs, h100, policy):
    path = policy(
        "name: system, match: {namespace: kube-system}, skip: true",
        "name: ml, match: {namespace: ml}, rdma: nearest",
        "name: storage, match: {namespace: storage}, rdma: [mlx5_8]",
        "name: fast, match: {namespace: fast}, rdma: {link_layer: InfiniBand, nearest: 1}",
        "name: backup, match: {namespace: backup}, rdma: [mlx5_8]",
    )
    words = vsysfs("check", path, "--host", h100).words
    assert "system: containers that match are left alone" in words
    assert "gpus those that the runtime grants rdma the nearest to its GPUs of those that" in words
    assert "rdma mlx5_8, as far as the runtime grants them" in words
    assert "the runtime grants, by {link_layer: [InfiniBand], nearest: 1}" in words
    assert words.endswith("5 views, 0 warnings.")


def test_views_that_a_slurm_step_can_match_say_so(vsysfs, h100, policy):
    path = policy(
        "name: opt-out, match: {comment: novsysfs}, skip: true",
        "name: debug, match: {partition: debug}, rdma: [mlx5_8]",
        "name: job, match: {}, rdma: nearest",
    )
    words = vsysfs("check", path, "--host", h100).words
    assert "opt-out: Slurm steps that match are left alone" in words
    assert "debug: for Slurm steps that match gpus those that Slurm grants rdma mlx5_8, as far as Sl" in words
    assert "job: for containers and Slurm steps that match gpus those that the runtime or Slurm" in words
    assert "A container or Slurm step that no view matches" in words


def test_a_view_that_depends_on_a_job_can_be_tried(vsysfs, h100, policy, monkeypatch):
    path = policy("name: job, gpus: {from: slurm}, rdma: nearest")
    monkeypatch.delenv("SLURM_JOB_GPUS", raising=False)
    monkeypatch.delenv("SLURM_STEP_GPUS", raising=False)
    assert (
        "or all if it has none (here and now: mlx5_0, mlx5_1," in vsysfs("check", path, "--host", h100).words
    )
    monkeypatch.setenv("SLURM_JOB_GPUS", "5")
    words = vsysfs("check", path, "--host", h100).words
    assert (
        "(here and now: GPU5) rdma the nearest to its GPUs, or all if it has none (here and now: mlx5_5)"
        in words
    )


def test_a_views_name_stays_text(vsysfs, small_host, policy, tmp_path):
    name = "[bold]</text><script>&amp; :smile: 队列[/]"
    path = policy(f"name: {json.dumps(name)}, gpus: all")
    out = vsysfs("check", path, "--host", small_host(d.Gpu()), "--svg", tmp_path / "a.svg").out
    assert out.count(name) == 2
    picture = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert name in picture.itertext()
    assert {element.tag.removeprefix(SVG) for element in picture.iter()} == {
        *("svg", "title", "style", "rect", "circle", "path", "text")
    }


def test_the_picture_colours_each_device_as_its_views_and_holds_all_it_draws(vsysfs, dgx2, policy, tmp_path):
    views = [f"name: view-with-a-long-name-{n}, gpus: [{n}], rdma: nearest" for n in range(15)]
    vsysfs("check", policy(*views), "--host", dgx2, "--svg", tmp_path / "a.svg")
    picture = ElementTree.parse(tmp_path / "a.svg").getroot()
    dots, found = [], {}
    for shape in picture:
        if shape.tag == SVG + "circle":
            dots.append(shape.get("fill"))
        elif shape.tag == SVG + "text":
            found.setdefault(shape.text, dots)
            dots = []
        elif shape.tag == SVG + "rect":
            assert float(shape.get("x")) + float(shape.get("width")) <= float(picture.get("width"))
            assert float(shape.get("y")) + float(shape.get("height")) <= float(picture.get("height"))
    first, second = found["view-with-a-long-name-0"], found["view-with-a-long-name-1"]
    assert first != second
    assert (found["GPU0"], found["GPU1"], found["mlx5_0"], found["GPU15"]) == (
        first,
        second,
        first + second,
        [],
    )
