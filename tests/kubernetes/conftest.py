import pytest

from tests.support.containerd import node_sandbox


@pytest.fixture
def node(tmp_path, h100_inventory):
    """A sandbox for containerd, with the device nodes of the simulated 8-GPU host."""
    with node_sandbox(tmp_path) as sandbox:
        sandbox.make_nodes(h100_inventory)
        yield sandbox
