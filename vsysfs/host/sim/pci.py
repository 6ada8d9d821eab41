"""Writes each PCI function's files, and the links and folders elsewhere in /sys that name it."""

from vsysfs.host.config_space import config_header
from vsysfs.host.cpu_sets import cpu_list
from vsysfs.host.sim import description as d
from vsysfs.host.sim.cpus import cpu_mask, cpus_of
from vsysfs.host.sim.layout import VMBUS, Bus, Layout, Placed
from vsysfs.host.sim.writer import ROOT_ONLY, Writer

_ACPI = "devices/LNXSYSTM:00/LNXSYBUS:00"
_VFIO_GROUP_MAJOR, _VFIO_DEVICE_MAJOR = 509, 242
_NO_RESOURCE = " ".join(["0x0000000000000000"] * 3)


def write_pci(out: Writer, layout: Layout) -> None:
    host = out.description
    local = {n: cpus_of(host, n) for n in {bus.numa for bus in layout.roots}}
    affinity = {n: (cpu_mask(host, cpus), cpu_list(cpus)) for n, cpus in local.items()}
    out.write_only("bus/pci", "rescan", "drivers_probe", "uevent")
    for name in ("devices", "drivers", "slots"):
        out.mkdir(f"bus/pci/{name}")
    for root in layout.roots:
        _write_root(out, root)
    for bus in layout.buses:
        path = out.class_device("pci_bus", bus.name, bus.path)
        out.attrs(path, cpuaffinity=affinity[bus.numa][0], cpulistaffinity=affinity[bus.numa][1])
    for number, bus in enumerate(layout.slots, 1):
        out.attrs(f"bus/pci/slots/{number}", address=f"{bus.name}:00", max_bus_speed="32.0 GT/s PCIe")
    if host.iommu:
        _write_iommu(out, layout)
    for function in layout.functions:
        _write_function(out, function)
        out.attrs(function.path, local_cpus=affinity[function.bus.numa][0])
        out.attrs(function.path, local_cpulist=affinity[function.bus.numa][1])
    _write_switch_links(out, layout)


def _write_root(out: Writer, root: Bus) -> None:
    out.uevent(root.path)
    parent = root.path.rpartition("/")[0]
    if parent.startswith(VMBUS):
        out.bus_device("vmbus", parent, "hv_pci", module="pci_hyperv")
        out.attrs(parent, class_id="{44c4f61d-4444-4400-9d52-802e27ede19f}", numa_node=root.numa)
    elif parent == "devices":
        _write_acpi_node(out, f"{_ACPI}/PNP0A08:{out.next('acpi root'):02x}", root.path)


def _write_acpi_node(out: Writer, node: str, device: str) -> None:
    out.bus_device("acpi", node)
    out.link(f"{node}/physical_node", device)
    out.link(f"{device}/firmware_node", node)


def _config(function: Placed) -> bytes:
    ids = (0xFFFF, 0xFFFF) if function.physfn else (function.vendor, function.device)
    buses = function.below and (function.bus_number, *function.below)
    header = config_header(ids, (function.vendor, 1), function.pci_class, 1, buses, function.multifunction)
    return (header + ROOT_ONLY * 20)[:256]


def _write_function(out: Writer, function: Placed) -> None:
    path, vendor, device, pci_class = function.path, function.vendor, function.device, function.pci_class
    modalias = (
        f"pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd00000001"
        f"bc{pci_class >> 16:02X}sc{pci_class >> 8 & 255:02X}i{pci_class & 255:02X}"
    )
    uevent = [f"PCI_CLASS={pci_class:X}", f"PCI_ID={vendor:04X}:{device:04X}"]
    uevent += [
        f"PCI_SUBSYS_ID={vendor:04X}:0001",
        f"PCI_SLOT_NAME={function.address}",
        f"MODALIAS={modalias}",
    ]
    module = "nvidia" if isinstance(function.card, d.NvSwitch) else ""
    out.bus_device("pci", path, function.driver, uevent, module)
    out.text(f"{path}/class", f"{pci_class:#08x}")
    out.attrs(
        path, vendor=f"{vendor:#06x}", device=f"{device:#06x}", revision="0x01", modalias=modalias, irq=0
    )
    out.attrs(path, subsystem_vendor=f"{vendor:#06x}", subsystem_device="0x0001")
    out.settings(path, numa_node=function.bus.numa)
    out.binary(f"{path}/config", _config(function), 0o644)
    out.write_only(path, "remove")
    resources = [_NO_RESOURCE] * 13
    if function.card and not isinstance(function.card, d.Chipset | d.Switch):
        start = 0x200000000000 + (out.next("bar") << 25)
        resources[0] = f"{start:#018x} {start + (1 << 25) - 1:#018x} 0x000000000014220c"
        _write_endpoint(out, function)
    out.attrs(path, resource="\n".join(resources))
    if not isinstance(function.card, d.Chipset):
        transfers, lanes = function.card.link if isinstance(function.card, d.Nic | d.Efa) else (32.0, 16)
        out.attrs(path, max_link_speed=f"{transfers} GT/s PCIe", max_link_width=lanes)
        # A VF has no link of its own.
        speed, width = ("Unknown", 0) if function.physfn else (f"{transfers} GT/s PCIe", lanes)
        out.attrs(path, current_link_speed=speed, current_link_width=width)
    if function.below:
        out.attrs(path, secondary_bus_number=function.below[0], subordinate_bus_number=function.below[1])
    if function.vfs:
        _write_sriov(out, function)


