"""Faults that meet audit, detach and Slurm's front end, with no mount. See also test_faults.py."""

import errno
import os
import shutil
import sys

import pytest
import trio
from trio.testing import wait_all_tasks_blocked
from vsysfs.daemon.keeper import process as keeper_process

from tests.daemon import test_keeper_timeouts
from tests.daemon.test_lifecycle import Rig
from vsysfs.base import memory_files as state_file
from vsysfs.base.errors import Failure
from vsysfs.base.processes import start_time
from vsysfs.daemon import folder as runtime_folder
from vsysfs.daemon import views
from vsysfs.daemon.keeper_link import KeeperLink
from vsysfs.daemon.kept_files import KeptFiles
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.roster import Entry, Roster
from vsysfs.daemon.views import FrontEnd
from vsysfs.frontends import slurm
from vsysfs.frontends.control import Control
from vsysfs.frontends.nri.events import ContainerEvents
from vsysfs.frontends.nri.messages import decode, encode
from vsysfs.frontends.nri.skipped import SkippedContainers
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.selection.slurm_step import Report, task_variables


@pytest.fixture
def rig(tmp_path, h100, nursery):
    with Rig(tmp_path, h100, nursery) as rig:
        yield rig


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def os_error(number):
    return OSError(number, os.strerror(number))


def own_entry(outcome):
    return Entry(outcome, os.getpid(), start_time(os.getpid()), "a")


# The runtime folder


async def test_who_was_detached_or_left_alone_outlasts_a_deleted_folder(rig):
    folder, keeper = rig.folder / "run", KeeperLink(rig.to_keeper, os.getpid())
    detached = own_entry("detached")
    folder.mkdir()
    (folder / "lock").touch()
    SkippedContainers(str(folder)).add("of an earlier daemon")
    files = KeptFiles(str(folder), keeper, {})
    skipped = SkippedContainers(str(folder), files)
    for id in ("audited", "removed"):
        skipped.add(id)
    skipped.discard("removed")
    Roster(folder).add(detached)  # as by another process
    assert files.repair() is None

    shutil.rmtree(folder)
    assert Roster(folder, files).has(detached.pid, detached.started, "detached")
    folder.mkdir()
    (folder / "lock").touch()
    assert KeptFiles(str(folder), keeper, rig.kept()).repair() is None
    assert Roster(folder).entries() == [detached]
    assert sorted(SkippedContainers(str(folder)).ids()) == ["audited", "of an earlier daemon"]


def test_a_full_folder_still_takes_the_mark_of_a_detached_container(tmp_path, monkeypatch):
    entry, roster = own_entry("detached"), Roster(tmp_path)
    monkeypatch.setattr(state_file, "open", raising(os_error(errno.ENOSPC)), raising=False)
    roster.add(entry)
    assert roster.has(entry.pid, entry.started, "detached")
    assert [(found.outcome, found.pid) for found in roster.entries()] == [("detached", entry.pid)]


def test_a_lack_of_descriptors_does_not_pass_for_the_end_of_a_detached_container(tmp_path, monkeypatch):
    entry, roster = own_entry("detached"), Roster(tmp_path)
    roster.add(entry)
    monkeypatch.setattr("vsysfs.daemon.roster.start_time", raising(os_error(errno.EMFILE)))
    roster.forget_exited()
    assert roster.has(entry.pid, entry.started, "detached")


