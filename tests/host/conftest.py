import contextlib

import pytest

from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build


@pytest.fixture
def small_host(tmp_path):
    """Builds a host with each card behind a root port of its own, and gives its folder."""

    def make(*cards, integrated=(), **options):
        folder = tmp_path / "host"
        options = {"sockets": 1, "cores": 1, "gids": 4, "pkeys": 2} | options
        build(d.Description((d.Root(0, cards, integrated),), **options), folder)
        return folder

    return make


@pytest.fixture
def inventory_of():
    def read(folder, *extra_gpus):
        with contextlib.closing(open_host(str(folder))) as host:
            return scan(host, frozenset(extra_gpus))

    return read


@pytest.fixture
def put():
    """Replaces or makes a file, whatever its mode."""

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(f"{text}\n")
        path.chmod(0o644)

    return write
