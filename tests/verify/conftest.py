import pytest

from tests.support.nvidia import inventory_of
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build

_RAIL = d.Switch((d.Gpu(), d.Nic()))
#: Three GPUs, each beside an adapter, on two sockets. It has few files, so that comparing them is quick.
SMALL = d.Description(
    (d.Root(0x10, (_RAIL, d.Nvme())), d.Root(0x40, (_RAIL,)), d.Root(0x80, (_RAIL,), numa=1)),
    cores=1,
    gids=2,
    pkeys=1,
)


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    """The folder of the small host. It is shared: do not change it."""
    folder = tmp_path_factory.mktemp("small")
    folder.chmod(0o755)
    build(SMALL, folder)
    return folder


@pytest.fixture(scope="session")
def inventory(host):
    return inventory_of(host)
