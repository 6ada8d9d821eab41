"""The measures. Each yields rows, and leaves no container behind."""

import contextlib
import signal
import sys
import time
from dataclasses import dataclass, replace
from functools import partial

from tests.benchmark.lab import Lab, Probe, Served, h100_with_drives, seconds
from tests.benchmark.table import Row, ratio
from tests.containers.rig import LiveFunctions
from tests.support.mounted import run_argv
from tests.support.needs import need, need_tool
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.host.sim.named import h100

_METRICS = "127.0.0.1:9479"  # in the sandbox's own network
BARE_PYTHON = ("run", 3, sys.executable, "-I", "-S", "-c", "pass")


@dataclass(frozen=True)
class Run:
    lab: Lab
    node: Served  # the simulated H100 node
    rounds: int
    views: int


def _programs():
    return {"lstopo": need_tool("lstopo-no-graphics"), "lspci": need_tool("lspci")}


def _compare(run, title, most, ours, theirs, *job):
    for probe in (ours, theirs):
        probe.ask(*job)
    return ratio(title, most, run.rounds, lambda: ours.ask(*job), lambda: theirs.ask(*job))


def _live_gpu_host(run, *options):
    """This machine, with one function taken for a GPU. With nothing to hide it would get no cover."""
    return Served(run.lab, None, *options, policy=LiveFunctions(run.lab.sandbox).policy)


def paths(run):
    """Against real sysfs, and against the simulated host's files, which are on tmpfs."""
    with _live_gpu_host(run) as live, live.view() as view, run.lab.probe() as plain:
        shown = view.container.ls("/sys/bus/pci/devices")
        need(shown, "this machine has no PCI function")
        for call in ("stat", "realpath"):
            job = (call, 5000, f"/sys/bus/pci/devices/{max(shown)}")
            yield _compare(run, f"`{call}` of a device, this machine", 1.2, view, plain, *job)
    with run.node.view() as view, run.lab.plain(run.node.host) as plain:
        for what, path in (
            ("a device", f"/sys/bus/pci/devices/{run.node.inventory.gpus[0].address}"),
            ("`mlx5_0/device`", "/sys/class/infiniband/mlx5_0/device"),
        ):
            for call in ("stat", "realpath"):
                yield _compare(run, f"`{call}` of {what}, simulated host", 1.2, view, plain, call, 5000, path)


def identity(run):
    sandbox, online = run.lab.sandbox, "/run/lxcfs-mount/sys/devices/system/cpu/online"
    sandbox.sh("mkdir -p /run/lxcfs-mount")
    with (sandbox.folder / "lxcfs.log").open("w") as log:
        lxcfs = sandbox.popen([need_tool("lxcfs"), "-f", "/run/lxcfs-mount"], stdout=log, stderr=log)
    wait_for(sandbox.path(online).exists, "lxcfs to start")
    with run.node.view(binds=[f"{online}:/tmp/online"]) as view:
        vendor = "/sys/class/infiniband/mlx5_0/device/vendor"
        ours, theirs = (lambda path=path: view.ask("read", 1000, path) for path in (vendor, "/tmp/online"))
        ours(), theirs()
        yield ratio("Open, read and close of an identity file", 0.8, run.rounds, ours, theirs)
    lxcfs.terminate()
    lxcfs.wait()


def bypass(run):
    def requests():
        page = run.lab.sandbox.sh(f"busybox wget -qO- http://{_METRICS}/metrics")
        return float(page.split("\nvsysfs_requests_total ")[1].split()[0])

    with _live_gpu_host(run, "--metrics", _METRICS) as live, live.view() as view:
        before = requests()
        files = [view.ask("walk", 1, folder) for folder in ("/sys/devices/system", "/sys/fs/cgroup")]
        after = requests()
        view.ask("walk", 1, "/sys/bus/pci")
        assert all(files) and requests() > after, "the count does not work"
        yield Row(
            f"Requests for {sum(files):.0f} files in devices/system, fs/cgroup", [after - before], 0, ""
        )


def warm(run, where, view, plain, most=1.1):
    for name, program in _programs().items():
        yield _compare(run, f"`{name}`, {where}", most, view, plain, "run", 3, program)


def _warm_and_cold(run, where, new_view, plain):
    def in_a_new_view(program):
        with new_view() as view:
            return view.ask("run", 1, program)

    with new_view() as view, plain:
        yield from warm(run, where, view, plain)
        for name, program in _programs().items():
            ours, theirs = partial(in_a_new_view, program), partial(plain.ask, "run", 1, program)
            yield ratio(f"`{name}`, {where}, cold", 2, run.rounds, ours, theirs)


def _two_gpus(run, node, name):
    node.make_nodes()
    lab, host = run.lab, node.host
    yield from _warm_and_cold(run, f"{name}, container", node.view, lab.plain(host))
    yield from _warm_and_cold(run, f"{name}, `run`", partial(lab.job, host), lab.plain_job(host))


def programs(run):
    yield from _two_gpus(run, run.node, "h100")


