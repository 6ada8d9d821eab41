"""Options and fixtures for every test."""

import contextlib
import functools
import os
from pathlib import Path

import pytest

from tests.support.sandbox import Sandbox

#: What --fast leaves out, besides the tests that use `sandbox` or are marked slow. All others are in it.
NOT_FAST = (
    "batch",
    "benchmark",
    "containers",
    "guest",
    "kinds",
    "kubernetes",
    "usernetes",
    "mount",
    "rollout",
    "nccl",
    "nvidia",
    "release",
    "upgrade",
    "verify",
    "test_packaging.py",
)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only quick tests that need no root or engine")
    parser.addoption("--on-request", action="store_true", help="also run the slow tests marked on_request")


def pytest_configure(config):
    if config.getoption("--fast"):
        os.environ.pop("CI", None)  # it promises to need nothing, so a test that lacks something skips


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--fast") and collection_path in [
        Path(__file__).with_name(name) for name in NOT_FAST
    ]:
        return True
    return None  # not False, which would overrule --ignore


def is_left_out(item):
    if item.config.getoption("--fast") and (
        "sandbox" in item.fixturenames or item.get_closest_marker("slow")
    ):
        return True
    return item.get_closest_marker("on_request") and not item.config.getoption("--on-request")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    # Tests that share a fixture go to one worker, so that it is made once and each guest boots once.
    for item in items:
        kernel = getattr(item, "callspec", None) and item.callspec.params.get("guest")
        item.add_marker(pytest.mark.xdist_group(f"guest-{kernel}" if kernel else item.path.name))
    items.sort(key=lambda item: not item.get_closest_marker("guest"))  # they take longest
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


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


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
    """Gives a simulated cloud guest of support/guests.py by name. It is shared: do not change it."""
    from tests.support.guests import cloud_guest

    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda name: stack.enter_context(cloud_guest(name, tmp_path_factory.mktemp("vm")))
        )
