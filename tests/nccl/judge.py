"""Runs NVIDIA's released NCCL with no GPU, in views of a simulated host and on the whole of it.

NCCL's own code reads /sys, builds its topology, searches graphs, picks adapters, decides on GPUDirect RDMA
and connects two nodes of the same shape. NVML is NVIDIA's too, over the stand-in for its
driver in tests/nvidia. CUDA and the adapters' driver are the doubles in doubles/.

No data moves, and NVLink wiring is a test's word. docs/tested.md lists what else this cannot judge.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.nccl.outcome import read_outcome
from tests.nccl.ranks import DEADLINE_SECONDS
from tests.nvidia.driver import Driver
from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.mounted import on_host, run_argv
from tests.support.nvidia import toolkit_hook
from tests.support.oci import Runtime
from tests.support.policies import Machine
from tests.support.sandbox import Sandbox
from vsysfs.policy.selection.grants import nodes_of
from vsysfs.verify.programs.nccl import LOGGING

RANKS = Path(__file__).with_name("ranks.py")
VARIABLES = {
    **LOGGING,
    "NCCL_SOCKET_IFNAME": "=lo",
    # These need more of CUDA than the double has.
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    # These only cost time and memory.
    "NCCL_RAS_ENABLE": "0",
    "NCCL_BUFFSIZE": "65536",
    "NCCL_WORK_FIFO_DEPTH": "1024",
}


@dataclass(frozen=True)
class GpuNode:
    """A simulated host, with NVIDIA's driver."""

    machine: Machine
    driver: Driver


@dataclass(frozen=True)
class Judge:
    """Runs jobs on `node`, and returns the `Outcome` of each. `keys` are those of a view in a policy."""

    sandbox: Sandbox
    library: Path
    doubles: Path
    node: GpuNode

    def in_view(self, keys, top="", **variables):
        """One task, with a rank for each of the view's GPUs. `top` is for the policy's top level."""
        return self.in_views([(keys, self._gpus_of(keys, top))], top, **variables)

    def in_views(self, tasks, top="", launcher=(), **variables):
        """Several tasks on a node, each in a view of its own. A task is its keys and its ranks' GPUs."""
        host = self.node.machine.host.folder
        runs = [
            ([*launcher, *run_argv(self.sandbox, keys, host=host, top=top)], gpus) for keys, gpus in tasks
        ]
        return self._run(runs, variables)

    def in_container(self, keys, policy):
        """As `in_view`, but in a container that is granted the devices of `keys`, under a daemon's policy."""
        machine = self.node.machine
        granted = nodes_of(machine.view(keys), machine.inventory)
        nodes = [f"/dev/{node.path}" for node in granted if not node.path.startswith("nvidia")]
        folders = ["/usr", "/lib", "/lib64", "/etc", "/dev/shm", sys.prefix, sys.base_prefix, RANKS.parent]
        folders += [self.library.parent, self.doubles, self.node.driver.programs, self.sandbox.folder]
        hooks = vsysfs_hooks() | {"prestart": [toolkit_hook(f"{machine.host.folder}/proc/driver")]}
        gpus = self._gpus_of(keys)
        with (
            Daemon(self.sandbox, host=machine.host.folder, policy=policy),
            Runtime(self.sandbox, hooks=hooks) as runc,
        ):
            binds = list(dict.fromkeys(map(str, folders)))
            env = {"NVIDIA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
            container = runc.start(devices=nodes, binds=binds, env=env)
            return self._run([([*runc.argv, "exec", container.id], gpus)], {})

    def on_whole_host(self, keys, **variables):
        """As `in_view`, but with no vsysfs: only NCCL_IB_HCA keeps NCCL to the view's ports."""
        machine = self.node.machine
        adapters = machine.inventory.adapter_by_key
        ports = ",".join(f"{adapters[key].name}:{number}" for key, number in sorted(machine.view(keys).ports))
        task = on_host(machine.host.folder), self._gpus_of(keys)
        return self._run([task], variables | {"NCCL_IB_HCA": f"={ports or 'none'}"})

    def in_plain_containers(self, gpus, ports):
        """A task for each GPU, with no vsysfs. It has the whole /sys, and can open only that GPU's node."""
        machine, tasks = self.node.machine, []
        for own in gpus:
            others = [f"/dev/{gpu.node.path}" for gpu in machine.inventory.gpus if gpu.index != own]
            close = "".join(f"mount --bind -o nodev {node} {node}; " for node in others)
            tasks.append(([*on_host(machine.host.folder), "sh", "-ec", f'{close} exec "$@"', "sh"], [own]))
        return self._run(tasks, {"NCCL_IB_HCA": "=" + ",".join(ports)})

    def left_alone(self, gpus, **variables):
        """With no vsysfs and no NCCL_IB_HCA, so that NCCL chooses among all of the host's ports."""
        return self._run([(on_host(self.node.machine.host.folder), gpus)], variables)

    def _gpus_of(self, keys, top=""):
        assigned = self.node.machine.view(keys, top).gpus
        return [gpu.index for gpu in self.node.machine.inventory.gpus if gpu.address in assigned]

    def _run(self, tasks, variables):
        """A task is what goes before its command, and its ranks' GPUs."""
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self.sandbox.folder))
        gpus = [index for _, own in tasks for index in own]
        addresses = [gpu.address for gpu in self.node.machine.inventory.gpus]
        job = {
            "library": str(self.library),
            "gpus": [addresses[index] for index in gpus],
            "tasks": [[addresses[index] for index in own] for _, own in tasks],
        }
        (folder / "job.json").write_text(json.dumps(job))
        paths = self.node.driver.variables(self.doubles) | {"NCCL_TOPO_DUMP_FILE": folder / "topology.xml"}
        env = ["env", *(f"{name}={value}" for name, value in (VARIABLES | paths | variables).items())]
        processes = [
            self.sandbox.popen(
                [*prefix, *env, sys.executable, "-I", RANKS, folder, number], stdout=subprocess.DEVNULL
            )
            for number, (prefix, _) in enumerate(tasks)
        ]
        return read_outcome(folder, gpus, {process.wait(DEADLINE_SECONDS + 10) for process in processes})
