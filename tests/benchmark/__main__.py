"""Measures views beside their baselines, and prints a table. See docs/performance.md."""

import argparse
import os
import sys
import tempfile

import pytest

from tests.benchmark import measures as m
from tests.benchmark.lab import Lab, Served
from tests.benchmark.slurm_step import slurm
from tests.benchmark.table import HEAD, line
from tests.support.sandbox import Sandbox
from vsysfs.host.sim.named import h100

MEASURES = {measure.__name__: measure for measure in (m.start, slurm, m.discovery, m.reads, m.many, m.growth)}


def count(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="tests/benchmark.sh", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of: {', '.join(MEASURES)}; default: all")
    parser.add_argument("--rounds", type=count, default=15, help="default: 15")
    parser.add_argument("--views", type=count, default=64, help="for `many`; default: 64")
    parser.add_argument("--vfs", type=count, default=2000, help="for `growth`; default: 2000")
    options = parser.parse_args()
    if unknown := set(options.measures) - MEASURES.keys():
        parser.error(f"no measure is called {min(unknown)}")

    print(f"Linux {os.uname().release}, {os.cpu_count()} cores, Python {sys.version.split()[0]}\n")
    print(line(HEAD), line(["---"] * len(HEAD)), sep="\n", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="vsysfs-benchmark-") as folder,
        Sandbox(folder) as sandbox,
        Lab(sandbox) as lab,
        Served(lab, lab.simulate(h100())) as node,
    ):
        for name in options.measures or MEASURES:
            node.make_nodes()
            for row in MEASURES[name](m.Run(lab, node, options.rounds, options.views, options.vfs)):
                print(line(row.cells()), flush=True)


try:
    main()
except (pytest.skip.Exception, pytest.fail.Exception) as lack:
    sys.exit(f"benchmark: {lack}")
