"""Stands in for the prestart hook that `docker run --gpus` adds, with the steps of libnvidia-container.

Nothing of its work is in the container's config. It reads NVIDIA_VISIBLE_DEVICES, enters the container's
mount namespace, binds the nodes and the GPUs' folders in, and allows the nodes in the device cgroup. It
leaves out the driver's libraries. Argument: the folder that stands for the host's /proc/driver.
"""

import ctypes
import json
import os
import re
import struct
import sys
from pathlib import Path

from vsysfs.base.linux import CLONE_NEWNS, MS_BIND, MS_NOEXEC, MS_NOSUID, MS_RDONLY, mount, setns

MS_REMOUNT = 32
SYS_BPF = {"x86_64": 321, "aarch64": 280}
PROG_LOAD, PROG_ATTACH, PROG_DETACH, PROG_GET_FD_BY_ID, GET_INFO_BY_FD, PROG_QUERY = 5, 8, 9, 13, 15, 16
DEVICE_PROGRAM, DEVICE_HOOK, ALLOW_MULTI = 15, 6, 2


def bpf(command, layout, *fields):
    """Make the system call with these fields as its `bpf_attr`, and return its result."""
    attr = ctypes.create_string_buffer(struct.pack(layout, *fields), 128)
    result = ctypes.CDLL(None, use_errno=True).syscall(SYS_BPF[os.uname().machine], command, attr, len(attr))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"bpf command {command} failed")
    return result


def instructions_of(program):
    code = ctypes.create_string_buffer(1 << 16)
    info = ctypes.create_string_buffer(struct.pack("20xI8xQ", len(code), ctypes.addressof(code)), 40)
    bpf(GET_INFO_BY_FD, "IIQ", program, len(info), ctypes.addressof(info))
    return code.raw[: struct.unpack_from("20xI", info)[0]]


def instructions_to_allow(rdev):
    """Return BPF code that allows one character device, and otherwise goes on to what follows it."""
    steps = [
        (0x69, 0x12, 0, 0),  # r2 = the device's type
        (0x55, 0x02, 6, 2),  # skip the rest unless it is a character device
        (0x61, 0x12, 4, 0),  # r2 = its major
        (0x55, 0x02, 4, os.major(rdev)),
        (0x61, 0x12, 8, 0),  # r2 = its minor
        (0x55, 0x02, 2, os.minor(rdev)),
        (0xB7, 0x00, 0, 1),  # return 1
        (0x95, 0x00, 0, 0),
    ]
    return b"".join(struct.pack("BBhi", *step) for step in steps)


def allow_in_cgroup(pid, rdevs):
    """Add these devices to the process's cgroup. In cgroup2 that takes a new copy of each device filter."""
    paths = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    if not Path("/sys/fs/cgroup/cgroup.controllers").exists():
        for rdev in rdevs:
            rule = f"c {os.major(rdev)}:{os.minor(rdev)} rw"
            Path(f"/sys/fs/cgroup/devices{paths['devices']}/devices.allow").write_text(rule)
        return
    cgroup = os.open(f"/sys/fs/cgroup{paths['']}", os.O_RDONLY)
    ids = (ctypes.c_uint32 * 64)()
    bpf(PROG_QUERY, "II8xQI", cgroup, DEVICE_HOOK, ctypes.addressof(ids), len(ids))
    for old in [bpf(PROG_GET_FD_BY_ID, "I", number) for number in ids if number]:
        code = b"".join(map(instructions_to_allow, rdevs)) + instructions_of(old)
        buffers = [ctypes.create_string_buffer(data) for data in (code, b"MIT")]
        new = bpf(PROG_LOAD, "IIQQ", DEVICE_PROGRAM, len(code) // 8, *map(ctypes.addressof, buffers))
        bpf(PROG_ATTACH, "IIII", cgroup, new, DEVICE_HOOK, ALLOW_MULTI)
        bpf(PROG_DETACH, "III", cgroup, old, DEVICE_HOOK)


def bind_read_only(source, target):
    target.mkdir(parents=True) if source.is_dir() else target.touch()
    mount(str(source), str(target), flags=MS_BIND)
    mount("", str(target), flags=MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NOEXEC)


def main(driver):
    state = json.load(sys.stdin)
    config = json.loads(Path(state["bundle"], "config.json").read_text())
    root = Path(state["bundle"], config["root"]["path"])
    variables = dict(word.split("=", 1) for word in config["process"]["env"])
    every = sorted((driver / "nvidia/gpus").iterdir())
    gpus = [every[int(index)] for index in variables["NVIDIA_VISIBLE_DEVICES"].split(",")]
    nodes = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
    for gpu in gpus:
        nodes.append("nvidia" + re.search(r"Device Minor:\s+(\d+)", (gpu / "information").read_text())[1])
    allow_in_cgroup(state["pid"], [Path("/dev", name).stat().st_rdev for name in nodes])

    setns(os.open(f"/proc/{state['pid']}/ns/mnt", os.O_RDONLY), CLONE_NEWNS)
    # The real hook mounts one level down, on a folder that only a kernel with the driver has.
    mount("tmpfs", f"{root}/proc/driver", "tmpfs", data="mode=555")
    proc = root / "proc/driver/nvidia"
    proc.mkdir()
    for name in ("params", "version"):
        text = (driver / "nvidia" / name).read_text()
        (proc / name).write_text(text.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0"))
    for gpu in gpus:
        bind_read_only(gpu, proc / "gpus" / gpu.name)
    for name in nodes:
        bind_read_only(Path("/dev", name), root / "dev" / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
