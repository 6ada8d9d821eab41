"""What `vsysfs demo` reads from a simulated host and from real mounts of its views, and how it shows that."""

import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, zip_longest
from pathlib import Path

from vsysfs.cli.draw.model import natural
from vsysfs.cli.mounts import temporary_mounts
from vsysfs.cli.output import Screen, styled
from vsysfs.host.load import loaded_host

POLICY = """\
version: 1
views:
  - {name: train, gpus: [0, 1], rdma: nearest}
  - {name: serve, gpus: [7], rdma: nearest}
"""
_VIEWS = ("train", "serve")
_TITLES = {
    "gpus": "GPUs in /sys/bus/pci/devices",
    "nvswitches": "NVSwitches in /sys/bus/pci/devices",
    "infiniband": "ls /sys/class/infiniband",
    "net": "ls /sys/class/net",
    "rate": "cat /sys/class/infiniband/mlx5_0/ports/1/rate",
    "nodes": "ls /dev/infiniband",
}
_COLUMNS = (("host", 34, ""), ("train", 25, "blue"), ("serve", 15, "magenta"))

Seen = Mapping[str, Mapping[str, list[str]]]  # by "host" or a view's name, and then by a key of _TITLES


def read_demo() -> Seen:
    with temporary_mounts() as mounts, loaded_host("h100") as host:
        folder = host.folder
        assert folder
        policy = mounts.scratch / "policy.yaml"
        policy.write_text(POLICY)
        seen = {"host": _read(Path(folder, "sys"), host.dev_nodes("infiniband"))}
        for view, top in mounts.mount(policy, folder, _VIEWS).items():
            seen[view] = _read(top / "sys", os.listdir(top / "dev/infiniband"))
        mounts.close()  # before the host's files go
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


def _abridged(names: list[str]) -> Iterator[str]:
    """Writes a long run of numbered names as a shell would: `uverbs{0..17}`."""
    split = [(stem := name.rstrip("0123456789"), name[len(stem) :]) for name in names]
    for stem, group in groupby(split, key=lambda pair: pair[0]):
        numbers = [number for _, number in group]
        if len(numbers) > 3 and numbers == list(map(str, range(len(numbers)))):
            yield f"{stem}{{0..{numbers[-1]}}}"
        else:
            yield from (stem + number for number in numbers)


def print_demo(seen: Seen) -> None:
    screen = Screen()
    screen.line("A simulated 8-GPU server, with this policy:")
    screen.line()
    for line in POLICY.splitlines():
        screen.line("  ", line)
    screen.line()
    screen.line("Each view was mounted through FUSE, read, and unmounted again:")
    screen.line()
    screen.line(*(styled(f"  {name:{width}}", f"bold {style}") for name, width, style in _COLUMNS))
    for key, title in _TITLES.items():
        screen.line(styled(f"{title} ".ljust(79, "-"), "dim"))
        columns = [
            textwrap.wrap(" ".join(_abridged(seen[name][key])) or "(none)", width, break_long_words=False)
            for name, width, _ in _COLUMNS
        ]
        for row in zip_longest(*columns, fillvalue=""):
            screen.line(
                *(styled(f"  {text:{w}}", style) for text, (_, w, style) in zip(row, _COLUMNS, strict=True))
            )
    screen.heading("Next")
    screen.line("  vsysfs devices --host h100   this server's PCI tree and distances")
    screen.line("  vsysfs devices               this machine's")
    screen.line("  vsysfs doctor                whether this machine is ready")
