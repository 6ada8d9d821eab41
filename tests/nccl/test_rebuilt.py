"""With `rebuild_pci` and no variable, NCCL decides as it does on the plain guest with NCCL_TOPO_FILE."""

import re

import pytest

from tests.support.guests import topology_file

DIRECT = True


def decisions(outcome):
    """All but the topology's dump, in which the made-up bridges have other addresses than the file's.

    The bandwidth between sockets is left out too. NCCL takes it from the CPU's model, which Azure's file
    names, and which in a view is that of the machine that runs the tests.
    """
    assert outcome.is_clean and outcome.paths and outcome.graphs
    paths = {(gpu, end, re.sub(r"/[\d.]+/SYS", "/SYS", path)) for gpu, end, path in outcome.paths}
    return paths, outcome.graphs, outcome.connections, outcome.transports


class Job:
    """A job on some rails of one of the simulated guests."""

    def __init__(self, judge, name, rails):
        inventory = judge.node.machine.inventory
        self.judge, self.file = judge, topology_file(name, inventory, judge.sandbox.folder)
        adapters = [inventory.adapters[rail].name for rail in rails]
        self.keys, self.top = f"gpus: {rails}, rdma: [{', '.join(adapters)}]", f"topology: {self.file}"
        self.best_sends = {(rail, adapter, DIRECT) for rail, adapter in zip(rails, adapters, strict=True)}
        # On one bus, NCCL by default takes all adapters for one card, and so finds none of them in the file.
        self._variables = {"NCCL_IB_MERGE_VFS": "0"} if name == "one bus" else {}

    def with_the_file(self):
        outcome = self.judge.on_whole_host(self.keys, NCCL_TOPO_FILE=str(self.file), **self._variables)
        assert outcome.sends == self.best_sends
        return outcome

    def under_run(self, **variables):
        return self.judge.in_view(f"{self.keys}, rebuild_pci: true", self.top, **variables)

    def in_container(self):
        policy = f"{self.top}\nviews: [{{name: all, match: {{}}, rebuild_pci: true}}]"
        return self.judge.in_container(self.keys, policy)


@pytest.mark.parametrize(
    ("name", "rails"),
    [
        ("hyperv", [1, 4]),
        ("one bus", [0, 3]),
        pytest.param("root ports", [0, 1, 3], marks=pytest.mark.on_request),
        pytest.param("one bus", [0, 1, 2, 3], marks=pytest.mark.on_request),
        pytest.param("hyperv", list(range(8)), marks=pytest.mark.on_request),
    ],
    ids=str,
)
def test_as_with_the_providers_file(judge_on, name, rails):
    job = Job(judge_on(name), name, rails)
    expected = decisions(job.with_the_file())
    assert decisions(job.under_run()) == expected
    assert decisions(job.in_container()) == expected


@pytest.mark.on_request
@pytest.mark.parametrize(
    "release", ["2.27", "newest"]
)  # 2.21 refuses ranks that cannot open each other's GPU
def test_the_topologies_of_two_tasks_merge(judge_on):
    job = Job(judge_on("one bus"), "one bus", [0, 3])
    keys = "rdma: [mlx5_0, mlx5_3], rebuild_pci: true"
    outcome = job.judge.in_views([(f"gpus: [{gpu}], {keys}", [gpu]) for gpu in (0, 3)], job.top)
    assert outcome.is_clean
    assert (outcome.sends, outcome.graphs) == (job.best_sends, job.with_the_file().graphs)


@pytest.mark.on_request
@pytest.mark.parametrize(("name", "harmless"), [("hyperv", True), ("one bus", False)])
def test_an_image_that_still_names_the_file(judge_on, name, harmless):
    """NCCL places the GPUs by the file, which does not list a renumbered adapter."""
    job = Job(judge_on(name), name, [0, 3])
    outcome = job.under_run(NCCL_TOPO_FILE=str(job.file))
    assert outcome.is_clean
    assert (outcome.sends == job.best_sends) == harmless
