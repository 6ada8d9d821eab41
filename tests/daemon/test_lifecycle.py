"""A container's way through the worker, with no mount and on a virtual clock.

The host is simulated and the containers are plain processes. The keeper and the mounter are played.
"""

import json
import os
import subprocess
import threading
from contextlib import ExitStack, closing
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from vsysfs.base.channel import Channel, close_all
from vsysfs.base.errors import Failure
from vsysfs.base.memory_files import StateFiles
from vsysfs.base.pidfd import pidfd_open
from vsysfs.base.protocol import JOB_SECONDS, Keep, decode
from vsysfs.daemon.admission import Lifecycle
from vsysfs.daemon.decider import STALL_SECONDS, Decider, Refused
from vsysfs.daemon.follower import Follower
from vsysfs.daemon.keeper_link import MounterGone
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.problems import Faults
from vsysfs.daemon.records import Phase, Records
from vsysfs.daemon.status import WorkerStatus
from vsysfs.daemon.views import FrontEnd, ViewRequest, Views
from vsysfs.fs.operations import Filesystem
from vsysfs.host.files import open_host
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment
from vsysfs.view.verdict import FOLDER

pytestmark = pytest.mark.usefixtures("mock_clock")

POLICY = """
version: 1
views:
  - {name: alone, match: {annotations: {alone: "*"}}, skip: true}
  - {name: typo, match: {annotations: {typo: "*"}}, rdma: [mlx5_99]}
  - {name: blind, match: {labels: {blind: "*"}}, rdma: none}
"""
LATE = "container a: it got its view late, and may have seen the whole host; restart it"


class PlayedMounter:
    """Answers each job at once or, if it is `stuck`, at `go_on`. `awaited` tells that the worker waits."""

    def __init__(self):
        self.jobs, self.stuck, self.awaited, self._going = [], False, trio.Event(), trio.Event()
        self.go_on = self._going.set

    async def attach(self, place, plan_for):
        await self.reconcile(place, plan_for([], None))

    async def reconcile(self, place, plan):
        self.jobs.append(place)
        if self.stuck:
            self.awaited.set()
            await self._going.wait()


class Rig(ExitStack):
    def __init__(self, folder, host, nursery):
        super().__init__()
        self.folder, self.nursery, self.processes = folder, nursery, {}
        (folder / "policy.yaml").write_text(POLICY)
        self.policies = Policies(str(folder / "policy.yaml"), str(folder))
        self.policies.load()
        self.machine = Machine(self.enter_context(closing(open_host(str(host)))), frozenset)
        self.to_keeper, self.keeper = map(self.enter_context, Channel.pair())
        self.start_worker({})

    def start_worker(self, store, **options):
        self.mounter, self.filesystem = PlayedMounter(), Filesystem(None, None, None)
        records = Records(str(self.folder))
        self.views = Views(self.machine, self.filesystem, records, self.to_keeper, self.mounter, self.nursery)
        self.faults = Faults(str(self.folder), StateFiles())
        self.status = WorkerStatus(self.machine, self.policies, self.views, self.faults)
        self.follower = follower = Follower(self.machine, self.views, None, self.faults)
        decider = Decider(self.machine, self.policies, follower.rescan)
        self.lifecycle = Lifecycle(decider, self.views, self.status, follower)
        self.views.restore(store, **options)

    def kept(self, earlier=()):
        """Return the store that a keeper would hold by now."""
        store = dict(earlier)
        while pulled := self.keeper.pull():
            message = decode(pulled[0])
            close_all(store.pop(message.name, ()))
            if isinstance(message, Keep):
                store[message.name] = pulled[1]
        return store

    def saved(self):
        return {record.id: record.phase for record, _ in Records(str(self.folder)).load()}

    def request(self, id="a", front_end=FrontEnd.HOOK, rootfs="/bundle/rootfs", **facts):
        """Return a request for a container that has the nodes of mlx5_0."""
        if id not in self.processes:
            self.processes[id] = self.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        pidfd = pidfd_open(self.processes[id].pid)
        self.callback(os.close, pidfd)
        [adapter] = [adapter for adapter in self.machine.inventory.adapters if adapter.name == "mlx5_0"]
        container = Container(id, nodes=frozenset({adapter.uverbs.rdev}), **facts)
        return ViewRequest(front_end, container, pidfd, rootfs, "/bundle")

    async def end(self, id):
        self.processes[id].kill()
        self.processes[id].wait()
        await wait_all_tasks_blocked()

    def ports(self):
        return {view["id"]: view["rdma"] for view in self.status.report()["views"]}


