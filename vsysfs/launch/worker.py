"""The worker: puts its parts together, and starts them.

It may be killed at any moment, so it holds nothing that its keeper does not hold too.
"""

import dataclasses
import gc
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import trio

from vsysfs.base.channel import Channel, error_message
from vsysfs.base.control import WORKER_SOCKET
from vsysfs.base.errors import Failure, describe
from vsysfs.base.linux import disable_huge_pages
from vsysfs.base.log_stream import LogStream
from vsysfs.base.protocol import Go, Op
from vsysfs.base.text import printable
from vsysfs.base.typed_json import from_json
from vsysfs.base.version import code_stamp
from vsysfs.daemon.admission import Admission
from vsysfs.daemon.decider import Decider
from vsysfs.daemon.detach import detach_each
from vsysfs.daemon.follower import Follower
from vsysfs.daemon.keeper_link import KeeperLink, receive
from vsysfs.daemon.kept_files import KeptFiles
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.migration import Migration
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.daemon.nested import watch_nested_namespaces
from vsysfs.daemon.new_kinds import with_new_kinds
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.problems import DAEMON, RETRY_SECONDS, Effect, Problem, Problems, fault
from vsysfs.daemon.record import ON_STOP
from vsysfs.daemon.records import Records
from vsysfs.daemon.refusing_views import RefusingViews
from vsysfs.daemon.status import WorkerStatus
from vsysfs.daemon.unknown_views import find_stranded
from vsysfs.daemon.upkeep import Upkeep
from vsysfs.daemon.views import Views
from vsysfs.daemon.watch import Watch
from vsysfs.frontends.control import Control
from vsysfs.frontends.own_view import node_record, only_record
from vsysfs.fs.invalidate import Invalidator
from vsysfs.fs.operations import Filesystem
from vsysfs.fs.session import Session
from vsysfs.fs.values import Openers, RecentValues
from vsysfs.host.files import open_host
from vsysfs.host.tree import Tree
from vsysfs.keeper.log import let_go_of_caller
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import CONNECTION, HOME, HOST_PROC, HOST_SYS, METRICS, OWNER, QUEUE, receive_table
from vsysfs.keeper.worker_process import DRAIN_SECONDS, DRAIN_SIGNAL

log = logging.getLogger("vsysfs")

#: How long new containers wait for a new worker to catch up. It goes on with that afterwards.
_CATCH_UP_SECONDS = 20
#: The limit is high because each volume, adapter or file that never answers holds one thread.
_MAX_THREADS = 512
_LOG = LogStream()


