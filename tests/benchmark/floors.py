"""The warm rows with a daemon that repeats its answers, and the row of `run` with only its imports."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.benchmark import measures
from tests.benchmark.lab import Probe, Served, h100_with_drives
from tests.benchmark.table import ratio

HERE = Path(__file__).parent
NO_WORK = HERE / "no_work"


def _with_no_work(run, host):
    node = Served(run.lab, host, env={"PYTHONPATH": str(NO_WORK)})
    assert "repeats its answers" in node.daemon.log, node.daemon.log
    node.make_nodes()
    return node


def _two_gpus(run, node, name):
    lab, host = run.lab, node.host
    with node.view() as view, lab.plain(host) as plain:
        yield from measures.warm(run, f"{name}, container", view, plain)
    with lab.job(host, ["env", f"PYTHONPATH={NO_WORK}"]) as view, lab.plain_job(host) as plain:
        yield from measures.warm(run, f"{name}, `run`", view, plain)


def _rows(run):
    lab = run.lab
    with _with_no_work(run, run.node.host) as node:
        yield from _two_gpus(run, node, "h100")
        yield from measures.rails(replace(run, node=node))
    with _with_no_work(run, lab.simulate(h100_with_drives())) as node:
        yield from _two_gpus(run, node, "drives")
    with Probe(lab.sandbox, [lab.program]) as probe:
        job = ("run", 1, sys.executable, "-P", HERE / "load_only.py")
        ours, theirs = (partial(probe.ask, *words) for words in (job, measures.BARE_PYTHON))
        ours(), theirs()
        yield ratio("Loading the code of `vsysfs run`", 30, run.rounds, ours, theirs)


def floors(run):
    for row in _rows(run):
        yield replace(row, title=f"Floor: {row.title}")
