"""A node with running containers, and the faults and everyday events that the chaos test deals it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from tests.daemon.node import Inner, as_root_in, finish_reader, frozen
from tests.support.mounted import processes
from tests.support.wait import wait_for
from vsysfs.base.channel import readable
from vsysfs.base.progress import SPARE_DESCRIPTORS

#: docs/operating.md promises this, from the end of a fault until all is well again.
RECOVERY_SECONDS = 30
FOLDER = "/run/vsysfs"
POLICY = "version: 1\ntopology: topology.xml\nviews: [{name: NAME, match: {}}]\n"
REFUSING_POLICY = POLICY.replace("[", "[{name: typo, match: {annotations: {typo: x}}, rdma: [mlx5_99]}, ")
TOPOLOGY = '<system><cpu numaid="0"><pci busid="0000:44:00.0" class="0x030200"/></cpu></system>'
STUCK_FILE = "sys/class/infiniband_mad/abi_version"  # the daemon serves it

# Only a process in the sandbox may ask the daemon, and one that stays is quicker than a new one each time.
_AGENT = """
import json, sys, urllib.request
from pathlib import Path
from vsysfs.report.doctor.service import check_service
from vsysfs.report.status import daemon_status

def status():
    return daemon_status(Path(sys.argv[1]), False)

def doctor():
    found = check_service(Path("/nonexistent"), sys.argv[1])
    return [finding.message for finding in found if finding.level == "error"]

def problems_metric():
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open("http://127.0.0.1:9479/metrics", timeout=5).read().decode()
    except OSError:
        return None
    return float(text.partition("\\nvsysfs_problems ")[2].split()[0])

for line in sys.stdin:
    print(json.dumps(globals()[line.strip()]()), flush=True)
