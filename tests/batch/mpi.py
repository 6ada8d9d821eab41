"""Two ranks of Open MPI that can reach each other only by reading each other's memory."""

import subprocess
from pathlib import Path

from tests.support.needs import need_tool

_SETTINGS = {"pml": "ob1", "btl": "self,vader", "btl_vader_single_copy_mechanism": "cma"}
ONLY_SHARED_MEMORY = {f"OMPI_MCA_{name}": value for name, value in _SETTINGS.items()}


def build_ring(folder):
    source = Path(__file__).with_name("ring.c")
    subprocess.run([need_tool("mpicc"), "-o", folder / "ring", source], check=True, umask=0o022)
    return folder / "ring"


def check_ring(result):
    assert sorted(result.stdout.splitlines()) == ["rank 0 got 1048576", "rank 1 got 1048576"]
    assert result.stderr == ""  # where it would say that it fell back to copying twice
