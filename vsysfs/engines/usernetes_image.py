"""The step that `install usernetes` adds to a Dockerfile, so that the image can run the host's vsysfs."""

import importlib.metadata
import json
import re
import shlex

from vsysfs.base.errors import BadInput
from vsysfs.engines.files import Files
from vsysfs.engines.formats import text_of

VENV = "/usr/local/lib/vsysfs/venv"
PYTHON = f"{VENV}/bin/python"
#: Where the host's package is mounted.
SOURCE = "/usr/local/lib/vsysfs/source"
_BEGIN, _END = "\n# Added by `vsysfs install usernetes`, from here ...\n", "# ... to here.\n"
_BUILD_TOOLS = "gcc libc6-dev libfuse3-dev pkg-config python3-dev"
_LIST_PACKAGES = "dpkg-query -W | cut -f1"


def has_step(files: Files, dockerfile: str) -> bool:
    return _BEGIN in text_of(files, dockerfile)


def add_step(files: Files, dockerfile: str) -> None:
    # A Dockerfile of our own would need a `build` in the override, and podman-compose 1.0 cannot merge that
    # with the checkout's. So the step is appended to the checkout's Dockerfile.
    files.write(dockerfile, text_of(files, dockerfile).removesuffix("\n") + "\n" + _BEGIN + _step() + _END)


def remove_step(files: Files, dockerfile: str) -> None:
    above, begin, rest = text_of(files, dockerfile).partition(_BEGIN)
    if begin:
        if _END not in rest:
            raise BadInput(f"{files.shown(dockerfile)}: vsysfs's step has lost its last line; remove it")
        files.write(dockerfile, above + rest.partition(_END)[2])


def list_instruction(files: Files, dockerfile: str, name: str) -> list[str] | None:
    """Return the words of the last stage's ENTRYPOINT or CMD, if it has one that is written as a list."""
    stage = re.split(r"(?im)^\s*FROM\s", text_of(files, dockerfile).replace("\\\n", ""))[-1]
    try:
        words = json.loads(re.findall(rf"(?im)^\s*{name}\s+(.*)$", stage)[-1])
    except (IndexError, ValueError):
        return None
    return list(map(str, words)) if isinstance(words, list) else None


def _step() -> str:
    """Return the step that installs vsysfs's dependencies. vsysfs itself is mounted from the host."""
    needs = [need for need in importlib.metadata.requires("vsysfs") or () if "extra ==" not in need]
    steps = [
        "apt-get update",
        "apt-get install -y --no-install-recommends fuse3 libudev1 python3-venv",
        f"had=$({_LIST_PACKAGES})",
        f"apt-get install -y --no-install-recommends {_BUILD_TOOLS}",
        f"python3 -m venv {VENV}",
        f"{VENV}/bin/pip install --no-cache-dir {shlex.join(needs)}",
        f'echo {SOURCE} >"$(echo {VENV}/lib/python3*/site-packages)/vsysfs.pth"',
        f"printf '#!/bin/sh\\nexec {PYTHON} -P -m vsysfs \"$@\"\\n' >/usr/local/bin/vsysfs",
        "chmod 755 /usr/local/bin/vsysfs",
        # Remove only what came with the tools. The image may have had a compiler, or packages that need one.
        f'apt-get purge -y $({_LIST_PACKAGES} | grep -vxF "$had")',
    ]
    return "RUN " + " \\\n  && ".join(steps) + "\n"
