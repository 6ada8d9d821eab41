"""Programs that do a like job. A row that compares with one is left out where it is not installed."""

import contextlib
import shutil
from pathlib import Path

from tests.benchmark.lab import TOP_FOLDERS
from tests.support.wait import wait_for

_ENROOT = """
    for top in {tops}; do mount --bind {host}/sys/$top /sys/$top; done
    mkdir -p /run/enroot-root; mount -t tmpfs root /run/enroot-root; cd /run/enroot-root
    mkdir sys dev; mount --rbind /sys sys; echo MELLANOX_VISIBLE_DEVICES=0,1 >environment
    export ENROOT_ROOTFS=$PWD ENROOT_ENVIRON=$PWD/environment ENROOT_PID=$$
    export ENROOT_LIBRARY_PATH={prefix}/lib/enroot PATH={prefix}/bin:$PATH
    echo $EPOCHREALTIME; {hook}; echo $EPOCHREALTIME
"""


def enroot_hook(sandbox, host):
    """A function that times enroot's hook as it gives a container two adapters; None with no enroot."""
    if not (enroot := shutil.which("enroot")):
        return None
    prefix = Path(enroot).parents[1]
    hooks = (top / "etc/enroot/hooks.d/99-mellanox.sh" for top in (prefix, Path("/")))
    hook = next(filter(Path.exists, hooks))
    script = _ENROOT.format(tops=" ".join(TOP_FOLDERS), host=host, prefix=prefix, hook=hook)

    def seconds():
        start, end = map(float, sandbox.run(["unshare", "--mount", "bash", "-ec", script]).stdout.split())
        return end - start

    return seconds


@contextlib.contextmanager
def lxcfs_file(sandbox):
    """Yields the path of a file of /sys that lxcfs serves; None with no lxcfs."""
    if not (program := shutil.which("lxcfs")):
        yield None
        return
    online = "/run/lxcfs-mount/sys/devices/system/cpu/online"
    sandbox.sh("mkdir -p /run/lxcfs-mount")
    with (sandbox.folder / "lxcfs.log").open("w") as log:
        lxcfs = sandbox.popen([program, "-f", "/run/lxcfs-mount"], stdout=log, stderr=log)
    wait_for(sandbox.path(online).exists, "lxcfs to start")
    yield online
    lxcfs.terminate()
    lxcfs.wait()
