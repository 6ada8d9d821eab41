"""`install` on a machine with real systemd and containerd, as an operator runs it."""

import json

from tests.engines.node import Node, NodesContainerd
from tests.support.cri_views import LOOK, has_view, nodes_for, seen_at_start, seen_by, view_of
from tests.support.podman import Podman
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for

UNIT = "/etc/systemd/system/vsysfs.service"


def test_from_install_to_uninstall(sandbox, machine, h100, h100_inventory):
    sandbox.make_nodes(h100_inventory)
    with Podman(sandbox, user=True, hooks={}) as podman:
        node = Node.with_vsysfs(podman, h100)
        containerd = NodesContainerd(node, "1.7")
        node.boot()
        containerd.start()

        def vsysfs(*args, **options):
            return node.run([VSYSFS, *args], env=containerd.env, **options)

        def pod():
            return containerd.run(host_network=True, first=LOOK, devices=nodes_for([5], [2, 6]))

        def unit(key):
            return node.sh(f"systemctl show --value --property={key} vsysfs").strip()

        # A daemon that cannot start leaves no trace.
        node.sh("echo 'version: 1' >/tmp/policy.yaml")
        node.write_unit("vsysfs.service.d/host.conf", "[Service]\nExecStartPre=/bin/false\n")
        files = node.sh("find /etc -type f -exec cksum {} +")
        refused = vsysfs("install", "containerd", check=False)
        assert refused.returncode == 1 and "journalctl -u vsysfs.service" in refused.stderr
        assert (node.sh("find /etc -type f -exec cksum {} +"), unit("LoadState")) == (files, "not-found")

        machine.write({"/tmp/policy.yaml": "version: 1"})
        machine.install("crio", policy="/tmp/policy.yaml")
        node.replay(h100, (machine / UNIT).read_text())
        report = json.loads(vsysfs("install", "containerd", "--policy=/tmp/policy.yaml", "--json").stdout)
        assert (unit("ActiveState"), unit("UnitFileState")) == ("active", "enabled")
        assert report["steps"] == ["systemctl restart containerd"]
        node.sh(*report["steps"])
        containerd.start()
        first = pod()
        assert seen_at_start(first) == view_of([5], [2, 6])

        node.sh("echo 'views: [{name: near, match: {}, rdma: nearest}]' >/tmp/policy.yaml")
        node.sh("systemctl reload vsysfs")
        wait_for(lambda: "reloaded the policy" in node.log, lambda: node.log)
        assert seen_at_start(pod()) == view_of([5], [2])

        node.sh(f"kill -KILL {(killed := unit('MainPID'))}")
        wait_for(lambda: unit("MainPID") != killed and unit("SubState") == "running", lambda: node.log, 90)
        assert seen_by(first) == view_of([5], [2, 6])
        fed = unit("WatchdogTimestampMonotonic")
        wait_for(lambda: unit("WatchdogTimestampMonotonic") != fed, "the daemon to feed the watchdog")

        report = json.loads(vsysfs("uninstall", "containerd", "--json").stdout)
        node.sh(report["steps"][0])
        containerd.start()
        assert not has_view(pod())
        assert seen_by(first) == view_of([5], [2, 6])
        assert "vsysfs.service" not in node.sh("find /etc ! -path '*.d*'")
        node.sh(report["steps"][1].rpartition(": ")[2])
        assert unit("ActiveState") == "inactive"
