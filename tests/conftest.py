"""Options and fixtures for every test."""

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--on-request", action="store_true", help="also run the slow tests marked on_request")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--on-request"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("on_request")])
    items[:] = [item for item in items if not item.get_closest_marker("on_request")]
