"""The basics, with every engine: runc and crun, alone and under Podman, old and new, rootful and rootless."""

import os

from tests.containers.rig import EVERY_ENGINE, has_view, on
from tests.support.wait import wait_for


@on(*EVERY_ENGINE)
def test_each_container_sees_only_its_own_devices(sandbox, engine, serve, devices):
    daemon = serve()
    grants = [([0], ["mlx5_0"]), ([2, 5], ["mlx5_5", "mlx5_9"]), ([], [])]
    containers = [engine.start(devices=devices.nodes(*grant)) for grant in grants]

    for container, (gpus, rdma) in zip(containers, grants, strict=True):
        assert has_view(container)
        assert devices.seen_by(container) == devices.only(gpus, rdma)
        assert container.ls("/sys/class/net") == {"lo", *devices.netdevs(*rdma)}

    first = containers[0]
    listing = os.scandir(sandbox.path(f"/proc/{first.pid}/root/dev/infiniband"))
    assert [entry.name for entry in list(listing) if entry.is_file()] == []  # by the listing's own types
    assert first.sh("cat /sys/class/infiniband/mlx5_0/ports/1/state") == "4: ACTIVE\n"
    for write in ("echo 1 >/sys/class/infiniband/mlx5_0/node_desc", "mkdir /sys/class/new"):
        assert "Read-only file system" in first.exec(["sh", "-c", write], check=False).stderr
    assert first.sh("ls -A /sys/firmware /sys/dev/block | grep -v : | xargs").strip() == ""  # the masks
    assert "cgroup.procs" in first.ls("/sys/fs/cgroup")
    points = {line.split()[4] for line in sandbox.mounts() if " vsysfs " in line}
    assert points <= {f"{daemon.runtime_dir}/vsysfs.state/mount"}  # where a user's daemon has its own

    assert set(daemon.views()) == {container.id for container in containers}
    first.remove()
    wait_for(lambda: first.id not in daemon.views(), "the view to be released")
    assert devices.seen_by(containers[1]) == devices.only(*grants[1])
    assert daemon.status()["healthy"]