@pytest.fixture
def rig(tmp_path, h100, nursery):
    with Rig(tmp_path, h100, nursery) as rig:
        yield rig


async def test_a_view_lasts_as_long_as_its_process(rig):
    assert await rig.lifecycle.attach(rig.request())
    assert rig.ports() == {"a": ["mlx5_0:1"]}
    assert rig.saved() == {"a": Phase.SERVING}
    await rig.end("a")
    assert rig.ports() == rig.saved() == rig.filesystem.views == {}
    assert rig.kept() == {"slot 1": []}


async def test_a_hooks_container_gets_one_visit_of_the_mounter(rig):
    for _ in range(2):
        assert await rig.lifecycle.attach(rig.request())
    assert [job.rootfs for job in rig.mounter.jobs] == ["/bundle/rootfs"]


async def test_a_hook_releases_only_the_container_of_its_bundle(rig):
    await rig.lifecycle.attach(rig.request())
    rig.lifecycle.release("a", "/another")
    assert "a" in rig.views
    rig.lifecycle.release("a", "/bundle")
    assert "a" not in rig.views


async def test_a_container_that_is_skipped_or_refused_leaves_nothing_behind(rig):
    assert not await rig.lifecycle.attach(rig.request("a", annotations={"alone": "1"}))
    with pytest.raises(Refused, match="mlx5_99"):
        await rig.lifecycle.attach(rig.request("b", annotations={"typo": "1"}))
    with pytest.raises(Failure, match="no mount namespace of its own"):
        await rig.lifecycle.attach(rig.request("c", rootfs="/"))
    assert rig.status.outcomes == {"skipped": 1, "refused": 1, "failed": 1}
    assert (rig.saved(), rig.kept(), rig.mounter.jobs) == ({}, {}, [])


@pytest.mark.parametrize(("second", "ports"), [(FrontEnd.HOOK, ["mlx5_0:1"]), (FrontEnd.NRI, [])])
async def test_only_nri_changes_a_view_that_a_hook_has_made(rig, second, ports):
    await rig.lifecycle.attach(rig.request())
    await rig.lifecycle.attach(rig.request(front_end=second, labels={"blind": "1"}))
    assert rig.ports() == {"a": ports}
    assert rig.status.outcomes == {"attached": 1}


async def test_a_hook_decides_with_the_labels_that_nri_announced(rig):
    rig.lifecycle.announced["a"] = Container("a", labels={"blind": "1"})
    await rig.lifecycle.attach(rig.request())
    assert rig.ports() == {"a": []}


async def test_the_view_of_run_outlives_its_process_whatever_the_ids(rig):
    await rig.lifecycle.attach(rig.request("run"))
    rig.views.create(rig.request("command", FrontEnd.RUN, "/"), Assignment())
    await rig.end("run")
    await rig.end("command")
    assert list(rig.saved()) == ["command"]


