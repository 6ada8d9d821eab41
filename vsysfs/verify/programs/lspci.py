"""pciutils' lspci: each PCI function but the bridges, with its identity, its driver and its place."""

import re

from vsysfs.verify.program import Facts, Job, Question, Run, installed, output_of

_PCI_BRIDGE = "0604"
_ABOUT_PLACE = ("Slot", "PhySlot", "NUMANode")


def ask(run: Run, job: Job) -> Facts:
    facts = {}
    for block in output_of(run, installed("lspci"), "-D", "-PP", "-n", "-k", "-vmm").split("\n\n"):
        values = dict(re.findall(r"(?m)^(\w+):\t(.*)$", block))
        if not values or values["Class"] == _PCI_BRIDGE:
            continue
        # "0000:07:00.0/08:00.0/0c:00.0" is the way from the root bus, and only its first step has the domain.
        domain, _, way = values["Slot"].partition(":")
        address = f"{domain}:{way.rpartition('/')[2]}"
        for key, value in values.items():
            facts[Question(key, (address,), about_place=key in _ABOUT_PLACE)] = value
    return facts
