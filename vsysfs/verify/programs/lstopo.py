"""hwloc's lstopo: the CPUs and memory, and each PCI device with its place. MPI libraries go by this."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from vsysfs.verify.program import Facts, Job, Question, Run, installed, output_of

#: hwloc's plugins name a GPU by its library's index, which starts anew in a view.
_INDEXED = re.compile(r"(cuda|nvml|opencl|rsmi|ze|:)\d")


def ask(run: Run, job: Job) -> Facts:
    top = ElementTree.fromstring(
        output_of(run, installed("lstopo-no-graphics", "lstopo"), "--whole-io", "--of", "xml")
    )
    # hwloc keeps a package of which this process may use no CPU only while a device hangs on it.
    parts = (
        part for part in top.iter("object") if (part.get("type"), part.get("cpuset")) != ("Package", "0x0")
    )
    counts = Counter(part.get("subtype", part.get("type")) for part in parts)
    facts = {
        Question(f"the number of {kind}s"): str(counts[kind])
        for kind in ("Package", "NUMANode", "Core", "PU")
    }
    return facts | dict(_devices(top, (), ""))


def _devices(
    parent: ElementTree.Element, bridges: tuple[str, ...], cpus: str
) -> Iterator[tuple[Question, str]]:
    for part in parent.findall("object"):
        address = part.get("pci_busid")
        if address and part.get("type") == "PCIDev":
            yield Question("its type", (address,)), part.get("pci_type", "")
            # The link's speed is left out, since a GPU lowers that whenever it is idle.
            yield Question("the way to it", (address,), about_place=True), " ".join(bridges) or "direct"
            yield Question("the mask of its CPUs", (address,), about_place=True), cpus
            for child in part.findall("object[@type='OSDev']"):
                if not _INDEXED.match(name := child.get("name", "")):
                    yield Question("the entry", (address, name)), "there"
        yield from _devices(part, (*bridges, address) if address else bridges, part.get("cpuset", cpus))
