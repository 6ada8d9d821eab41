"""What every process reads stays the kernel's, whatever the daemon does. No mount leaves a container."""

import signal

import pytest

from tests.containers.rig import (
    CRUN,
    PODMAN,
    ROOTLESS_PODMAN,
    ROOTLESS_RUNC,
    RUNC,
    LiveFunctions,
    has_view,
    on,
)
from tests.support.needs import need
from tests.support.wait import wait_for

EVERYDAY_READS = """
    ls /sys/fs/cgroup/*.* /sys/devices/system/cpu /sys/devices/system/node /sys/kernel/mm/hugepages
    cat /sys/fs/cgroup/cgroup.controllers /sys/fs/cgroup/cgroup.type 2>&1 || true
    cat /sys/devices/system/cpu/online /sys/devices/system/cpu/cpu*/topology/core_id
    cat /sys/kernel/mm/transparent_hugepage/enabled
    stat -f -c %T /sys /sys/fs/cgroup /sys/devices/system/cpu
    ls -A /sys/firmware
    nproc
"""
MASKS = "ls -A /sys/dev/block /sys/firmware; cat /proc/keys 2>&1 | head -c 100"


@on(RUNC, CRUN, ROOTLESS_RUNC, PODMAN, ROOTLESS_PODMAN)
def test_cgroups_cpus_and_masks_do_not_depend_on_the_daemon(sandbox, engine, make_engine, serve):
    daemon = serve(LiveFunctions(sandbox).policy, host=None)
    wired, plain = engine.start(), make_engine({}).start()
    assert has_view(wired)
    wanted = plain.sh(EVERYDAY_READS)
    assert "cgroup.procs" in wanted
    assert wired.sh(EVERYDAY_READS) == wanted
    assert wired.sh(MASKS) == plain.sh(MASKS)

    status = daemon.status()
    pids = (status["keeper_pid"], status["pid"])
    for pid in pids:
        sandbox.kill(pid, signal.SIGSTOP)
    assert wired.sh(EVERYDAY_READS, timeout=20) == wanted

    sandbox.kill_together(*pids)
    daemon.process.wait(30)
    assert wired.sh(EVERYDAY_READS, timeout=20) == wanted
    # The rest fails, and does not turn into the host's.
    wait_for(lambda: wired.exec(["ls", "/sys/bus/pci/devices/"], check=False).returncode, "reads to fail")
    wired.remove()


@on(RUNC, CRUN)
def test_masks_inside_the_served_folders_hold(sandbox, engine, serve, devices):
    serve()
    adapter = f"/sys/{devices.adapters['mlx5_0'].path}"

    def mask(config):
        config["linux"]["maskedPaths"] = ["/sys/class/dmi", f"{adapter}/ports", f"{adapter}/node_guid"]

    container = engine.start(mask, devices=devices.nodes(rdma=["mlx5_0"]))

    assert container.ls("/sys/class/dmi") == container.ls("/sys/class/infiniband/mlx5_0/ports") == set()
    assert container.sh("cat /sys/class/infiniband/mlx5_0/node_guid") == ""
    assert container.sh("cat /sys/class/infiniband/mlx5_0/node_type") == "1: CA\n"


@on(RUNC, CRUN)
@pytest.mark.parametrize("host", ["live", "simulated"])
def test_shared_binds_carry_no_mount_to_the_host(sandbox, engine, serve, devices, h100, host):
    sandbox.sh(
        "mkdir -m 700 /run/vsysfs; mount --bind /run/vsysfs /run/vsysfs; mount --make-shared /run/vsysfs"
    )
    before = sandbox.mounts()
    assert all("shared:" in line for line in before)
    serve(host=h100) if host == "simulated" else serve(LiveFunctions(sandbox).policy, host=None)

    def share(config):
        config["linux"] |= {"rootfsPropagation": "rshared", "maskedPaths": []}
        config["mounts"] = [m for m in config["mounts"] if not m["destination"].startswith("/sys")]
        for path, *more in (("/sys", "ro"), ("/dev/infiniband",), ("/run/vsysfs",)):
            options = ["rbind", "rshared", *more]
            config["mounts"].append({"destination": path, "source": path, "type": "bind", "options": options})

    container = engine.start(share, devices=devices.nodes([0]))

    def at_home(lines):
        """The runtime's own mounts on the image are its business."""
        return [line for line in lines if "/rootfs-" not in line.split()[4] or " vsysfs " in line]

    assert has_view(container)
    assert at_home(sandbox.mounts()) == before
    container.remove()
    assert at_home(sandbox.mounts()) == before


@on(RUNC, ROOTLESS_PODMAN)
def test_a_classified_function_disappears_from_the_live_sys_and_proc(sandbox, engine, make_engine, serve):
    functions = sorted(sandbox.path("/sys/bus/pci/devices").glob("*"))
    plain_ones = [f for f in functions if not (f / "class").read_text().startswith("0x06")]
    need(plain_ones, "this machine has no PCI function but bridges")
    chosen = plain_ones[-1]
    pair = ":".join((chosen / name).read_text().strip()[2:] for name in ("vendor", "device"))
    serve(f"version: 1\nclassify: {{gpu: ['{pair}']}}", host=None)

    wired, plain = engine.start(), make_engine({}).start()

    assert chosen.name in plain.ls("/sys/bus/pci/devices")
    assert wired.ls("/sys/bus/pci/devices") <= plain.ls("/sys/bus/pci/devices") - {chosen.name}
    assert wired.ls("/sys/bus/pci/devices")
    assert wired.sh(f"find /sys/ -name '*{chosen.name}*' 2>/dev/null || true") == ""
    assert plain.ls("/proc/bus/pci")
    assert wired.sh("find /proc/bus/pci/ -type f -exec cat {} +") == ""
