"""What `vsysfs demo` reads from a simulated host, and from views of it that are mounted for a moment."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from vsysfs.base.errors import Failure
from vsysfs.host.load import loaded_host
from vsysfs.report.devices import natural

POLICY = """\
version: 1
views:
  - {name: train, gpus: [0, 1], rdma: nearest}
  - {name: serve, gpus: [7], rdma: nearest}
"""
_VIEWS = ("train", "serve")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Seen = Mapping[str, Mapping[str, list[str]]]  # by "host" or a view's name, and then by what was read


def read_demo() -> Seen:
    """Mount the views, read them and the host, and leave no process or file."""
    with (
        _stopped_by_signals() as mounts,
        tempfile.TemporaryDirectory(prefix="vsysfs-demo-") as scratch,
        loaded_host("h100") as host,
    ):
        assert host.folder
        policy, tops = Path(scratch, "policy.yaml"), [Path(scratch, view) for view in _VIEWS]
        policy.write_text(POLICY)
        seen = {"host": _read(Path(host.folder, "sys"), host.dev_nodes("infiniband"))}
        try:
            for top in tops:
                mounts.append(_start_mount(policy, top, host.folder))
            for top, mount in zip(tops, mounts, strict=True):
                _wait_until_ready(mount, top)
                seen[top.name] = _read(top / "sys", os.listdir(top / "dev/infiniband"))
        finally:
            for mount in mounts:
                mount.terminate()
                mount.communicate()
        return seen


def _read(sys: Path, nodes: Iterable[str]) -> dict[str, list[str]]:
    def nvidia(pci_class: str) -> list[str]:
        return [
            function.name
            for function in sorted((sys / "bus/pci/devices").iterdir())
            if (function / "vendor").read_text() == "0x10de\n"
            and (function / "class").read_text().startswith(pci_class)
        ]

    try:
        rate = (sys / "class/infiniband/mlx5_0/ports/1/rate").read_text().strip()
    except FileNotFoundError:
        rate = "(no such file)"
    return {
        "gpus": nvidia("0x03"),
        "nvswitches": nvidia("0x0680"),
        "infiniband": sorted(os.listdir(sys / "class/infiniband"), key=natural),
        "net": sorted(os.listdir(sys / "class/net"), key=natural),
        "rate": [rate],
        "nodes": sorted(nodes, key=natural),
    }


def _start_mount(policy: Path, top: Path, host: str) -> subprocess.Popen[bytes]:
    """Start `vsysfs mount` at `top`, for the view of that folder's name."""
    # -P keeps a `vsysfs` folder in the working directory from being imported.
    command = [sys.executable, "-P", "-m", "vsysfs", "mount", str(policy), str(top)]
    command += ["--view", top.name, "--host", host, "--runtime-dir", f"{top}.run"]
    with open(f"{top}.log", "w") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)


def _wait_until_ready(mount: subprocess.Popen[bytes], top: Path) -> None:
    assert mount.stdout
    if not mount.stdout.readline():
        last_words = Path(f"{top}.log").read_text().splitlines() or ["`vsysfs mount` ended with no message"]
        raise Failure(last_words[-1].removeprefix("vsysfs: "))


@contextmanager
def _stopped_by_signals() -> Iterator[list[subprocess.Popen[bytes]]]:
    """Yield a list for the caller's child processes.

    A signal terminates those at once, but ends this program only after the block has cleaned up.
    """
    received: list[int] = []
    processes: list[subprocess.Popen[bytes]] = []

    def on_signal(number: int, _: object) -> None:
        # Raise nothing here: it could come after a folder or mount is made and before its cleanup is set up.
        received.append(number)
        for process in processes:
            process.terminate()

    handlers = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
    try:
        yield processes
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            sys.exit(128 + received[0])
