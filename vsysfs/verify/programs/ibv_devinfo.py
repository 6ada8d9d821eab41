"""rdma-core's ibv_devinfo: each adapter that opens, with its limits, ports and GIDs."""

import re

from vsysfs.verify.program import Facts, Job, Question, Run, installed, output_of

_COUNTERS = ("bad_pkey_cntr", "qkey_viol_cntr")


def ask(run: Run, job: Job) -> Facts:
    facts, adapter, port = {}, "", ""
    for key, value in re.findall(
        r"(?m)^\t*([^:\n]+):\t+(\S.*)$", output_of(run, installed("ibv_devinfo"), "-v")
    ):
        if key == "hca_id":
            adapter, port = value, ""
        elif key == "port":
            port = f" of port {value}"
        elif key not in _COUNTERS:
            facts[Question(key.replace(" ", "") + port, (adapter,))] = value
    return facts
