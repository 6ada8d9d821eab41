"""`vsysfs verify` on a real kernel, with the programs that open adapters."""

import json
import shlex

import pytest

from tests.guest.hardware import one_kernel
from tests.support.needs import need_tool
from tests.verify.command import Verified, serving

pytestmark = [pytest.mark.guest, one_kernel]

PROGRAMS = ["ibv_devinfo", "ucx_info", "fi_info"]


def verified(guest, programs, *arguments, **variables):
    for name in PROGRAMS:
        need_tool(name)
    words = ["env", *map("=".join, variables.items()), "vsysfs", "verify", "--json", *arguments]
    words += [f"--program={name}" for name in programs]
    job = guest.run(f"{shlex.join(words)} || echo $? >&2", 280)
    assert "Traceback" not in job.stderr
    status = job.stderr.splitlines()[-1]
    return Verified(int(status) if status.isdecimal() else 0, json.loads(job.stdout))


def policy_of(guest, adapter):
    policy = guest.shared / f"verify-{adapter}.yaml"
    policy.write_text(f"views: [{{name: one, rdma: {adapter}}}]")
    return str(policy)


def test_rdma_programs_find_their_adapter_as_without_a_view(guest):
    found = verified(guest, PROGRAMS, policy_of(guest, "rxe1"))
    assert [found.results(name) for name in PROGRAMS] == [{"same"}] * 3, found.report
    assert (found.exit_code, found.report["unproved"]) == (0, [])


def test_each_misses_an_adapter_that_its_view_lacks(guest):
    found = verified(guest, PROGRAMS, policy_of(guest, "rxe1"), **serving(policy_of(guest, "rxe0")))
    assert found.differences["ibv_devinfo"] == "does not find rxe1 in the view"
    # The others may miss the adapter's network interface first.
    assert all(found.differences[name].startswith("does not find ") for name in PROGRAMS)
    assert found.exit_code == 1


@pytest.mark.on_request
def test_the_usual_views_of_a_node_with_no_gpu(guest):
    """The comparison of /sys itself takes minutes in the guest, and test_twin.py has that."""
    programs = [*PROGRAMS, "lstopo", "lspci", "libudev"]
    found = verified(guest, programs)
    assert [view["name"] for view in found.report["views"]] == ["one adapter", "all adapters", "no device"]
    assert found.differences == {}
    assert all(found.results(name) == {"same"} for name in programs)
