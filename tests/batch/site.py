"""A Slurm node on which `vsysfs install slurm` has been run."""

import contextlib
import re
import subprocess
from pathlib import Path

from tests.batch.slurm import start_slurm
from tests.support.containerd import node_sandbox
from tests.support.containers import make_rootfs
from tests.support.cri_views import GPU_BY_MINOR, LOOK, Seen
from tests.support.daemon import Daemon
from tests.support.needs import need_tool
from tests.support.sandbox import UID, USER, VSYSFS, Sandbox
from tests.support.wait import wait_for

NEAREST = "views: [{name: job, match: {}, rdma: nearest}]"
HOME = f"/run/user/{UID}"
GROUP = "project"  # a further group of the user
PLUGSTACK = "/etc/slurm/plugstack.conf"
#: Prints the adapters, and the GPUs that the device cgroup allows. No driver is behind a simulated node.
DEVICES = (
    "echo $(ls /sys/class/infiniband 2>/dev/null) "
    "$(for n in /dev/nvidia[0-9]; do cat $n 2>&1 | grep -q 'No such device' && echo $n; done)"
)


class Site:
    """Runs jobs as the ordinary user."""

    def __init__(self, sandbox, host, policy):
        self.sandbox, self.host = sandbox, host
        need_tool("cc")
        self.install()
        self.start_daemon(policy)

    def install(self, *options):
        return self.sandbox.run([VSYSFS, "install", "slurm", *options])

    def start_daemon(self, policy):
        self.daemon = Daemon(self.sandbox, host=self.host, policy=policy)

    def run(self, *argv, **options):
        return self.sandbox.run(argv, **{"user": True, "cwd": HOME} | options)

    def srun(self, options, script, **more):
        """The output of a step that must succeed, and of which vsysfs must say nothing."""
        result = self.run("srun", "--quiet", *options.split(), "sh", "-ec", script, **more)
        assert result.stderr == ""
        return result.stdout

    def seen(self, options, **more):
        return Seen.parse(self.srun(options, LOOK, **more))

    def sbatch(self, options, script, **more):
        """The output of a batch script, or of all those of an array."""
        self.run("sh", "-c", "rm -f batch.out")
        output = ["--output=batch.out", "--open-mode=append"]
        self.run("sbatch", *output, *options.split(), f"--wrap={script}", **more)
        wait_for(lambda: not self.run("squeue", "--noheader", "--name=wrap").stdout, "the job to end", 90)
        return self.sandbox.path(f"{HOME}/batch.out").read_text()

    @contextlib.contextmanager
    def shell(self, options, meanwhile=lambda: None, **more):
        """A step that stays. Yields a function that runs a line in it, and returns the output.

        `meanwhile` runs as the step starts.
        """
        argv = ["srun", "--quiet", "--unbuffered", *options.split(), "sh"]
        step = self.sandbox.popen(argv, user=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **more)

        def ask(script):
            print(f"{script}\necho end", file=step.stdin, flush=True)
            lines = []
            while (line := step.stdout.readline()) != "end\n":
                assert line, f"the step ended after {lines}"
                lines.append(line)
            return "".join(lines)

        try:
            meanwhile()
            ask("true")
            yield ask
        finally:
            step.communicate("", 60)

    @contextlib.contextmanager
    def job(self, options):
        """An allocation. Yields the option that starts a step in it."""
        id = re.search(r"allocation (\d+)", self.run("salloc", "--no-shell", *options.split()).stderr)[1]
        try:
            yield f"--jobid={id}"
        finally:
            self.run("scancel", id)

    def make_image(self):
        """A folder that Apptainer and Charliecloud can run."""
        image = make_rootfs(self.sandbox.folder, True)
        self.sandbox.sh(f"cd {image}; mkdir -p dev etc home proc sys tmp; touch etc/passwd etc/group")
        return image

    def task_prolog(self):
        """The path of the script that the manual gives."""
        manual = (Path(__file__).parents[2] / "docs/batch.md").read_text()
        script = self.sandbox.folder / "task-prolog"
        script.write_text(re.search(r"```sh\n(#!/bin/sh\n.*?)```", manual, re.DOTALL)[1])
        script.chmod(0o755)
        return script

    def wait_until_idle(self):
        wait_for(lambda: not self.run("squeue", "--noheader", f"--user={UID}").stdout, "the jobs to end")


@contextlib.contextmanager
def slurm_site(folder, host, inventory, *, constrain, policy=NEAREST, gpu_nodes=None, prepare=None, **slurm):
    """With `constrain`, gres.conf is in the order of minors, which is not the 8-GPU host's PCI order.

    `slurm` has further options for `start_slurm`.
    """
    minors = sorted(GPU_BY_MINOR) if constrain else GPU_BY_MINOR
    with (node_sandbox if constrain else Sandbox)(Path(folder)) as sandbox:
        sandbox.make_nodes(inventory)
        sandbox.sh("chmod -f 600 /dev/infiniband/umad* /dev/infiniband/issm* || true")  # as udev leaves them
        sandbox.sh(f"echo '{GROUP}:x:54399:{USER}' >>/etc/group")
        if prepare:
            prepare(sandbox)
        start_slurm(
            sandbox, gpu_nodes or [f"/dev/nvidia{minor}" for minor in minors], constrain=constrain, **slurm
        )
        yield Site(sandbox, host, policy)
