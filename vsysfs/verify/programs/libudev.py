"""systemd's libudev: the PCI functions, adapters and graphics devices that it lists. cuFile goes by this."""

import json
import posixpath

from vsysfs.host.pci import ADDRESS
from vsysfs.verify.program import Facts, Job, Question, Run, output_of_probe

_SUBSYSTEMS = ("pci", "infiniband", "infiniband_verbs", "drm", "accel", "cxi")
_PCI_BRIDGE = "0x0604"


def ask(run: Run, job: Job) -> Facts:
    facts = {}
    for folder, subsystem, driver, pci_class in json.loads(output_of_probe(run, "udev", *_SUBSYSTEMS)):
        if not pci_class.startswith(_PCI_BRIDGE):
            devices = tuple(dict.fromkeys([*ADDRESS.findall(folder)[-1:], posixpath.basename(folder)]))
            facts[Question(f"its driver in {subsystem}", devices)] = driver or "none"
            facts[Question("its folder", devices, about_place=True)] = folder
    return facts
