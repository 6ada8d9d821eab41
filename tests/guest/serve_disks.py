"""Covers a container's folders of disks with its view's. The arguments are the keeper's pid and its own.

A view leaves disks to the kernel. But they are the quickest devices to add and remove, and have an attribute
that can be made to block, so the tests of the daemon's caches and threads want them served.
"""

import os
import sys
from pathlib import Path

from vsysfs.base import linux
from vsysfs.base.mountinfo import FUSE_TYPE, read_mounts
from vsysfs.fs.mounting import PRIVATE_PATH

keeper, container = sys.argv[1:]
covers = {m.point: m.root for m in read_mounts(f"/proc/{container}/mountinfo") if m.kind == FUSE_TYPE}
folder = covers["/sys/bus/pci/devices"].split("/")[1]
view = f"{PRIVATE_PATH}/{folder}"
Path(f"/run/serve-disks-{folder}").touch()  # for disks_in_plan/sitecustomize.py
paths = {"/sys/block", "/sys/class/block", "/sys/devices/virtual/block"} - covers.keys()
home = next(fd for fd in Path(f"/proc/{keeper}/fd").iterdir() if os.path.realpath(fd).count("/mnt:["))
theirs = os.open(f"/proc/{container}/ns/mnt", os.O_RDONLY)
linux.setns(os.open(home, os.O_RDONLY), linux.CLONE_NEWNS)
clones = {path: linux.clone_tree(os.open(view + path, os.O_PATH)) for path in paths}
linux.setns(theirs, linux.CLONE_NEWNS)
for path, clone in clones.items():
    linux.move_mount(clone, os.open(path, os.O_PATH))
