"""`steps` on saved observations, with no root.

Each file in saved/ holds a plan, and `json.dumps` of what `observe` found in a runc container on the
simulated h100. The container has GPU 2 and mlx5_2, and was also granted a GPU and an adapter that it loses.
"""

import json
import os
from pathlib import Path

import pytest

from tests.mounts import plans
from vsysfs.base import linux
from vsysfs.base.mountinfo import Mount, read_mounts
from vsysfs.mounts.covers import SiteFound
from vsysfs.mounts.detach import RestoreNode, Uncover
from vsysfs.mounts.dev import AddRdmaNodes, DevFound, Remove
from vsysfs.mounts.lay import Abort, Graft, Lay, Unmount
from vsysfs.mounts.our_mounts import Site, Table, shows_view, view_folders, within
from vsysfs.mounts.plan import Detach
from vsysfs.mounts.proc import Empty, ProcFound
from vsysfs.mounts.reconcile import Found, steps
from vsysfs.mounts.spares import KeepSpares
from vsysfs.mounts.target import Target

MASKS = {"dev/block", "firmware"}


def saved(name):
    content = json.loads((Path(__file__).with_name("saved") / f"{name}.json").read_text())
    found = Found(*content["found"])
    return plans.plan([]) | content["plan"], found._replace(
        mounts=[Mount(*mount) for mount in found.mounts],
        sites=[SiteFound(Site(*site), *rest) for site, *rest in found.sites],
        in_dev=DevFound(*found.in_dev),
        in_proc=ProcFound(*found.in_proc),
    )


def only(kind, todo):
    return [step for step in todo if isinstance(step, kind)]


def without(found, point):
    return found._replace(mounts=[mount for mount in found.mounts if not within(mount.point, point)])


def detach(plan, **changes):
    return Detach(plan["folder"], [], [], True, "answers", 0)._replace(**changes)


def test_a_new_container_first_gets_the_replayed_folders_and_loses_its_hidden_nodes():
    plan, found = saved("starting")
    todo = steps(found, plan)
    assert [step.place for step in only(Lay, todo)] == [f"/sys/{top}" for top in plan["replayed_tops"]]
    assert only(Remove, todo) == [Remove("/dev/nvidia7")]
    [rdma] = only(AddRdmaNodes, todo)
    assert sorted(rdma.own.values()) == ["/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs5"]
    assert only(Empty, todo) == [Empty("/proc/bus/pci")]


def test_each_cover_comes_with_its_bypasses_and_one_without_a_folder_waits_for_its_graft():
    plan, found = saved("starting-on-replayed-folders")
    todo = steps(found, plan)
    grafted = {f"{step.place}/{name}" for step in only(Graft, todo) for name in step.names}
    assert "/sys/kernel/mm/memory_peers" in grafted
    assert {step.place for step in only(Lay, todo)} | grafted == {f"/sys/{path}" for path in plan["served"]}
    bypasses = [piece for step in only(Lay, todo) for piece in step.pieces[1:]]
    assert {piece.path for piece in bypasses} == set(plan["bypasses"]) - set(plan["served"])
    assert all(piece.read_only for piece in bypasses)


def test_a_cover_in_a_bypass_is_mounted_in_the_same_step_as_the_outermost_cover():
    plan, found = saved("starting-on-replayed-folders")
    bind, inner = "devices/pci0000:07/0000:07:00.0", "devices/pci0000:07/0000:07:00.0/0000:08:00.0"
    plan["bypasses"][bind], found.sites[0].real[bind], plan["served"][inner] = [1, 2], 2, None
    [lay] = [step for step in only(Lay, steps(found, plan)) if "pci0000:07" in step.place]
    assert [piece[:2] for piece in lay.pieces] == [
        ("devices/pci0000:07", "view"),
        (bind, "sysfs"),
        (inner, "view"),
    ]

    found.sites[0].real[bind] = 3  # another device has taken the name, and nobody has judged it yet
    [lay] = [step for step in only(Lay, steps(found, plan)) if "pci0000:07" in step.place]
    assert [piece.path for piece in lay.pieces] == ["devices/pci0000:07"]


def test_a_container_that_the_first_release_attached_needs_nothing():
    plan, found = saved("attached-by-0.1")
    assert steps(found, plan) == []
    assert view_folders(found.mounts) == {plan["folder"]}
    assert shows_view(found.mounts, plan["folder"])


def test_dead_covers_are_aborted_once_and_then_swapped_with_their_bypasses():
    plan, found = saved("dead-from-0.1")
    first, *others = steps(found, plan)
    assert isinstance(first, Abort)
    assert others == only(Lay, others)
    # The interfaces' cover lies wholly under its bypass, and so does no harm.
    assert {step.pieces[0].path for step in others} == set(plan["served"]) - set(plan["bypasses"])
    assert {(step.old, step.was_missing) for step in others} == {("swap", False)}
    assert sum(len(step.pieces) - 1 for step in others) == len(plan["bypasses"]) - 1


