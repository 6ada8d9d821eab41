"""Where the GPUs' NVLinks end. The driver tells that and /sys does not, so each test names one of these.

Each takes a host's inventory and a GPU's index, and returns addresses, whether or not a view shows them.
"""

GPUS_PER_BOARD, MOST_SWITCHES_PER_BOARD = 8, 6
OFF_THE_BUS = "ffffffff:ffff:ffff"  # the driver's answer for a switch that has no PCI address


def to_switches(inventory, index):
    """To the NVSwitches of the GPU's board."""
    first = index // GPUS_PER_BOARD * MOST_SWITCHES_PER_BOARD
    return [switch.address for switch in inventory.nvswitches[first : first + MOST_SWITCHES_PER_BOARD]]


def to_switches_off_the_bus(inventory, index):
    """As on an HGX B200, or in a guest that was not given the switches."""
    return [OFF_THE_BUS]


def in_pairs(inventory, index):
    """PCIe cards with bridges: GPU 0 to 1, 2 to 3, and so on."""
    return [inventory.gpus[index ^ 1].address]


def no_links(inventory, index):
    return []
