"""GPUs and NVSwitches, with what NVIDIA's driver adds to /sys, /proc and /dev."""

import os

from vsysfs.host.nodes import IMEX_FOLDER, NVIDIA_MAJOR
from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import Layout, Placed
from vsysfs.host.sim.pci import write_device_link
from vsysfs.host.sim.peripherals import write_drm
from vsysfs.host.sim.writer import Writer, shuffled

VERSION = "570.86.15"
_UVM, _IMEX, _NVSWITCH = 508, 234, 235
MAJORS = {"nvidia": NVIDIA_MAJOR, IMEX_FOLDER: _IMEX, "nvidia-nvswitch": _NVSWITCH, "nvidia-uvm": _UVM}
_PARAMS = ("ModifyDeviceFiles: 1", "DeviceFileUID: 0", "DeviceFileGID: 0", "DeviceFileMode: 438")


def write_modules(out: Writer) -> None:
    out.module("nvidia", VERSION)
    out.module("nvidia_uvm", VERSION, ["nvidia"])
    if peermem := out.description.peermem:
        version = VERSION if peermem == "nvidia_peermem" else "1.3-0"
        out.module(peermem, version, ["nvidia", "ib_core"])
        if peermem == "nvidia_peermem":
            out.attrs("module/nvidia_peermem/parameters", peerdirect_support=0, persistent_api_support=1)
        else:  # only the older module's stack has this folder
            out.attrs("kernel/mm/memory_peers/nv_mem", version=version)


def memory_nodes(layout: Layout) -> list[int]:
    """Return the NUMA nodes that are GPUs' memory."""
    cards = (function.card for function in layout.of(d.Gpu))
    return [card.memory_node for card in cards if isinstance(card, d.Gpu) and card.memory_node is not None]


def write_nvidia(out: Writer, layout: Layout) -> None:
    out.proc("driver/nvidia/version", [f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {VERSION}"])
    out.proc("driver/nvidia/params", _PARAMS)
    nodes = {"nvidiactl": (NVIDIA_MAJOR, 255), "nvidia-uvm": (_UVM, 0), "nvidia-uvm-tools": (_UVM, 1)}
    nodes |= {f"{IMEX_FOLDER}/channel{n}": (_IMEX, n) for n in range(out.description.imex_channels)}

    gpus = {function.path: function for function in layout.of(d.Gpu) if function.driver == "nvidia"}
    for gpu, minor in zip(gpus.values(), shuffled(len(gpus)), strict=True):
        nodes[f"nvidia{minor}"] = NVIDIA_MAJOR, minor
        _write_gpu(out, gpu, minor)
        if isinstance(layout.functions[0].card, d.Chipset):  # puts its address in a folder that always shows
            write_device_link(out, layout.functions[0], gpu)
    for audio in (function for function in layout.of(d.Gpu) if function.driver == "snd_hda_intel"):
        out.class_device("sound", f"card{out.next('sound')}", audio.path)
        write_device_link(out, gpus[audio.path[:-1] + "0"], audio)

    for minor, switch in enumerate(layout.of(d.NvSwitch)):
        nodes |= {f"nvidia-nvswitch{minor}": (_NVSWITCH, minor), "nvidia-nvswitchctl": (_NVSWITCH, 255)}
        lines = ["BIOS Version: 96.10.4C.00.01", f"UUID: SWX-{out.uuid(switch.address)}"]
        out.proc(f"driver/nvidia-nvswitch/devices/{switch.address}/information", lines)
    if not out.description.just_booted:
        out.dev_nodes |= {path: os.makedev(*number) for path, number in nodes.items()}


def _write_gpu(out: Writer, gpu: Placed, minor: int) -> None:
    assert isinstance(gpu.card, d.Gpu)
    information = [
        f"Model: \t\t {gpu.card.model}",
        f"GPU UUID: \t GPU-{out.uuid(gpu.address)}",
        "Video BIOS: \t 96.00.74.00.01",
        "Bus Type: \t PCIe",
        f"Bus Location: \t {gpu.address}",
        f"Device Minor: \t {minor}",
        "GPU Excluded:\t No",
    ]
    out.proc(f"driver/nvidia/gpus/{gpu.address}/information", information)
    if (node := gpu.card.memory_node) is not None:
        out.proc(f"driver/nvidia/gpus/{gpu.address}/numa_status", [f"Node:      {node}", "Status:    online"])
    write_drm(out, gpu.path, renders=True)
    for instance in range(gpu.card.slices):
        out.proc(f"driver/nvidia/capabilities/gpu{minor}/mig/gi{instance}/access", ["DeviceFileMode: 292"])
    number = out.next("i2c")
    i2c = f"{gpu.path}/i2c-{number}"
    out.bus_device("i2c", i2c)
    out.attrs(i2c, name=f"NVIDIA i2c adapter 1 at {gpu.bus_number:x}:00.0")
    out.class_device("i2c-dev", f"i2c-{number}", i2c, (f"i2c-{number}", 89, number))
    if gpu.card.mdev:
        out.link(f"class/mdev_bus/{gpu.address}", gpu.path)
        out.bus_device("mdev", f"{gpu.path}/{out.uuid(f'mdev {gpu.address}')}")
