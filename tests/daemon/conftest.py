import pytest

from tests.daemon.node import Node


@pytest.fixture
def node(sandbox, h100, h100_inventory):
    with Node(sandbox, h100, h100_inventory) as node:
        yield node
