"""Lists class/net while an interface is renamed again and again, and prints which others were left out."""

import fcntl
import json
import os
import socket
import struct
import sys

from vsysfs.host.tree import Tree

SIOCSIFNAME = 0x8923

name, renames = sys.argv[1], int(sys.argv[2])
tree = Tree.open("/sys")


def by_folder():
    with tree.folder("class/net") as folder:
        return folder.names()


before = set(os.listdir("/sys/class/net"))
staying = before - {name}
renamer = os.fork()
# On one CPU the two would seldom overlap.
os.sched_setaffinity(0, {int(bool(renamer))})
if not renamer:
    with socket.socket() as control:
        for number in range(renames):
            old, name = name, f"renamed{number}"
            fcntl.ioctl(control, SIOCSIFNAME, struct.pack("16s24s", old.encode(), name.encode()))
    os._exit(0)

missed, seen = {"Tree": [], "Folder": []}, set()
while not os.waitpid(renamer, os.WNOHANG)[0]:
    for way, names in (("Tree", tree.names("class/net")), ("Folder", by_folder())):
        missed[way] += staying.difference(names)
        seen.update(names)
print(json.dumps({"missed": missed, "new_names": len(seen - before)}))
