"""The twin test on this machine's own /sys, with one of its PCI functions taken for a GPU and hidden."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.batch.site import HOME, slurm_site
from tests.containers.rig import ROOTLESS_PODMAN, RUNC, LiveFunctions
from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.mounted import run_argv
from tests.twin.report import compared
from vsysfs.twin.known import KNOWN

CHECKOUT = Path(__file__).parents[2]
KEYS = "gpus: none, rdma: all, peermem: always"
PEER_MEMORY = {"kernel/mm/memory_peers", "module/nv_peer_mem", "module/nvidia_peermem"}


def check(report, live):
    """All that is missing must lead to the hidden function, or be one of its interrupts."""
    assert report.faults == []
    assert report.tried_libudev and report.files_read
    assert set(report.made_up) <= PEER_MEMORY
    assert live.hidden.removeprefix("/sys/") in report.hidden
    for path in (f"/sys/{path}" for path in report.hidden):
        is_numbered = re.fullmatch(r"/sys/(kernel/(irq|iommu_groups)|bus/pci/slots)/[^/]+", path)
        assert is_numbered or f"{os.path.realpath(path)}/".startswith(f"{live.hidden}/"), path
    lost = {f"/sys/{path}" for path, _ in report.known.get("libudev", ())}
    assert lost <= {live.bus, os.path.realpath(f"{live.hidden}/firmware_node")}
    unheard = {f"/sys/{path}" for path, _ in report.known["Waiting for a change"]}
    assert [path for path in unheard if path.startswith(f"{live.shown}/")] == []


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_under_run(sandbox, user):
    live = LiveFunctions(sandbox)
    # A user's `run` has a user namespace, in which root's files are nobody's.
    plain = ["unshare", "--map-current-user"] if user else []
    viewed = run_argv(sandbox, KEYS, top=live.policy.removeprefix("version: 1\n"))
    check(compared(sandbox, viewed, plain, user=user), live)


@pytest.mark.parametrize(
    ("kind", "privileged"), [(RUNC, False), (RUNC, True), (ROOTLESS_PODMAN, False)], ids=str
)
def test_in_a_container(sandbox, kind, privileged):
    live = LiveFunctions(sandbox)
    policy = f"{live.policy}\nviews: [{{name: any, match: {{privileged: {privileged}}}, {KEYS}}}]"
    programs = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(CHECKOUT)}
    spec = {"binds": sorted(filter(os.path.exists, programs)), "privileged": privileged}
    with (
        kind.make(sandbox, vsysfs_hooks(user=kind.user)) as wired,
        kind.make(sandbox, {}) as bare,
        Daemon(sandbox, policy=policy, user=kind.user, prefix=wired.daemon_prefix),
    ):
        sides = [[*e.argv, "exec", *["-i"] * kind.podman, e.start(**spec).id] for e in (wired, bare)]
        check(compared(sandbox, *sides, user=kind.user), live)


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_in_a_slurm_step(site, user):
    report = compared(site.sandbox, ["srun", "--quiet", "--unbuffered"], user=user, cwd=HOME)
    check(report, LiveFunctions(site.sandbox))


@pytest.fixture(scope="module")
def site(tmp_path_factory, h100_inventory):
    tmp_path_factory.getbasetemp().chmod(0o755)
    with slurm_site(tmp_path_factory.mktemp("slurm"), None, h100_inventory, constrain=False) as site:
        site.daemon.reload(
            f"{LiveFunctions(site.sandbox).policy}\nviews: [{{name: job, match: {{}}, {KEYS}}}]"
        )
        yield site


def test_the_docs_list_just_the_differences_that_the_walker_allows():
    section = (CHECKOUT / "docs/limits.md").read_text().partition("## Where a view differs from sysfs")[2]
    rows = re.findall(r"^\| ([^|]+) \|", section.partition("\n## ")[0], re.MULTILINE)
    assert rows[1:] == list(KNOWN)