class Worker:
    def __init__(
        self, settings: Settings, keeper: Channel, store: dict[str, int], go: Go, nursery: trio.Nursery
    ) -> None:
        """Take up what the keeper holds. Only a daemon's first worker reads a file of the user's here."""
        self._settings, self._store, self._go, self._nursery = settings, store, go, nursery
        self._keeper = KeeperLink(keeper, go.keeper_pid)
        saves_in = settings.runtime_dir if settings.takes_containers else None
        files = KeptFiles(self._keeper, store, saves_in, go.lock_inode)
        self._problems = problems = Problems(files)
        self._records = records = Records(files, problems, settings.runtime_dir)
        self._migration = Migration(saves_in, files, records.new_key) if saves_in and go.first else None
        if self._migration:
            self._migration.convert(store)
        records.load()
        self._policies = policies = Policies(settings.policy, files, problems)
        if not settings.takes_containers:
            policies.extra_gpus = frozenset(settings.extra_gpus)
        elif go.first:
            policies.load(has_containers=any(record.view for record in records))

        host = open_host(settings.host)
        if HOST_SYS in store:
            host = dataclasses.replace(host, sys=Tree(store[HOST_SYS]), proc=Tree(store[HOST_PROC]))
        self._machine = machine = Machine(host, lambda: policies.extra_gpus, hurried=go.answered)
        values = RecentValues(files.table("values", RecentValues.size()))
        openers = Openers(files.table("openers", Openers.size()))
        self._filesystem = Filesystem(values, openers, lambda served: self._follower.sweep_soon(served))
        self._mounter = mounter = Mounter(settings.mountpoint, store.get(HOME), self._may_restart_mounter)
        self._views = Views(machine, self._filesystem, records, files)
        self._upkeep = Upkeep(records, self._views, problems, mounter, nursery)
        invalidator = Invalidator(partial(mounter.invalidate, store[CONNECTION]))
        self._follower: Follower = Follower(machine, self._upkeep, invalidator, problems)
        self._decider = Decider(machine, policies, self._follower.rescan)
        self._admission = Admission(self._decider, self._upkeep, problems, self._follower)
        self._status = WorkerStatus(machine, policies, records, problems)
        self._watch = Watch(problems, self._keeper, mounter, files, _LOG)
        self._refusing = RefusingViews(machine, policies, problems)
        unanswered = None if go.answered else store[CONNECTION]
        self._session = Session(self._filesystem, store[QUEUE], bytes.fromhex(go.init), unanswered)
        self._is_draining = False
        self._metrics_socket: socket.socket | None = None

    async def start(self) -> None:
        """Start each part. Readers may be waiting, so the filesystem comes first.

        Once that is up, only a daemon's first worker can still fail, and only over something that its user
        asked for, such as the metrics' address.
        """
        settings, go, nursery = self._settings, self._go, self._nursery
        self._mounter.start()
        own_key = self._open_views()
        await nursery.start(self._serve_files)
        await nursery.start(self._take_signals)
        nursery.start_soon(self._listen_to_keeper)
        trio.to_thread.current_default_thread_limiter().total_tokens = _MAX_THREADS
        if go.incident:
            self._problems.note_mended(DAEMON, go.incident)
        self._run_part("the watch over the daemon's processes", self._watch.run)
        if settings.metrics and not go.answered and not self._views.served:
            self._serve_metrics(settings.metrics)  # a wrong address is best told at once
        if own_key:
            await self._upkeep.mount(own_key)
        # A daemon that hands over goes on if this one fails, and must then find its mounts as it left them.
        await self._catch_up(policy=True, mounts=not settings.take_over)
        if settings.metrics:
            nursery.start_soon(self._keep_serving_metrics, settings.metrics)
        gc.freeze()
        gc.enable()
        self._keeper.channel.send(Op.READY)
        # Wait until our keeper has read READY. Before that, the old daemon may still carry on in our place,
        # and would not know of any view that we had added.
        while settings.take_over and self._keeper.channel.unread_share:
            await trio.sleep(0.01)
        self._finish_migration()
        await self._catch_up(policy=False, mounts=settings.take_over)
        self._start_front_ends()
        log.info("worker %d serves %d views", os.getpid(), len(self._views.served))

    def _open_views(self) -> str | None:
        """Serve the views of all records. Return the key of one that this worker must mount to be ready."""
        settings, records, machine = self._settings, self._records, self._machine
        for record in records:
            if record.process is None and record.view is None and not settings.nri_socket:
                records.remove(record.key)  # only NRI would tell of its end
                continue
            if record.reason == ON_STOP and not self._go.stopping:
                log.warning(
                    "container %s: was detached as the last daemon stopped; it gets its view", record.title
                )
                record = dataclasses.replace(record, outcome="attached", reason="")
            records.put(with_new_kinds(record, machine.host, machine.inventory))
        own = None
        if self._go.first and not settings.takes_containers:
            own = only_record(settings, records, self._store.get(OWNER))
        elif self._go.first and settings.node:
            own = node_record(self._decider, records, self._go.keeper_pid)
        if own:
            records.put(own)
        for record in records:
            self._views.open(record)
        return own.key if own and own.view and not own.view.mounted else None

    def _finish_migration(self) -> None:
        if self._migration:
            self._migration.finish()
            for text, when in self._migration.mended.items():
                self._problems.note_mended(DAEMON, text, when)
            for name in [
                name for name in self._store if name.startswith("view ") or name in ("host", "host 1")
            ]:
                os.close(self._store.pop(name))
                self._keeper.drop(name)

    def _start_front_ends(self) -> None:
        settings = self._settings
        if settings.nri_socket:
            self._problems.set(
                DAEMON, "nri", Problem("not connected to NRI yet", Effect.NOT_READY), quietly=True
            )
            self._run_part("the NRI plugin", partial(self._run_nri_plugin, settings.nri_socket))
        control = Control(
            self._admission, self._status, self._watch.look, takes_containers=settings.takes_containers
        )
        self._run_part("the control socket", partial(control.serve, self._store[WORKER_SOCKET]))
        if settings.takes_containers:
            self._run_part("the service for Slurm's steps", control.serve_jobs)
        if OWNER in self._store:
            self._nursery.start_soon(self._end_with_command, self._store[OWNER])

    def _run_part(self, part: str, run: Callable[[], Awaitable[object]]) -> trio.Event:
        """Run a part whose failure must not end the worker. The event tells that it has finished."""
        finished = trio.Event()

        async def run_to_its_end() -> None:
            await self._problems.keep_running(part, run)
            finished.set()

        self._nursery.start_soon(run_to_its_end)
        return finished

    async def _catch_up(self, *, policy: bool, mounts: bool) -> None:
        """Load the policy, update the mounts, or both. After `_CATCH_UP_SECONDS`, stop waiting for them."""
        steps = [self._run_part("mounting the views", self._mount_views)] if mounts else []
        if policy and self._settings.takes_containers:
            steps.append(self._run_part("reading the policy", self._prepare_policy))
            if self._go.first:
                steps.append(self._run_part("the search for dead views", self._find_stranded))
        with trio.move_on_after(_CATCH_UP_SECONDS):
            for step in steps:
                await step.wait()
        if mounts:
            self._run_part("following the host", partial(self._follower.run, inherited=self._go.answered))

    async def _mount_views(self) -> None:
        if self._machine.outdated:
            await self._follower.rescan()
        for record in self._records:
            self._upkeep.track(record)
        self._run_part("the watch over the containers", self._upkeep.watch)
        self._run_part("the watch over nested containers", partial(watch_nested_namespaces, self._upkeep))
        # Otherwise the one view has just been mounted.
        if self._settings.takes_containers or not self._go.first:
            await self._upkeep.catch_up(_CATCH_UP_SECONDS)

    async def _find_stranded(self) -> None:
        known = {record.key for record in self._records}
        search = partial(find_stranded, self._settings.runtime_dir, known)
        for record in await trio.to_thread.run_sync(search, abandon_on_cancel=True):
            if all(record.slot != other.slot for other in self._records):
                self._upkeep.track(record)

    async def _prepare_policy(self) -> None:
        if not await self._try_policy():
            self._run_part("reading the policy", self._wait_for_policy)
        await self._refusing.check()
        self._run_part("the check of the policy's views", self._refusing.run)

    async def _try_policy(self) -> bool:
        extra_gpus = self._policies.extra_gpus
        await self._policies.prepare()
        if self._policies.extra_gpus != extra_gpus:
            await self._follower.rescan()
        return not self._policies.fault

    async def _wait_for_policy(self) -> None:
        while self._policies.fault:
            await trio.sleep(RETRY_SECONDS)
            await self._try_policy()

    async def _on_new_policy(self) -> None:
        await self._follower.rescan()
        await self._refusing.check()

    def _may_restart_mounter(self) -> bool:
        """Return whether a new mounter would be of our release. If not, have the whole daemon renewed."""
        is_same = code_stamp() == self._go.code_stamp
        if not is_same:
            self._keeper.channel.send(Op.RESTART)
        return is_same

    async def _run_nri_plugin(self, socket_path: str) -> None:
        from vsysfs.frontends.nri import plugin

        await plugin.run(self._admission, socket_path)

    def _serve_metrics(self, address: str) -> None:
        from vsysfs.daemon.metrics import Metrics

        metrics = Metrics(self._status, self._filesystem, self._machine, self._go.replacements)
        self._metrics_socket = metrics.serve(address)
        self._keeper.keep(METRICS, self._metrics_socket.fileno())

    async def _keep_serving_metrics(self, address: str) -> None:
        """Try until the port is free."""
        while self._metrics_socket is None:
            try:
                self._serve_metrics(address)
                self._problems.set(DAEMON, "metrics", None)
            except (Failure, OSError, ImportError, RuntimeError) as error:
                self._problems.set(DAEMON, "metrics", fault(f"no metrics: {describe(error)}"))
                await trio.sleep(RETRY_SECONDS)

    # How a worker ends

    async def _serve_files(self, task_status: trio.TaskStatus[None]) -> None:
        await self._session.run(task_status)
        if not self._is_draining:
            self._keeper.channel.send(Op.UNMOUNTED)
        self._exit(0)

    async def _listen_to_keeper(self) -> None:
        """Detach every container if the keeper says so, and die if the keeper does.

        A worker must not go on using the connection without its keeper.
        """
        with suppress(EOFError):
            if not self._go.stopping:
                await receive(self._keeper.channel)
            self._run_part("detaching the containers", self._detach_all)
            await receive(self._keeper.channel)
        os.killpg(0, signal.SIGKILL)

    async def _detach_all(self) -> None:
        self._admission.stopping = True
        for result in await detach_each(self._records, (), partial(self._upkeep.detach, ON_STOP)):
            if result.error or result.in_use:
                log.warning("%s", result)
        self._keeper.channel.send(Op.FINISHED)

    async def _end_with_command(self, pidfd: int) -> None:
        """End the daemon with its command or, for `run`, with the last process that the command has left."""
        await trio.lowlevel.wait_readable(pidfd)
        if not self._settings.takes_containers:
            await self._upkeep.catch_up(_CATCH_UP_SECONDS)
            if self._records:
                self._keeper.channel.send(Op.QUIET)
                let_go_of_caller()
                await self._upkeep.has_none_left.wait()
        elif self._settings.detach_on_stop:
            await self._detach_all()
        self._keeper.channel.send(Op.FINISHED)

    async def _take_signals(self, task_status: trio.TaskStatus[None]) -> None:
        # The others stay blocked: a batch system sends its signals to every process of a job.
        taken = {DRAIN_SIGNAL, signal.SIGHUP, *([] if OWNER in self._store else [signal.SIGTERM])}
        with trio.open_signal_receiver(*taken) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, taken)
            task_status.started()
            async for number in signals:
                if number != signal.SIGHUP:
                    self._is_draining = True
                    self._session.stop()
                    await trio.sleep(DRAIN_SECONDS)
                    self._exit(1)
                if self._settings.takes_containers:
                    self._run_part("a reload", partial(self._policies.reload, self._on_new_policy))

    def _exit(self, code: int) -> NoReturn:
        self._keeper.flush()
        self._mounter.stop()
        if self._metrics_socket:  # a thread that is stuck in a driver would keep it open
            with suppress(OSError):
                self._metrics_socket.shutdown(socket.SHUT_RDWR)
        os._exit(code)


