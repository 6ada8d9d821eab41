"""Adds the folders of disks to the plan of each view that serve_disks.py has marked.

The guest's daemon has this folder in its PYTHONPATH. Otherwise it would give the disks back to the kernel.
"""

import os
import sys

if "vsysfs.launch.worker" in " ".join(sys.orig_argv):
    from vsysfs.view.plan import Planner

    usual_plan = Planner.plan

    def plan_with_disks(self, view, folder, **options):
        plan = usual_plan(self, view, folder, **options)
        if os.path.exists(f"/run/serve-disks-{folder}"):
            plan["served"].update(dict.fromkeys(("block", "class/block", "devices/virtual/block")))
        return plan

    Planner.plan = plan_with_disks
