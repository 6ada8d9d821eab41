"""NVIDIA's nvidia-smi: its list of GPUs, and its matrix of distances."""

import re

from vsysfs.verify.program import Facts, Job, Question, Run, installed, output_of, pci_address


def _addresses(run: Run) -> dict[str, str]:
    """Return each GPU's address by its label, such as GPU0. The numbers start anew in a view."""
    text = output_of(run, installed("nvidia-smi"), "--query-gpu=index,pci.bus_id", "--format=csv,noheader")
    return {f"GPU{index}": pci_address(address) for index, address in re.findall(r"(?m)^(\d+), (\S+)$", text)}


def ask_list(run: Run, job: Job) -> Facts:
    addresses, text = _addresses(run), output_of(run, installed("nvidia-smi"), "-L")
    # "GPU 0: NVIDIA H100 (UUID: GPU-...)", and then an indented line for each MIG slice.
    entries = re.findall(r"(?m)^GPU (\d+): (.*(?:\n +\S.*)*)", text)
    return {Question("its entry", (addresses[f"GPU{n}"],)): " ".join(entry.split()) for n, entry in entries}


def ask_topology(run: Run, job: Job) -> Facts:
    addresses = _addresses(run)
    text = re.sub(r"\x1b\[\d+m", "", output_of(run, installed("nvidia-smi"), "topo", "-m"))
    # It names a PCI function after any one of its adapters, and not always the same, so go by the address.
    functions = {adapter.name: adapter.address or adapter.name for adapter in job.inventory.adapters}
    legend = re.findall(r"(?m)^ +(NIC\d+): (\S+)$", text)
    devices = addresses | functions | {label: functions.get(name, name) for label, name in legend}
    lines = [line for line in text.splitlines() if "\t" in line]
    head, *rows = ([cell.strip() for cell in re.split(r"\t+", line)] for line in lines)
    facts = {}
    # Only the GPUs' rows, since it gives no matrix in a view that has adapters and no GPU.
    for label, *cells in (row for row in rows if row[0] in addresses):
        for column, cell in zip(head[1:], cells, strict=False):
            if column in devices:
                pair = devices[label], devices[column]
                facts[Question("the distance", pair, about_place=not cell.startswith(("NV", "X")))] = cell
            elif cell:
                facts[Question(column, (devices[label],), about_place=True)] = cell
    return facts
