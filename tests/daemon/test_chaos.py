"""Faults, kills, reloads, upgrades and container starts in a seeded order, under a reading container.

VSYSFS_CHAOS_SEED chooses another order, and VSYSFS_CHAOS_FAULTS another length for the long run.
"""

import os
import random
import statistics
import subprocess
from collections import Counter

import pytest

from tests.daemon.chaos import QUICK, RECOVERY_SECONDS, SLOW, Chaos
from tests.daemon.node import Node, need_resend
from tests.upgrade.installation import Installation, checkout_source

SEED = int(os.environ.get("VSYSFS_CHAOS_SEED", "1"))
LONG_RUN = int(os.environ.get("VSYSFS_CHAOS_FAULTS", "1000"))


@pytest.fixture
def chaos(sandbox, h100, h100_inventory, tmp_path, tmp_path_factory):
    need_resend()
    source = checkout_source(tmp_path_factory.mktemp("today"))
    subprocess.run(["cp", "--archive", "--link", h100, tmp_path / "host"], check=True)
    with Node(sandbox, tmp_path / "host", h100_inventory) as node:
        yield Chaos(node, Installation(tmp_path / "venv", source), source, random.Random(SEED))


def deal(chaos, deck, count):
    """Play `count` events, shuffling the deck again whenever it is used up."""
    played, recoveries = Counter(), []
    while len(recoveries) < count:
        for event in chaos.rng.sample(deck, len(deck))[: count - len(recoveries)]:
            print(len(recoveries) + 1, event, flush=True)
            getattr(chaos, event)()
            recoveries.append(chaos.recover())
            chaos.check_reader()
            played[event] += 1
            assert recoveries[-1] < RECOVERY_SECONDS
    chaos.finish()
    print(f"{dict(played)}\ncontainers started: {chaos.started}; the reader's rounds: {chaos.rounds}")
    print(f"recovery: median {statistics.median(recoveries):.2f} s, longest {max(recoveries):.2f} s")


@pytest.mark.timeout(900)
def test_each_quick_fault_once(chaos):
    deal(chaos, QUICK, len(QUICK))


@pytest.mark.on_request
@pytest.mark.timeout(6 * 3600)
def test_a_long_run(chaos):
    deal(chaos, QUICK * 3 + SLOW, LONG_RUN)
