"""Lists the folders that a capture enters and the files that it reads.

No other file is read, because an unknown attribute may talk to hardware, or name the machine's owner.
"""

import re

from vsysfs.host.kinds import KINDS
from vsysfs.host.kinds.amd import KFD_PROCESSES
from vsysfs.host.pci import ADDRESS


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


#: Folders of /sys whose folders and links are all saved. The others that hold these are saved empty.
ENTERED = _any_of(
    "(block|bus|class|dev|devices|module)(/.*)?",
    "kernel(/mm)?",
    "(kernel/)?memory_peers(/.*)?",
    "kernel/(iommu_groups|irq|pci_switch_link|mm/(hugepages|memory_peers|transparent_hugepage))(/.*)?",
)
#: These are saved as empty folders, because a runtime mounts cgroupfs there.
MOUNT_POINTS = ("fs/cgroup",)
#: These folders are left out. There are many of them, and they say nothing about devices.
SKIPPED = _any_of(
    "devices/.+/(power|queues|mq|cpuidle|thermal_throttle|hotplug)",
    r"devices/system/(memory/memory\d+|machinecheck|clockevents)",
    "module/[^/]+/(notes|sections)",
    f"{KFD_PROCESSES}/[^/]+",
)

_FUNCTION = rf"(devices/.*|bus/pci/devices)/{ADDRESS.pattern}"
_IBDEV = "devices/.*/infiniband/[^/]+"
_PORT = rf"{_IBDEV}/ports/\d+"
_NETDEV = "devices/.*/net/[^/]+"
_DISK = r"devices/.*/(block/[^/]+|nvme\d+n\d+)(/[^/]+)?"
_CPU = r"devices/system/cpu/cpu\d+"

#: Reading these resumes a function from run-time suspend.
WAKING = _any_of(
    f"{_FUNCTION}/(config|(current|max)_link_(speed|width)|(secondary|subordinate)_bus_number)",
)
#: These are saved as 0. Reading one sends a query to the adapter's firmware, and its value is stale at once.
COUNTERS = _any_of(
    rf"({_IBDEV}|{_PORT})/(counters|counters_ext|hw_counters|cm_[rt]x_\w+)/[^/]+",
    f"{_NETDEV}/statistics/[^/]+",
)
READ = _any_of(
    WAKING.pattern,
    "devices/.*/(dev|numa_node|sfnum)",
    f"{_FUNCTION}/(class|(subsystem_)?(vendor|device)|revision|modalias|irq|resource|local_cpu(s|list)|uevent)",
    rf"{_FUNCTION}/(sriov_(numvfs|totalvfs|offset|stride|vf_device)|msi_irqs/\d+)",
    "devices/.*/pci_bus/[^/]+/cpu(list)?affinity",
    "bus/pci/slots/[^/]+/address",
    f"{_NETDEV}/(address|addr_len|type|dev_id|dev_port|ifindex|iflink|flags|mtu|operstate|carrier|speed)",
    f"{_NETDEV}/(parent|pkey|mode|phys_port_name|bonding/(mode|slaves))",
    r"devices/.*/(infiniband\w*|net|drm|accel|kfd|misc|mem|nvme|pci_bus)/[^/]+/uevent",
    r"devices/.*/nvme/nvme\d+/(model|serial|firmware_rev)",
    f"{_DISK}/(uevent|size|ro|removable|partition|start|queue/(hw_sector_size|logical_block_size|rotational))",
    "devices/system/cpu/(online|offline|possible|present|kernel_max)",
    f"{_CPU}/(online|cpu_capacity|topology/(?!ppin$)[^/]+)",
    rf"{_CPU}/cache/index\d+/(id|level|type|size|shared_cpu_(map|list)|coherency_line_size|number_of_sets)",
    rf"{_CPU}/cache/index\d+/(ways_of_associativity|physical_line_partition)",
    r"devices/system/cpu/(cpu\d+/cpufreq|cpufreq/policy\d+)/(cpuinfo_m(ax|in)_freq|base_frequency)",
    r"devices/system/node/(online|possible|has_\w+|node\d+/(cpumap|cpulist|distance|meminfo))",
    "devices/system/memory/block_size_bytes",
    r"(devices/system/node/node\d+|kernel/mm)/hugepages/[^/]+/(nr|free)_hugepages",
    "kernel/mm/transparent_hugepage/(enabled|hpage_pmd_size)",
    r"kernel/irq/\d+/(actions|chip_name|type)",
    "devices/virtual/dmi/id/((sys|board|bios)_vendor|(product|board)_name|bios_(version|date))",
    "module/[^/]+/(initstate|version|refcnt)",
    *(pattern for kind in KINDS for pattern in kind.sys_files),
)
#: The lines of a `uevent` that are saved. Others hold partition labels and the like.
UEVENT_LINE = re.compile(
    rb"(MAJOR|MINOR|DEV(NAME|TYPE|MODE)|DRIVER|PCI_\w+|MODALIAS|INTERFACE|IFINDEX|NAME)="
)

#: The files of /proc that are saved. A `*` stands for every name in a folder.
PROC_FILES = ("cpuinfo", "devices", "meminfo", *(glob for kind in KINDS for glob in kind.proc_files))
DEV_FOLDERS = ("", *(folder for kind in KINDS for folder in kind.dev_folders))
DEV_NODE = _any_of(".+/.+", *(pattern for kind in KINDS for pattern in kind.dev_names))