def test_a_keeper_waits_only_so_long_for_its_containers_to_be_detached(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(keeper_process, "_DETACH_SECONDS", 0)
    monkeypatch.setattr(keeper_process, "bare_python", lambda *_: ["sleep", "300"])
    with test_keeper_timeouts.Rig(tmp_path, monkeypatch) as rig:
        rig.keeper._store["lock"] = [runtime_folder.lock(tmp_path)]
        rig.keeper._detach_all()
    assert "was ended; run `vsysfs detach --all`" in capfd.readouterr().err


# One container's fault


async def test_a_view_that_cannot_be_saved_leaves_nothing_behind(rig, monkeypatch):
    request = rig.request()
    monkeypatch.setattr(state_file, "write_whole", raising(os_error(errno.ENOMEM)))
    with pytest.raises(Failure, match="memory"):
        await rig.lifecycle.attach(request)
    assert (rig.ports(), rig.filesystem.views, rig.kept()) == ({}, {}, {"slot 1": []})


async def test_a_bug_in_one_views_plan_holds_up_no_other(rig, monkeypatch):
    for id in ("a", "b"):
        await rig.lifecycle.attach(rig.request(id))
    rig.start_worker({})
    plan = rig.views._plan
    monkeypatch.setattr(rig.views, "_plan", lambda one: plan(one) if one.record.id == "b" else 1 / 0)
    await rig.views.apply_all()
    assert ("a" in rig.views, "b" in rig.views) == (False, True)
    assert (
        "container a: its mounts could not be brought up to date: division by zero" in rig.status.problems()
    )


# Slurm


@pytest.mark.parametrize("error", [os_error(errno.EMFILE), RuntimeError("can't start new thread")])
async def test_a_step_that_ends_with_nothing_to_spare_does_not_end_the_worker(
    rig, monkeypatch, caplog, error
):
    async def fail(*_, **__):
        raise error

    rig.views.create(rig.request("7.0", FrontEnd.SLURM), Assignment())
    monkeypatch.setattr(views.trio.to_thread, "run_sync", fail)
    await rig.end("7.0")
    assert rig.ports() == {} and "pause process may be left" in caplog.text


async def test_a_worker_that_cannot_load_the_front_end_of_slurm_goes_on(rig, monkeypatch):
    with monkeypatch.context() as half_upgraded:
        half_upgraded.setitem(sys.modules, slurm.__name__, None)
        control = Control(rig.lifecycle, lambda: None, takes_containers=True)
    assert isinstance(control._steps, slurm.Steps)


async def test_a_tasks_variable_stays_text_in_its_warning(rig):
    task = Report({"CUDA_VISIBLE_DEVICES": "0,\x1b[2J\nerror: forged"})
    task.nodes = {node.rdev: True for node in rig.machine.inventory.nodes}
    records = slurm._variables({0: task}, {task: task_variables(task, rig.machine.inventory, Assignment())})
    [warning] = [record for record in records if record.startswith("warn ")]
    assert warning.isprintable() and "forged" in warning


# Audit


@pytest.mark.parametrize("fault", ["no parser", "no descriptor", "a bug"])
async def test_an_audit_stops_no_pod_whatever_fails_and_gives_it_no_view_later(rig, monkeypatch, fault):
    (rig.folder / "policy.yaml").write_text("audit: true")
    rig.policies.load()
    rig.policies = Policies(str(rig.folder / "policy.yaml"), str(rig.folder))
    rig.policies.resume()
    if fault == "no parser":
        monkeypatch.setitem(sys.modules, "vsysfs.policy.file.load", None)
    await rig.policies.prepare()
    rig.start_worker({})
    pid = rig.request().pid
    if fault == "no descriptor":
        monkeypatch.setattr("vsysfs.frontends.nri.events.pidfd_open", raising(os_error(errno.EMFILE)))
    elif fault == "a bug":
        monkeypatch.setattr("vsysfs.oci.spec.container_from_config", raising(KeyError("bug")))
    skipped = SkippedContainers(str(rig.folder))
    pod, container = decode("Pod", b""), decode("Container", encode("Container", id="a", pid=pid))

    async with trio.open_nursery() as background:
        events = ContainerEvents(rig.lifecycle, background, skipped)
        assert await events.create(pod, container, 30) == {}
        await events.start(pod, container, 30)
    await wait_all_tasks_blocked()

    assert rig.processes["a"].poll() is None
    assert (skipped.ids(), rig.status.missed) == (["a"], {})
