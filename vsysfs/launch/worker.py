"""The process that serves.

It may be killed at any moment, so it holds nothing that is not also saved or kept.
"""

import dataclasses
import gc
import importlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio

from vsysfs.base.channel import Channel, error_message
from vsysfs.base.control import METRICS_SOCKET, WORKER_SOCKET, Store, receive_store
from vsysfs.base.errors import Failure, describe
from vsysfs.base.linux import closing_fd, disable_huge_pages, raise_open_file_limit
from vsysfs.base.log_stream import LogStream
from vsysfs.base.pidfd import pidfd_open
from vsysfs.base.processes import mount_namespace
from vsysfs.base.protocol import KEEPS_FILES, Go, Keep, Op, encode
from vsysfs.base.text import printable
from vsysfs.base.typed_json import from_json
from vsysfs.base.version import installed_version
from vsysfs.daemon import stranded
from vsysfs.daemon.admission import Lifecycle
from vsysfs.daemon.decider import Decider
from vsysfs.daemon.follower import Follower
from vsysfs.daemon.keeper_link import KeeperLink, MounterLink
from vsysfs.daemon.kept_files import KeptFiles
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.problems import RETRY_SECONDS, Faults
from vsysfs.daemon.records import Records
from vsysfs.daemon.refusing_views import RefusingViews
from vsysfs.daemon.status import WorkerStatus
from vsysfs.daemon.views import FrontEnd, ViewRequest, Views
from vsysfs.daemon.watch import Watch
from vsysfs.frontends.control import Control
from vsysfs.frontends.nri.skipped import SkippedContainers
from vsysfs.fs.operations import Filesystem
from vsysfs.fs.session import Session
from vsysfs.fs.values import Openers, RecentValues
from vsysfs.host.files import open_host
from vsysfs.host.tree import Tree
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.worker_process import DRAIN_SECONDS, DRAIN_SIGNAL, EARLY, UNHURRIED
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.summary import as_text, summarize

log = logging.getLogger("vsysfs")


#: How long new containers wait for a new worker to catch up. It goes on with that afterwards.
_CATCH_UP_SECONDS = 20
#: Each volume, adapter or file that never answers keeps one.
_MAX_THREADS = 512
_LOG = LogStream()


