"""The benchmark runs. Its times are not judged here."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.needs import need, need_root, need_tool


def test_a_short_run_prints_every_row_and_no_request_for_cpu_or_cgroup_files(tmp_path):
    need_root()
    for tool in ("gcc", "runc", "busybox", "lxcfs", "lstopo-no-graphics", "lspci", "ibstat", "ibv_devices"):
        need_tool(tool)
    need(any(Path("/sys/bus/pci/devices").glob("*")), "this machine has no PCI function")
    checkout = Path(__file__).parents[2]
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.benchmark", "--rounds=1", "--views=2"],
        cwd=checkout,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        text=True,
    )

    def rows(text):
        table = text[text.index("| Measure") :].partition("\n\n")[0]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]

    documented = rows((checkout / "docs/performance.md").read_text())
    assert [row[5] for row in rows(output)] == [row[5] for row in documented]  # the targets
    assert [row[3] for row in rows(output) if row[0].startswith("Requests")] == ["0"]
