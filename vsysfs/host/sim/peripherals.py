"""Writes the devices that every view shows: disks, the console, plain NICs, DMI and firmware."""

from typing import NamedTuple

from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import VMBUS, Layout, Placed
from vsysfs.host.sim.net import write_netdev
from vsysfs.host.sim.rdma import CHANNEL_ADAPTER, Ibdev, IbdevPort, eui64
from vsysfs.host.sim.writer import Writer

MAJORS = {"mem": 1, "misc": 10, "drm": 226, "nvme": 241}


def write_platform(out: Writer) -> None:
    host = out.description
    for folder in ("block", "dev/block", "devices/platform", "fs/cgroup", "kernel/debug", "kernel/security"):
        out.mkdir(folder)
    out.chmod("kernel/debug", 0o700)
    out.attrs("kernel", uevent_seqnum=4711)
    out.attrs("kernel/irq/0", actions="timer", chip_name="IO-APIC", type="edge")
    out.settings("power", state="freeze mem")
    for name, minor in (("null", 3), ("zero", 5)):
        out.class_device("mem", name, None, (name, 1, minor))
    write_netdev(out, "lo", None, bytes(6), addressed=True)

    dmi = out.class_device("dmi", "id", None)
    out.attrs(dmi, sys_vendor=host.vendor, board_vendor=host.vendor, product_name=host.product)
    out.attrs(dmi, bios_version="1.4.2", chassis_asset_tag=f"AT{out.unique('asset', 4).hex().upper()}")
    out.root_only(dmi, "product_serial", "product_uuid", mode=0o400)
    out.root_only("firmware/acpi/tables", "DSDT", "DMAR", mode=0o400)
    out.root_only("firmware/dmi/tables", "DMI", mode=0o400)


class DrmMinors(NamedTuple):
    card: int
    render: int  # 0 if there is no render node


def write_drm(out: Writer, parent: str, *, renders: bool = False) -> DrmMinors:
    number = out.next("drm")
    out.class_device("drm", f"card{number}", parent, (f"dri/card{number}", 226, number))
    if minor := 128 + out.next("render") if renders else 0:
        out.class_device("drm", f"renderD{minor}", parent, (f"dri/renderD{minor}", 226, minor))
    return DrmMinors(number, minor)


def write_peripherals(out: Writer, layout: Layout) -> list[Ibdev]:
    """Write the consoles, disks and plain NICs. Return the software adapters on those NICs."""
    for number, vga in enumerate(layout.of(d.BmcVga)):
        write_drm(out, vga.path)
        out.class_device("graphics", f"fb{number}", vga.path, (f"fb{number}", 29, number))
    for graphics in layout.of(d.IntegratedGraphics):
        write_drm(out, graphics.path, renders=True)
    for number, disk in enumerate(layout.of(d.Nvme)):
        _write_nvme(out, disk, number)
    if any(root.vmbus for root in out.description.roots):
        synthetic = f"{VMBUS}/{out.uuid('netvsc')}"
        out.bus_device("vmbus", synthetic, "hv_netvsc")
        write_netdev(out, "eth0", synthetic, out.mac(), mbps=100_000, addressed=True)

    adapters = []
    for function in layout.of(d.Ethernet):
        nic = function.card
        assert isinstance(nic, d.Ethernet)
        mac = out.mac()
        write_netdev(out, nic.name, function.path, mac, mbps=10_000, addressed=nic.addressed)
        if kind := nic.software_rdma:
            port = IbdevPort("Ethernet", 10, True, eui64(mac), nic.name, nic.addressed)
            attrs: dict[str, object] = {"fw_ver": "0.0.0"} | ({"parent": nic.name} if kind == "rxe" else {})
            abi, node_type = (2, CHANNEL_ADAPTER) if kind == "rxe" else (1, "4: RNIC")
            adapters.append(Ibdev(f"{kind}{out.next(kind)}", None, (port,), abi, node_type, attrs=attrs))
    return adapters


def _write_nvme(out: Writer, function: Placed, number: int) -> None:
    controller = out.class_device("nvme", f"nvme{number}", function.path, (f"nvme{number}", 241, number))
    serial = f"S6{out.unique(f'nvme {number}', 6).hex().upper()}"
    out.attrs(controller, model="Simulated NVMe 3.84TB", serial=serial, firmware_rev="GDC5902Q")
    out.attrs(controller, subsysnqn=f"nqn.1994-11.com.example:nvme:{serial}", address=function.address)
    disk = f"{controller}/nvme{number}n1"
    _write_disk(out, disk, controller, 259, number)
    out.attrs(disk, wwid=f"eui.{out.unique(f'wwid {number}', 16).hex()}")


def write_iser_disk(out: Writer, adapter_parent: str) -> None:
    """Write a SCSI host with one session and one disk, where iSER puts it: below the adapter's device."""
    number = out.next("scsi host")
    host = f"{adapter_parent}/host{number}"
    unit = f"{host}/session{number + 1}/target{number}:0:0/{number}:0:0:1"
    for path in (host, unit):
        out.bus_device("scsi", path)
    out.attrs(out.class_device("scsi_host", f"host{number}", host), proc_name="iscsi_iser")
    _write_disk(out, f"{unit}/block/sd{chr(ord('a') + number)}", unit, 8, 16 * number)


def _write_disk(out: Writer, disk: str, device: str, major: int, minor: int) -> None:
    name = disk.rpartition("/")[2]
    for link in (f"block/{name}", f"class/block/{name}", f"dev/block/{major}:{minor}"):
        out.link(link, disk)
    out.link(f"{disk}/subsystem", "class/block")
    out.link(f"{disk}/device", device)
    out.uevent(disk, [f"MAJOR={major}", f"MINOR={minor}", f"DEVNAME={name}", "DEVTYPE=disk"])
    out.attrs(disk, dev=f"{major}:{minor}", size=7501476528, ro=0, removable=0)
    out.attrs(f"{disk}/queue", hw_sector_size=512, logical_block_size=512, rotational=0)
    out.mkdir(f"{disk}/holders")
    out.mkdir(f"{disk}/slaves")
