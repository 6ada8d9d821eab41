"""How `serve` starts."""

from pathlib import Path
from typing import NoReturn

from vsysfs.host.load import prepare_host
from vsysfs.keeper import folder
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import Store
from vsysfs.launch import start
from vsysfs.launch.beside import run_beside_daemon
from vsysfs.launch.command import Command


def start_node_daemon(settings: Settings, host_spec: str | None, command: Command | None) -> NoReturn:
    """Become the daemon or, if there is a command, become that with the daemon beside it."""
    store = Store() if command else start.store_from_systemd()
    with start.runtime_folder(settings, store) as settings:
        settings = settings._replace(host=prepare_host(host_spec, Path(settings.runtime_dir, folder.HOSTS)))
        if command:
            run_beside_daemon(settings, store, command, {})
        start.become_keeper(start.mount(settings, store), store)
