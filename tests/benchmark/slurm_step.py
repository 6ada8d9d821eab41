"""What the plugin adds to a Slurm step, under real Slurm with `ConstrainDevices`."""

from tests.batch.site import PLUGSTACK, slurm_site
from tests.benchmark.lab import seconds
from tests.benchmark.table import in_turns

TASKS = 16


def slurm(run):
    """On a node of its own. The steps are those of one job, so that no scheduling is timed."""
    folder = run.lab.sandbox.folder / "slurm"
    folder.mkdir()
    with slurm_site(folder, run.node.host, run.node.inventory, constrain=True) as site:
        site.run("salloc", "--no-shell", f"--ntasks={TASKS}", "--gres=gpu:2")
        srun = [
            "srun",
            "--jobid",
            site.run("squeue", "--noheader", "--format=%A").stdout.strip(),
            "--overlap",
        ]
        plugstack = site.sandbox.path(PLUGSTACK)
        with_plugin = plugstack.read_text()

        def step(plugins):
            plugstack.write_text(plugins)
            return seconds(lambda: site.run(*srun, f"--ntasks={TASKS}", "true"))

        title = f"A Slurm step of {TASKS} tasks"
        yield in_turns(title, lambda: step(with_plugin), "No plugin", lambda: step(""), 2 * run.rounds)
