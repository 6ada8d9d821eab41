"""The worker is killed and replaced while containers read and the kernel's caches are being invalidated."""

import os

import pytest

from tests.guest.hardware import ADD_DISK, DISKS, RAILS, nodes_of, old_kernel
from tests.guest.runc import ROOTFS
from tests.support.oci import MASKED

pytestmark = pytest.mark.guest

ROUNDS = int(os.environ.get("VSYSFS_GUEST_ROUNDS", "1"))
BLOCK = "/sys/class/block"
TOGGLE = f"if [ -e {BLOCK}/zram1 ]; then echo 1 >{DISKS}/hot_remove; else {ADD_DISK} >/dev/null; fi"
HURRY = ROOTFS / "tmp/hurry"


def expected_of(rail):
    """What a reader in a rail's container may see, by operation."""
    ibdev, gpu = f"/sys/class/infiniband/{rail.ibdev}", f"/sys/bus/pci/devices/{rail.gpu}"
    other = RAILS[1 - rail.number]
    return {
        f"read:{ibdev}/ports/1/state": {"4: ACTIVE"},
        f"read:{ibdev}/node_type": {"1: CA"},
        f"held:{ibdev}/parent": {rail.netdev},
        f"read:{gpu}/vendor": {"0x1234"},
        f"held:{gpu}/numa_node": {str(rail.number)},
        "list:/sys/class/infiniband": {rail.ibdev},
        f"list:{BLOCK}": {"zram0", "zram0 zram1"},
        f"stat:{BLOCK}/zram1": {"exists", "ENOENT"},
        f"stat:/sys/class/infiniband/{other.ibdev}": {"ENOENT"},
        f"stat:/sys/bus/pci/devices/{other.gpu}": {"ENOENT"},
    }


def masks_of(container):
    """The filesystem on top at each masked path of /sys, and all that can be read there."""
    paths = [path for path in MASKED if path.startswith("/sys/")]
    script = f"stat -fc %T {' '.join(paths)}; grep -rs . {' '.join(paths)} || true"
    return container.run(script).stdout.split()


def kill_while_notifying(guest, keeper, worker):
    """Adds and removes a disk until the mounter has a fork, which tells the kernel's caches."""
    guest.run(f"""
        : >{HURRY}; notifier=; turns=0
        until [ "$notifier" ]; do
            [ $((turns % 200)) != 0 ] || {TOGGLE}
            turns=$((turns + 1))
            /run/busybox usleep 2000
            mounter=; read -r mounter _ </proc/{worker}/task/{worker}/children || :
            [ -z "$mounter" ] || read -r notifier _ </proc/$mounter/task/$mounter/children || :
        done
        kill -9 {worker}; rm {HURRY}
    """)


def kill_while_the_notifier_is_stuck(guest, keeper, worker):
    """An invalidation waits, unkillably, for a lookup in its folder that the worker has not answered.

    The mounter is frozen until both are under way. The worker would continue one that was only stopped.
    """
    group = "/sys/fs/cgroup/frozen"
    script = f"""
        alive() {{ grep -qs '^State:.[RSD]' /proc/$1/status; }}
        has_sent() {{
            for _ in $(seq 50); do
                if ls -l /proc/{worker}/fd 2>&1 | grep -q memfd:invalidations; then return; fi
            done
            false
        }}
        thaw() {{ echo $mounter >/sys/fs/cgroup/cgroup.procs; }}
        read -r mounter _ </proc/{worker}/task/{worker}/children || :
        disks=/proc/$(cat /run/rail0.pid)/root{BLOCK}; turn=0
        mkdir -p {group}; echo 1 >{group}/cgroup.freeze; kill -STOP {keeper}
        while :; do
            turn=$((turn + 1))
            echo $mounter >{group}/cgroup.procs
            [ -L $disks/zram1 ] || : # the kernel now has an answer to forget
            {TOGGLE}
            if ! has_sent; then # the worker still waits for an earlier task of the mounter's
                thaw
                until [ "$(readlink $disks/zram1)" = "$(readlink {BLOCK}/zram1)" ]; do :; done
                continue
            fi
            kill -STOP {worker}
            # The lookup of a new name holds the folder's lock while it waits.
            [ -e $disks/absent-{worker}-$turn ] &
            while alive $! && ! grep -qs 'fuse_\\|lookup_slow' /proc/$!/stack; do :; done
            thaw
            for _ in $(seq 30); do
                for fork in $(cat /proc/$mounter/task/$mounter/children); do
                    if grep -qs fuse_reverse_inval /proc/$fork/stack; then kill -9 {worker}; exit; fi
                done
            done
            kill -CONT {worker} # that invalidation was for other folders
        done
    """
    try:
        guest.run(script)
    finally:  # the later tests share this daemon
        guest.run(f"echo 0 >{group}/cgroup.freeze; rmdir {group} || :; kill -CONT {worker} {keeper} || :")


