import contextlib

import pytest

from tests.support.policies import Machine
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build


@pytest.fixture(scope="session")
def node(h100, h100_inventory):
    """The simulated H100. GPU N is beside mlx5_N; mlx5_8 and mlx5_9 are Ethernet, with four VFs each."""
    with contextlib.closing(open_host(str(h100))) as host:
        yield Machine(host, h100_inventory)


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """Builds a small host from its root buses."""
    with contextlib.ExitStack() as stack:

        def make(*roots):
            folder = tmp_path_factory.mktemp("host")
            build(d.Description(roots, cores=1, iommu=False, gids=4, pkeys=2), folder)
            host = stack.enter_context(contextlib.closing(open_host(str(folder))))
            return Machine(host, scan(host))

        yield make