class Worker:
    def __init__(
        self,
        settings: Settings,
        keeper: Channel,
        store: Store,
        go: Go,
        mounter: Mounter,
        nursery: trio.Nursery,
    ) -> None:
        self._settings, self._go, self._nursery = settings, go, nursery
        self._keeper = KeeperLink(keeper, go.keeper_pid or os.getppid())
        self._store = store
        self._files = files = KeptFiles(settings.runtime_dir, self._keeper, store, go.lock_inode)
        self._faults = Faults(settings.runtime_dir, files)
        self._policies = Policies(settings.policy, settings.runtime_dir, files)
        if settings.mode != "serve":
            self._policies.extra_gpus = frozenset((vendor, device) for vendor, device in settings.extra_gpus)
        elif go.first:
            self._policies.load()
        else:
            self._policies.resume()
        host = open_host(settings.host)
        if "host" in store:
            host = dataclasses.replace(host, sys=Tree(store["host"][0]), proc=Tree(store["host"][1]))
        self._machine = Machine(host, lambda: self._policies.extra_gpus, hurried=go.answered)
        values = RecentValues(files.table("values", RecentValues.size()))
        openers = Openers(files.table("openers", Openers.size()))
        self._filesystem = Filesystem(values, openers, lambda served: self._follower.sweep_soon(served))
        self._mounter = mounter
        records = Records(settings.runtime_dir, files)
        self._views = Views(self._machine, self._filesystem, records, self._keeper, self._mounter, nursery)
        self._watch = Watch(settings, self._faults, self._keeper, self._mounter, files, _LOG)
        self._refusing = RefusingViews(self._machine, self._policies, self._faults)
        connection = store["connection"][0]
        self._follower: Follower = Follower(
            self._machine, self._views, partial(mounter.invalidate, connection), self._faults
        )
        self._status = WorkerStatus(self._machine, self._policies, self._views, self._faults)
        decider = Decider(self._machine, self._policies, self._follower.rescan)
        self._lifecycle = Lifecycle(decider, self._views, self._status, self._follower)
        self._session = Session(
            self._filesystem, store["queue"][0], bytes.fromhex(go.init), None if go.answered else connection
        )
        self._stopping = False
        self._metrics_socket: socket.socket | None = None

    async def start(self) -> None:
        """Start each part. Readers may be waiting, so the filesystem comes first.

        Once it is up, only the first worker of a daemon can still fail, and for what its user asked of it.
        """
        settings, go, nursery = self._settings, self._go, self._nursery
        self._views.restore(self._store, same_connection=go.answered)
        if settings.mode == "mount" and not self._views.by_pid:
            request = ViewRequest(FrontEnd.MOUNT, Container("mount"), None)
            self._views.create(request, from_json(Assignment, settings.assignment or {}))
        await nursery.start(self._serve_files)
        nursery.start_soon(self._watch_keeper)
        await nursery.start(self._take_signals)
        trio.to_thread.current_default_thread_limiter().total_tokens = _MAX_THREADS
        if go.incident:
            self._faults.note_incident(go.incident)
        self._run_part("the watch over the daemon's processes", self._watch.run)
        if settings.metrics and not go.answered and not self._views.by_pid:
            self._serve_metrics(settings.metrics)  # a wrong address is best told at once
        if go.first:
            await self._cover_own_process()
        await self._catch_up()
        if settings.metrics:
            nursery.start_soon(self._keep_serving_metrics, settings.metrics)
        gc.freeze()
        gc.enable()
        self._keeper.channel.send(encode(Op.READY) | {KEEPS_FILES: True})
        # Until our keeper has heard that, the old daemon may go on instead, and would lack new views.
        while settings.take_over and go.first and self._keeper.channel.unread_share:
            await trio.sleep(0.01)
        if settings.nri_socket:
            self._status.troubles["nri"] = "not connected to NRI yet"
            self._run_part("the NRI plugin", partial(self._run_nri_plugin, settings.nri_socket))
        control = Control(self._lifecycle, self._watch.look, takes_containers=settings.mode == "serve")
        self._run_part("the control socket", partial(control.serve, self._store[WORKER_SOCKET][0]))
        log.info("worker %d serves %d views", os.getpid(), len(self._views.by_pid))

    def _run_part(self, part: str, run: Callable[[], Awaitable[object]]) -> trio.Event:
        """Run a part whose failure must not end the worker. The event tells that it has finished."""
        finished = trio.Event()

        async def run_to_its_end() -> None:
            await self._faults.keep_running(part, run)
            finished.set()

        self._nursery.start_soon(run_to_its_end)
        return finished

    async def _catch_up(self) -> None:
        """Bring the mounts up to date and prepare for new containers, but wait for that only so long."""
        steps = [self._run_part("mounting the views", self._mount_views)]
        if self._settings.mode == "serve":
            steps.append(self._run_part("reading the policy", self._prepare_policy))
            if not self._go.answered:
                steps.append(self._run_part("the search for dead views", self._report_stranded))
        with trio.move_on_after(_CATCH_UP_SECONDS):
            for step in steps:
                await step.wait()
        self._run_part("following the host", partial(self._follower.run, inherited=self._go.answered))

    async def _mount_views(self) -> None:
        if self._settings.mode == "serve":
            self._mounter.start()
        if self._machine.outdated:
            await self._follower.rescan()
        await self._views.apply_all()
        if self._settings.mode == "run":
            self._mounter.stop()

    async def _prepare_policy(self) -> None:
        if not self._go.first and not await self._try_policy():
            self._run_part("reading the policy", self._wait_for_policy)
        await trio.to_thread.run_sync(installed_version)  # before an upgrade can change the answer
        await self._refusing.check()
        self._run_part("the check of the policy's views", self._refusing.run)

    async def _try_policy(self) -> bool:
        extra_gpus = self._policies.extra_gpus
        await self._policies.prepare()
        if self._policies.extra_gpus != extra_gpus:
            await self._follower.rescan()
        return not self._policies.fault

    async def _wait_for_policy(self) -> None:
        log.error("%s", self._policies.fault)
        while self._policies.fault:
            await trio.sleep(RETRY_SECONDS)
            await self._try_policy()

    async def _on_new_policy(self) -> None:
        await self._follower.rescan()
        await self._refusing.check()

    async def _report_stranded(self) -> None:
        def is_known(namespace: int, folder: str) -> bool:
            records = [attached.record for attached in list(self._views.by_pid.values())]
            return any(folder == r.folder or namespace == mount_namespace(r.pid) for r in records)

        await stranded.report(self._faults, is_known)

    async def _run_nri_plugin(self, socket_path: str) -> None:
        from vsysfs.frontends.nri import plugin

        await plugin.run(
            self._lifecycle, socket_path, SkippedContainers(self._settings.runtime_dir, self._files)
        )

    def _serve_metrics(self, address: str) -> None:
        from vsysfs.daemon.metrics import Metrics

        metrics = Metrics(self._status, self._filesystem, self._machine, self._go.replacements)
        self._metrics_socket = metrics.serve(address)
        if self._go.frees_port:  # any other keeper would hold the port for good
            self._keeper.send(Keep(METRICS_SOCKET), [self._metrics_socket.fileno()])

    async def _keep_serving_metrics(self, address: str) -> None:
        """Try until the port is free."""
        while self._metrics_socket is None:
            try:
                self._serve_metrics(address)
                self._faults.set("metrics", None)
            except (Failure, OSError, ImportError, RuntimeError) as error:
                self._faults.set("metrics", f"no metrics: {describe(error)}")
                await trio.sleep(RETRY_SECONDS)

    async def _cover_own_process(self) -> None:
        """Put the view of `run` on its command, or that of --node on the daemon's own namespace."""
        settings = self._settings
        if settings.mode == "run" and settings.command_pid:
            front_end, id, pid = FrontEnd.RUN, "run", settings.command_pid
            assignment = from_json(Assignment, settings.assignment or {})
        elif settings.node:
            from vsysfs.policy.selection.decide import assign_limit

            machine = self._machine
            front_end, id, pid = FrontEnd.NODE, "node", self._go.keeper_pid
            inventory = machine.with_port_states(None)
            assignment = assign_limit(self._policies.current, machine.host, inventory, os.environ)
            if self._policies.current.audit:
                summary = summarize(assignment, inventory, of_container=False)
                log.info("the node: audit: would get %s", as_text(summary))
                return
        else:
            return
        with closing_fd(pidfd_open(pid)) as pidfd:
            attached = self._views.create(ViewRequest(front_end, Container(id), pidfd), assignment)
        await self._views.apply(attached)

    async def _serve_files(self, task_status: trio.TaskStatus[None]) -> None:
        await self._session.run(task_status)
        if not self._stopping:
            self._keeper.channel.send(Op.UNMOUNTED)
        self._exit(0)

    async def _watch_keeper(self) -> None:
        """Die with the keeper, which sends nothing more: a new daemon cannot get this connection."""
        await trio.lowlevel.wait_readable(self._keeper.channel.fileno())
        os.killpg(0, signal.SIGKILL)

    async def _take_signals(self, task_status: trio.TaskStatus[None]) -> None:
        # The others stay blocked: a batch system sends its signals to every process of a job.
        taken = {DRAIN_SIGNAL, signal.SIGHUP, *([] if self._settings.command_pid else [signal.SIGTERM])}
        with trio.open_signal_receiver(*taken) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, taken)
            task_status.started()
            async for number in signals:
                if number != signal.SIGHUP:
                    self._stopping = True
                    self._session.stop()
                    await trio.sleep(DRAIN_SECONDS)
                    self._exit(1)
                if self._settings.mode == "serve":
                    self._run_part("a reload", partial(self._policies.reload, self._on_new_policy))

    def _exit(self, code: int) -> NoReturn:
        self._keeper.flush()
        self._mounter.stop()
        if self._metrics_socket:  # a thread that is stuck in a driver would keep it open
            with suppress(OSError):
                self._metrics_socket.shutdown(socket.SHUT_RDWR)
        os._exit(code)


