"""Captures of real hosts."""

import stat
from xml.etree import ElementTree

from tests.support.audit import snapshot_of_folder
from tests.support.mounted import Mounted, run_argv, write_policy
from tests.support.needs import captures_dir, need, need_tool
from tests.support.sandbox import VSYSFS
from vsysfs.host.load import prepare_host

EVERYTHING = "gpus: all, rdma: all, nvswitches: all, umad: true"


def test_every_capture_mounts_or_is_refused_for_lack_of_sys(sandbox):
    captures = sorted(captures_dir().iterdir())
    need(captures, "the folder of captures is empty")
    for capture in captures:
        names = sandbox.run(["tar", "tf", capture]).stdout.split()
        if any("sys" in name.removeprefix("./").split("/")[:2] for name in names):
            with Mounted(sandbox, EVERYTHING, host=capture) as view:
                seen = snapshot_of_folder(view.path / "sys/bus/pci")
                assert any(path.startswith("devices/") for path in seen), capture
        else:
            argv = [VSYSFS, "mount", write_policy(sandbox, EVERYTHING), "/run/view", "--host", capture]
            result = sandbox.run(argv, check=False)
            assert result.returncode == 2
            assert "holds no sys/" in result.stderr


def mlx4_capture():
    found = list(captures_dir().glob("32em64t-2n8c+dax*"))
    need(found, "hwloc's capture with an mlx4 adapter is missing")
    return found[0]


def devices_in(xml):
    """Sorted, because hwloc keeps a folder's order, which no filesystem promises."""
    keys = ("type", "pci_busid", "pci_type", "name", "osdev_type", "os_index", "cpuset")
    nodes = ElementTree.fromstring(xml).iter("object")
    return sorted([node.get(key, "") for key in keys] for node in nodes)


def test_lstopo_draws_the_mlx4_host_as_from_the_capture(sandbox):
    lstopo = [need_tool("lstopo-no-graphics"), "--whole-io", "--disallowed", "--of", "xml"]
    folder = prepare_host(str(mlx4_capture()), sandbox.folder / "unpacked")

    def drawn(root):
        return devices_in(sandbox.run(lstopo, env={"HWLOC_FSROOT": root, "HWLOC_COMPONENTS": "-x86"}).stdout)

    # hwloc also reads the capture's proc/ and run/, which are no part of a view.
    sandbox.sh(f"mkdir -p /run/plain/sys; mount --bind {folder}/sys /run/plain/sys")
    with Mounted(sandbox, EVERYTHING, host=mlx4_capture()) as view:
        in_view = drawn(view.inside)
    assert in_view == drawn("/run/plain")
    assert [row for row in in_view if row[0] in ("PCIDev", "OSDev")] == [
        row for row in drawn(folder) if row[0] in ("PCIDev", "OSDev")
    ]
    assert {"mlx4_0", "ib0", "eth0"} <= {row[3] for row in in_view}


def test_a_command_runs_on_a_capture_that_only_its_owner_could_read(sandbox):
    script = "ibstat -l; ls /dev/infiniband; cat /sys/devices/system/cpu/online"
    argv = run_argv(sandbox, "rdma: [mlx4_0]", host=mlx4_capture())
    assert sandbox.run([*argv, "sh", "-ec", script]).stdout.split() == ["mlx4_0", "uverbs0", "0-15"]


def test_no_link_of_a_replayed_host_leads_the_daemon_outside_it(sandbox):
    host, outside = sandbox.folder / "host", sandbox.folder / "outside"
    (outside / "0000:01:00.0").mkdir(parents=True)
    for name in ("vendor", "device", "class", "secret"):
        (outside / "0000:01:00.0" / name).write_text("0x0badc0de\n")
    for folder in ("bus/pci", "class", "devices/virtual"):
        (host / "sys" / folder).mkdir(parents=True)
    (host / "sys/bus/pci/devices").symlink_to(outside)
    (host / "sys/class/net").symlink_to("../../../outside")
    (host / "sys/devices/virtual/file").symlink_to(outside / "0000:01:00.0/secret")
    (host / "sys/devices/virtual/plain").write_text("served\n")
    sandbox.sh(f"chmod -R a+rX {host} {outside}")

    with Mounted(sandbox, EVERYTHING, host=host) as view:
        seen = snapshot_of_folder(view.path)
    assert [item.content for item in seen.values() if item.kind == stat.S_IFREG] == [b"served\n"]
