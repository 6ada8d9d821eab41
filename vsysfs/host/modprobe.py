"""Runs nvidia-modprobe before a job enters its view, to make the device nodes that are missing."""

import shutil
import subprocess

from vsysfs.base.nodes import NVIDIA_CTL_MINOR
from vsysfs.host.inventory import Inventory
from vsysfs.host.tree import Host


def make_nvidia_nodes(host: Host, inventory: Inventory) -> None:
    """Makes whichever nodes the GPUs need and /dev lacks, as after a boot.

    Other jobs' GPUs get theirs too, because only a GPU with a node counts in CUDA's numbers.
    CUDA runs the setuid nvidia-modprobe for that, but in a view's user namespace setuid does nothing. If it
    fails here too, it would have failed for the job, which reports that in its own way.
    """
    minors = [gpu.minor for gpu in inventory.gpus if gpu.minor is not None]
    program = shutil.which("nvidia-modprobe")
    if not (host.live and minors and program):
        return
    present = host.dev_nodes("")
    arguments = {f"nvidia{minor}": ["-c", str(minor)] for minor in minors}
    arguments |= {"nvidiactl": ["-c", str(NVIDIA_CTL_MINOR)], "nvidia-uvm": ["-u", "-c", "0"]}
    for name, words in arguments.items():
        if name not in present:
            subprocess.run([program, *words], stdin=subprocess.DEVNULL, capture_output=True, check=False)
