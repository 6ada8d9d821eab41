"""Checks that the installed code loads and accepts the saved policy, while the old code still serves."""

import importlib
import pkgutil
import sys

from vsysfs.base.errors import Failure, describe
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.keeper.renewal import Inheritance
from vsysfs.keeper.store import FILE


def load_all_code() -> None:
    """Import each module that a worker or its mounter may come to need."""
    for package in map(importlib.import_module, ("vsysfs.mounts", "vsysfs.daemon", "vsysfs.frontends")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    for name in ("launch.worker", "policy.file.load", "policy.selection.decide"):
        importlib.import_module(f"vsysfs.{name}")


def main() -> None:
    """Exit with 1 and a line on standard error if this code could not go on with a keeper's inheritance."""
    inheritance = Inheritance.from_file(int(sys.argv[1]))
    load_all_code()
    from vsysfs.daemon.policies import Policies
    from vsysfs.daemon.problems import Problems

    files = MemoryFiles()
    files.fds = {name.removeprefix(FILE): fd for name, fd in inheritance.store.items()}
    try:
        Policies(inheritance.settings.policy, files, Problems(files)).check_saved()
    except Failure as error:
        sys.exit(describe(error))