def drives(run):
    with Served(run.lab, run.lab.simulate(h100_with_drives())) as node:
        yield from _two_gpus(run, node, "drives")


def rails(run):
    with run.node.view_of_all_rails() as view, run.lab.plain(run.node.host) as plain:
        yield from warm(run, "all GPUs and rails", view, plain, 1.15)


def port(run):
    with run.node.view() as view, run.lab.plain(run.node.host) as plain:
        for what, folder, count in (("GIDs", "gids", 20), ("counters", "counters", 400)):
            job = ("readall", count, f"/sys/class/infiniband/mlx5_0/ports/1/{folder}")
            yield _compare(run, f"Reading all of a port's {what}", 1.2, view, plain, *job)


def together(run):
    def times(probes, program):
        for probe in probes:
            probe.send("run", 3, program)
        return [probe.result() for probe in probes]

    with contextlib.ExitStack() as stack:
        views = [stack.enter_context(run.node.view(number)) for number in range(8)]
        plain = [stack.enter_context(run.lab.plain(run.node.host)) for _ in views]
        unfairness = []

        def slowdown(probes, program):
            each = times(probes, program)
            if probes is views:
                unfairness.append(max(each) / min(each))
            return max(each) / times(probes[:1], program)[0]

        for name, program in _programs().items():
            times([*views, *plain], program)
            ours, theirs = (partial(slowdown, probes, program) for probes in (views, plain))
            row = ratio(f"`{name}` in 8 views at once", 1.5, run.rounds, ours, theirs)
            yield replace(row, times=())  # they are slowdowns
        yield Row("The slowest of the 8 against the fastest", unfairness, 2)


def hooks(run):
    with run.lab.probe(binds=sorted({sys.prefix, sys.base_prefix} - {"/usr"})) as plain:
        run.node.time_hooks(), plain.ask(*BARE_PYTHON)
        title = "What the hook adds to `runc run`"
        yield ratio(title, 4, 3 * run.rounds, run.node.time_hooks, partial(plain.ask, *BARE_PYTHON))


def start(run):
    with Probe(run.lab.sandbox, [run.lab.program]) as probe:
        job = ("run", 1, *run_argv(run.lab.sandbox, "gpus: all, rdma: all"), "true")
        ours, theirs = (partial(probe.ask, *words) for words in (job, BARE_PYTHON))
        ours(), theirs()
        yield ratio("`vsysfs run POLICY -- true`, this machine", 30, run.rounds, ours, theirs)


def large(run):
    folder = run.lab.simulate(h100(vfs=1000))
    with loaded_host(str(folder)) as big, loaded_host(str(run.node.host)) as usual:
        ours, theirs = (lambda host=host: seconds(lambda: scan(host)) for host in (big, usual))
        yield ratio("Scan with 1,000 VFs", 12, run.rounds, ours, theirs)

    def attach(served):
        served.make_nodes()
        return served.time_hooks()

    with Served(run.lab, folder) as crowded:
        ours, theirs = (lambda served=served: attach(served) for served in (crowded, run.node))
        ours()
        yield ratio("The hook with 1,000 VFs", 2, 3 * run.rounds, ours, theirs)


def many(run):
    """On a daemon of its own, which has done nothing else."""
    sandbox = run.lab.sandbox
    with Served(run.lab, run.node.host) as node, contextlib.ExitStack() as stack:
        idle = node.mebibytes()
        yield Row("Memory, idle", [idle], 80, " MiB")
        for number in range(run.views):
            view = node.view(number)
            stack.callback(view.container.remove)
            for program in (*_programs().values(), need_tool("ibv_devices"), need_tool("ibstat")):
                view.ask("run", 1, program)
            if number < run.views - 1:
                view.leave()
        stack.callback(view.leave)
        yield Row(f"Memory for each of {run.views} views", [(node.mebibytes() - idle) / run.views], 1, " MiB")

        def percent_of_a_core():
            before = node.cpu_seconds()
            waited = seconds(lambda: time.sleep(4))  # twice the period of its chores
            return 100 * (node.cpu_seconds() - before) / waited

        few = min(run.rounds, 5)
        yield Row(f"CPU, idle with {run.views} views", [percent_of_a_core() for _ in range(few)], 0.5, "%")

        def pause():
            worker = node.daemon.status()["pid"]
            _wait_until_idle(node)
            view.ask(
                "pause",
                1,
                f"/sys/class/infiniband/{min(view.container.ls('/sys/class/infiniband'))}/node_guid",
            )
            sandbox.kill(worker, signal.SIGKILL)
            node.daemon.status()
            _wait_until_idle(node)
            return view.ask()

        title = f"Pause after `kill -9` with {run.views} views"
        yield ratio(title, 3, few, pause, lambda: seconds(lambda: sandbox.run([VSYSFS, "--help"])))


def _wait_until_idle(node):
    """A new worker goes over all that the kernel has cached, and may keep a reader waiting then too."""
    before = -1
    while node.cpu_seconds() - before > 0.25:
        before = node.cpu_seconds()
        time.sleep(0.5)
