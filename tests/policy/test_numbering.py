"""A source's or a variable's index counts as its owner counts. A policy's counts every GPU."""

import pytest

from tests.support.policies import one_view
from vsysfs.host.sim import description as d
from vsysfs.policy.selection.renumber import renumbered

CUDA, NVIDIA = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"


@pytest.fixture(scope="module")
def workstation(machine):
    """GPU 0 is integrated graphics and GPU 1 a virtual machine's, so CUDA's 0 is GPU 2."""
    onboard = (d.Chipset(), d.Chipset(), d.IntegratedGraphics())
    return machine(d.Root(0, (d.Gpu(driver="vfio-pci"), d.Gpu(), d.Gpu(), d.Gpu()), onboard))


@pytest.mark.parametrize(
    ("source", "variable"), [("env", NVIDIA), ("flux", CUDA), ("slurm", "SLURM_JOB_GPUS")]
)
def test_a_source_counts_only_gpus_that_compute(workstation, source, variable):
    found = workstation.view(f"gpus: {{from: {source}}}", **{variable: "0,2"})
    assert (workstation.shown(found), found.doubt) == ([2, 4], "")


def test_all_means_all_of_nvidias(workstation):
    assert workstation.shown(workstation.view("gpus: {from: env}", **{NVIDIA: "all"})) == [2, 3, 4]


def test_an_index_in_a_policy_counts_every_gpu(workstation):
    assert workstation.shown(workstation.view("gpus: [0, 2]")) == [0, 2]


def test_a_container_keeps_its_gpu_and_the_graphics_that_nvidia_does_not_count(workstation):
    found = workstation.container(
        one_view("gpus: {from: env}"), workstation.nodes(0, 2, 3), env={NVIDIA: "0"}
    )
    assert workstation.shown(found) == [0, 2]


@pytest.mark.parametrize(
    ("gpus", "before", "after"),
    [
        ("[3, 4]", {CUDA: "2,1"}, {CUDA: "1,0"}),
        ("[0, 1, 4]", {CUDA: "2"}, {CUDA: "0"}),
        ("[0, 4]", {CUDA: "2", "ZE_AFFINITY_MASK": "0"}, {CUDA: "0", "ZE_AFFINITY_MASK": "0"}),
        ("[4]", {CUDA: "2", "ZE_AFFINITY_MASK": "2"}, {CUDA: "0", "ZE_AFFINITY_MASK": "0"}),
    ],
)
def test_each_variable_is_renumbered_among_its_own_gpus(workstation, gpus, before, after):
    found = renumbered(before, workstation.inventory, workstation.view(f"gpus: {gpus}"))
    assert (found.variables, found.warning) == (after, "")


def test_a_container_is_not_narrowed_under_cudas_numbers(node):
    """No hook can renumber a container's variable, and "2,3" would name nothing among two GPUs."""
    found = node.container(one_view("gpus: {from: flux}"), node.nodes(*range(8)), env={CUDA: "2,3"})
    assert node.shown(found) == list(range(8))
    assert f"{CUDA} would name other GPUs" in found.doubt


@pytest.mark.parametrize(
    ("gpus", "environ", "expected", "doubt"),
    [
        ((d.Gpu(slices=2), d.Gpu()), {"SLURM_JOB_GPUS": "1"}, [0, 1], "count MIG slices"),
        ((d.Gpu(), d.Gpu()), {"SLURM_JOB_GPUS": "1", CUDA: "MIG-0a1b"}, [0, 1], "count MIG slices"),
        ((d.Gpu(slices=2), d.Gpu()), {NVIDIA: "0:1"}, [0], ""),
        ((d.Gpu(device=0x1EB8), d.Gpu()), {CUDA: "0"}, [0, 1], "fastest GPU first"),
        ((d.Gpu(device=0x1EB8), d.Gpu()), {CUDA: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [0], ""),
    ],
)
def test_numbers_that_cannot_be_counted_keep_every_gpu(machine, gpus, environ, expected, doubt):
    host = machine(d.Root(0, gpus))
    source = {"SLURM_JOB_GPUS": "slurm", NVIDIA: "env", CUDA: "flux"}[next(iter(environ))]
    found = host.view(f"gpus: {{from: {source}}}", **environ)
    assert host.shown(found) == expected
    assert doubt in found.doubt
    assert bool(found.doubt) == bool(doubt)


ZE, HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"


@pytest.mark.parametrize("driver", ["i915", "xe"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({ZE: "2,3,4,5"}, "0,1,2,3"),
        ({ZE: "5,2", HIERARCHY: "FLAT"}, "3,0"),
        ({ZE: "3", HIERARCHY: "COMBINED"}, "1"),
        ({ZE: "1,2", HIERARCHY: "COMPOSITE"}, "0,1"),
        ({ZE: "2.1,1"}, "1.1,0"),
    ],
)
def test_level_zero_counts_tiles_unless_it_is_told_to_count_cards(machine, driver, before, after):
    host = machine(d.Root(0x10, (d.IntelGpu(driver=driver),) * 4))
    found = renumbered(before, host.inventory, host.view("gpus: [1, 2]"))
    assert (found.variables, found.warning) == ({ZE: after}, "")


def test_level_zero_counts_each_cards_own_tiles_and_integrated_graphics_last(machine):
    onboard = (d.Chipset(), d.Chipset(), d.IntegratedGraphics())
    host = machine(d.Root(0, (d.IntelGpu(tiles=1), d.IntelGpu(), d.IntelGpu()), onboard))
    assert renumbered({ZE: "3,4,5"}, host.inventory, host.view("gpus: [0, 3]")).variables == {ZE: "0,1,2"}


def test_an_index_in_a_policy_counts_the_cards_before_their_vfs(machine):
    host = machine(d.Root(0x10, (d.IntelGpu(tiles=1, vfs=2), d.IntelGpu(tiles=1))))
    found = [host.view(f"gpus: [{index}]") for index in range(4)]
    assert [min(one.gpus)[5:] for one in found] == ["11:00.0", "12:00.0", "11:00.1", "11:00.2"]
    assert renumbered({ZE: "3"}, host.inventory, found[1]).variables == {ZE: "0"}  # it counts in PCI order
