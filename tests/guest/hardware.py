"""A guest shaped like a small GPU node, with two NUMA nodes.

Each has a PCIe switch with a GPU, a NIC and a free slot. The GPUs are QEMU's display cards, which have a DRM
node. Each NIC carries a Soft-RoCE (rxe) device.
"""

import contextlib
from dataclasses import dataclass

import pytest

from tests.guest.qemu import Guest

# FUSE can resend a request since Linux 6.9, so one kernel from each side of that.
KERNELS = ["6.12", "6.1", pytest.param("newest", marks=pytest.mark.on_request)]
#: For a slow test of something that does not depend on the kernel's age.
one_kernel = pytest.mark.parametrize("guest", KERNELS[:1], indirect=True)
old_kernel = pytest.mark.parametrize("guest", KERNELS[1:2], indirect=True)
recent_kernels = pytest.mark.parametrize("guest", [KERNELS[0], KERNELS[2]], indirect=True)

GPU_ID, NIC_ID = "1234:1111", "8086:10d3"
MODULES = ["bochs", "e1000e", "rdma_rxe", "rdma_ucm", "ib_umad", "veth", "zram"]
#: A zram disk is the quickest device to add and remove. Adding one prints its number.
DISKS = "/sys/class/zram-control"
ADD_DISK = f"cat {DISKS}/hot_add"


@dataclass(frozen=True)
class Rail:
    """One NUMA node and its devices."""

    number: int

    @property
    def bus(self):
        return 0x40 * (self.number + 1)

    def address(self, slot):
        # The root port, the switch's inner bus, and then one bus for each slot.
        return f"0000:{self.bus + 3 + slot:02x}:00.0"

    @property
    def gpu(self):
        return self.address(0)

    @property
    def nic(self):
        return self.address(1)

    @property
    def free(self):
        return self.address(2)

    @property
    def netdev(self):
        return f"nic{self.number}"

    @property
    def ibdev(self):
        return f"rxe{self.number}"

    @property
    def mac(self):
        return f"52:54:00:7a:3c:1{self.number}"

    @property
    def ip(self):
        return f"192.0.2.{10 + self.number}"

    def qemu_args(self):
        n = self.number
        devices = [
            f"pxb-pcie,id=root{n},bus=pcie.0,bus_nr={self.bus},numa_node={n}",
            f"pcie-root-port,id=port{n},bus=root{n},chassis=1{n}",
            f"x3130-upstream,id=switch{n},bus=port{n}",
            *(
                f"xio3130-downstream,id=slot{n}{slot},bus=switch{n},chassis=2{n},slot={n + 1}{slot}"
                for slot in range(3)
            ),
            f"bochs-display,id=gpu{n},bus=slot{n}0,romfile=",
            f"e1000e,id={self.netdev},bus=slot{n}1,netdev=wire{n},mac={self.mac},romfile=",
        ]
        return [
            *("-object", f"memory-backend-ram,id=memory{n},size=1G"),
            *("-numa", f"node,nodeid={n},cpus={n},memdev=memory{n}"),
            *("-netdev", f"hubport,id=wire{n},hubid=0"),
            *(word for device in devices for word in ("-device", device)),
        ]

    def bring_up(self):
        """The script that names the NIC, addresses it and adds its rxe device."""
        return f"""
            ip link set "$(ls /sys/bus/pci/devices/{self.nic}/net)" name {self.netdev} up
            ip address add {self.ip}/24 dev {self.netdev}
            rdma link add {self.ibdev} type rxe netdev {self.netdev}
        """


RAILS = (Rail(0), Rail(1))


@dataclass(frozen=True)
class Spare:
    """A virtual netdev for an rxe device that comes and goes. Methods return scripts."""

    number: int

    @property
    def netdev(self):
        return f"spare{self.number}"

    @property
    def guid(self):
        """rxe derives it from the MAC address, so it is the same under any name."""
        return f"5054:00ff:fe7a:3c2{self.number}"

    def create(self):
        return f"""
            ip link add {self.netdev} up address 52:54:00:7a:3c:2{self.number} type veth peer far{self.number}
            ip link set far{self.number} up
        """

    def add(self, ibdev):
        return f"rdma link add {ibdev} type rxe netdev {self.netdev}"

    def destroy(self):
        return f"""
            for ibdev in $(rdma link | sed -n 's|^link \\(.*\\)/1 .* netdev {self.netdev} *$|\\1|p'); do
                rdma link delete "$ibdev"
            done
            ip link delete {self.netdev}
        """


def nodes_of(guest, ibdev, gpu=None):
    """The nodes that a runtime grants for an RDMA device, `uverbs` first, and for a GPU's address."""
    script = f"grep -lx {ibdev} /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5"
    uverbs, *cards = guest.run(
        script + (f"; ls /sys/bus/pci/devices/{gpu}/drm | grep card" if gpu else "")
    ).stdout.split()
    return [f"/dev/infiniband/{uverbs}", "/dev/infiniband/rdma_cm", *(f"/dev/dri/{card}" for card in cards)]


@contextlib.contextmanager
def gpu_node(folder, kernel, *qemu_args):
    # Without ACPI hot-plug the switches' own PCIe hot-plug works, as on a real board.
    hardware = ["-global", "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"]
    hardware += ["-smbios", "type=1,serial=SN7Q41XK20,uuid=6f1c0a52-93be-4d17-8c44-5be07d29a3f1"]
    hardware += [word for rail in RAILS for word in rail.qemu_args()]
    modules = MODULES if kernel == "newest" else ["crc32_generic", *MODULES]  # rxe once needed it
    with Guest(folder, kernel=kernel, modules=modules, qemu_args=[*hardware, *qemu_args]) as guest:
        # Both ends of every connection are in this one kernel.
        guest.run("cd /proc/sys/net/ipv4/conf/all; echo 1 >accept_local; echo 1 >arp_ignore")
        guest.run("".join(rail.bring_up() for rail in RAILS))
        for rail in RAILS:
            guest.eventually(f"grep -q ACTIVE /sys/class/infiniband/{rail.ibdev}/ports/1/state")
        yield guest
