"""What each module of `programs` provides, and the helpers that they share."""

import os
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vsysfs.host.inventory import Adapter, Gpu, Inventory

#: Stands in `Question.devices` for a fact that holds in any view that has a GPU.
ANY_GPU = "the GPUs"
#: The exit status with which a script of `probes` says that its library is not installed.
_NO_LIBRARY = 127


class Question(NamedTuple):
    """One thing that a program says, in words that mean the same in a view and outside."""

    what: str  # such as "the distance"
    #: What it is about, by PCI address, or by an adapter's or interface's name. Never by an index.
    devices: tuple[str, ...] = ()
    #: True if the answer follows from the shape of the PCI tree, which `rebuild_pci` changes on purpose.
    about_place: bool = False


Facts = dict[Question, str]


class Result(NamedTuple):
    """How a command ended."""

    status: int | None  # negative for a signal, and None if it ran past its deadline
    output: str
    errors: str
    seconds: float = 0

    @property
    def ending(self) -> str:
        """Say in words how it ended, with the last line that it printed if it failed."""
        if self.status is None:
            return f"gives no answer in {self.seconds:.0f} s"
        if self.status < 0:
            return f"is killed ({signal.strsignal(-self.status)})"
        lines = (self.errors.strip() or self.output.strip()).splitlines() if self.status else []
        last = (line[:200] + ("..." if line[200:] else "") for line in map(str.strip, lines[-1:]))
        return ": ".join([f"exits with {self.status}", *last])


#: Runs a command with further variables, in a view or outside.
Run = Callable[[Sequence[str], Mapping[str, str]], Result]


class NotInstalled(Exception):
    """The node lacks a program or library. The text says which."""


class Failed(Exception):
    """A program gave no usable answer. The text goes on from its name, as in "exits with 1"."""

    def __init__(self, words: str, *, orderly: bool = False) -> None:
        super().__init__(words)
        #: It exited with an error of its own, as many do when they find no device. It did not crash or hang.
        self.orderly = orderly


@dataclass(frozen=True)
class Job:
    """The host, and a view's share of it."""

    inventory: Inventory
    gpus: Sequence[Gpu] = ()
    #: What `vsysfs env` prints for the view.
    port_variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    name: str
    #: Runs it and reads its answer. Raises NotInstalled or Failed.
    ask: Callable[[Run, Job], Facts]
    #: The devices that it reaches through their driver, as a job does. Of all others it only reads /sys.
    opens: tuple[type[Gpu | Adapter], ...] = ()
    #: True if it works on the job's GPUs, so that it is run without a view anew for each view.
    uses_gpus: bool = False


def installed(*names: str) -> str:
    """Return the path of the first of these programs that is in PATH."""
    search = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin:/opt/rocm/bin:/opt/amazon/efa/bin"
    if path := next(filter(None, (shutil.which(name, path=search) for name in names)), None):
        return path
    raise NotInstalled(f"{names[-1]} is not in PATH")


def output_of(run: Run, *command: str, variables: Mapping[str, str] | None = None) -> str:
    return _output(run(command, variables or {}))


def output_of_probe(run: Run, name: str, *arguments: str, variables: Mapping[str, str] | None = None) -> str:
    """Run a script of `probes`, which calls a library for us in a process of its own."""
    script = Path(__file__).with_name("probes") / f"{name}.py"
    result = run([sys.executable, "-I", "-S", str(script), *arguments], variables or {})
    if result.status == _NO_LIBRARY:
        raise NotInstalled(result.errors.strip())
    return _output(result)


def _output(result: Result) -> str:
    if result.status != 0:
        raise Failed(result.ending, orderly=(result.status or 0) > 0)
    return result.output


def pci_address(text: str) -> str:
    """Return an address as sysfs spells it. NVIDIA's programs use capitals, and a domain of eight digits."""
    domain, _, rest = text.strip().lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
