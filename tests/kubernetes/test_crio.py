"""Pods under real CRI-O, by the hook and by NRI, on the simulated 8-GPU host."""

import pytest

from tests.support.cri import CriError
from tests.support.cri_views import LOOK, has_view, nodes_for, nri_daemon, seen_at_start, seen_by, view_of
from tests.support.crio import Crio
from tests.support.daemon import Daemon
from tests.support.sandbox import VSYSFS

pytestmark = pytest.mark.on_request

POLICY = """\
views:
  - {name: near, match: {namespace: ml}, rdma: nearest}
  - {name: lent, match: {namespace: lent}, grant: true, gpus: [nvidia3], rdma: nearest}
"""


@pytest.mark.parametrize("ways", [["hook"], ["nri"], ["hook", "nri"]], ids="+".join)
def test_pods_get_their_own_views(node, h100, ways):
    runtime = Crio(node, nri="nri" in ways)
    if "hook" in ways:
        node.run([VSYSFS, "install", "crio", "--root", "/"])
    runtime.start()
    daemon = (nri_daemon if "nri" in ways else Daemon)(node, host=h100, policy=POLICY)

    plain = runtime.run(devices=nodes_for([1, 3], [0, 1]), first=LOOK)
    assert seen_at_start(plain) == view_of([1, 3], [0, 1])
    assert plain.sh("echo $SYSTEMD_DEVICE_VERIFY_SYSFS") == "0\n"
    assert plain.ls("/sys/firmware") == set()
    assert daemon.views()[plain.id]["name"] == f"default/{plain.pod.name}/main"
    near = runtime.run(namespace="ml", devices=nodes_for([5], range(8)), first=LOOK)
    assert seen_at_start(near) == view_of([5], [2])
    assert not has_view(runtime.run(binds=["/dev/infiniband"]))
    if "nri" in ways:
        assert seen_at_start(runtime.run(namespace="lent", first=LOOK)) == view_of([3], [1])

    daemon.cli("restart")
    assert seen_by(near) == view_of([5], [2])
    assert daemon.status()["problems"] == []


def test_a_container_that_is_refused_at_its_start_does_not_run(node, h100):
    runtime = Crio(node).start()
    daemon = nri_daemon(node, host=h100, policy="version: 1\n")
    container = runtime.pod().create(
        devices=nodes_for([1]), binds=[f"{node.folder}:/out"], first=": >/out/ran"
    )
    daemon.reload("unmatched: refuse\n")
    with pytest.raises(CriError):
        container.start()
    assert not (node.folder / "ran").exists()
