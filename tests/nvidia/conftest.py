import functools
from pathlib import Path

import pytest

from tests.nvidia import wiring
from tests.nvidia.driver import RELEASES, driver_for
from tests.support.nvidia import inventory_of
from vsysfs.host.load import prepare_host


@pytest.fixture(scope="session")
def named(tmp_path_factory):
    """Gives a simulated host's folder and inventory, by name. They are shared: do not change them."""

    @functools.cache
    def make(name):
        scratch = tmp_path_factory.mktemp(name)
        scratch.chmod(0o755)
        folder = Path(prepare_host(name, scratch))
        return folder, inventory_of(folder)

    return make


@pytest.fixture(params=RELEASES)
def install(request, sandbox, named, monkeypatch):
    """Gives a host's folder, its inventory, and the variables under which NVIDIA's programs run on it."""

    def make(name):
        host, inventory = named(name)
        nvlinks = wiring.to_switches if inventory.nvswitches else wiring.to_switches_off_the_bus
        env = driver_for(sandbox, host, inventory, nvlinks, request.param).variables()
        # The modules of `verify` look for nvidia-smi here.
        monkeypatch.setenv("PATH", env["LD_LIBRARY_PATH"], prepend=":")
        return host, inventory, env

    return make