async def _run(settings: Settings, keeper: Channel, store: Store, go: Go, mounter: Mounter | None) -> None:
    mounter = mounter or Mounter(settings.mountpoint, store["home"][0] if "home" in store else None)
    async with trio.open_nursery() as nursery:
        try:
            await Worker(settings, keeper, store, go, mounter, nursery).start()
        except (Failure, OSError) as error:
            keeper.send(error_message(error))
            os._exit(1)


def _rehearse(settings: Settings, keeper: Channel) -> None:
    """Does what a broken upgrade would fail at, while the old worker still serves."""
    importlib.import_module("vsysfs.policy.selection.decide")
    importlib.import_module("vsysfs.frontends.slurm")
    for wanted, module in (
        (settings.metrics, "daemon.metrics"),
        (settings.nri_socket, "frontends.nri.plugin"),
    ):
        if wanted:
            importlib.import_module(f"vsysfs.{module}")
    try:
        Policies(settings.policy, settings.runtime_dir).check_saved()
    except Failure as error:
        keeper.send(error_message(error))
        sys.exit(1)


class _OneLine(logging.Formatter):
    """Escapes control characters: names are the workload's text, and must not pass for lines of ours."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        text = printable(record.message)
        return f"vsysfs: {'' if record.levelno <= logging.INFO else record.levelname.lower() + ': '}{text}"


def main() -> None:
    disable_huge_pages()  # each waiting reader holds a 1 MiB buffer of libfuse's, and uses one page of it
    keeper = Channel.of(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    arguments, mounter = sys.argv[1:], None
    if arguments == [EARLY]:
        raise_open_file_limit()  # any other worker inherits the keeper's
        try:
            message, [home] = keeper.receive(None)
        except EOFError:  # the command was killed as it started
            return
        arguments, mounter = message["arguments"], Mounter(None, home)
        with suppress(OSError):  # its first job tries again
            mounter.start()
    settings = Settings.from_arguments(arguments)
    handler = logging.StreamHandler(_LOG)
    handler.setFormatter(_OneLine())
    logging.basicConfig(
        level=logging.INFO if settings.mode == "serve" else logging.WARNING, handlers=[handler]
    )
    # A reply to a request that its caller gave up is no fault.
    logging.getLogger("pyfuse3").setLevel(logging.CRITICAL)
    with suppress(EOFError, BrokenPipeError):
        if UNHURRIED in sys.argv[2:] and settings.mode == "serve":
            _rehearse(settings, keeper)
        keeper.send(Op.WARM)
        store: Store = {}
        trio.run(_run, settings, keeper, store, receive_store(keeper, store, None), mounter)
