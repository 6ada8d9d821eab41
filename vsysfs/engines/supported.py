"""The engines that `vsysfs install` supports. To add one, add a row here and a module with the row's name.

That module has these functions, each of which takes a `Setup` and changes its files in memory:

- `wire` adds vsysfs to the engine's files. Any earlier install has been taken out of them already.
- `unwire` takes vsysfs out of files that someone may have edited since. The installer itself restores those
  that nobody has edited.
- `find` changes nothing, and is needed only if the row has a `program`. For `vsysfs doctor`, it returns our
  hook entries that the engine runs, and a message for each way in which a container could miss them.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Engine(NamedTuple):
    program: str | None  # whose presence shows that a machine has the engine
    units: tuple[str, ...]  # the systemd services that start after the daemon
    reread: str | None  # the command that makes it read its files again, if it needs one
    on_error: str = "fail"  # the default of --on-error


ENGINES = {
    "podman": Engine("podman", ("podman", "podman-restart"), None),
    "crio": Engine("crio", ("crio", "kubelet"), "systemctl restart crio"),
    "containerd": Engine("containerd", ("containerd", "kubelet"), "systemctl restart containerd"),
    "docker": Engine("dockerd", ("docker",), "systemctl reload docker"),
    # The default is skip, because a node that fails every job at once would be handed the whole queue.
    "slurm": Engine("slurmd", (), None, "skip"),
    "usernetes": Engine(None, (), "make up"),
}


def module_of(name: str) -> ModuleType:
    """Import an engine's module. That waits until it is needed, because its libraries are slow to load."""
    return importlib.import_module(f"vsysfs.engines.{name}")
