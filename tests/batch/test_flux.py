"""Jobs of an ordinary user under real Flux, which has no package. They run if `flux` is in PATH."""

import json
import shutil
import socket
from pathlib import Path

import pytest

from tests.support.needs import SYSTEM_PATH
from tests.support.sandbox import VSYSFS

pytestmark = pytest.mark.on_request

REPORT = "echo $(ls /sys/class/infiniband | head -n 3) /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"


def test_jobs_see_the_gpus_that_flux_gave_them(sandbox, h100, h100_inventory):
    if not (flux := shutil.which("flux")):
        pytest.skip("flux is not in PATH")
    sandbox.make_nodes(h100_inventory)
    wrapper = f'#!/bin/sh\nshift; exec {VSYSFS} run --host {h100} "$@"\n'
    sandbox.sh("mkdir /run/bin; cat >/run/bin/vsysfs; chmod 755 /run/bin/vsysfs", input=wrapper)
    node = {"hosts": socket.gethostname(), "cores": "0-7", "gpus": "0-7"}
    sandbox.path("/run/flux.json").write_text(json.dumps({"resource": {"noverify": True, "config": [node]}}))
    script = f"""
        flux submit --quiet --wait-event=start --gpus-per-task=2 sleep 600
        flux run -o cpu-affinity=off --gpus-per-task=2 vsysfs run policies/flux.yaml -- sh -c '{REPORT}'
        flux run -o cpu-affinity=off vsysfs run policies/flux.yaml -- sh -c '{REPORT}'
        flux alloc --quiet -n1 --cores-per-slot=2 --gpus-per-slot=2 examples/flux/job.sh sh -c '{REPORT}'
    """
    result = sandbox.run(
        [flux, "start", "--config-path=/run/flux.json", "sh", "-ec", script],
        user=True,
        cwd=Path(__file__).parents[2],
        env={"PATH": f"/run/bin:{SYSTEM_PATH}"},
        timeout=200,
    )
    two_gpus = "mlx5_2 mlx5_3 /dev/nvidia5 /dev/nvidia7 0,1"
    no_gpu = "mlx5_0 mlx5_1 mlx5_10 /dev/nvidia[0-9] -1"
    assert result.stdout.splitlines() == [two_gpus, no_gpu, two_gpus, two_gpus]
