"""The benchmark runs. Its times are not judged here."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.needs import need_root, need_tool


def test_a_short_run_prints_the_rows_of_the_docs(tmp_path):
    need_root()
    for tool in ("gcc", "runc", "busybox", "lxcfs", "lstopo-no-graphics", "lspci", "ibstat", "ibv_devices"):
        need_tool(tool)
    checkout = Path(__file__).parents[2]
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.benchmark", "--rounds=1", "--views=2", "--vfs=16"],
        cwd=checkout,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        text=True,
    )

    def rows(text):
        table = text[text.index("| Measure") :].partition("\n\n")[0]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]

    documented = rows((checkout / "docs/performance.md").read_text())
    wanted = [row for row in documented if "enroot" not in row[2] or shutil.which("enroot")]
    assert [(row[0], row[2]) for row in rows(output)] == [(row[0], row[2]) for row in wanted]