def test_a_cover_that_is_gone_is_put_back():
    plan, found = saved("attached-by-0.1")
    [step] = steps(without(found, "/sys/bus/pci"), plan)
    assert (step.place, step.was_missing) == ("/sys/bus/pci", True)


def test_a_bypass_goes_if_the_plan_lacks_it_or_its_device_has_left():
    plan, found = saved("attached-by-0.1")
    [gids] = [path for path in plan["bypasses"] if path.endswith("/gids")]
    [step] = steps(found, plan | {"bypasses": {p: id for p, id in plan["bypasses"].items() if p != gids}})
    assert (step.place, step.old, step.was_missing) == (f"/sys/{gids}", "unmount", False)

    del found.sites[0].real[gids]
    assert steps(found, plan) == [Unmount(f"/sys/{gids}")]


def test_a_larger_cover_takes_the_masks_below_it_along():
    plan, found = saved("attached-by-0.1")
    plan["served"] |= {"dev": None}
    [step] = steps(found, plan)
    assert [piece[:2] for piece in step.pieces] == [("dev", "view"), ("dev/block", "carried")]


def test_a_later_view_on_top_of_a_cover_is_left_alone():
    plan, found = saved("dead-from-0.1")
    [cover] = Table(found.mounts).at("/sys/bus/pci")
    found.mounts.append(cover._replace(id=1, parent=cover.id, root="/9-abc/sys/bus/pci", device=1))
    assert "/sys/bus/pci" not in [step.place for step in steps(found, plan)]


@pytest.mark.parametrize(
    ("mount_points", "read_only", "spare"),
    [
        (["fs/cgroup", "kernel/debug/tracing"], ["/sys", "/sys/fs/cgroup"], True),
        (["fs/cgroup", "firmware"], ["/sys"], False),
        ([], ["/sys/kernel/mm"], False),
    ],
)
def test_a_spare_sysfs_defeats_no_mask_that_is_yet_to_come(mount_points, read_only, spare):
    plan, found = saved("starting")
    todo = steps(found, plan | {"mount_points": mount_points, "read_only": read_only})
    wanted = KeepSpares("/sys/fs/fuse", {"sysfs": "/sys"}, read_only_sysfs=True)
    assert only(KeepSpares, todo) == [wanted] * spare


def test_a_detach_keeps_masks_and_restores_nodes():
    plan, found = saved("attached-by-0.1")
    nodes = [(f"/dev/nvidia{minor}", os.makedev(195, minor), 0o666, 0, 0) for minor in (5, 7)]
    todo = steps(found, detach(plan, nodes=nodes))
    assert only(RestoreNode, todo) == [RestoreNode(nodes[1])]
    *others, sys = only(Uncover, todo)
    assert [step.place for step in others] == ["/dev/infiniband", "/proc/bus/pci"]
    assert set(sys.masks) == {f"/sys/{path}" for path in MASKS}
    assert set(sys.kept) == {*sys.masks, "/sys/fs/cgroup"}
    assert [step.place for step in steps(found, detach(plan, with_gpus=False))] == ["/dev/infiniband", "/sys"]


def test_covers_below_a_real_sysfs_or_of_another_view_are_not_detached():
    plan, found = saved("dead-from-0.1")
    assert "/sys" not in [step.place for step in steps(found, detach(plan, folder="9-abc"))]

    [sys] = Table(found.mounts).at("/sys")
    found.mounts.append(sys._replace(id=1, parent=sys.id))
    assert "/sys" not in [step.place for step in steps(found, detach(plan))]
    assert view_folders(found.mounts) == {plan["folder"]}
    assert not shows_view(found.mounts, plan["folder"])


@pytest.mark.parametrize("label", ["", "system_u:object_r:container_file_t:s0:c12,c345"])
def test_our_tmpfs_mounts_get_the_selinux_label_of_the_containers_dev(tmp_path, monkeypatch, label):
    """This checks the options only. It has not run on a kernel that enforces SELinux."""
    option = f',context="{label}"' if label else ",seclabel"
    (tmp_path / "mountinfo").write_text(
        '1 0 0:1 / / rw - overlay overlay rw\n2 1 0:2 / /data rw - nfs data rw,context="other_t"\n'
        f"3 1 0:3 / /dev rw - tmpfs tmpfs rw{option},size=65536k,mode=755\n"
    )
    asked = []
    monkeypatch.setattr(linux, "new_mount", lambda kind, options: asked.append(options.get("context", "")))
    target = Target.__new__(Target)
    target.folder, target.label = "1-a", Table(read_mounts(tmp_path / "mountinfo")).selinux_label()
    target.new_tmpfs()
    assert asked == [label]