async def test_the_first_releases_record_of_run_is_known_as_one(rig):
    rig.views.create(rig.request("run", FrontEnd.RUN, "/"), Assignment())
    [path] = rig.folder.glob("views/*.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "added": {}}))
    [(record, _)] = Records(str(rig.folder)).load()
    assert record.for_command


async def fails_after(seconds, clock, lifecycle, request, stalled):
    """Return the error of an attachment that stalls, and check that it comes just after `seconds`.

    The event `stalled` must be set within the wait that has the deadline, or the clock moves too soon.
    """
    errors = []

    async def attach():
        with pytest.raises(Failure) as raised:
            await lifecycle.attach(request)
        errors.append(raised.value)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(attach)
        await stalled.wait()
        clock.jump(seconds - 1)
        await wait_all_tasks_blocked()
        assert errors == []
        clock.jump(2)
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert errors, "it still waits"
    return errors[0]


async def test_an_adapter_that_stalls_leaves_the_choice_to_the_hook(rig, mock_clock, monkeypatch):
    stalled, over = trio.Event(), threading.Event()
    rig.callback(over.set)

    def stall(*_, **__):
        trio.from_thread.run_sync(stalled.set)
        over.wait()
        return rig.machine.inventory

    monkeypatch.setattr(rig.machine, "with_port_states", stall)
    error = await fails_after(STALL_SECONDS, mock_clock, rig.lifecycle, rig.request(), stalled)
    assert (type(error), str(error)) == (Failure, "an adapter does not answer")


@pytest.mark.parametrize(
    ("changes", "before", "after", "problems"),
    [
        ({}, Phase.STARTING, Phase.STARTING, []),
        ({"first_root": -1}, Phase.STARTING, Phase.SERVING, [LATE]),  # it has changed its root since
        ({"starting": False}, Phase.DECIDED, Phase.SERVING, [LATE]),
    ],
)
async def test_a_new_worker_goes_on_from_the_saved_phase(rig, changes, before, after, problems):
    rig.views.update(rig.views.create(rig.request(), Assignment()), **changes)
    assert rig.saved() == {"a": before}
    rig.start_worker(rig.kept())
    await rig.views.apply_all()
    assert (rig.saved(), rig.status.problems()) == ({"a": after}, problems)


@pytest.mark.parametrize("mounter_dies", [False, True])
async def test_a_device_event_during_a_first_mount_does_not_make_it_late(rig, monkeypatch, mounter_dies):
    monkeypatch.setattr("vsysfs.daemon.admission.namespace", lambda *_: "its own")
    rig.mounter.stuck = True
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.lifecycle.attach, rig.request(front_end=FrontEnd.NRI, rootfs="/"))
        await rig.mounter.awaited.wait()
        nursery.start_soon(rig.views.apply_all)
        await wait_all_tasks_blocked()
        rig.mounter.stuck = False
        rig.mounter.go_on()
    assert (rig.saved(), rig.status.problems()) == ({"a": Phase.SERVING}, [])


async def test_a_new_worker_mounts_nothing_again_but_a_new_daemon_does(rig):
    request = rig.request()
    await rig.lifecycle.attach(request)
    rig.start_worker(rig.kept())
    await rig.views.apply_all()
    assert rig.mounter.jobs == []

    rig.start_worker({})
    assert rig.saved() == {"a": Phase.ORPHANED}
    await rig.views.apply_all()
    assert len(rig.mounter.jobs) == 1
    assert (rig.saved(), rig.status.problems()) == ({"a": Phase.SERVING}, [])


@pytest.mark.parametrize("inherited", [True, False])
async def test_an_inherited_cache_is_checked_at_once_and_a_new_one_soon(rig, nursery, mock_clock, inherited):
    request = rig.request()
    await rig.lifecycle.attach(request)
    served = rig.views.by_pid[request.pid].served
    gone = "sys/gone/too"  # its folder is not cached, so no notifier starts
    served.inodes.remember(gone, FOLDER, stable=True)

    async def follow():
        with first_run:
            await rig.follower.run(inherited=inherited)

    first_run = trio.CancelScope()
    nursery.start_soon(follow)
    await wait_all_tasks_blocked()
    assert (gone not in served) == inherited
    mock_clock.jump(2)
    await wait_all_tasks_blocked()
    assert gone not in served

    first_run.cancel()  # as when it fails, and the events that it had taken are lost
    await wait_all_tasks_blocked()
    served.inodes.remember(gone, FOLDER, stable=True)
    nursery.start_soon(partial(rig.follower.run, inherited=inherited))
    await wait_all_tasks_blocked()
    assert gone not in served
