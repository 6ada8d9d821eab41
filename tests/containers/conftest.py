import contextlib

import pytest

from tests.containers.rig import RUNC, Devices
from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon


@pytest.fixture
def kind():
    return RUNC


@pytest.fixture(scope="session")
def devices(h100_inventory):
    return Devices(h100_inventory)


@pytest.fixture
def make_engine(sandbox, kind, h100_inventory):
    """Makes an engine with the given hooks, on a machine that has the simulated host's device nodes."""
    sandbox.make_nodes(h100_inventory)
    with contextlib.ExitStack() as stack:
        yield lambda hooks: stack.enter_context(kind.make(sandbox, hooks))


@pytest.fixture
def engine(make_engine, kind):
    return make_engine(vsysfs_hooks(user=kind.user))


@pytest.fixture
def serve(sandbox, engine, h100):
    """Starts the daemon for `engine`. Whatever the test does, the daemon may not log a traceback."""
    daemons = []

    def start(policy=None, host=h100):
        daemon = Daemon(sandbox, host=host, policy=policy, user=engine.user, prefix=engine.daemon_prefix)
        daemons.append(daemon)
        return daemon

    yield start
    for daemon in daemons:
        print(daemon.log)
        assert "Traceback" not in daemon.log
