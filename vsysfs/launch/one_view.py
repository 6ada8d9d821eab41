"""How `mount` and `run` start: they assign one view's devices, and start a daemon for that view alone."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.base.typed_json import to_json
from vsysfs.host.files import open_host
from vsysfs.host.load import prepare_host
from vsysfs.host.modprobe import make_nvidia_nodes
from vsysfs.host.scan import scan
from vsysfs.keeper import folder
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import Store
from vsysfs.launch import start
from vsysfs.launch.beside import run_beside_daemon
from vsysfs.launch.command import Command
from vsysfs.launch.ranks import compare_with_ranks
from vsysfs.oci.hook_entry import UDEV_VARIABLE
from vsysfs.policy.file.load import load_policy
from vsysfs.policy.selection.decide import assign_view, changes_nothing, why_empty
from vsysfs.policy.selection.renumber import renumbered
from vsysfs.policy.summary import as_text, summarize


def start_one_view(
    runtime_dir: Path | None,
    policy_path: Path,
    view: str | None,
    host_spec: str | None,
    target: Command | Path,
    warn: Callable[[str], None],
) -> NoReturn:
    """Serve a view of the policy to a command, or at a folder. `warn` gets each line for the user."""
    policy, store = load_policy(policy_path), Store()
    command = target if isinstance(target, Command) else None
    with start.runtime_folder(Settings(str(runtime_dir or ""), only_view={}), store) as settings:
        replayed = prepare_host(host_spec, Path(settings.runtime_dir, folder.HOSTS))
        with closing(open_host(replayed)) as host:
            inventory = scan(host, policy.extra_gpus)
            if command:
                make_nvidia_nodes(host, inventory)
            assignment = assign_view(policy, view, host, inventory, os.environ, running=bool(command))
            in_view = host.is_view
        if policy.audit and command:
            summary = summarize(assignment, inventory, of_container=False)
            harm = assignment.harm and f"; it would break: {assignment.harm}"
            warn(f"audit: the command runs with no view, and would get {as_text(summary)}{harm}")
            _run_with_no_daemon(settings, command)
        extra_gpus = tuple(sorted(policy.extra_gpus))
        settings = settings._replace(host=replayed, only_view=to_json(assignment), extra_gpus=extra_gpus)
        if isinstance(target, Path):
            mountpoint = start.check_mountpoint(target)
            greeting = f"The view is at {mountpoint}. Ctrl-C unmounts it."
            settings = settings._replace(mountpoint=mountpoint, greeting=greeting)
        numbers = renumbered(os.environ if command else {}, inventory, assignment)
        own, shared = Path(settings.runtime_dir), Path(default_runtime_dir())
        ranks = compare_with_ranks(own, shared, os.environ, assignment) if command and not in_view else ""
        empty = "" if in_view else why_empty(policy, assignment)
        for warning in filter(None, (assignment.doubt, empty or numbers.warning, ranks)):
            warn(warning)
        if command is None:
            start.become_keeper(start.mount(settings, store), store)
        if in_view and changes_nothing(assignment, inventory):  # this process has that view already
            _run_with_no_daemon(settings, command)
        variables = {UDEV_VARIABLE[0]: os.environ.get(*UDEV_VARIABLE)}
        run_beside_daemon(settings, store, command, variables | numbers.variables)


def _run_with_no_daemon(settings: Settings, command: Command) -> NoReturn:
    command.check()
    folder.clean_up(settings)
    command.become()