def restart(guest, keeper, worker):
    churn = guest.start(f"while [ -e /proc/{worker} ]; do {TOGGLE}; sleep 1; done")
    guest.run("vsysfs restart")
    churn.wait()


@pytest.mark.parametrize("end", [kill_while_notifying, kill_while_the_notifier_is_stuck, restart])
def test_readers_outlive_the_worker(guest, daemon, rails, watch, end, record_property):
    daemon.serve_disks(*rails)
    expected = [expected_of(rail) for rail in RAILS]
    with watch(rails[0], *expected[0]) as first, watch(rails[1], *expected[1]) as second:
        for _ in range(ROUNDS):
            worker = daemon.worker
            end(guest, daemon.keeper, worker)
            daemon.wait_for_successor(worker)
            # The new worker sends what the old one left unsent.
            disks = guest.run(f"echo $(ls {BLOCK})").stdout.strip()
            for container in rails:
                link = f"[ {'' if 'zram1' in disks else '!'} -L {BLOCK}/zram1 ]"
                container.eventually(f'{link} && [ "$(echo $(ls {BLOCK}))" = "{disks}" ]', timeout=45)
    guest.run(f"[ ! -e {BLOCK}/zram1 ] || {TOGGLE}")
    record_property("seen", [first, second])

    for seen, right in zip((first, second), expected, strict=True):
        lost = 0
        for operation, results in seen.items():
            # Before Linux 6.9, a call on an open file or folder that the killed worker had taken is lost.
            if guest.series == "6.1" and end is not restart and not operation.startswith("stat:"):
                lost += results.pop("ESTALE", 0)
            assert results.keys() <= right[operation], operation
        assert lost <= ROUNDS
    assert [masks_of(container) for container in rails] == [["tmpfs"] * 3] * 2
    guest.eventually("[ $(pgrep -fc 'mounts[.]mounter') = 1 ]")


@old_kernel
def test_after_everything_is_killed_a_new_daemon_gives_views_and_masks_back(guest, daemon, rails, container):
    isolated = container("rxe1", host_network=False)
    everyone = [*rails, isolated]
    folders = ("/sys/class/infiniband", "/sys/class/net", "/sys/bus/pci/devices", "/dev/infiniband")

    def sights():
        return [(each.ls(*folders), masks_of(each)) for each in everyone]

    before = sights()
    assert [listings[0] for listings, _ in before] == [{"rxe0"}, {"rxe1"}, {"rxe1"}]
    real, served = "/sys/class/infiniband/rxe0/node_type", "/sys/class/infiniband_verbs/abi_version"
    holder = rails[0].start(
        f"exec 3<{real} 4<{served}; echo open; until [ -e /run/go ]; do sleep 0.5; done; cat <&3; cat <&4"
    )
    holder.wait_for_output("open")

    guest.run(f"kill -9 {daemon.keeper}; kill -9 -{daemon.worker} || :")  # it may go with its keeper
    daemon.job.wait(check=False)
    dead = rails[0].run(
        "nproc --all; cat /sys/devices/system/cpu/online; ls /sys/class/infiniband", check=False
    )
    assert dead.stdout == "2\n0-1\n"
    assert "not connected" in dead.stderr
    isolated.run("cat /sys/class/dmi/id/sys_vendor /sys/block/zram0/size; ls /sys/module")

    daemon.start()
    assert sights() == before
    assert "PORT_ACTIVE" in rails[0].run("ibv_devinfo; : >/run/go").stdout
    held = holder.wait(check=False)
    assert held.stdout == "open\n1: CA\n" and "not connected" in held.stderr
    assert int(isolated.run("cat /sys/class/infiniband/rxe1/ports/1/hw_counters/sent_pkts").stdout) >= 0
    assert container("rxe0").ls("/dev/infiniband") == [{os.path.basename(n) for n in nodes_of(guest, "rxe0")}]