def _write_endpoint(out: Writer, function: Placed) -> None:
    path = function.path
    out.root_only(path, "resource0")
    out.write_only(path, "reset")
    if not function.physfn:
        out.root_only(path, "rom")
        out.binary(f"{path}/vpd", _vpd(function), 0o600)
        if not path.startswith(VMBUS):
            _write_acpi_node(out, f"{_ACPI}/PNP0A08:00/device:{out.next('acpi device'):02x}", path)
    if not function.driver:
        return
    if function.driver == "vfio-pci":
        n = out.next("vfio")
        out.class_device("vfio-dev", f"vfio{n}", path, (f"vfio/devices/vfio{n}", _VFIO_DEVICE_MAJOR, n))
    irq = 32 + out.next("irq")
    action = f"mlx5_async0@pci:{function.address}" if function.driver == "mlx5_core" else function.driver
    out.text(f"{path}/msi_irqs/{irq}", "msix")
    out.attrs(f"kernel/irq/{irq}", actions=action, chip_name=f"IR-PCI-MSIX-{function.address}", type="edge")


def _vpd(function: Placed) -> bytes:
    """Return a product's name, its read-only fields and an end tag."""
    card, fields = function.card, {b"SN": ROOT_ONLY}
    if isinstance(card, d.Nic | d.DataDirect):
        fields[b"V3"] = ROOT_ONLY + (card.serial or function.address[:-2]).encode()
    if isinstance(card, d.Nic) and card.nvlink_bridge and function.index < 2:
        fields[b"VA"] = b"MLX:MN=MLNX:SMDL=SW_MNG:MODL=C7010Z"
    read_only = b"".join(keyword + bytes([len(value)]) + value for keyword, value in fields.items())
    parts = ((b"\x82", b"Simulated card"), (b"\x90", read_only))
    return b"".join(tag + len(data).to_bytes(2, "little") + data for tag, data in parts) + b"\x78"


def _write_iommu(out: Writer, layout: Layout) -> None:
    unit = out.class_device("iommu", "dmar0", None)
    group = ""
    for function in layout.functions:
        # The functions of a GPU share a group: nothing isolates them from each other.
        if not (isinstance(function.card, d.Gpu) and function.index):
            number = out.next("iommu group")
            group = f"kernel/iommu_groups/{number}"
            if function.driver == "vfio-pci":
                node = f"vfio/{number}", _VFIO_GROUP_MAJOR, out.next("vfio group")
                out.class_device("vfio", str(number), None, node)
        out.link(f"{group}/devices/{function.address}", function.path)
        out.link(f"{function.path}/iommu_group", group)
        out.link(f"{unit}/devices/{function.address}", function.path)
        out.link(f"{function.path}/iommu", unit)


def _write_sriov(out: Writer, pf: Placed) -> None:
    out.settings(pf.path, sriov_numvfs=len(pf.vfs), sriov_drivers_autoprobe=1)
    out.attrs(pf.path, sriov_totalvfs=len(pf.vfs), sriov_offset=pf.vfs[0].devfn - pf.devfn, sriov_stride=1)
    out.attrs(pf.path, sriov_vf_device=f"{pf.vfs[0].device:x}")
    if pf.index:
        out.link(f"{pf.path}/dep_link", pf.path[:-1] + "0")
    for vf in pf.vfs:
        out.link(f"{pf.path}/virtfn{vf.index}", vf.path)
        out.link(f"{vf.path}/physfn", pf.path)


def _write_switch_links(out: Writer, layout: Layout) -> None:
    """Write the folders in which Broadcom's module pairs one chip's virtual switches. NCCL reads them."""
    broadcom = (switch for switch in layout.of(d.Switch) if switch.vendor == 0x1000)
    tops = [switch for switch in broadcom if switch.bus.bridge and not switch.bus.bridge.bus.bridge]
    if len(tops) > 1:
        out.attrs("kernel/pci_switch_link", refresh_switch_toplogy="")
    for pair in zip(tops[::2], tops[1::2], strict=False):
        for one, other in (pair, pair[::-1]):
            out.mkdir(f"kernel/pci_switch_link/virtual_switch_links/{one.address}/{other.address}")


def write_device_link(out: Writer, supplier: Placed, consumer: Placed) -> None:
    """Write a power-management link between two functions. It is virtual, and its names hold addresses."""
    path = out.class_device("devlink", f"pci:{supplier.address}--pci:{consumer.address}", None)
    out.attrs(path, status="active", runtime_pm=1)
    out.link(f"{path}/supplier", supplier.path)
    out.link(f"{path}/consumer", consumer.path)
    out.link(f"{supplier.path}/consumer:pci:{consumer.address}", path)
    out.link(f"{consumer.path}/supplier:pci:{supplier.address}", path)
