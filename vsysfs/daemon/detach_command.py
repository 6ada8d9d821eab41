"""Carries out `vsysfs detach`: it asks the worker or, if none answers, works from the saved records."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import trio

from vsysfs.base import control
from vsysfs.base.channel import checked
from vsysfs.base.errors import Failure
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.base.protocol import DetachRequest, Op
from vsysfs.base.text import say
from vsysfs.daemon.detach import DaemonState, Result, detach_each, take_view_out
from vsysfs.daemon.kept_files import saved_names, write_copy
from vsysfs.daemon.migration import Migration
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.daemon.places import is_inner
from vsysfs.daemon.record import Record, as_detached, file_name, folder_mark, new_key
from vsysfs.daemon.records import read_records
from vsysfs.daemon.unknown_views import find_stranded
from vsysfs.daemon.users import UserSearch, find_users
from vsysfs.keeper import folder
from vsysfs.mounts.plan import Outcome

_ANSWER_SECONDS = 10
_WORK_SECONDS = 600


def detach(runtime_dir: str, names: Sequence[str]) -> list[Result]:
    """Detach the containers with these names or, with none, all of this runtime folder. Raises Failure."""
    if os.path.lexists(runtime_dir):
        folder.secure(Path(runtime_dir))
    daemon = _state_of_daemon(runtime_dir)
    if daemon != "answers":
        return trio.run(_detach_without_daemon, runtime_dir, names, daemon)
    reply = control.request(runtime_dir, DetachRequest(list(names)), timeout=_WORK_SECONDS)
    return [Result(**result) for result in reply["results"]]


def _state_of_daemon(runtime_dir: str) -> DaemonState:
    """Return whether the daemon answers, is silent or is dead. Raises Failure if it refuses us."""
    try:
        channel = control.connect(runtime_dir, control.WORKER_SOCKET)
    except Failure:
        return "dead"
    with channel:
        try:
            with suppress(BrokenPipeError):  # the daemon may have refused us and hung up; read why below
                channel.send(Op.STATUS)
            checked(channel.receive(_ANSWER_SECONDS)[0])
        except (EOFError, OSError):
            return "silent"
    return "answers"


async def _detach_without_daemon(runtime_dir: str, names: Sequence[str], daemon: DaemonState) -> list[Result]:
    saved = _saved_records(runtime_dir)
    records = _still_running(saved)
    with trio.move_on_after(_ANSWER_SECONDS) as search:
        known = {record.key for record in saved}
        records += await trio.to_thread.run_sync(find_stranded, runtime_dir, known, abandon_on_cancel=True)
    if search.cancelled_caught:
        say("warning: a view with no saved record does not answer, so such views were not detached")
    mounter, users = Mounter(None, None), UserSearch()

    async def detach_one(record: Record, patience: float) -> Outcome:
        _mark_as_detached(runtime_dir, record)  # first, or a daemon that wakes would put the covers back
        return await take_view_out(mounter, record, await users.users_of(record.key), daemon, patience)

    try:
        return await detach_each(records, names, detach_one)
    finally:
        mounter.stop()


def _saved_records(runtime_dir: str) -> list[Record]:
    files = MemoryFiles()
    for name in saved_names(runtime_dir):
        with suppress(FileNotFoundError):
            files.replace(name, Path(runtime_dir, name).read_bytes())
    Migration(runtime_dir, files, lambda: new_key(0, folder_mark(runtime_dir))).convert({})
    return read_records(files, runtime_dir)


def _still_running(records: list[Record]) -> list[Record]:
    """Return the records whose view is still in use, each naming a process that is still running."""
    running, users = [], find_users([record.key for record in records if record.view])
    for record in records:
        if (view := record.view) and record.process:
            if (pidfd := record.process.open()) is not None:
                os.close(pidfd)
                running.append(record)
            elif heirs := users.get(record.key):
                heir = min(heirs, key=lambda user: is_inner(user, view))
                running.append(replace(record, process=heir.process, view=replace(view, first_root=None)))
    return running


def _mark_as_detached(runtime_dir: str, record: Record) -> None:
    """Mark a record as detached in the runtime folder, so that no daemon mounts its view again.

    If the folder is full, this only warns: the job should get its real /sys all the same.
    """
    marked = file_name(record.key, detached=True)
    if Path(runtime_dir, marked).exists():
        return
    try:
        os.rename(Path(runtime_dir, file_name(record.key, detached=False)), Path(runtime_dir, marked))
    except FileNotFoundError:  # it is of version 1, or was found only by its mounts
        if record.outcome == "stranded":
            return
        try:
            write_copy(runtime_dir, marked, as_detached(record).pack())
        except OSError:
            say(f"warning: {runtime_dir} is full, so the next daemon may give {record.title} its view again")
