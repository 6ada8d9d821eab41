"""Builds a simulated host."""

import contextlib
import os

from vsysfs.host.sim import (
    accelerators,
    amd,
    connectx,
    cpus,
    efa,
    gaudi,
    nvidia,
    omnipath,
    pci,
    peripherals,
    rdma,
    slingshot,
)
from vsysfs.host.sim.description import AmdGpu, Description, Gpu, NvSwitch
from vsysfs.host.sim.layout import Layout
from vsysfs.host.sim.writer import Writer


def build(description: Description, folder: str | os.PathLike[str]) -> None:
    """Writes sys/, proc/ and the manifest into `folder`, which must not hold a host yet."""
    layout = Layout(description)
    has_nvidia = bool(layout.of(Gpu) or layout.of(NvSwitch))
    majors = dict(peripherals.MAJORS)
    with contextlib.closing(Writer(os.fspath(folder), description)) as out:
        if has_nvidia:
            nvidia.write_modules(out)
        peripherals.write_platform(out)
        cpus.write_cpus(out, nvidia.memory_nodes(layout))
        pci.write_pci(out, layout)
        software = peripherals.write_peripherals(out, layout)
        cards = (
            connectx.write_cards(out, layout) + efa.adapters(out, layout) + gaudi.write_gaudis(out, layout)
        )
        cards += omnipath.write_omni_path(out, layout)
        if adapters := cards + software:
            rdma.write_rdma(out, adapters)
            majors |= rdma.MAJORS
        if has_nvidia:
            nvidia.write_nvidia(out, layout)
            majors |= nvidia.MAJORS
        slingshot.write_slingshot(out, layout)
        accelerators.write_intel_gpus(out, layout)
        accelerators.write_neuron(out, layout)
        if layout.of(AmdGpu):
            amd.write_amd(out, layout)
            majors |= amd.MAJORS
        drivers = sorted(f"{major:3} {name}" for name, major in majors.items())
        out.proc("devices", ["Character devices:", *drivers, "", "Block devices:", "259 blkext"])
        out.write_manifest()
