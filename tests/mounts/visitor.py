"""Gives a real mounter the jobs on standard input, one line of JSON each, and prints each outcome."""

import json
import sys

import trio

from vsysfs.base.errors import Failure
from vsysfs.base.pidfd import pidfd_open
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.mounts.plan import Detach, Place

mounter = Mounter(sys.argv[1], None)
for line in sys.stdin:
    pid, inner, goal = json.loads(line)
    place, goal = Place(pid, pidfd_open(pid), inner=inner), Detach(*goal) if isinstance(goal, list) else goal
    try:
        print(json.dumps(trio.run(mounter.reconcile, place, goal)), flush=True)
    except Failure as error:
        print(json.dumps(str(error)), flush=True)
