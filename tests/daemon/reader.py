"""Reads a view in every way until its input closes or 20 things are wrong, and prints them. It takes JSON."""

import json
import os
import select
import sys

job = json.loads(sys.argv[1])
top, adapter, values = f"{job['root']}/sys", job["adapter"], job["values"]
port = f"{top}/class/infiniband/{adapter}/ports/1"
# The kernel may answer for the port, but this folder and its file are always the daemon's.
verbs = f"{top}/class/infiniband_verbs"
abi, names = f"{verbs}/abi_version", sorted(os.listdir(verbs))
files = {path: os.open(path, os.O_RDONLY) for path in values}
port_folder, verbs_folder = os.open(port, os.O_RDONLY), os.open(verbs, os.O_RDONLY)
os.chdir(verbs)


def read(path):
    with open(path) as file:
        return file.read()


def masks():
    with open("/proc/self/mountinfo") as file:
        lines = [line for line in file if not (job["upgraded"] and " fuse.vsysfs " in line)]
    return [line.split()[4] for line in lines if line.split()[4].startswith("/sys/")]


def look(number):
    for path, value in values.items():
        yield path, read(path), value
        yield f"open file {path}", os.pread(files[path], 4096, 0).decode(), value
    yield "working folder", (sorted(os.listdir()), read("abi_version")), (names, values[abi])
    yield "the daemon serves a file", os.fstat(files[abi]).st_dev, os.stat(f"{top}/class/infiniband").st_dev
    yield "open port", sorted(os.listdir(port_folder)), job["port"]
    yield "open folder", sorted(os.listdir(verbs_folder)), names
    yield "adapters", os.listdir(f"{top}/class/infiniband"), [adapter]
    yield "a new name", os.path.lexists(f"{top}/class/infiniband/absent{number}"), False
    if job["upgraded"]:  # a later release may cover other folders
        yield "lost mounts", set(mounted) - set(masks()), set()
    else:
        yield "mounts", masks(), mounted


mounted, faults, rounds = masks(), [], 0
while len(faults) < 20 and not (rounds and select.select([0], [], [], 0.02)[0]):
    try:
        faults += [f"{what}: {seen!r}" for what, seen, wanted in look(rounds) if seen != wanted]
    except OSError as error:
        faults.append(str(error))
    if not rounds:
        print("reading", flush=True)
    rounds += 1
print(json.dumps({"rounds": rounds, "faults": faults[:20]}))
