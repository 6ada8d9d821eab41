import contextlib
from pathlib import Path

import pytest

from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.oci import Runtime
from tests.support.policies import Machine
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """Builds a host from a description, or from root buses. `edit` may change its folder before the scan."""
    with contextlib.ExitStack() as stack:

        def make(*roots, description=None, edit=lambda folder: None, extra_gpus=frozenset()):
            folder = tmp_path_factory.mktemp("host")
            folder.chmod(0o755)
            build(description or d.Description(roots, cores=1, gids=4, pkeys=2), folder)
            edit(Path(folder))
            host = stack.enter_context(contextlib.closing(open_host(str(folder))))
            return Machine(host, scan(host, extra_gpus))

        yield make


@pytest.fixture
def serve(sandbox):
    """Starts a daemon for a machine, with its nodes in /dev, and gives runc."""
    with contextlib.ExitStack() as stack:

        def start(machine, policy=None):
            sandbox.make_nodes(machine.inventory)
            daemon = stack.enter_context(Daemon(sandbox, host=machine.host.folder, policy=policy))
            stack.callback(lambda: "Traceback" not in daemon.log or pytest.fail(daemon.log))
            return stack.enter_context(Runtime(sandbox, hooks=vsysfs_hooks()))

        yield start
