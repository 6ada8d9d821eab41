"""Runs in a Usernetes node before containerd starts, and adds our hook to kind's cri-base.json.

Usage: python -m vsysfs.engines.node ON_ERROR [POLICY]

The node's /etc is a volume. The edited files are only mounted over it, so that a node that is later started
without vsysfs has no hook that leads nowhere.
"""

import sys
import tempfile
from pathlib import Path

from vsysfs.base import linux
from vsysfs.base.errors import Failure, describe
from vsysfs.engines import containerd
from vsysfs.engines.files import Files
from vsysfs.engines.wiring import Setup
from vsysfs.policy.file.load import load_policy


def main(on_error: str, policy: str | None = None) -> None:
    setup = Setup(Files(Path("/")), on_error=on_error)
    if policy:
        setup.policy = load_policy(Path(policy))
    containerd.wire(setup)
    for change in setup.files.changes():
        target = setup.files.locate(change.path)
        target.touch()
        with tempfile.NamedTemporaryFile(dir="/run", prefix="vsysfs-", delete=False) as edited:
            edited.write((change.after or "").encode())
        linux.mount(edited.name, str(target), flags=linux.MS_BIND)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (Failure, OSError) as error:
        sys.exit(f"vsysfs: {describe(error)}")
