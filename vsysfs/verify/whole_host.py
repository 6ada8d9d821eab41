"""Usage: python -m vsysfs.verify.whole_host FOLDER CMD...

Runs a command as `vsysfs run` would, but with no view. So a user's command gets a user namespace, and unless
FOLDER is empty, it gets the folders and nodes of the host that is replayed there, with no daemon between.
"""

import os
import sys
from contextlib import closing
from pathlib import Path

from vsysfs.base import linux
from vsysfs.base.errors import Failure, describe
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.mounts.dev import CopyFolder
from vsysfs.mounts.replayed import AddNodes, BindProc, lacks_driver
from vsysfs.mounts.target import Step, Target
from vsysfs.view.plan import REPLAYED_IN_KERNEL, REPLAYED_TOPS, replayed_driver


def main(folder: str, *command: str) -> None:
    if not linux.may_mount():
        uid, gid = os.geteuid(), os.getegid()
        linux.unshare(linux.CLONE_NEWUSER)
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{uid} {uid} 1"),
            ("gid_map", f"{gid} {gid} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    if folder:
        working_folder = os.open(".", os.O_PATH)
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
        _replay(folder)
        os.fchdir(working_folder)
    os.execv(command[0], command)


def _replay(folder: str) -> None:
    with closing(open_host(folder)) as host:
        inventory = scan(host)
        driver = replayed_driver(host, inventory)
    rdma_nodes = {node.path: node.rdev for node in inventory.nodes if node.path.startswith("infiniband/")}
    steps: list[Step] = [CopyFolder("/dev", ("infiniband",), is_dev=True), AddNodes(rdma_nodes)]
    if driver and lacks_driver():
        steps += [AddNodes(driver["nodes"]), BindProc(driver["proc"])]
    target = Target(os.getpid())
    target.read_table()
    for step in steps:
        step.apply(target)
    for path in (*REPLAYED_TOPS, *REPLAYED_IN_KERNEL):
        _replace(target, f"/sys/{path}", f"{folder}/sys/{path}")


def _replace(target: Target, place: str, source: str) -> None:
    """Put a replayed folder, or an empty one if that host lacks it, in the place of this machine's."""
    is_replayed = os.path.isdir(source) and not os.path.islink(source)
    if is_replayed and not os.path.isdir(place):
        with target.rebuilt(os.path.dirname(place), ()) as (_, new):
            os.mkdir(os.path.basename(place), dir_fd=new)
    if is_replayed:
        target.put(linux.clone_tree(target.open(os.path.realpath(source)), read_only=True), place)
    elif os.path.isdir(place):
        target.put(target.new_tmpfs(read_only=True), place)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (Failure, OSError) as error:
        sys.exit(describe(error))
