"""The hosts in VSYSFS_CASES, which model users' reports and were not made by our simulator."""

import contextlib
import os

import pytest

from tests.kinds.checks import view_of
from tests.kinds.test_omni_path import active_units
from tests.mount.test_rebuilt import check_no_distance_is_worse
from tests.support.mounted import run_argv
from tests.support.needs import cases_dir
from tests.support.policies import Machine, parse
from vsysfs.engines.cdi import make_spec
from vsysfs.host.files import open_host
from vsysfs.host.load import prepare_host
from vsysfs.host.scan import scan
from vsysfs.policy.selection.renumber import renumbered

NO_POLICY = parse("version: 1")


@pytest.fixture
def case(tmp_path):
    with contextlib.ExitStack() as stack:

        def load(name, policy=NO_POLICY):
            (scratch := tmp_path / name).mkdir(0o755)
            folder = prepare_host(str(cases_dir() / f"{name}.tar.xz"), scratch)
            host = stack.enter_context(contextlib.closing(open_host(folder)))
            return Machine(host, scan(host, policy.extra_gpus))

        yield load


def test_omni_path_is_granted_by_its_own_node(case):
    host = case("omni-path")
    assert host.shown(host.container(NO_POLICY, {os.makedev(505, 0)})) == ["hfi1_0"]
    policy = parse("views: [{name: v, grant: true, rdma: hfi1_0}]")
    [device] = make_spec(policy, host.host, host.inventory, {}, "/run/vsysfs")["devices"]
    node = {"path": "/dev/hfi1_0", "type": "c", "major": 505, "minor": 0}
    assert node in device["containerEdits"]["deviceNodes"]


def test_psm2_finds_its_unit(sandbox, case):
    assert active_units(sandbox, case("omni-path"), "gpus: [1], rdma: nearest") == ["1"]


def test_intel_tiles(case):
    host = case("intel-tiles")
    found = renumbered({"ZE_AFFINITY_MASK": "2,3,4,5"}, host.inventory, host.view("gpus: [1, 2]"))
    assert found.variables == {"ZE_AFFINITY_MASK": "0,1,2,3"}


def test_iser_disk(sandbox, case):
    argv = run_argv(sandbox, "gpus: all", host=case("iser-disk").host.folder)
    script = "cat /sys/block/sdq/size /sys/dev/block/65:0/size; ls /sys/class/infiniband"
    assert sandbox.run([*argv, "sh", "-ec", script]).stdout.split() == ["4096", "4096"]


def test_neuron(case):
    policy = parse("classify: {gpu: ['1d0f:7364']}")
    host = case("neuron", policy)
    view = view_of(host, host.container(policy, {os.makedev(504, 0), os.makedev(504, 1)}))
    assert {"0000:13:00.0", "0000:23:00.0"} <= view.listing("sys/bus/pci/devices").keys()


@pytest.mark.parametrize(
    ("name", "gpu", "rail"), [("same-model-front-end", 2, "mlx5_3"), ("planes", 0, "mlx5_8")]
)
def test_nearest(case, name, gpu, rail):
    host = case(name)
    found = host.view(f"gpus: [{gpu}], rdma: nearest")
    assert (host.shown(found), found.doubt) == ([gpu, rail], "")


def test_one_bus(sandbox, case):
    check_no_distance_is_worse(sandbox, case("one-bus").host.folder, f"topology: {cases_dir()}/one-bus.xml")
