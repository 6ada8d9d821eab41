"""NCCL's releases, the doubles, and the hosts that they run on."""

import contextlib
import dataclasses
import functools
import platform
import subprocess
from pathlib import Path

import pytest

from tests.nccl.judge import GpuNode, Judge
from tests.nvidia import wiring
from tests.nvidia.driver import driver_for
from tests.support.guests import GUESTS
from tests.support.needs import lab_dir, need, need_tool
from tests.support.nvidia import load_driver
from tests.support.policies import Machine
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.host.sim.named import NAMED

# The switch is not Broadcom's kind, which the simulator would link to its neighbour.
_PAIR = d.Switch((d.Gpu(), d.Gpu(), d.Nic()), vendor=0x10B5, device=0x9781)
#: Two bridged pairs of PCIe cards, each with an adapter, and no NVSwitch.
PAIRS = d.Description((d.Root(0x10, (_PAIR,)), d.Root(0x80, (_PAIR,))))
#: Cards beside a GPU, so that GPUDirect RDMA depends on NCCL's finding each one's place.
CARDS = d.Description(
    (
        d.Root(0x10, (d.Switch((d.Gpu(), d.Nic("Ethernet", functions=2, vfs=4))),)),
        d.Root(0x80, (d.Switch((d.Gpu(), d.Nic("Ethernet", functions=2, bond=True))),), numa=1),
    )
)
#: By name: the description and the NVLink wiring.
NODES = {
    "h100": (NAMED["h100"], wiring.to_switches),
    "dgx2": (NAMED["dgx2"], wiring.to_switches),
    "hyperv": (NAMED["hyperv"], wiring.to_switches_off_the_bus),
    "b200": (NAMED["b200"], wiring.to_switches_off_the_bus),
    "gb200": (NAMED["gb200"], wiring.to_switches_off_the_bus),
    "gb300": (NAMED["gb300"], wiring.to_switches_off_the_bus),
    "one bus": (GUESTS["one bus"], wiring.to_switches_off_the_bus),
    "root ports": (GUESTS["root ports"], wiring.to_switches_off_the_bus),
    "pairs": (PAIRS, wiring.in_pairs),
    "cards": (CARDS, wiring.no_links),
}


@pytest.fixture(
    params=["2.27", *(pytest.param(name, marks=pytest.mark.on_request) for name in ("2.21", "newest"))]
)
def release(request):
    """The name of a release of NCCL in the lab."""
    return request.param


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    """The folder of the libraries that stand in for the hardware."""
    need(platform.machine() == "x86_64", "CUDA's double is for x86-64")
    need(Path("/usr/include/infiniband/verbs.h").exists(), "libibverbs-dev is not installed")
    need_tool("gcc")
    folder = tmp_path_factory.mktemp("doubles")
    makefile = Path(__file__).with_name("doubles") / "Makefile"
    subprocess.run([need_tool("make"), "--silent", "-f", makefile], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """Builds a description's host, once."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def make(description):
            folder = tmp_path_factory.mktemp("host")
            folder.chmod(0o755)
            build(description, folder)
            host = stack.enter_context(contextlib.closing(open_host(str(folder))))
            return Machine(host, scan(host))

        yield make


@pytest.fixture
def judge_on(sandbox, release, doubles, simulated):
    """Gives the judge for one of NODES. Keywords change the host's description."""
    library = lab_dir() / "nccl" / release / "libnccl.so.2"
    need(library.exists(), f"{library} is missing: run .ci/setup-nccl, with --all for the tests on request")

    def make(name, **changes):
        description, nvlinks = NODES[name]
        if release == "2.21":  # it knows the peer-memory module only by the older one's files
            changes.setdefault("peermem", "nv_peer_mem")
        machine = simulated(dataclasses.replace(description, **changes))
        sandbox.make_nodes(machine.inventory)
        load_driver(sandbox, machine.host.folder)
        driver = driver_for(sandbox, machine.host.folder, machine.inventory, nvlinks)
        return Judge(sandbox, library, doubles, GpuNode(machine, driver))

    return make
