"""The kernel serves whatever needs no filter, and gives a container there just what it had without a view."""

import pytest

from tests.containers.rig import CRUN, ROOTLESS_PODMAN, ROOTLESS_RUNC, RUNC, LiveFunctions, has_view, on
from tests.support.needs import need
from tests.support.wait import wait_for
from tests.view.test_covers import small
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d

PORT = "/sys/class/infiniband/mlx5_0/ports/1"
MOUNTS = "cut -d ' ' -f 5 /proc/self/mountinfo"


def kinds(container, *paths):
    """The type of filesystem that answers at each path."""
    words = container.sh(f"stat -f -c %t {' '.join(f'{path}/' for path in paths)}").split()
    return [{"62656572": "sysfs", "65735546": "fuse", "1021994": "tmpfs"}.get(word, word) for word in words]


@pytest.fixture
def live(sandbox):
    return LiveFunctions(sandbox)


def can_write(container, folder):
    """Whether a folder's mount allows writing. This writes nothing."""
    error = container.exec(["mkdir", f"{folder}/new"], check=False).stderr
    assert error
    return "Read-only" not in error


@on(RUNC, ROOTLESS_PODMAN)
def test_a_host_with_nothing_to_hide_mounts_nothing_until_it_has(engine, make_engine, serve, live):
    daemon = serve("version: 1", host=None)
    with loaded_host(None) as host:
        need(not scan(host).devices, "this machine has a GPU or an adapter")
    wired, plain = engine.start(), make_engine({}).start()
    assert wired.id in daemon.views()
    assert sorted(wired.sh(MOUNTS).split()) == sorted(plain.sh(MOUNTS).split())

    daemon.reload(live.policy)

    wait_for(lambda: kinds(wired, live.bus, live.shown) == ["fuse", "sysfs"], "the covers")
    assert wired.sh(f"find /sys/ -name '*{live.hidden.rpartition('/')[2]}*' 2>/dev/null || true") == ""
    assert wired.ls("/sys/dev/block") == plain.ls("/sys/dev/block")
    assert not can_write(wired, live.shown)


@on(RUNC, CRUN, ROOTLESS_RUNC)
def test_a_bypass_is_the_containers_own_sysfs_with_its_flags_and_masks(engine, make_engine, serve, live):
    daemon = serve(live.policy, host=None)

    def make_writable(config):
        next(mount for mount in config["mounts"] if mount["destination"] == "/sys")["options"][-1] = "rw"

    def mask(config):
        config["linux"]["maskedPaths"] = [f"{live.shown}/vendor"]

    usual, masked = engine.start(), engine.start(mask)
    daemon.reload(f"{live.policy}\nviews: [{{name: any, match: {{privileged: true}}, gpus: none}}]")
    writable = engine.start(make_writable)
    for container in (usual, writable):
        assert kinds(container, live.bus, live.shown) == ["fuse", "sysfs"]
        assert len(set(container.sh(f"stat -c %d /sys {live.shown}").split())) == 1
    assert not can_write(usual, live.shown)
    assert can_write(writable, live.shown) == can_write(make_engine({}).start(make_writable), live.shown)
    assert masked.sh(f"cat {live.shown}/vendor") == ""


@on(RUNC, CRUN)
def test_a_read_only_volume_stays_read_only_and_undoes_no_view(engine, serve, live):
    serve(live.policy, host=None)

    def bind(config):
        for path in ("/sys/bus/pci", live.shown):
            volume = {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}
            config["mounts"].append(volume)

    container = engine.start(bind)
    assert live.hidden.rpartition("/")[2] not in container.ls("/sys/bus/pci/devices")
    assert not can_write(container, live.shown)


@on(RUNC, CRUN, ROOTLESS_RUNC)
def test_a_folder_that_is_rebuilt_for_peer_memory_stays_read_only(engine, serve):
    serve("version: 1\nviews: [{name: any, match: {}, peermem: always}]", host=None)
    container = engine.start()
    assert "nv_mem" in container.ls("/sys/kernel/mm/memory_peers")
    assert not can_write(container, "/sys/kernel/mm/hugepages")


