"""The measures. Each yields rows, and leaves no container behind."""

import contextlib
import re
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial

from tests.benchmark.lab import Lab, Probe, Served, seconds
from tests.benchmark.peers import enroot_hook, lxcfs_file
from tests.benchmark.table import Row, in_turns
from tests.support.mounted import run_argv
from tests.support.needs import need_tool
from tests.support.sandbox import VSYSFS
from vsysfs.host.sim.named import h100

#: Every view of the simulated host serves this file, and reads it afresh.
_SERVED_FILE = "/sys/class/infiniband_verbs/abi_version"


@dataclass(frozen=True)
class Run:
    lab: Lab
    node: Served  # the simulated H100 node
    rounds: int
    views: int
    vfs: int


def _programs():
    return {"lstopo": need_tool("lstopo-no-graphics"), "lspci": need_tool("lspci")}


def start(run):
    lab, node, rounds = run.lab, run.node, 2 * run.rounds
    wired, bare = (partial(lab.time_runc, hooks, node.nodes()) for hooks in (node.hooks, {}))
    yield in_turns("A container's start", wired, "No hook", bare, rounds)
    if enroot := enroot_hook(lab.sandbox, node.host):
        yield in_turns(
            "What the hook adds to that", node.time_hooks, "enroot's `99-mellanox.sh`", enroot, rounds
        )
    with node.view() as view, lab.probe() as plain:
        yield Row("Mounts that a view adds", [_mounts(view) - _mounts(plain)], unit="")
    with Probe(lab.sandbox, [lab.program]) as probe:
        job = partial(probe.ask, "run", 1, *run_argv(lab.sandbox, "gpus: all, rdma: all"), "true")
        python = partial(probe.ask, "run", 3, sys.executable, "-I", "-S", "-c", "pass")
        yield in_turns("`vsysfs run POLICY -- true`", job, "Python's start", python, run.rounds)


def _mounts(probe):
    """Counts a container's mounts, less those that only put the simulated host in place."""
    lines = probe.container.sh("cat /proc/self/mountinfo").splitlines()
    return sum(
        "fuse.vsysfs" in line or not re.search(r" /sys/(kernel/)?[^/ ]+ r[ow]", line) for line in lines
    )


def discovery(run):
    def in_a_new_view(*job):
        with run.node.view() as view:
            return view.ask(*job)

    with run.lab.plain(run.node.host) as plain:
        for what, new_view in (("2 GPUs", run.node.view), ("all 8 rails", run.node.view_of_all_rails)):
            with new_view() as view:
                for name, program in _programs().items():
                    ours, theirs = (partial(probe.ask, "run", 3, program) for probe in (view, plain))
                    yield in_turns(f"`{name}` with {what}", ours, "No view", theirs, run.rounds)
        ours, theirs = (partial(ask, "run", 1, _programs()["lstopo"]) for ask in (in_a_new_view, plain.ask))
        yield in_turns("The first `lstopo` in a new view", ours, "No view", theirs, run.rounds)


def reads(run):
    with lxcfs_file(run.lab.sandbox) as online:
        if online:
            with run.node.view(binds=[f"{online}:/tmp/online"]) as view:
                ours, theirs = (
                    partial(view.ask, "read", 500, path) for path in (_SERVED_FILE, "/tmp/online")
                )
                yield in_turns("Reading a file that the daemon serves", ours, "lxcfs", theirs, run.rounds)


def many(run):
    """On a daemon of its own, which has done nothing else."""
    sandbox = run.lab.sandbox
    with Served(run.lab, run.node.host) as node, contextlib.ExitStack() as stack:
        idle = node.mebibytes()
        yield Row("Memory of the idle daemon", [idle], unit="MiB")
        for number in range(run.views):
            view = node.view(number)
            stack.callback(view.container.remove)
            for program in (*_programs().values(), need_tool("ibv_devices"), need_tool("ibstat")):
                view.ask("run", 1, program)
            if number < run.views - 1:
                view.leave()
        stack.callback(view.leave)
        yield Row("Memory for each view", [(node.mebibytes() - idle) / run.views], unit="MiB")

        def pause():
            worker = node.daemon.status()["pid"]
            _wait_until_idle(node)
            view.ask("pause", 1, _SERVED_FILE)
            sandbox.kill(worker, signal.SIGKILL)
            node.daemon.status()
            _wait_until_idle(node)
            return view.ask()

        usage = partial(seconds, lambda: sandbox.run([VSYSFS, "--help"]))
        yield in_turns("The pause after a crash", pause, "`vsysfs --help`", usage, min(run.rounds, 5))


def _wait_until_idle(node):
    """A new worker goes over all that the kernel has cached, and may keep a reader waiting then too."""
    before = -1
    while node.cpu_seconds() - before > 0.25:
        before = node.cpu_seconds()
        time.sleep(0.5)


def growth(run):
    def container_start(served):
        served.make_nodes()
        return run.lab.time_runc(served.hooks, served.nodes())

    with Served(run.lab, run.lab.simulate(h100(vfs=run.vfs))) as crowded:
        ours, theirs = (partial(container_start, served) for served in (crowded, run.node))
        yield in_turns("A start with ten times the PCI functions", ours, "The usual host", theirs, run.rounds)
