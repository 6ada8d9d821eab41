"""The named hosts of recent machines: each GPU's ports, a view's leaks, and a capture's decisions."""

import dataclasses
import gzip
from contextlib import closing

import pytest

from tests.support.audit import audit, names_in, snapshot_of_view
from tests.support.policies import Machine, mlx5
from vsysfs.host.capture.collect import collect
from vsysfs.host.capture.identifiers import anonymize
from vsysfs.host.capture.output import write_archive
from vsysfs.host.files import open_host
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.host.sim.builder import build
from vsysfs.host.sim.named import NAMED
from vsysfs.host.sim.writer import ROOT_ONLY
from vsysfs.view.view import View

#: What `nearest` gives each GPU. The B200's are those that a DGX B200's users put in NCCL_IB_HCA.
PORTS = {
    "b200": [[name] for name in mlx5(4, 7, 8, 9, 10, 13, 14, 15)],
    "gb200": [mlx5(0, 1), mlx5(0, 1), mlx5(4, 5), mlx5(4, 5)],
    "gb300": [[name] for name in mlx5(1, 0, 3, 2)],
    "p5": [[f"rdmap{79 + 17 * gpu + n}s0" for n in range(4)] for gpu in range(8)],
}


@pytest.fixture(scope="module", params=PORTS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def node(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    build(dataclasses.replace(NAMED[name], cores=1), folder)
    with closing(open_host(str(folder))) as host:
        yield Machine(host, scan(host))


def decisions(node, rdma):
    return [node.view(f"gpus: {gpu.index}, rdma: {rdma}") for gpu in node.inventory.gpus]


def test_each_gpu_gets_its_rails(name, node):
    views = decisions(node, "nearest")
    assert [node.shown(view)[1:] for view in views] == PORTS[name]
    assert not any(view.doubt for view in views)
    assert len({view.ports for view in decisions(node, "{nearest: 1}")}) == len(node.inventory.gpus)


@pytest.mark.slow
def test_a_view_leaks_nothing(name, node):
    assignment = node.view("gpus: 1, rdma: nearest")
    seen = snapshot_of_view(View(node.host, node.inventory, assignment))
    assert audit(seen, node.inventory, assignment, node.host.addressed()) == []
    if name == "gb300":
        functions = names_in(seen, "sys/bus/pci/devices")
        assert "0009:03:00.0" in functions and functions.isdisjoint({"0008:03:00.0", "0008:06:00.0"})
        assert names_in(seen, "sys/class/net") == {"lo", "ibp3s0"}


@pytest.mark.slow
def test_a_capture_replays_to_the_same_decisions_and_holds_no_vpd(node, tmp_path):
    archive = tmp_path / "host.tar.gz"
    write_archive(anonymize(collect(node.host)), archive)
    content = gzip.decompress(archive.read_bytes())
    assert ROOT_ONLY not in content and b"SW_MNG" not in content
    with loaded_host(str(archive)) as host:
        replayed = Machine(host, scan(host))
        assert [port.use for port in replayed.inventory.ports] == [port.use for port in node.inventory.ports]
        for rdma in ("nearest", "{nearest: 1}", "{min_rate: 400}"):
            theirs, ours = ([(v, v.reasons) for v in decisions(one, rdma)] for one in (replayed, node))
            assert theirs == ours
