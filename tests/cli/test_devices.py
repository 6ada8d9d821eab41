import re
from xml.etree import ElementTree

import pytest

from tests.support.needs import captures_dir, topologies_dir
from vsysfs.host.sim import description as d


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_the_tables_hold_every_device(vsysfs, h100, h100_inventory):
    out = vsysfs("devices", "--host", h100).out
    assert out.startswith("8 GPUs, 4 NVSwitches, 18 RDMA ports\n")
    assert ["GPU4", "0000:89:00.0", "1", "nvidia0", h100_inventory.gpus[4].uuid] in rows(out)
    assert ["mlx5_0", "0000:0c:00.0", "0", "ACTIVE", "InfiniBand", "400", "ibp12s0"] in rows(out)
    names = re.findall(r"^(mlx5_\d+) .*0000:", out, re.MULTILINE)
    assert names == [f"mlx5_{n}" for n in range(18)]
    assert max(map(len, out.splitlines())) <= 80


def test_the_tree_keeps_forks_and_folds_the_rest(vsysfs, small_host):
    pair = d.Switch((d.Gpu(), d.Nic(down=(0,))))
    host = small_host(d.Switch((pair, d.Switch((d.Gpu(),)), d.Nvme())), d.Nic(vfs=3), d.Nic(driver=None))
    tree = vsysfs("devices", "--host", host).out.partition("PCI tree\n")[2].partition("\n\n")[0]
    assert re.sub(r" 0000:\w\w:\w\w\.\d", "", tree).splitlines() == [
        "NUMA node 0",
        "└─ root bus 0000:10",
        "   ├─ switch tree",
        "   │  ├─ switch",
        "   │  │  ├─ GPU0",
        "   │  │  └─ mlx5_0 DOWN",
        "   │  └─ GPU1",
        "   ├─ bridge",
        "   │  ├─ mlx5_1",
        "   │  └─ 3 VFs",
        "   └─ no ibdev",
        "Not drawn: 1 other PCI function, which every view shows.",
    ]


def test_a_wide_matrix_continues_below_and_agrees_with_the_json(vsysfs, dgx2):
    out = vsysfs("devices", "--host", dgx2).out
    assert max(map(len, out.splitlines())) <= 80
    printed = {}
    for row in rows(out.partition("to each port\n")[2])[:-2]:
        if row and row[0].startswith("GPU"):
            gpus = row
        elif row:
            printed |= {(gpu, f"{row[0]}:1"): cell for gpu, cell in zip(gpus, row[1:], strict=True)}
    data = vsysfs("devices", "--host", dgx2, "--json").json
    assert printed == {
        (f"GPU{gpu['index']}", port): distance
        for gpu in data["gpus"]
        for port, distance in data["distances"][gpu["address"]].items()
    }
    assert len(printed) == 16 * 9
    assert [printed[f"GPU{n}", "mlx5_0:1"] for n in (0, 2, 4, 8)] == ["PIX", "PXB", "NODE", "SYS"]


def test_the_json_of_a_real_capture(vsysfs):
    capture = captures_dir() / "32em64t-2n8c+dax+nvme+mic+dimms.tar.bz2"
    assert vsysfs("devices", "--host", capture, "--json").json["rdma"] == [
        {
            "name": "mlx4_0",
            "port": 1,
            "address": "0000:82:00.0",
            "numa": 1,
            "path": "/sys/devices/pci0000:80/0000:80:02.2/0000:82:00.0",
            "physfn": None,
            "state": "ACTIVE",
            "link_layer": "InfiniBand",
            "rate": "56 Gb/sec (4X FDR)",
            "netdevs": ["ib0"],
            "uverbs": "/dev/infiniband/uverbs0",
        }
    ]


def test_a_policy_can_classify_more_gpus(vsysfs, policy):
    capture = captures_dir() / "32intel64-2p8co2t+8ve.tar.bz2"
    path = policy(top="classify: {gpu: ['1bcf:001c']}")
    data = vsysfs("devices", "--host", capture, "--policy", path, "--json").json
    assert len(data["gpus"]) == 8
    assert [function["address"] for function in data["rdma_without_ibdev"]] == [
        "0000:1a:00.0",
        "0000:3e:00.0",
    ]


def test_a_topology_file_gives_a_flat_guest_its_distances(vsysfs, hyperv, policy):
    def first_row(*args):
        return list(
            vsysfs("devices", "--host", hyperv, "--json", *args).json["distances"]["0001:00:00.0"].values()
        )

    assert first_row() == ["NODE"] * 4 + ["SYS"] * 4
    path = policy(top=f"topology: {topologies_dir() / 'azure-ndv5-topo.xml'}")
    assert first_row("--policy", path) == ["PIX"] + ["NODE"] * 3 + ["SYS"] * 4


def test_a_long_name_is_never_cut(vsysfs, small_host, tmp_path, monkeypatch):
    name = "mlx5_" + "x" * 58
    monkeypatch.setenv("COLUMNS", "40")
    host = small_host(d.Gpu(), d.Nic(ibdev=name))
    out = vsysfs("devices", "--host", host, "--svg", tmp_path / "a.svg").out
    assert {word for word in out.split() if "xx" in word} == {name}
    assert name in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("cards", "first_line"),
    [
        ((d.Nvme(),), "0 GPUs, 0 NVSwitches, 0 RDMA ports"),
        ((d.Gpu(),), "1 GPU, 0 NVSwitches, 0 RDMA ports"),
        ((d.Gpu(), d.Ethernet(software_rdma="rxe")), "1 GPU, 0 NVSwitches, 1 RDMA port"),
        ((d.Nic(driver="mlx4_core", ports=2),), "0 GPUs, 0 NVSwitches, 2 RDMA ports"),
    ],
)
def test_hosts_that_lack_a_kind_of_device(vsysfs, small_host, tmp_path, cards, first_line):
    out = vsysfs("devices", "--host", small_host(*cards), "--svg", tmp_path / "a.svg").out
    assert out.splitlines()[0] == first_line
    assert first_line in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()


def test_a_picture_that_cannot_be_written(vsysfs, h100, tmp_path):
    result = vsysfs("devices", "--host", h100, "--svg", tmp_path / "no" / "a.svg", code=2)
    assert "no/a.svg: No such file or directory" in result.err