def test_a_bypass_goes_when_its_folder_gains_something_to_hide(sandbox, engine, serve, live):
    daemon = serve(live.policy, host=None)
    container = engine.start()
    assert kinds(container, live.shown) == ["sysfs"]
    ids = ":".join(container.sh(f"cat {live.shown}/vendor {live.shown}/device").replace("0x", "").split())

    daemon.reload(live.policy.replace("']", f"', '{ids}']"))

    wait_for(lambda: container.exec(["test", "-e", live.shown], check=False).returncode, "it to be hidden")
    assert live.shown not in container.sh(MOUNTS).split()


def test_an_adapter_stays_the_kernels_when_a_cover_comes_above_it(sandbox, engine, serve):
    host = small(sandbox.folder / "host", d.Nic(), integrated=(d.Chipset(device=0x324D),))
    daemon = serve("version: 1", host=host)
    container = engine.start(devices=["/dev/infiniband/uverbs0"])
    root = "/sys/devices/pci0000:00"
    mad = "/sys/class/infiniband/mlx5_0/device/infiniband_mad"
    assert [kind == "fuse" for kind in kinds(container, root, PORT, mad)] == [False, False, True]

    daemon.reload("version: 1\nclassify: {gpu: ['8086:324d']}")

    wait_for(lambda: kinds(container, root) == ["fuse"], "the larger cover")
    assert [kind == "fuse" for kind in kinds(container, PORT, mad)] == [False, True]


@on(RUNC, CRUN)
def test_volumes_keep_their_modes_in_a_folder_that_gains_peer_memory(sandbox, engine, serve):
    need(not sandbox.path("/sys/kernel/mm/memory_peers").exists(), "this machine has peer memory")
    serve("version: 1\nviews: [{name: all, match: {}, peermem: always}]", host=None)
    sandbox.sh("mkdir /run/volume")
    child, deeper = "/sys/kernel/mm/hugepages", "/sys/kernel/mm/transparent_hugepage/khugepaged"

    def start(mode):
        volume = {"source": "/run/volume", "type": "bind", "options": ["rbind", mode]}
        volumes = [volume | {"destination": path} for path in (child, deeper)]
        return engine.start(lambda config: config["mounts"].extend(volumes))

    for mode, wanted in (("ro", ""), ("rw", "written\n" * 2)):
        container = start(mode)
        assert "memory_peers" in container.ls("/sys/kernel/mm")
        script = f"for path in {child} {deeper}; do if touch $path/new; then echo written; fi; done"
        assert container.sh(script) == wanted

    sandbox.sh("mount -t sysfs sysfs /run/volume")
    whole = {"source": "/run/volume/kernel/mm", "destination": "/sys/kernel/mm", "options": ["rbind", "rw"]}
    container = engine.start(lambda config: config["mounts"].append(whole | {"type": "bind"}))
    assert "memory_peers" in container.ls("/sys/kernel/mm")
    assert can_write(container, child)


@on(RUNC, ROOTLESS_RUNC)
def test_a_dead_daemon_leaves_everyday_folders_and_a_new_one_brings_bypasses_back(engine, serve, devices):
    daemon = serve()
    idle, job = engine.start(), engine.start(devices=devices.nodes([0], ["mlx5_0"]))
    everyday = "cat /sys/class/net/lo/mtu /sys/class/dmi/id/sys_vendor /sys/block/*/size; ls /sys/class/net"
    wanted, paths = idle.sh(everyday), (PORT, f"{PORT}/gid_attrs/types", f"{PORT}/counters", "/sys/class/net")
    before = kinds(job, *paths), kinds(idle, "/sys/class/net", "/sys/bus/pci/devices")
    assert [kind == "fuse" for kind in before[0]] == [False, True, False, True]
    assert before[1] == ["sysfs", "fuse"]

    daemon.stop()
    assert has_view(idle)
    assert idle.sh(everyday) == wanted

    serve()
    assert (kinds(job, *paths), kinds(idle, "/sys/class/net", "/sys/bus/pci/devices")) == before
    assert idle.sh(everyday) == wanted
    assert devices.seen_by(job) == devices.only([0], ["mlx5_0"])
    assert job.ls("/sys/class/net") == {"lo", *devices.netdevs("mlx5_0")}