async def _run(settings: Settings, keeper: Channel, store: dict[str, int], go: Go) -> None:
    async with trio.open_nursery() as nursery:
        try:
            await Worker(settings, keeper, store, go, nursery).start()
        except (Failure, OSError) as error:
            _fail(keeper, error)


def _fail(keeper: Channel, error: Exception) -> NoReturn:
    with suppress(OSError):
        keeper.send(error_message(error))
    os._exit(1)


def _rehearse(settings: Settings) -> None:
    """Load all that this worker needs while the daemon that it takes over from still serves."""
    from vsysfs.launch.trial import load_all_code
    from vsysfs.policy.file.load import load_policy

    load_all_code()
    if settings.policy:
        load_policy(Path(settings.policy))


class _OneLine(logging.Formatter):
    """Formats a log line with control characters escaped, so that a job's names cannot forge lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        text = printable(record.message)
        return f"vsysfs: {'' if record.levelno <= logging.INFO else record.levelname.lower() + ': '}{text}"


def main() -> None:
    disable_huge_pages()  # each waiting reader holds a 1 MiB buffer of libfuse's, and uses one page of it
    keeper = Channel.of(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    settings: Settings = from_json(Settings, json.loads(sys.argv[1]))
    handler = logging.StreamHandler(_LOG)
    handler.setFormatter(_OneLine())
    # The daemon of `run` shares its standard error with the job.
    logging.basicConfig(
        level=logging.INFO if settings.takes_containers else logging.WARNING, handlers=[handler]
    )
    # A reply to a request that its caller gave up is no fault.
    logging.getLogger("pyfuse3").setLevel(logging.CRITICAL)
    with suppress(EOFError, BrokenPipeError):
        try:
            if settings.take_over:
                _rehearse(settings)
        except Failure as error:
            _fail(keeper, error)
        keeper.send(Op.WARM)
        trio.run(_run, settings, keeper, *receive_table(keeper, None))
