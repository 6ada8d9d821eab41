"""Options and fixtures for every test."""

from pathlib import Path

import pytest

from tests.support.sandbox import Sandbox


def pytest_addoption(parser):
    parser.addoption("--on-request", action="store_true", help="also run the slow tests marked on_request")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    # Tests that share a fixture go to one worker, so that it is made once and each guest boots once.
    for item in items:
        kernel = getattr(item, "callspec", None) and item.callspec.params.get("guest")
        item.add_marker(pytest.mark.xdist_group(f"guest-{kernel}" if kernel else item.path.name))
    items.sort(key=lambda item: not item.get_closest_marker("guest"))  # they take longest
    if config.getoption("--on-request"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("on_request")])
    items[:] = [item for item in items if not item.get_closest_marker("on_request")]


@pytest.fixture
def sandbox(tmp_path, tmp_path_factory):
    """Private mount, network and pid namespaces, whose ordinary user can read this run's temporary files."""
    tmp_path_factory.getbasetemp().chmod(0o755)
    with Sandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def h100(tmp_path_factory):
    """The folder of the simulated 8-GPU host, for `--host`. It is shared: do not change it."""
    from vsysfs.host.load import prepare_host

    scratch = tmp_path_factory.mktemp("h100")
    scratch.chmod(0o755)
    return Path(prepare_host("h100", scratch))


@pytest.fixture(scope="session")
def h100_inventory(h100):
    from vsysfs.host.load import loaded_host
    from vsysfs.host.scan import scan

    with loaded_host(str(h100)) as host:
        return scan(host)
