"""Lets NVIDIA's released nvidia-smi, NVML and libcuda run on a simulated host, over driver.c.

The programs are real, and so is all that they read in /sys, /proc and /dev. What the kernel's driver would
tell them comes from a table of the host's GPUs. Every GPU is a Hopper, and none can hold a CUDA context.
"""

import functools
import platform
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.needs import SYSTEM_PATH, lab_dir, need, need_tool
from tests.support.sandbox import BIN

#: The releases of the driver that .ci/setup-nvidia brings, as parameters of a test.
RELEASES = ["550", *(pytest.param(name, marks=pytest.mark.on_request) for name in ("535", "newest"))]


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver on one simulated host."""

    programs: Path  # the folder of NVIDIA's own files
    stand_in: Path  # the library that answers their ioctls
    table: Path

    def variables(self, *first_libraries):
        """The environment in which a command finds NVIDIA's programs, and they find the stand-in."""
        (nvml,) = self.programs.glob("libnvidia-ml.so.*.*")
        return {
            "PATH": f"{self.programs}:{BIN}:{SYSTEM_PATH}",
            "LD_LIBRARY_PATH": ":".join(map(str, (*first_libraries, self.programs))),
            "LD_PRELOAD": str(self.stand_in),
            "STANDIN_GPUS": str(self.table),
            "STANDIN_VERSION": nvml.name.partition(".so.")[2],
        }


def driver_for(sandbox, host, inventory, wiring, release="550"):
    """Return the driver of the host in the folder `host`. `wiring` is one of wiring.py's functions."""
    need(platform.machine() == "x86_64", "the stand-in for NVIDIA's driver is for x86-64")
    need(not Path("/proc/driver/nvidia").exists(), "this machine has NVIDIA's real driver")
    programs = lab_dir() / "nvidia" / release
    need(
        programs.is_dir(), f"{programs} is missing: run .ci/setup-nvidia, with --all for the tests on request"
    )
    folder = Path(tempfile.mkdtemp(prefix="driver-", dir=sandbox.folder))
    folder.chmod(0o755)
    driver = Driver(programs, folder / "driver.so", folder / "gpus")
    driver.stand_in.write_bytes(_compiled_stand_in())
    # The driver lists its GPUs in the order in which it found them.
    gpus = sorted((gpu for gpu in inventory.gpus if gpu.minor is not None), key=lambda gpu: gpu.minor)
    driver.table.write_text("".join(_row(Path(host), gpu, wiring(inventory, gpu.index)) for gpu in gpus))
    for file in folder.iterdir():
        file.chmod(0o644)
    return driver


@functools.cache
def _compiled_stand_in():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("driver.c"), Path(folder, "driver.so")
        subprocess.run(
            [need_tool("gcc"), "-O1", "-Wall", "-shared", "-fPIC", "-o", library, source], check=True
        )
        return library.read_bytes()


def _row(host, gpu, nvlink_ends):
    status = host / "proc" / gpu.proc_folder / "numa_status"
    memory_node = status.read_text().split()[1] if status.exists() else -1
    ends = ",".join(nvlink_ends) or "-"
    return f"{gpu.address} {gpu.minor} {gpu.function.device:x} {memory_node} {gpu.uuid} {ends} {gpu.model}\n"
