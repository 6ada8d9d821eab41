"""How `mount` and `run` start: they assign one view's devices, and then become its daemon."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.base.typed_json import to_json
from vsysfs.host.files import open_host
from vsysfs.host.load import prepare_host
from vsysfs.host.modprobe import make_nvidia_nodes
from vsysfs.host.scan import scan
from vsysfs.keeper import folder
from vsysfs.keeper.settings import Settings
from vsysfs.launch import start as launch
from vsysfs.launch.ranks import compare_with_ranks
from vsysfs.oci.hook_entry import UDEV_VARIABLE
from vsysfs.policy.file.load import load_policy
from vsysfs.policy.selection.decide import assign_view, changes_nothing, why_empty
from vsysfs.policy.selection.renumber import renumbered
from vsysfs.policy.summary import as_text, summarize


def start_one_view(
    settings: Settings,
    policy_path: Path,
    view: str | None,
    host_spec: str | None,
    command: list[str],
    warn: Callable[[str], None],
) -> None:
    """Serve a view of the policy. `command` is empty for `mount`, and `warn` gets each line for the user."""
    policy = load_policy(policy_path)
    with launch.runtime_folder(settings) as (settings, store):
        replayed = prepare_host(host_spec, Path(settings.runtime_dir, folder.HOSTS))
        with closing(open_host(replayed)) as host:
            inventory = scan(host, policy.extra_gpus)
            if settings.mode == "run":
                make_nvidia_nodes(host, inventory)
            assignment = assign_view(policy, view, host, inventory, os.environ, running=bool(command))
            in_view = host.is_view
        if policy.audit and command:
            summary = summarize(assignment, inventory, of_container=False)
            warn(f"audit: the command runs with no view, and would get {as_text(summary)}")
            launch.run_in_this_view(settings, command)
        settings = settings._replace(
            host=replayed,
            assignment=to_json(assignment),
            extra_gpus=sorted(policy.extra_gpus),
            mountpoint=settings.mountpoint and launch.check_mountpoint(Path(settings.mountpoint)),
        )
        numbers = renumbered(os.environ if command else {}, inventory, assignment)
        own, shared = Path(settings.runtime_dir), Path(default_runtime_dir())
        ranks = compare_with_ranks(own, shared, os.environ, assignment) if command and not in_view else ""
        empty = "" if in_view else why_empty(policy, assignment)
        for warning in filter(None, (assignment.doubt, empty or numbers.warning, ranks)):
            warn(warning)
        if command and in_view and changes_nothing(assignment, inventory):
            launch.run_in_this_view(settings, command)
        variables = {UDEV_VARIABLE[0]: os.environ.get(*UDEV_VARIABLE)}
        launch.launch(settings, store, command, variables | numbers.variables)
