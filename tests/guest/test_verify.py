"""`vsysfs verify` on a real kernel, with the programs that open adapters."""

import json
import shlex

import pytest

from tests.guest.hardware import one_kernel
from tests.support.needs import need_tool
from tests.verify.command import Verified, breaking

pytestmark = [pytest.mark.guest, one_kernel]

PROGRAMS = ["ibv_devinfo", "ucx_info", "fi_info"]


def verified(guest, *arguments, **variables):
    for name in PROGRAMS:
        need_tool(name)
    words = ["env", *map("=".join, variables.items()), "vsysfs", "verify", "--json", *arguments]
    job = guest.run(f"{shlex.join(words)} || echo $? >&2", 280)
    assert "Traceback" not in job.stderr
    status = job.stderr.splitlines()[-1]
    return Verified(int(status) if status.isdecimal() else 0, json.loads(job.stdout))


def one_adapter(guest):
    policy = guest.shared / "one-adapter.yaml"
    policy.write_text("views: [{name: one, rdma: rxe1}]")
    return [str(policy), *(f"--program={name}" for name in PROGRAMS)]


def test_rdma_programs_find_their_adapter_as_without_a_view(guest):
    found = verified(guest, *one_adapter(guest))
    assert [found.results(name) for name in PROGRAMS] == [{"same"}] * 3, found.report
    assert (found.exit_code, found.report["unproved"]) == (0, [])


def test_each_misses_an_adapter_whose_node_is_gone(guest):
    found = verified(guest, *one_adapter(guest), **breaking("mount -t tmpfs empty /dev/infiniband"))
    assert found.exit_code == 1
    assert found.differences.pop("ibv_devinfo").startswith("in the view, it exits with ")
    assert found.differences == dict.fromkeys(PROGRAMS[1:], "does not find rxe1 in the view")


@pytest.mark.on_request
def test_every_program_in_the_usual_views(guest):
    found = verified(guest)
    assert [view["name"] for view in found.report["views"]] == ["one adapter", "all adapters", "no device"]
    assert found.differences == {}
    assert all(found.results(name) == {"same"} for name in (*PROGRAMS, "lstopo", "lspci", "libudev", "/sys"))