"""


class Chaos:
    def __init__(self, node, installed, source, rng):
        self.node, self.sandbox, self.rng = node, node.sandbox, rng
        self.installed, self.source = installed, source
        self.topology, self.policy = self.sandbox.folder / "topology.xml", self.sandbox.folder / "policy.yaml"
        self.topology.write_text(TOPOLOGY)
        self.view_name = "first"
        self.policy.write_text(POLICY.replace("NAME", self.view_name))
        self.sandbox.sh(f"mkdir {FOLDER}; mount -t tmpfs -o size=8m,mode=700 small {FOLDER}")
        self._stuck = node.host / STUCK_FILE  # a FIFO stands for an attribute that is stuck in its driver
        self._stuck.unlink()
        os.mkfifo(self._stuck, 0o644)
        agent = self.sandbox.folder / "agent.py"
        agent.write_text(_AGENT)
        self._agent = self.sandbox.popen(
            [sys.executable, "-I", agent, FOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._options = ["--policy", self.policy, "--metrics", "9479"]
        self.daemon = self._serve()
        #: By rail. The first stays throughout, and has a reader and a container inside it.
        self.containers = {0: node.start(0)}
        self._inner = Inner(self.containers[0], "locked")
        self._reader = node.read_in(self.containers[0], 0, upgraded=True)
        self.rounds = self.started = 0
        self.recover()

    def _serve(self, *args):
        return self.node.serve(*self._options, *args, program=self.installed.vsysfs)

    # Checks

    def ask(self, question):
        print(question, file=self._agent.stdin, flush=True)
        return json.loads(self._agent.stdout.readline())

    def shows(self, text, *, healthy=False):
        """Assert that `status`, `doctor` and the metric all tell of a problem."""

        def status_that_has_it():
            status = self.ask("status")
            return any(text in problem for problem in status["problems"]) and status

        status = wait_for(status_that_has_it, lambda: f"{text!r} in {self.ask('status')}", 60)
        assert status["healthy"] == healthy, status
        assert any(text in message for message in self.ask("doctor"))
        assert wait_for(lambda: self.ask("problems_metric"), "the metric to count it") >= 1

    def shows_mended(self, text):
        """Likewise for a fault that the daemon has mended."""
        wait_for(lambda: any(text in problem for problem in self.ask("status")["problems"]), repr(text), 60)
        self.recover()
        self.shows(text, healthy=True)

    def recover(self):
        """Wait until the daemon is well and each container sees its own adapter. Return how long it took."""

        def is_well():
            self.status = self.ask("status")
            lasting = [problem for problem in self.status["problems"] if not problem.startswith("lately:")]
            return self.status["healthy"] and not lasting and self.ask("problems_metric") is not None

        start = time.monotonic()
        wait_for(is_well, lambda: f"the daemon to recover: {self.status}", RECOVERY_SECONDS)
        assert {view["id"] for view in self.status["views"]} == {c.id for c in self.containers.values()}
        for rail, container in self.containers.items():
            adapters = self.sandbox.path(f"/proc/{container.pid}/root/sys/class/infiniband")
            assert os.listdir(adapters) == [f"mlx5_{rail}"]
            assert (adapters / f"mlx5_{rail}/ports/1/state").read_text() == "4: ACTIVE\n"
        assert self._inner.adapters() == "mlx5_0"
        return time.monotonic() - start

    def check_reader(self):
        if self._reader.poll() is not None:
            self.finish()

    def finish(self):
        """Assert that the reader has met no wrong value, and no error either."""
        self.rounds += finish_reader(self._reader)

    # Everyday events

    def helpers(self, name):
        return [pid for pid, words in processes(self.sandbox).items() if name in words]

    def signal(self, pids, number):
        self.sandbox.sh(f"kill -{int(number)} {' '.join(map(str, pids))} || true")  # one may just have ended

    def kill_worker(self):
        self.signal(self.helpers("vsysfs.launch.worker"), signal.SIGKILL)

    def kill_mounter(self):
        self.signal(self.helpers("vsysfs.mounts.mounter"), signal.SIGKILL)

    def start_container(self):
        rail = self.rng.randrange(1, 4)
        if rail in self.containers:
            self.containers.pop(rail).remove()
        self.containers[rail] = self.node.start(rail)
        self.started += 1
        assert self.node.has_its_view(self.containers[rail], rail)

    def reload(self, policy=POLICY):
        self.view_name = f"v{self.rng.getrandbits(32)}"
        draft = self.policy.with_suffix(".new")
        draft.write_text(policy.replace("NAME", self.view_name))
        draft.replace(self.policy)
        before = self.daemon.log.count("reloaded the policy")
        self.signal([self.status["keeper_pid"]], signal.SIGHUP)
        wait_for(lambda: self.daemon.log.count("reloaded the policy") > before, "the reload")

    def start_under_the_policy(self):
        self.start_container()
        assert self.ask("status")["views"][-1]["view"] == self.view_name

    def restart(self):
        self.daemon.cli("restart")

    def upgrade(self):
        """Install other code. The daemon takes it up when it is told to, or when its worker dies."""
        self.installed.install(self.source)
        (self.installed.package / f"new{self.rng.getrandbits(32)}.py").touch()
        self.rng.choice([self.restart, self.kill_worker])()
        self.start_container()

    def take_over(self):
        old, self.daemon = self.daemon, self._serve("--take-over")
        wait_for(lambda: "a new daemon has taken over" in old.log, lambda: old.log + self.daemon.log, 60)
        assert old.stop() == 0

    def kill_everything(self):
        self._replace_daemon(lambda: self.node.kill_everything(self.daemon))

    def stop_and_start(self):
        self._replace_daemon(self.daemon.stop)

    def _replace_daemon(self, end):
        self.finish()  # its open files will be dead
        end()
        assert not self.ask("status")["healthy"]
        self.daemon = self._serve()
        self.recover()
        self._reader = self.node.read_in(self.containers[0], 0, upgraded=True)

    # Faults. Each is over when its method returns.

    def something_else(self):
        """Let another event fall into a fault."""
        self.rng.choice([self.kill_worker, self.start_container, self.restart, self.kill_mounter])()

    @contextmanager
    def stopped(self, pid):
        self.signal([pid], signal.SIGSTOP)
        yield
        self.signal([pid], signal.SIGCONT)

    def unmount_a_cover(self):
        self.start_container()
        rail = max(self.containers)  # not the reader's
        self.recover()
        self.sandbox.run([*as_root_in(self.containers[rail]), "umount", "-l", "/sys/class/infiniband"])
        self.shows_mended(f"{self.containers[rail].id}: its view was unmounted")

    def delete_topology(self):
        self.topology.unlink()
        self.kill_worker()
        self.start_under_the_policy()
        self.topology.write_text(TOPOLOGY)

    def delete_folder(self):
        with self.stopped(self.status["keeper_pid"]), self.stopped(self.status["pid"]):
            self.sandbox.sh(f"rm -r {FOLDER}/*")  # with no time for anyone to save a thing
            assert not self.ask("status")["healthy"]
            if self.rng.random() < 0.7:
                self.kill_worker()
        self.shows_mended("was deleted")
        self.start_under_the_policy()

    def fill_folder(self):
        self.sandbox.sh(f"cat /dev/zero >{FOLDER}/filler || true")
        self.reload()
        self.start_container()
        self.kill_worker()
        self.shows("it is full")
        self.start_under_the_policy()
        assert not any("old policy" in problem for problem in self.ask("status")["problems"])
        self.sandbox.sh(f"rm {FOLDER}/filler")

    def lack_descriptors(self):
        pid = self.status[self.rng.choice(["pid", "keeper_pid"])]
        limit = len(os.listdir(self.sandbox.path(f"/proc/{pid}/fd"))) + SPARE_DESCRIPTORS // 2
        usual = self.sandbox.sh(f"prlimit --pid {pid} --nofile --noheadings --output SOFT").strip()
        self.sandbox.sh(f"prlimit --pid {pid} --nofile={limit}:")
        self.shows(f"limit of {limit} descriptors")
        self.sandbox.sh(f"prlimit --pid {pid} --nofile={usual}:")

    def name_a_missing_device(self):
        self.reload(REFUSING_POLICY)
        self.something_else()
        self.shows("view 'typo' refuses its containers")
        self.reload()

    def block_the_policy(self):
        self.policy.unlink()
        os.mkfifo(self.policy)
        self.signal([self.status["keeper_pid"]], signal.SIGHUP)
        self.start_under_the_policy()
        self.shows("the old policy stays in force: reading", healthy=True)
        self.something_else()
        self.shows("the old policy stays in force: reading", healthy=True)
        self.reload()

    def restart_with_a_stuck_read(self):
        writer = os.open(self._stuck, os.O_RDWR)
        os.write(writer, b"7")
        cat = ["cat", f"/proc/{self.containers[0].pid}/root/{STUCK_FILE}"]
        reader = self.sandbox.popen(cat, stdout=subprocess.PIPE)
        wait_for(lambda: not readable(writer), "the worker to read the first byte")
        self.restart()
        self.recover()
        assert reader.poll() is None
        os.close(writer)
        while reader.poll() is None:  # a new worker has asked again, or is about to
            os.close(os.open(self._stuck, os.O_RDWR))
            with suppress(subprocess.TimeoutExpired):
                reader.wait(0.1)

    def stop_worker(self):
        with self.stopped(self.status["pid"]):
            status = self.ask("status")
            assert not status["healthy"] or status["pid"] != self.status["pid"]

    def stop_keeper(self):
        with self.stopped(self.status["keeper_pid"]):
            self.start_container()
            assert self.ask("problems_metric") is not None
            status = self.ask("status")
            assert not status["healthy"] and any("keeper is stopped" in text for text in status["problems"])
            assert self.ask("problems_metric") >= 1

    def stop_mounter(self):
        self.start_container()  # so that there is one
        self.signal(self.helpers("vsysfs.mounts.mounter"), signal.SIGSTOP)
        self.start_container()
        self.something_else()
        self.shows_mended("the mounter was stopped")

    def freeze_mounter(self):
        self.start_container()
        with frozen(self.sandbox, min(self.helpers("vsysfs.mounts.mounter"))):
            self.start_container()
        self.shows_mended("the mounter took no job")

    def stop_successor(self):
        worker = self.sandbox.path(f"/proc/{self.status['pid']}/cmdline")
        argv = [self.installed.vsysfs, "serve", "--host", self.node.host, *self._options, "--take-over"]
        successor = self.sandbox.popen(argv, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 60
        while worker.exists() and time.monotonic() < deadline:  # wait_for might look too late
            time.sleep(0.005)
        successor.send_signal(signal.SIGSTOP)
        assert not self.ask("status")["healthy"] or successor.poll()
        assert successor.wait(60) == -signal.SIGKILL
        self.shows_mended("got stuck as it took over")


#: The slow ones wait out a deadline, and have quick tests of their own.
QUICK = (
    *("kill_worker", "kill_mounter", "start_container", "reload", "restart", "upgrade", "unmount_a_cover"),
    *(
        "take_over",
        "kill_everything",
        "stop_and_start",
        "delete_topology",
        "delete_folder",
        "fill_folder",
        "lack_descriptors",
    ),
    *("name_a_missing_device", "restart_with_a_stuck_read", "stop_mounter", "stop_keeper"),
)
SLOW = ("stop_worker", "stop_successor", "block_the_policy", "freeze_mounter")
