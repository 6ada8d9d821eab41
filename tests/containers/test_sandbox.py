"""The harness keeps its promises: without them, other tests would change the machine or pass by luck."""

import os
import secrets
from pathlib import Path

from tests.support.oci import Runtime
from tests.support.sandbox import Sandbox


def test_nothing_outlives_a_sandbox(tmp_path):
    files = [
        f"{folder}/{secrets.token_hex(8)}" for folder in ("/run", "/dev", "/dev/shm", "/etc", "/var/lib")
    ]
    with Sandbox(tmp_path) as sandbox:
        sandbox.run(["touch", *files])
        Runtime(sandbox).start()
        cgroups = os.open(sandbox.path("/sys/fs/cgroup"), os.O_RDONLY)
        assert sandbox.cgroup[1:] in os.listdir(cgroups)

    assert not [file for file in files if os.path.exists(file)]
    assert sandbox.cgroup[1:] not in os.listdir(cgroups)  # a cgroup goes only once its processes have
    os.close(cgroups)


def test_the_user_reaches_a_folder_below_a_closed_one(tmp_path):
    folder = Path(tmp_path, "closed", "inner")
    folder.mkdir(parents=True)
    folder.parent.chmod(0o700)
    with Sandbox(folder) as sandbox:
        (folder / "later").mkdir()
        assert sandbox.sh(f"ls {folder}; vsysfs --help >/dev/null; : <>/dev/fuse", user=True) == "later\n"
    assert folder.parent.stat().st_mode & 0o777 == 0o700
